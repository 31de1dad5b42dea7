//! Aside routes: the application fills the keys, and Forebay deletes them.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use crate::feed::FOLLOWING;
use crate::support::{
    Cluster, Db, Forebay, Process, Redis, Relay, eventually, free_port, server_address,
};

on_server!(mariadb: changed_rows_delete_their_keys);
on_server!(postgres: changed_rows_delete_their_keys, an_open_transaction_does_not_hold_up_a_gaps_deletes, a_route_that_loses_its_feed_is_emptied);

fn members(db: &Db, settle: &str, redis: &str) -> String {
    db.run(
        "CREATE TABLE members (id INT PRIMARY KEY, username VARCHAR(20) UNIQUE, name VARCHAR(20));
        INSERT INTO members VALUES (1, 'ada', 'Ada'), (2, 'bob', 'Bob')",
    );
    format!(
        "{FOLLOWING}
        [[route]]
        key = ':1:member:{{name}}'
        aside = true
        settle = '{settle}'
        depends = {{ members = ':1:member:{{username}}' }}
        [[route]]
        key = 'name:{{id}}'
        table = 'members'
        columns = ['name']
        writes = 'through'
        {redis}"
    )
}

fn changed_rows_delete_their_keys(db: Db) {
    let (redis, settings) = (Redis::start(), members(&db, "1h", ""));
    for upstream in [String::new(), redis.settings()] {
        delete_keys(&db, &format!("{settings}{upstream}"));
    }
}

