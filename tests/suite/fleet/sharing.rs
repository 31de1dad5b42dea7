//! The shared tier, and what reaches every member.

use super::{Fleet, ROUTES, cache, is_cached, table};
use crate::support::{Client, Db, Forebay, Redis, Relay, eventually, free_port};

on_each_server!(a_conditional_write_with_no_row_to_lock_has_one_winner);

const SLOW: &str = "
    [[route]]
    key = 'slow:{id}'
    read = 'SELECT name FROM t, pg_advisory_xact_lock_shared(7) AS l(l) WHERE id = :id'
    depends = { t = 'slow:{id}' }
";

fn log_length(redis: &mut Client) -> String {
    redis.call("HGET forebay:{fleet} head")
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_cold_key_on_three_proxies_makes_one_query_and_no_broadcast() {
    let redis = Redis::start();
    let fleet = Fleet::with_routes(Db::postgres(), SLOW, &redis, 3);
    let (mut clients, mut lock, mut direct) =
        (fleet.clients::<3>(), fleet.db.connect(), redis.client());
    eventually("all is said", || direct.call("HEXISTS forebay:{fleet} omature") == "1");
    let mut id = 0;
    // On a busy machine a member may give up on Redis, or lose its lease.
    eventually("it takes one query", || {
        id += 1;
        let (loads, misses, length) =
            (fleet.total("db_loads"), fleet.total("misses"), log_length(&mut direct));
        lock.run("SELECT pg_advisory_lock(7)");
        clients.iter_mut().for_each(|client| client.send(&format!("GET slow:{id}")));
        eventually("all have missed", || fleet.total("misses") == misses + 3);
        lock.run("SELECT pg_advisory_unlock(7)");
        clients
            .iter_mut()
            .for_each(|client| assert_eq!(client.reply().to_string(), format!("n{id}")));
        (fleet.total("db_loads"), log_length(&mut direct)) == (loads + 1, length)
    });
    assert!(id < 4);
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_restarted_proxy_refills_from_the_shared_tier_with_the_deadlines_that_it_had() {
    let redis = Redis::start();
    let routes = "[defaults]\njitter = 0.9\n[[route]]\nkey = 'h:{id}'\ntable = 't'\nformat = 'hash'\nttl = 'never'";
    let mut fleet = Fleet::with_routes(Db::sqlite(), routes, &redis, 2);
    let mut script: String = (1..=200).map(|id| format!("GET n:{id} => 0\n")).collect();
    script += "GET n:5000 => nil \n HGETALL h:1 => [id, 1, name, n1, n, 0] \n TTL h:1 => -1";
    let [mut first] = fleet.clients();
    cache(&mut first, &script);
    for signal in ["TERM", "KILL"] {
        fleet.restart(1, signal);
        let [_, mut second] = fleet.clients();
        assert_eq!((second.loads_of(&script), second.stat("shared_hits")), (0, 202));
        let [earlier, later] =
            [&mut first, &mut second].map(|it| it.call("PTTL n:1").parse::<u64>().unwrap());
        assert!(later <= earlier + 5 && later > earlier / 2, "{later} after {earlier}");
    }
    first.expect("KEYS forebay* => [] \n SET plain 1 => OK \n RANDOMKEY => plain");
    assert!(first.call("INFO keyspace").contains("keys=1,expires=0"));
    let mut direct = redis.client();
    assert!(
        direct.call("INFO keyspace").contains("keys=204,expires=202"),
        "only the log stays for ever"
    );
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn writes_and_evictions_reach_every_member_before_their_reply() {
    let redis = Redis::start();
    let routes = "[[route]]\nkey = 'seen:{id}'\ntable = 't'\ncolumns = ['name']";
    let fleet = Fleet::with_routes(Db::sqlite(), routes, &redis, 2);
    let ([mut first, mut second], mut tracker) = (fleet.clients(), fleet.proxies[1].client());
    tracker.pipeline(["HELLO 3", "CLIENT TRACKING ON", "GET seen:1"]);
    eventually("it has a filter", || second.stat("bloom_filters") == 1);
    cache(&mut second, "MGET seen:01 name:5000 seen:5000 seen:2 => [n1, nil, nil, n2]");
    first.expect("MSET name:1 one name:5000 new => OK");
    second.expect("MGET seen:01 name:5000 seen:5000 => [one, new, new]");
    assert!(is_cached(&mut second, "GET seen:2 => n2"));
    assert_eq!(tracker.reply().to_string(), "[invalidate, [seen:1]]");

    let evictions = [
        &["FOREBAY.EVICT seen:2"][..],
        &["DEL seen:2"],
        &["MULTI", "DEL seen:2", "PING", "EXEC"],
        &["FLUSHALL"],
    ];
    for (round, commands) in evictions.into_iter().enumerate() {
        fleet.db.run(&format!("UPDATE t SET name = 'v{round}' WHERE id = 2"));
        let replies = first.pipeline(commands);
        assert!(["0", "[0, PONG]", "OK"].contains(&&**replies.last().unwrap()), "{replies:?}");
        cache(&mut second, &format!("GET seen:2 => v{round}"));
    }
    first.expect("EXPIRE seen:2 100 => 1");
    eventually("its life is shorter there too", || {
        second.call("TTL seen:2").parse::<u32>().unwrap() <= 100
    });
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn clients_neither_hear_nor_speak_on_the_fleets_channel() {
    let redis = Redis::start();
    redis.client().expect("CONFIG SET notify-keyspace-events KEA => OK");
    let fleet = Fleet::with_routes(Db::sqlite(), "", &redis, 2);
    let [mut listener, mut client] = fleet.clients();
    listener.expect("PSUBSCRIBE * => [psubscribe, *, 1]");
    client.expect("GET n:1 => 0 \n SET n:1 1 => OK \n PUBLISH forebay:{fleet} x => !ERR Forebay's own \n PUBLISH news hi => 1");
    assert_eq!(listener.reply().to_string(), "[pmessage, *, news, hi]");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn members_share_one_refresh_of_a_hot_key() {
    let redis = Redis::start();
    let fleet = Fleet::with_routes(Db::sqlite(), "[defaults]\nttl = '1s'", &redis, 3);
    let mut clients = fleet.clients::<3>();
    eventually("it has been refreshed a few times", || {
        clients.iter_mut().for_each(|client| client.expect("GET n:1 => 0"));
        fleet.total("refreshes") >= 9
    });
    assert!(fleet.total("shared_hits") > fleet.total("db_loads"));
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn an_eventual_route_goes_on_without_redis_and_catches_up() {
    let (db, redis) = (Db::sqlite(), Redis::start());
    db.run("CREATE TABLE likes (id INT PRIMARY KEY, n INT); INSERT INTO likes VALUES (1, 0)");
    let routes = "[[route]]\nkey = 'likes:{id}'\ntable = 'likes'\ncolumns = ['n']\nwrites = 'through'\nconsistency = 'eventual'";
    let (mut fleet, relay) = (
        Fleet::with_routes(db, routes, &redis, 1),
        Relay::to(&format!("@127.0.0.1:{}", redis.port)),
    );
    fleet.proxies.push(Forebay::serve(
        &fleet.db,
        &fleet.settings.replace(&format!("127.0.0.1:{}", redis.port), &relay.url),
    ));
    let [mut other, mut alone] = fleet.clients();
    cache(&mut other, "GET likes:1 => 0");
    alone.expect("INCR likes:1 => 1 \n GET likes:1 => 1");
    eventually("it shows", || other.call("GET likes:1") == "1");

    relay.fall_silent();
    eventually("it is cut off", || fleet.proxies[1].log().contains("cut off from the fleet"));
    eventually("it is dropped", || {
        other.stat("fleet_members") == 1 && other.stat("open_fences") == 0
    });
    alone.expect("SET n:1 1 => !DBERR Redis cannot be reached \n INCR likes:1 => 2");
    cache(&mut alone, "GET likes:1 => 2");
    relay.release();
    eventually("it shows", || other.call("GET likes:1") == "2");
    fleet.wait_until_whole();
    alone.expect("GET likes:1 => 2 \n GET n:1 => 0");
}

fn a_conditional_write_with_no_row_to_lock_has_one_winner(db: Db) {
    let redis = Redis::start();
    db.run("CREATE TABLE claims (id INT, who VARCHAR(9))");
    let routes = "
        [[route]]
        key = 'claim:{id}'
        read = 'SELECT who FROM claims WHERE id = :id'
        write = 'INSERT INTO claims (id, who) VALUES (:id, :value)'
        depends = { claims = 'claim:{id}' }";
    let fleet = Fleet::with_routes(db, routes, &redis, 3);
    let mut clients = fleet.clients::<3>();
    for id in 0..20 {
        clients.iter_mut().for_each(|client| client.send(&format!("SETNX claim:{id} me")));
        let mut replies = clients.each_mut().map(|client| client.reply().to_string());
        replies.sort();
        assert_eq!(replies, ["0", "0", "1"]);
    }
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_full_redis_still_carries_the_fences() {
    let redis = Redis::configured(free_port(), "save ''", &[]);
    let fleet = Fleet::with_routes(Db::sqlite(), "", &redis, 2);
    let [mut first, mut second] = fleet.clients();
    cache(&mut second, "GET n:1 => 0");
    redis.client().expect("CONFIG SET maxmemory 1 => OK");
    first.expect("SET plain 1 => !OOM \n SET n:1 1 => OK");
    cache(&mut second, "GET n:1 => 1");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_redis_that_has_become_a_replica_grants_nothing() {
    let (redis, master) = (Redis::start(), Redis::start());
    let fleet = Fleet::with_routes(Db::sqlite(), "", &redis, 1);
    let [mut client] = fleet.clients();
    cache(&mut client, "GET n:1 => 0");
    redis.client().expect(&format!("REPLICAOF 127.0.0.1 {} => OK", master.port));
    fleet.db.run("UPDATE t SET n = 1");
    eventually("its lease ends", || client.call("GET n:1") == "1");
    client.expect("SET n:1 2 => !DBERR Redis cannot be reached");
    redis.client().expect("REPLICAOF NO ONE => OK");
    cache(&mut client, "GET n:1 => 1");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn another_database_or_format_is_refused() {
    let (redis, other) = (Redis::start(), Db::sqlite());
    let fleet = Fleet::with_routes(Db::sqlite(), "", &redis, 1);
    table(&other);
    let refusal = crate::support::subcommand("serve", &other, &fleet.settings).unwrap_err();
    assert!(refusal.contains("use another database") && refusal.contains("`prefix`"), "{refusal}");
    for apart in ["prefix = 'other:'", "share = false"] {
        Forebay::serve(&other, &format!("{ROUTES}{}{apart}", redis.settings()))
            .client()
            .expect("SET n:1 1 => OK");
    }
    redis.client().call("HSET forebay:{fleet} version 2");
    let refusal = crate::support::subcommand("serve", &fleet.db, &fleet.settings).unwrap_err();
    assert!(refusal.contains("in format 2"), "{refusal}");
    let [mut client] = fleet.clients();
    client.expect("SET n:1 1 => !DBERR \n GET n:1 => 0");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_proxy_can_join_after_the_database_has_restarted() {
    let redis = Redis::start();
    let mut fleet = Fleet::with_routes(Db::postgres().on_its_own_server(), "", &redis, 1);
    fleet.db.stop();
    fleet.db.start();
    eventually("it is back", || crate::support::Sql::open(&fleet.db.url).is_ok());
    fleet.proxies.push(Forebay::serve(&fleet.db, &fleet.settings));
    fleet.wait_until_whole();
}
