//! The many forms of a binlog.

use super::{EMAIL_ROUTE, FOLLOWING, Fed, NAME_ROUTE, USERS};
use crate::support::{Db, Forebay};

macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        on_server!(mariadb: $($test),*);
        on_server!(on_mysql: $($test),*);
    };
}

on_both!(
    statements_evict_the_tables_that_they_may_change,
    minimal_images_evict_keys_where_they_can,
    partitions_are_followed,
    compression_rotation_xa_and_a_server_that_logs_statements,
);

fn statements_evict_the_tables_that_they_may_change(db: Db) {
    let schema = format!(
        "{USERS}; CREATE TABLE other (id INT PRIMARY KEY); CREATE TABLE wired (id INT PRIMARY KEY);
        CREATE TRIGGER t AFTER INSERT ON wired FOR EACH ROW UPDATE users SET name = 'Wu' WHERE id = NEW.id"
    );
    let mut fed = Fed::new(db, &schema, NAME_ROUTE);
    for (sql, script) in [
        (
            "/* a\n comment */ update `users` SET name = 'Eve' WHERE id = 1",
            "GET name:1 => Ada -> Eve",
        ),
        ("INSERT INTO other VALUES (1)", "GET name:1 => Eve"),
        ("INSERT INTO wired VALUES (2)", "GET name:2 => Bob -> Wu"),
        ("CREATE VIEW later AS SELECT * FROM users", "GET name:1 => Eve -> Eve"),
        ("DELETE FROM later WHERE id = 3", "GET name:3 => Cy -> nil"),
        ("/*!40000 TRUNCATE users */", "GET name:1 => Eve -> nil"),
    ] {
        fed.change(&format!("SET binlog_format = STATEMENT; {sql}"), script);
    }
    if !fed.db.is_mysql() {
        let analyze =
            "SET binlog_format = STATEMENT; ANALYZE INSERT INTO users SELECT 7, 'g', 'Gil'";
        fed.change(analyze, "GET name:7 => nil -> Gil");
    }
    let schema = fed.db.run("SELECT DATABASE()");
    fed.change(
        &format!("SET binlog_format = STATEMENT; USE mysql; INSERT INTO {schema}.users VALUES (1, 'a', 'Al')"),
        "GET name:1 => nil -> Al",
    );
}

fn minimal_images_evict_keys_where_they_can(db: Db) {
    let mut fed = Fed::users(db);
    for (sql, script) in [
        (
            "UPDATE users SET name = 'Eve' WHERE id = 1",
            "GET name:1 => Ada -> Eve \n GET by:a => Ada -> Eve",
        ),
        (
            "UPDATE users SET email = 'z' WHERE id = 1",
            "GET by:a => Eve -> nil \n GET by:z => nil -> Eve",
        ),
        (
            "UPDATE users SET id = 9 WHERE id = 1",
            "GET name:1 => Eve -> nil \n GET name:9 => nil -> Eve",
        ),
        ("DELETE FROM users WHERE id = 2", "GET name:2 => Bob -> nil \n GET by:b => Bob -> nil"),
        ("INSERT INTO users (id, name) VALUES (5, 'Di')", "GET name:5 => nil -> Di"),
    ] {
        fed.change(
            &format!("SET binlog_row_image = MINIMAL; {sql}"),
            &format!("{script} \n GET name:3 => Cy"),
        );
    }
}

fn partitions_are_followed(db: Db) {
    let schema = "
        CREATE TABLE users (id INT PRIMARY KEY, name VARCHAR(20)) PARTITION BY RANGE (id)
            (PARTITION low VALUES LESS THAN (10), PARTITION high VALUES LESS THAN (20));
        INSERT INTO users VALUES (1, 'Ada'), (2, 'Bob')";
    let mut fed = Fed::new(db, schema, NAME_ROUTE);
    fed.change(
        "UPDATE users SET id = 11 WHERE id = 1",
        "GET name:1 => Ada -> nil \n GET name:11 => nil -> Ada \n GET name:2 => Bob",
    );
    fed.change("ALTER TABLE users DROP PARTITION high", "GET name:11 => Ada -> nil");
}

/// These reach every reader of a server, so they share one of their own.
fn compression_rotation_xa_and_a_server_that_logs_statements(db: Db) {
    let is_mysql = db.kind == "mysql";
    let options = if is_mysql {
        "--binlog-transaction-compression"
    } else {
        "--log-bin-compress --log-bin-compress-min-len=10"
    };
    let schema = format!("{USERS}; ALTER TABLE users ADD COLUMN j JSON");
    let mut fed =
        Fed::new(db.on_a_server_with(options), &schema, &format!("{NAME_ROUTE}{EMAIL_ROUTE}"));
    let bulk = "JSON_OBJECT('a', REPEAT('a', 9000), 'b', 1)";
    let partial = if is_mysql { "SET binlog_row_value_options = PARTIAL_JSON;" } else { "" };
    for (sql, script) in [
        (
            &*format!("UPDATE users SET name = 'Eve', j = {bulk} WHERE id = 1"),
            "GET by:a => Ada -> Eve",
        ),
        (
            &format!(
                "{partial} UPDATE users SET name = 'Fay', j = JSON_SET(j, '$.b', 2) WHERE id = 1"
            ),
            "GET by:a => Eve -> Fay",
        ),
        (
            &format!("FLUSH BINARY LOGS; INSERT INTO users VALUES (4, 'd', 'Di', {bulk})"),
            "GET name:4 => nil -> Di",
        ),
        (
            "FLUSH BINARY LOGS; FLUSH BINARY LOGS; DELETE FROM users WHERE id = 4",
            "GET name:4 => Di -> nil",
        ),
    ] {
        fed.change(sql, &format!("{script} \n GET name:3 => Cy \n GET by:c => Cy"));
    }
    let file = fed
        .db
        .run("SHOW BINARY LOGS")
        .rsplit(';')
        .next()
        .unwrap()
        .split(',')
        .next()
        .unwrap()
        .to_owned();
    let events = fed.db.run(&format!("SHOW BINLOG EVENTS IN '{file}'"));
    assert!(
        events.contains(if is_mysql { "Transaction_payload" } else { "_compressed" }),
        "{events}"
    );
    fed.change(
        "SET binlog_format = STATEMENT; UPDATE users SET name = 'Gus' WHERE id = 1",
        "GET name:1 => Fay -> Gus",
    );

    let mut other_program = fed.db.connect();
    other_program.run(
        "XA START 'x'; UPDATE users SET name = 'Hal' WHERE id = 1; XA END 'x'; XA PREPARE 'x'",
    );
    fed.client.expect("FOREBAY.SYNC => OK");
    fed.client.warm("GET name:1 => Gus");
    other_program.run("XA COMMIT 'x'");
    fed.client.expect("FOREBAY.SYNC => OK \n GET name:1 => Hal");
    assert_eq!(fed.client.stat("change_gaps"), 1);

    for setting in ["binlog_row_image = MINIMAL", "binlog_format = STATEMENT"] {
        fed.db.run(&format!("SET GLOBAL {setting}"));
        let forebay = Forebay::serve(&fed.db, &format!("{FOLLOWING}{NAME_ROUTE}{EMAIL_ROUTE}"));
        forebay.wait_for_feed("streaming");
        let mut client = forebay.client();
        client.warm("GET by:b => Bob");
        client.expect(&format!("SET name:1 {} => OK \n FOREBAY.SYNC => OK", setting.len()));
        assert_eq!(
            client.loads_of("GET by:b => Bob"),
            0,
            "the echo evicted a route under {setting}"
        );
    }
}
