//! CLIENT TRACKING. A push that must not come is ruled out by a later one that comes first.

use std::process::Command;

use crate::feed::FOLLOWING;
use crate::support::{Client, Cluster, Db, Forebay, Redis, Relay, eventually, run, server_address};

fn tracker(mut client: Client, options: &str) -> Client {
    client.call("HELLO 3");
    client.expect(&format!("CLIENT TRACKING ON {options} => OK"));
    client
}

#[track_caller]
fn hears(client: &mut Client, keys: &str) {
    assert_eq!(client.reply().to_string(), format!("[invalidate, {keys}]"));
}

/// It holds for Redis itself too.
fn plain_keys(connect: &dyn Fn() -> Client) {
    let mut other = connect();
    let mut client = tracker(connect(), "");
    client.expect(
        "GET a => nil \n HGET b f => nil \n MULTI => OK \n EXISTS c => QUEUED \n EXEC => [0]",
    );
    other.expect("SET unread 1 => OK \n SET a 1 => OK");
    hears(&mut client, "[a]");
    other.expect("SET a 2 => OK \n HSET b f 1 => 1");
    hears(&mut client, "[b]");
    client.expect("SET c 1 => OK");
    hears(&mut client, "[c]");
    let mut client = tracker(connect(), "BCAST PREFIX brief");
    other.expect("SET brief 1 PX 100 => OK");
    hears(&mut client, "[brief]");
    hears(&mut client, "[brief]");

    for (option, choice) in [("OPTIN", "YES"), ("OPTOUT", "NO")] {
        let mut client = tracker(connect(), option);
        client.expect(&format!(
            "CLIENT CACHING {choice} => OK \n GET YES{option} => nil \n GET NO{option} => nil"
        ));
        let [tracked, untracked] = if choice == "YES" { ["YES", "NO"] } else { ["NO", "YES"] };
        other.expect(&format!("SET {untracked}{option} 1 => OK \n SET {tracked}{option} 1 => OK"));
        hears(&mut client, &format!("[{tracked}{option}]"));
    }

    let mut client = tracker(connect(), "NOLOOP");
    client.expect("GET d => nil \n GET e => nil \n SET d 1 => OK");
    other.expect("SET e 1 => OK");
    hears(&mut client, "[e]");

    let mut client = tracker(connect(), "BCAST PREFIX p: PREFIX q:");
    other.expect("SET r:1 1 => OK \n SET q:1 1 => OK");
    hears(&mut client, "[q:1]");
    client.expect(
        "CLIENT TRACKINGINFO => [flags, [on, bcast], redirect, 0, prefixes, [p:, q:]]
        CLIENT TRACKING ON => !ERR can't switch BCAST
        CLIENT TRACKING ON BCAST PREFIX p:1 => !ERR overlaps with an existing prefix 'p:'
        CLIENT TRACKING OFF => OK
        CLIENT GETREDIR => -1
        CLIENT CACHING YES => !ERR only when the client is in tracking mode
        CLIENT TRACKING ON PREFIX a => !ERR requires BCAST
        CLIENT TRACKING ON OPTIN OPTOUT => !ERR both OPTIN
        CLIENT TRACKING ON BCAST OPTIN => !ERR not compatible
        CLIENT TRACKING ON REDIRECT 999999 => !ERR does not exist
        CLIENT TRACKING ON REDIRECT => !ERR syntax
        CLIENT TRACKING MAYBE => !ERR syntax",
    );

    let mut listener = connect();
    let id = listener.call("CLIENT ID");
    listener.expect("SUBSCRIBE __redis__:invalidate => [subscribe, __redis__:invalidate, 1]");
    let mut client = tracker(connect(), &format!("REDIRECT {id}"));
    client.expect(&format!("CLIENT GETREDIR => {id} \n GET f => nil \n GET g => nil"));
    other.expect("SET f 1 => OK");
    assert_eq!(listener.reply().to_string(), "[message, __redis__:invalidate, [f]]");
    drop(listener);
    eventually("it has gone", || other.call(&format!("CLIENT LIST ID {id}")).is_empty());
    other.expect("SET g 1 => OK");
    assert_eq!(client.reply().to_string(), format!("[tracking-redir-broken, {id}]"));

    let mut client = tracker(connect(), "");
    other.expect("FLUSHALL => OK");
    hears(&mut client, "nil");
}

