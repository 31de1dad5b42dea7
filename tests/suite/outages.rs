//! The database stops, stalls, or loses a reply.

use crate::support::{Db, Forebay, Relay, Sql, eventually};

on_each_server!(
    a_demoted_server_is_left_for_new_connections,
    the_server_ends_a_transaction_that_a_proxy_has_lost,
    a_stopped_database_gives_errors_and_is_used_again_when_it_is_back,
    a_frozen_database_gives_errors_and_no_late_write,
    a_commit_of_unknown_outcome_leaves_no_stale_entry,
    a_locked_row_fails_no_other_write,
    a_statement_that_times_out_is_stopped_on_the_server,
);

const ROUTE: &str =
    "[[route]]\nkey = 't:{id}'\ntable = 't'\ncolumns = ['name']\nwrites = 'through'";

fn serve(db: &Db, url: &str, timeout: &str) -> Forebay {
    db.run("CREATE TABLE t (id INT PRIMARY KEY, name TEXT)");
    db.fill("t", 9);
    Forebay::serve(db, &format!("[database]\nurl = '{url}'\ntimeout = '{timeout}'\n{ROUTE}"))
}

fn a_stopped_database_gives_errors_and_is_used_again_when_it_is_back(db: Db) {
    let mut db = db.on_its_own_server();
    let forebay = serve(&db, &db.url, "30s");
    let mut client = forebay.client();
    client.expect("SET t:3 three => OK");

    // The connections die while they are idle, and no client is to notice.
    db.stop();
    db.start();
    eventually("the database is back", || Sql::open(&db.url).is_ok());
    client.expect("SET t:1 one => OK \n GET t:1 => one");

    db.stop();
    client.expect(
        "
        GET t:2 => !DBERR cannot be reached
        SET t:1 lost => !DBERR cannot be reached
        GET t:1 => one
        INCR plain => 1
    ",
    );
    db.start();
    insist(&forebay, "GET t:2", "n2");
    client.expect("SET t:1 again => OK \n GET t:1 => again");
}

/// With a short `timeout`, a busy machine may fail a command that the test needs to succeed.
fn insist(forebay: &Forebay, command: &str, reply: &str) {
    eventually(command, || forebay.client().call(command) == reply);
}

fn a_frozen_database_gives_errors_and_no_late_write(db: Db) {
    let relay = Relay::to(&db.url);
    let forebay = serve(&db, &relay.url, "500ms");
    insist(&forebay, "GET t:1", "n1");
    relay.stall_at("");
    forebay.client().expect(
        "
        GET t:2 => !DBERR within `timeout`
        SET t:1 late => !DBERR
        GET t:1 => n1
    ",
    );
    relay.release();
    insist(&forebay, "SET t:2 two", "OK");
    assert_eq!(db.run("SELECT name FROM t WHERE id < 3 ORDER BY id"), "n1;two");
}

fn a_commit_of_unknown_outcome_leaves_no_stale_entry(db: Db) {
    let relay = Relay::to(&db.url);
    let forebay = serve(&db, &relay.url, "2s");
    let mut client = forebay.client();
    insist(&forebay, "GET t:1", "n1");
    relay.stall_at("COMMIT");
    eventually("COMMIT is held", || {
        client.call("SET t:1 new").contains("outcome of this write is unknown")
    });
    insist(&forebay, "GET t:1", "n1");
    relay.release();
    eventually("the transaction has ended", || client.stat("open_fences") == 0);
    // MariaDB's connection was killed meanwhile; PostgreSQL's commit has most likely landed.
    assert_eq!(client.call("GET t:1"), db.run("SELECT name FROM t WHERE id = 1"));
    let hits = client.stat("local_hits");
    client.call("GET t:1");
    assert_eq!(client.stat("local_hits"), hits + 1, "the key is cached again");
}

fn a_locked_row_fails_no_other_write(db: Db) {
    let forebay = serve(&db, &db.url, "50s");
    let mut other_program = db.connect();
    other_program.run("BEGIN; UPDATE t SET name = '10' WHERE id = 1");
    let mut clients: Vec<_> = (1..=9).map(|_| forebay.client()).collect();
    clients[0].send("INCR t:1");
    (2..).zip(&mut clients[1..]).for_each(|(id, client)| client.send(&format!("SET t:{id} free")));
    clients[1..].iter_mut().for_each(|client| assert_eq!(client.reply().to_string(), "OK"));
    other_program.run("COMMIT");
    assert_eq!(clients[0].reply().to_string(), "11");
}

#[test]
fn a_locked_sqlite_file_gives_errors_and_recovers() {
    let db = Db::sqlite();
    db.run("PRAGMA journal_mode = DELETE");
    let (forebay, mut other_program) = (serve(&db, &db.url, "300ms"), db.connect());
    insist(&forebay, "GET t:1", "n1");
    other_program.run("BEGIN EXCLUSIVE");
    forebay.client().expect("GET t:2 => !DBERR \n SET t:1 late => !DBERR \n GET t:1 => n1");
    other_program.run("COMMIT");
    insist(&forebay, "SET t:2 two", "OK");
    assert_eq!(db.run("SELECT name FROM t WHERE id < 3 ORDER BY id"), "n1;two");
}

fn a_statement_that_times_out_is_stopped_on_the_server(db: Db) {
    let (forebay, mut other_program) = (serve(&db, &db.url, "500ms"), db.connect());
    insist(&forebay, "GET t:1", "n1");
    other_program.run(db.pick(["", "BEGIN; LOCK TABLE t", "LOCK TABLES t WRITE"]));
    forebay.client().expect("GET t:2 => !DBERR within `timeout`");
    let waiting = db.pick([
        "",
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
        "SELECT count(*) FROM information_schema.processlist WHERE db = DATABASE() AND state LIKE 'Waiting%'",
    ]);
    eventually("nothing waits for the lock", || db.run(waiting) == "0");
}

fn a_demoted_server_is_left_for_new_connections(db: Db) {
    let db = db.on_its_own_server();
    db.run(
        "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(20)); INSERT INTO t VALUES (1, 'old')",
    );
    let mut admin = db.connect();
    let name = db.url.rsplit('/').next().unwrap();
    let set = |to| {
        db.pick([
            "",
            "ALTER DATABASE $DB SET default_transaction_read_only",
            "SET GLOBAL tx_read_only",
        ])
        .replace("$DB", name)
            + " = "
            + to
    };
    let forebay = Forebay::serve(&db, ROUTE);
    // A session keeps the setting that it began with.
    admin.run(&set("on"));
    let mut client = forebay.client();
    client.expect("GET t:1 => old \n SET t:1 new => !DBERR read-only");
    admin.run(&set("off"));
    client.expect("SET t:1 new => OK");
}

fn the_server_ends_a_transaction_that_a_proxy_has_lost(db: Db) {
    db.run(
        "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(20)); INSERT INTO t VALUES (1, 'old')",
    );
    let relay = Relay::to(&db.url);
    let mut forebay = Forebay::serve(&db, &format!("[database]\nurl = '{}'\n{ROUTE}", relay.url));
    relay.stall_at("COMMIT");
    let mut client = forebay.client();
    client.send("SET t:1 lost");
    relay.wait_for_stall();
    forebay.process.kill();
    eventually("the row is free", || {
        db.connect().try_run("SELECT name FROM t FOR UPDATE NOWAIT").is_ok_and(|name| name == "old")
    });
}