#[test]
fn changed_rows_delete_their_keys_in_the_built_in_keyspace() {
    let db = Db::sqlite();
    delete_keys(&db, &members(&db, "1h", ""));
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn changed_rows_delete_their_keys_in_a_cluster() {
    let (db, cluster) = (Db::sqlite(), Cluster::start());
    delete_keys(&db, &members(&db, "1h", &cluster.settings()));
}

fn delete_keys(db: &Db, settings: &str) {
    db.run("DELETE FROM members; INSERT INTO members VALUES (1, 'ada', 'Ada'), (2, 'bob', 'Bob')");
    let forebay = Forebay::following(db, settings);
    let mut client = forebay.client();
    let fill = "FOREBAY.SYNC => OK \n MSET :1:member:ada 1 :1:member:bob 1 :1:member:a*a 1 :1:member:ada:lock 1 => OK";
    let left = |keys: &str| {
        format!(
            "FOREBAY.SYNC => OK \n MGET :1:member:ada :1:member:bob :1:member:a*a :1:member:ada:lock => [{keys}]"
        )
    };
    for (sql, keys) in [
        ("UPDATE members SET name = 'Eve' WHERE id = 1", "nil, 1, 1, 1"),
        ("INSERT INTO members VALUES (3, 'ada:lock', 'Mal')", "1, 1, 1, 1"),
        ("UPDATE members SET username = 'a*a' WHERE id = 2", "1, nil, nil, 1"),
        (
            db.pick([
                "CREATE INDEX names ON members (name)",
                "TRUNCATE members",
                "TRUNCATE members",
            ]),
            "nil, nil, nil, 1",
        ),
    ] {
        client.expect(fill);
        db.run(sql);
        client.expect(&left(keys));
    }
    db.run("DELETE FROM members; INSERT INTO members VALUES (1, 'ada', 'Ada')");
    client.expect(&format!("{fill} \n SET name:1 Fay => OK \n {}", left("nil, 1, 1, 1")));
    client.expect(
        "HSET :1:member:cy a 1 => 1 \n EXPIRE :1:member:cy 900 => 1 \n DEL :1:member:cy => 1",
    );
}

fn an_open_transaction_does_not_hold_up_a_gaps_deletes(db: Db) {
    let relay = Relay::to(&db.url);
    let settings = format!("changes_url = '{}'{}", relay.url, members(&db, "1h", ""));
    let (forebay, mut open) = (Forebay::following(&db, &settings), db.connect());
    let mut client = forebay.client();
    client.expect("FOREBAY.SYNC => OK \n SET :1:member:ada old => OK");
    relay.stall_at("CREATE_REPLICATION_SLOT");
    relay.cut();
    relay.wait_for_stall();
    db.run("UPDATE members SET name = 'Eve' WHERE id = 1");
    relay.stall_at("START_REPLICATION");
    relay.wait_for_stall();
    // Brief, since it holds up the slots of other tests.
    open.run("BEGIN; SELECT txid_current()");
    relay.release();
    client.expect("FOREBAY.SYNC => OK \n GET :1:member:ada => nil");
    assert!(client.stat("open_fences") > 0);
}

fn a_route_that_loses_its_feed_is_emptied(db: Db) {
    let forebay = Forebay::following(&db, &members(&db, "1h", ""));
    let mut client = forebay.client();
    db.run("ALTER PUBLICATION forebay DROP TABLE members");
    eventually("it says so", || forebay.log().contains("has lost :1:member:{name}"));
    client.expect("FOREBAY.SYNC => OK \n SET :1:member:ada old => OK");
    eventually("it is gone", || client.call("GET :1:member:ada") == "nil");
}

#[test]
fn a_declared_type_narrows_the_keys_that_are_deleted() {
    let db = Db::sqlite();
    let settings =
        members(&db, "1h", "").replace("{name}", "{id:int}").replace("{username}", "{id}");
    let forebay = Forebay::following(&db, &settings);
    let mut client = forebay.client();
    client.expect("FOREBAY.SYNC => OK \n MSET :1:member:1 old :1:member:count 2 => OK");
    db.run("CREATE INDEX names ON members (name)");
    client.expect("FOREBAY.SYNC => OK \n MGET :1:member:1 :1:member:count => [nil, 2]");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_key_that_cannot_be_deleted_holds_up_no_other() {
    let (db, redis) = (Db::sqlite(), Redis::start());
    let forebay = Forebay::following(&db, &members(&db, "1h", &redis.settings()));
    let (mut client, mut direct) = (forebay.client(), redis.client());
    client.expect("FOREBAY.SYNC => OK \n MSET :1:member:ada old :1:member:bob old => OK");
    direct.expect("ACL SETUSER default resetkeys ~*bob => OK");
    db.run("UPDATE members SET name = 'Eve' WHERE id = 1");
    eventually("a delete has failed", || forebay.log().contains("cannot delete"));
    db.run("UPDATE members SET name = 'Rob' WHERE id = 2");
    eventually("the other is gone", || direct.call("GET :1:member:bob") == "nil");
    direct.expect("ACL SETUSER default allkeys => OK");
    client.expect("FOREBAY.SYNC => OK \n GET :1:member:ada => nil");
}

#[test]
fn a_clients_own_delete_is_repeated() {
    let db = Db::sqlite();
    let forebay = Forebay::following(&db, &members(&db, "300ms", ""));
    let mut client = forebay.client();
    for delete in [&["DEL other :1:member:ada"][..], &["MULTI", "UNLINK :1:member:ada", "EXEC"]] {
        // Sent together, so that the refill comes before the second delete.
        client.pipeline(delete.iter().chain(&["MSET :1:member:ada late other 1"]));
        eventually("the refill is gone", || client.call("GET :1:member:ada") == "nil");
        client.expect("GET other => 1");
    }
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn what_changed_while_forebay_was_away_is_deleted_at_its_start() {
    let (db, redis) = (Db::sqlite(), Redis::start());
    redis.client().expect("MSET :1:member:ada old :1:other 1 => OK");
    let forebay = Forebay::following(&db, &members(&db, "1h", &redis.settings()));
    forebay.client().expect("FOREBAY.SYNC => OK \n MGET :1:member:ada :1:other => [nil, 1]");
}

#[test]
#[ignore = "needs the clients of tests/run"]
fn an_unchanged_django_view_sees_direct_updates() {
    let (db, port) = (Db::sqlite(), free_port());
    let start_redis =
        || Redis::configured(port, &format!("dir {}", db.directory.path().display()), &[]);
    let redis = start_redis();
    let forebay = Forebay::following(&db, &members(&db, "4s", &redis.settings()));
    let mut python =
        Command::new(format!("{}/python/bin/python", server_address("FOREBAY_TEST_CLIENTS")));
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/django_view.py"));
    python.arg(forebay.address.port().to_string()).arg(db.directory.path().join("test.db"));
    let mut django = Process::spawn(python.stdin(Stdio::piped()).stdout(Stdio::piped()));
    let (mut requests, mut responses) =
        (django.0.stdin.take().unwrap(), BufReader::new(django.0.stdout.take().unwrap()).lines());
    let mut get = |path: &str| {
        writeln!(requests, "{path}").unwrap();
        responses.next().unwrap().unwrap()
    };
    let rename = |id, name| db.run(&format!("UPDATE members SET name = '{name}' WHERE id = {id}"));

    assert_eq!([get("ada"), get("ada")], ["Ada from the database", "Ada from the cache"]);
    rename(1, "Eve");
    eventually("it shows", || get("ada").starts_with("Eve"));

    assert_eq!(get("bob?slow"), "paused");
    rename(2, "Rob");
    forebay.client().expect("FOREBAY.SYNC => OK");
    assert_eq!(get("go on"), "Bob from the database");
    eventually("the slow refill is gone", || get("bob").starts_with("Rob"));

    eventually("it is cached", || get("bob") == "Rob from the cache");
    redis.client().expect("SAVE => OK");
    drop(redis);
    rename(2, "Tom");
    eventually("a delete has failed", || forebay.log().contains("cannot delete"));
    let _redis = start_redis();
    forebay.client().expect("FOREBAY.SYNC => OK");
    assert_eq!(get("bob"), "Tom from the database");
}