#[test]
fn plain_keys_in_the_built_in_keyspace() {
    let (forebay, _db) = Forebay::with_users("");
    plain_keys(&|| forebay.client());
    let mut client = tracker(forebay.client(), "BCAST NOLOOP");
    client.expect("SET own 1 => OK \n SET name:1 Eve => OK");
    // The other routes on that row were not named.
    let mut heard = [client.reply().to_string(), client.reply().to_string()];
    heard.sort();
    assert_eq!(heard, ["[invalidate, [seen:1]]", "[invalidate, [user:1]]"]);
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn plain_keys_in_redis_and_through_forebay() {
    let (redis, cluster) = (Redis::start(), Cluster::start());
    plain_keys(&|| redis.client());
    for settings in [redis.settings(), cluster.settings()] {
        let (forebay, _db) = Forebay::with_users(&settings);
        plain_keys(&|| forebay.client());
    }
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn what_redis_could_not_report_is_invalidated() {
    let redis = Redis::start();
    let (forebay, _db) = Forebay::with_users(&redis.settings());
    let (mut client, mut direct) = (tracker(forebay.client(), "NOLOOP"), redis.client());
    client.expect("GET a => nil");
    direct.expect("SET a text => OK");
    hears(&mut client, "[a]");
    client.expect("GET a => text \n INCR a => !ERR not an integer");
    hears(&mut client, "[a]");
    client.expect("GET a => text");
    direct.call("CLIENT KILL TYPE normal");
    hears(&mut client, "[a]");
}

#[test]
fn routed_keys_follow_writes_in_sql_and_through_forebay() {
    let db = Db::sqlite();
    let forebay = Forebay::following(
        &db,
        &db.users("").replace("timeout = '30s'", &format!("timeout = '30s'{FOLLOWING}")),
    );
    let (mut client, mut listener) =
        (tracker(forebay.client(), ""), tracker(forebay.client(), "BCAST PREFIX seen:"));
    client.expect("GET seen:001 => Ada \n HGET user:2 name => Bob \n GET seen:9 => nil");
    db.run("UPDATE users SET name = 'Eve' WHERE id = 1");
    hears(&mut client, "[seen:001]");
    hears(&mut listener, "[seen:1]");
    forebay.client().expect("SET name:9 Ida => OK");
    hears(&mut client, "[seen:9]");
    hears(&mut listener, "[seen:9]");
    forebay.client().expect("FOREBAY.SYNC => OK");
    db.run("CREATE INDEX visits ON users (visits)");
    hears(&mut client, "[user:2]");
    eventually("the whole route is invalidated", || {
        listener.reply().to_string() == "[invalidate, nil]"
    });
}

#[test]
fn a_client_keeps_a_routed_key_no_longer_than_its_ttl() {
    let (forebay, _db) = Forebay::with_users("[defaults]\nttl = '100ms'");
    let mut client = tracker(forebay.client(), "");
    client.expect("GET seen:1 => Ada");
    hears(&mut client, "[seen:1]");
}

#[test]
fn reads_in_a_transaction_are_tracked() {
    let (forebay, _db) = Forebay::with_users("");
    let mut other = forebay.client();
    for key in ["plain", "name:1"] {
        let mut client = tracker(forebay.client(), "NOLOOP");
        client.pipeline(["MULTI", &format!("SET {key} 1"), &format!("GET {key}"), "EXEC"]);
        other.expect(&format!("SET {key} 2 => OK"));
        hears(&mut client, &format!("[{key}]"));
    }
    let mut client = tracker(forebay.client(), "OPTIN");
    client.pipeline(["MULTI", "CLIENT CACHING YES", "GET a", "EXEC"]);
    other.expect("SET a 1 => OK");
    hears(&mut client, "[a]");
    other.expect("MULTI => OK \n CLIENT TRACKING ON => !ERR not allowed inside a transaction");
}

#[test]
fn a_pipeline_of_transactions_holds_back_no_invalidation() {
    let (forebay, _db) = Forebay::with_users("");
    let mut client = tracker(forebay.client(), "");
    client.expect("GET seen:1 => Ada");
    let replies = client.pipeline(["MULTI", "SET name:1 Eve", "EXEC"].repeat(3));
    assert_eq!(replies[3], "[invalidate, [seen:1]]");
}

#[test]
fn shortening_an_entrys_life_invalidates_it() {
    let (forebay, _db) = Forebay::with_users("");
    let mut client = tracker(forebay.client(), "");
    client.expect("GET seen:1 => Ada");
    forebay.client().expect("EXPIRE seen:1 200 => 1");
    hears(&mut client, "[seen:1]");
}

#[test]
fn a_user_hears_only_of_its_own_keys() {
    let (forebay, _db) = Forebay::with_users(
        "password = 'p'\n[[user]]\nname = 'u'\npassword = 'p'\nkeys = ['mine:*']",
    );
    let mut client = forebay.client();
    client.expect("AUTH p => OK");
    let mut client = tracker(client, "BCAST");
    client.expect("AUTH u p => OK");
    forebay
        .client()
        .expect("AUTH p => OK \n SET secret 1 => OK \n SET name:1 Eve => OK \n SET mine:1 1 => OK");
    hears(&mut client, "[mine:1]");
}

on_server!(postgres: an_invalidation_never_overtakes_the_reply_that_it_voids, a_stalled_feed_invalidates_its_routes);

fn an_invalidation_never_overtakes_the_reply_that_it_voids(db: Db) {
    let slow = "
        [[route]]
        key = 'slow:{id}'
        read = 'SELECT name FROM users, pg_advisory_xact_lock_shared(7) AS l(l) WHERE id = :id'
        depends = { users = 'slow:{id}' }
    ";
    let forebay = Forebay::serve(&db, &(db.users("") + slow));
    let (mut client, mut lock) = (tracker(forebay.client(), ""), db.connect());
    lock.run("SELECT pg_advisory_lock(7)");
    client.send("GET slow:1");
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'advisory' AND datname = current_database()";
    eventually("the load has its snapshot", || db.run(waiting) == "1");
    forebay.client().expect("SET name:1 Eve => OK");
    drop(lock);
    assert_eq!(client.reply().to_string(), "Ada");
    hears(&mut client, "[slow:1]");
}

fn a_stalled_feed_invalidates_its_routes(db: Db) {
    let relay = Relay::to(&db.url);
    let feed = format!(
        "timeout = '30s'\nchanges_url = '{}'{}",
        relay.url,
        FOLLOWING.replace("'1m'", "'500ms'")
    );
    let forebay = Forebay::following(&db, &db.users("").replace("timeout = '30s'", &feed));
    let mut client = tracker(forebay.client(), "");
    client.expect("GET seen:1 => Ada");
    let mut listener = tracker(forebay.client(), "BCAST PREFIX seen:");
    relay.fall_silent();
    db.run("UPDATE users SET name = 'Eve' WHERE id = 1");
    hears(&mut client, "[seen:1]");
    hears(&mut listener, "nil");
}

#[test]
#[ignore = "needs the clients of tests/run"]
fn redis_pys_own_cache_drops_a_key_after_a_direct_update() {
    let redis = Redis::start();
    for settings in [String::new(), redis.settings()] {
        let db = Db::sqlite();
        let forebay = Forebay::serve(
            &db,
            &db.users(&settings).replace("[database]", "[database]\nchanges = 'auto'"),
        );
        let mut python =
            Command::new(format!("{}/python/bin/python", server_address("FOREBAY_TEST_CLIENTS")));
        python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/redis_py_cache.py"));
        run(python
            .arg(forebay.address.port().to_string())
            .arg(db.directory.path().join("test.db")));
    }
}
