//! The database sees bounded load.

use crate::support::{Db, Forebay, Relay, eventually};

on_each_database!(
    misses_and_writes_travel_in_batches,
    an_oversized_value_is_an_error_and_its_batch_goes_on,
);

mod held {
    use super::*;

    on_each_server!(
        a_thousand_readers_of_a_cold_key_make_one_query,
        a_key_written_during_the_scan_is_not_absent,
    );

    fn behind_relay(db: &Db, settings: &str) -> (Relay, String) {
        db.run("CREATE TABLE t (id INT PRIMARY KEY, name TEXT); INSERT INTO t VALUES (1, 'one')");
        let relay = Relay::to(&db.url);
        let config =
            format!("[database]\nurl = '{}'\ntimeout = '50s'\n{ROUTE}{settings}", relay.url);
        (relay, config)
    }

    fn a_thousand_readers_of_a_cold_key_make_one_query(db: Db) {
        let (relay, config) = behind_relay(&db, "");
        let forebay = Forebay::serve(&db, &config);
        relay.stall_at("SELECT");
        stampede(&forebay, || relay.wait_for_stall(), || relay.release());
    }

    fn a_key_written_during_the_scan_is_not_absent(db: Db) {
        let (relay, config) = behind_relay(&db, "bloom = true");
        relay.stall_at(db.pick(["", "\"id\"::text FROM \"public\".\"t\" AS q", "q.`id` FROM"]));
        let forebay = Forebay::serve(&db, &config);
        let mut client = forebay.client();
        relay.wait_for_stall();
        client.expect("SET t:2 two => OK \n GET t:3 => nil");
        assert_eq!(client.stat("bloom_rejects"), 0);
        relay.release();
        eventually("the filter is built", || client.stat("bloom_filters") == 1);
        client.expect("SET t:4 four => OK \n MGET t:1 t:2 t:4 => [one, two, four]");
    }
}

pub const ROUTE: &str = "[[route]]\nkey = 't:{id}'\ntable = 't'\ncolumns = ['name']\nwrites = 'through'\ninserts = true\n";

pub fn table(db: &Db, rows: usize) {
    db.run("CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(2000))");
    if rows > 0 {
        db.fill("t", rows);
    }
}

/// The first reader hangs up while the query is held.
fn stampede(forebay: &Forebay, wait_for_query: impl Fn(), release: impl FnOnce()) {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let (mut first, mut observer) = (forebay.client(), forebay.client());
    first.send("GET t:1");
    wait_for_query();
    let mut others: Vec<_> = (1..1000).map(|_| forebay.client()).collect();
    others.iter_mut().for_each(|client| client.send("GET t:1"));
    eventually("all have joined", || observer.stat("coalesced") == 999);
    socket2::SockRef::from(first.0.get_ref()).set_linger(Some(std::time::Duration::ZERO)).unwrap();
    drop(first);
    eventually("the first has gone", || observer.stat("connected_clients") == 1000);
    release();
    others.iter_mut().for_each(|client| assert_eq!(client.reply().to_string(), "one"));
    assert_eq!(observer.stat("db_reads"), 1);
}

#[test]
fn a_thousand_readers_of_a_cold_key_make_one_query_on_sqlite() {
    let db = Db::sqlite();
    db.run("PRAGMA journal_mode = DELETE; CREATE TABLE t (id INT PRIMARY KEY, name TEXT); INSERT INTO t VALUES (1, 'one')");
    let (forebay, mut lock) = (Forebay::serve(&db, ROUTE), db.connect());
    lock.run("BEGIN EXCLUSIVE");
    let is_asked = || eventually("the key is asked for", || forebay.client().stat("db_loads") == 1);
    stampede(&forebay, is_asked, || _ = lock.run("COMMIT"));
}

fn misses_and_writes_travel_in_batches(db: Db) {
    table(&db, 2000);
    db.run(
        "CREATE UNIQUE INDEX names ON t (id, name(20))"
            .replace(db.pick(["(20)", "(20)", "-"]), "")
            .as_str(),
    );
    let forebay = Forebay::serve(
        &db,
        &format!(
            r#"{ROUTE}
        [[route]]
        key = "q:{{id}}"
        read = "SELECT name FROM t WHERE id = :id"
        [[route]]
        key = "pair:{{id}}:{{name}}"
        table = "t"
        columns = ["name"]
    "#
        ),
    );
    let mut client = forebay.client();
    for key in ["t:ID", "q:ID", "pair:ID:nID"] {
        let before = client.stat("db_reads");
        let values = client
            .pipeline((1..=2000).map(|id| format!("GET {}", key.replace("ID", &id.to_string()))));
        assert!((1..).zip(values).all(|(id, value)| value == format!("n{id}")), "{key}");
        let statements = client.stat("db_reads") - before;
        assert!(statements < 400, "{key}: {statements}");
    }
    let replies = client.pipeline((1000..3000).map(|id| format!("SET t:{id} new")));
    assert!(replies.iter().all(|reply| reply == "OK"));
    assert!(client.stat("db_commits") < 100);
    assert_eq!(db.run("SELECT count(*) FROM t WHERE name = 'new'"), "2000");
}

fn an_oversized_value_is_an_error_and_its_batch_goes_on(db: Db) {
    table(&db, 3);
    db.run(&format!("UPDATE t SET name = '{}' WHERE id = 2", "x".repeat(1500)));
    let forebay = Forebay::serve(&db, &format!("[limits]\nrequest = '1KiB'\n{ROUTE}"));
    forebay.client().expect_pipelined(
        "GET t:1 => n1 \n GET t:2 => !DBERR over `limits.request` \n GET t:3 => n3",
    );
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_key_that_fails_its_query_fails_alone() {
    let db = Db::postgres();
    let forebay = Forebay::serve(&db, "[[route]]\nkey = 'd:{n}'\nread = 'SELECT 12 / :n'");
    forebay.client().expect("GET d:1 => 12");
    forebay
        .client()
        .expect_pipelined("GET d:2 => 6 \n GET d:0 => !DBERR \n GET d:3 => 4 \n GET d:4 => 3");
}

#[test]
fn the_tier_stays_within_its_memory_and_reclaims_what_expires() {
    let db = Db::sqlite();
    table(&db, 20_000);
    let forebay = Forebay::serve(&db, &format!("[cache]\nmemory = '256KiB'\n{ROUTE}ttl = '2s'"));
    let mut client = forebay.client();
    client.pipeline((1..=20_000).map(|id| format!("GET t:{id}")));
    assert!(client.stat("local_entries") < 1000);
    eventually("expired entries are swept", || {
        client.stat("local_entries") + client.stat("local_bytes") == 0
    });
}
