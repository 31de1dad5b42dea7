//! SQLite with nothing set up, and the triggers of `forebay setup`.

use super::{EMAIL_ROUTE, FOLLOWING, Fed, NAME_ROUTE, USERS};
use crate::support::{Db, Forebay, eventually, subcommand};

#[test]
fn with_no_setup_any_other_commit_evicts_everything() {
    for journal in ["WAL", "DELETE"] {
        let db = Db::sqlite();
        db.run(&format!("PRAGMA journal_mode = {journal}; {USERS}"));
        let mut fed = Fed::around(Forebay::serve(&db, &format!("{FOLLOWING}{NAME_ROUTE}")), db);
        fed.change("UPDATE users SET name = 'Eve' WHERE id = 1", "GET name:1 => Ada -> Eve");
        assert_eq!(
            fed.db.run("SELECT count(*) FROM sqlite_schema WHERE name LIKE 'forebay%'"),
            "0"
        );
        // A write that is slow to prove itself our own does evict everything.
        let mut round = 0;
        eventually("its own write evicts no other key", || {
            round += 1;
            fed.client.warm("GET name:2 => Bob");
            fed.client.expect(&format!("SET name:1 v{round} => OK \n FOREBAY.SYNC => OK"));
            fed.client.loads_of("GET name:2 => Bob") == 0
        });
        assert!(round < 5);
    }
}

#[test]
fn another_programs_commit_is_never_taken_for_our_own() {
    let db = Db::sqlite();
    db.run(USERS);
    let forebay = Forebay::serve(&db, &format!("{FOLLOWING}{NAME_ROUTE}"));
    let (mut writer, mut reader, mut other_program) =
        (forebay.client(), forebay.client(), db.connect());
    for round in 0..300 {
        writer.send(&format!("SET name:2 w{round}"));
        other_program.run(&format!("UPDATE users SET name = 'v{round}' WHERE id = 1"));
        assert_eq!(writer.reply().to_string(), "OK");
        reader.expect(&format!("FOREBAY.SYNC => OK \n GET name:1 => v{round}"));
    }
}

#[test]
fn rows_that_a_replace_deletes_are_evicted() {
    let schema = format!(
        "{USERS}; ALTER TABLE users ADD COLUMN code TEXT; INSERT INTO users VALUES (4, 'd', 'Di', 'x'), (5, 'e', 'Ed', NULL);
        CREATE UNIQUE INDEX codes ON users (code COLLATE NOCASE) WHERE code <> ''"
    );
    let mut fed = Fed::new(Db::sqlite(), &schema, &format!("{NAME_ROUTE}{EMAIL_ROUTE}"));
    for (sql, script) in [
        (
            "REPLACE INTO users VALUES (1, 'b', 'New', NULL)",
            "GET by:a => Ada -> nil \n GET name:2 => Bob -> nil",
        ),
        ("UPDATE OR REPLACE users SET email = 'c' WHERE id = 1", "GET name:3 => Cy -> nil"),
        ("REPLACE INTO users VALUES (9, 'z', 'Zoe', 'X')", "GET name:4 => Di -> nil"),
    ] {
        fed.change(sql, &format!("{script} \n GET name:5 => Ed"));
    }
    fed.db.run("CREATE UNIQUE INDEX names ON users (lower(name))");
    fed.change("REPLACE INTO users VALUES (7, 'g', 'ED', NULL)", "GET name:5 => Ed -> nil");
    subcommand("setup --apply", &fed.db, &format!("{NAME_ROUTE}{EMAIL_ROUTE}")).unwrap();
    fed.change("REPLACE INTO users VALUES (8, 'h', 'ed', NULL)", "GET name:7 => ED -> nil");
}

#[test]
fn the_triggers_table_stays_small_with_no_reader() {
    let db = Db::sqlite();
    db.run("CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT)");
    subcommand("setup --apply", &db, NAME_ROUTE).unwrap();
    db.fill("users", 300_000);
    assert!(db.run("SELECT count(*) FROM forebay_changes").parse::<u32>().unwrap() < 202_000);
    assert_eq!(
        db.run("INSERT INTO users (name) VALUES ('x'); SELECT last_insert_rowid(), changes()"),
        "300001,1"
    );
}

#[test]
fn emptying_the_triggers_table_hides_no_change() {
    let mut fed = Fed::users(Db::sqlite());
    let empty = "DELETE FROM forebay_changes";
    for (before, name, after, script) in [
        ("", "Eve", empty, "GET name:1 => Ada -> Eve"),
        (empty, "Fay", "", "GET name:1 => Eve -> Fay \n GET name:2 => Bob"),
        ("", "Gus", &format!("{empty}; DELETE FROM sqlite_sequence"), "GET name:1 => Fay -> Gus"),
        ("", "Hal", "", "GET name:1 => Gus -> Hal \n GET name:2 => Bob"),
    ] {
        let update = format!("UPDATE users SET name = '{name}' WHERE id = 1");
        fed.change(&format!("BEGIN IMMEDIATE; {before}; {update}; {after}; COMMIT"), script);
    }
}
