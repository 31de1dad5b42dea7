//! Each kind of change, on each database.

use super::{EMAIL_ROUTE, Fed, NAME_ROUTE, USERS};
use crate::support::{Db, Engine, eventually, subcommand};

on_each_feed!(
    rows_evict_their_own_keys_and_no_others,
    an_insert_passes_a_remembered_null_and_a_bloom_filter,
    lists_views_and_cascades_follow_their_tables,
    a_change_of_schema_leaves_nothing_stale,
    keys_of_every_type_are_recognised,
    a_million_rows_in_one_transaction_take_bounded_memory,
    every_read_after_sync_is_fresh,
    a_change_shows_by_itself,
    the_echo_of_a_write_evicts_no_other_key,
    what_a_trigger_writes_arrives,
);

fn rows_evict_their_own_keys_and_no_others(db: Db) {
    let mut fed = Fed::users(db);
    let others = "\n GET name:3 => Cy \n GET by:c => Cy";
    for (sql, script) in [
        (
            "UPDATE users SET name = 'Eve' WHERE id = 1",
            "GET name:001 => Ada -> Eve \n GET by:a => Ada -> Eve",
        ),
        (
            "UPDATE users SET id = 9 WHERE id = 1",
            "GET name:1 => Eve -> nil \n GET name:9 => nil -> Eve",
        ),
        (
            "UPDATE users SET email = 'z' WHERE id = 2",
            "GET by:b => Bob -> nil \n GET by:z => nil -> Bob",
        ),
        ("DELETE FROM users WHERE id = 2", "GET name:2 => Bob -> nil \n GET by:z => Bob -> nil"),
    ] {
        fed.change(sql, &format!("{script}{others}"));
    }
    fed.change("BEGIN; UPDATE users SET name = 'x'; ROLLBACK", others);
    let empty = fed.db.pick(["DELETE FROM users", "TRUNCATE users", "TRUNCATE users"]);
    fed.change(empty, "GET name:3 => Cy -> nil \n GET by:c => Cy -> nil");
}

fn an_insert_passes_a_remembered_null_and_a_bloom_filter(db: Db) {
    let mut fed = Fed::new(db, USERS, &format!("{NAME_ROUTE}bloom = true\n{EMAIL_ROUTE}"));
    eventually("the filter is built", || fed.client.stat("bloom_filters") == 1);
    fed.change(
        "INSERT INTO users VALUES (4, 'd', 'Di')",
        "GET name:4 => nil -> Di \n GET by:d => nil -> Di \n GET name:1 => Ada",
    );
    assert!(fed.client.stat("bloom_rejects") > 0 && fed.client.stat("null_hits") > 0);
    assert_eq!(fed.client.stat("bloom_filters"), 1, "it has learnt the key");
}

fn lists_views_and_cascades_follow_their_tables(db: Db) {
    let schema = format!(
        "{USERS}; CREATE TABLE orders (id INT PRIMARY KEY, user_id INT,
            FOREIGN KEY (user_id) REFERENCES users (id) ON DELETE CASCADE ON UPDATE CASCADE);
        CREATE TABLE notes (id INT PRIMARY KEY, order_id INT,
            FOREIGN KEY (order_id) REFERENCES orders (id) ON DELETE SET NULL);
        CREATE VIEW spending AS SELECT user_id, count(*) AS n FROM orders GROUP BY user_id;
        INSERT INTO orders VALUES (10, 1), (20, 2), (30, 3); INSERT INTO notes VALUES (100, 10)"
    );
    // No route reads `users`, where the cascades start.
    let routes = "
        [[route]]
        key = 'orders:{id}'
        read = 'SELECT id FROM orders WHERE user_id = :id ORDER BY id'
        format = 'rows'
        depends = { orders = 'orders:{user_id}' }
        [[route]]
        key = 'spent:{user_id}'
        table = 'spending'
        columns = ['n']
        [[route]]
        key = 'note:{id}'
        table = 'notes'
        columns = ['order_id']
    ";
    let mut fed = Fed::new(db, &schema, routes);
    fed.change(
        "UPDATE orders SET user_id = 1 WHERE id = 20",
        r#"GET orders:1 => [{"id":10}] -> [{"id":10},{"id":20}]
        GET orders:2 => [{"id":20}] -> []
        GET spent:1 => 1 -> 2
        GET orders:3 => [{"id":30}]
        GET note:100 => 10"#,
    );
    fed.change("UPDATE users SET name = 'Eve'", "GET spent:1 => 2 \n GET note:100 => 10");
    fed.change("UPDATE users SET id = 4 WHERE id = 3", r#"GET orders:4 => [] -> [{"id":30}]"#);
    fed.change(
        "DELETE FROM users WHERE id = 1",
        "GET spent:1 => 2 -> nil \n GET note:100 => 10 -> nil",
    );

    fed.change(
        "DROP VIEW spending; CREATE VIEW spending AS SELECT 4 AS user_id, count(*) AS n FROM notes WHERE id > 100",
        "GET spent:4 => 1 -> 0",
    );
    fed.change("INSERT INTO notes VALUES (101, NULL)", "GET spent:4 => 0 -> 1");
}

fn a_change_of_schema_leaves_nothing_stale(db: Db) {
    let mut fed = Fed::users(db);
    let first = fed.db.pick(["", "", " FIRST"]);
    fed.change(
        &format!(
            "UPDATE users SET name = 'Eve' WHERE id = 1; ALTER TABLE users ADD COLUMN extra INT DEFAULT 3{first};
            UPDATE users SET name = 'Fay' WHERE id = 2"
        ),
        "GET name:1 => Ada -> Eve \n GET name:2 => Bob -> Fay",
    );
    fed.change(
        "UPDATE users SET name = 'Gus' WHERE id = 2",
        "GET by:b => Fay -> Gus \n GET name:3 => Cy",
    );

    let swap = "ALTER TABLE users RENAME TO old; ALTER TABLE fresh RENAME TO users";
    fed.change(
        &format!(
            "CREATE TABLE fresh (name VARCHAR(20), email VARCHAR(20) UNIQUE, id INT PRIMARY KEY);
            INSERT INTO fresh VALUES ('Hal', 'a', 1), ('Ida', 'i', 5); {}",
            fed.db.pick([swap, swap, "RENAME TABLE users TO old, fresh TO users"])
        ),
        "GET name:1 => Eve -> Hal \n GET name:2 => Gus -> nil \n GET name:5 => nil -> Ida",
    );
    // With no SYNC, and on PostgreSQL and SQLite with nothing set up for the new table.
    fed.client.warm("GET name:1 => Hal");
    fed.db.run("UPDATE users SET name = 'Jo' WHERE id = 1");
    eventually("the new table is followed", || fed.client.call("GET name:1") == "Jo");
    subcommand("setup --apply", &fed.db, &format!("{NAME_ROUTE}{EMAIL_ROUTE}")).unwrap();
    fed.client.expect("FOREBAY.SYNC => OK");
    fed.forebay.wait_for_feed("streaming");
    fed.change(
        "UPDATE users SET name = 'Kay' WHERE id = 1",
        "GET name:1 => Jo -> Kay \n GET name:5 => Ida",
    );
}

/// As SQL, and as a key spells it.
type Spelled = (&'static str, &'static str);

/// The type on SQLite, PostgreSQL and MariaDB, and two values.
#[rustfmt::skip]
const KEYS: &[([&str; 3], [Spelled; 2])] = &[
    (["", "", "TINYINT"], [("-128", "-128"), ("127", "127")]),
    (["SMALLINT"; 3], [("-2", "-2"), ("2", "2")]),
    (["", "", "MEDIUMINT"], [("-8388608", "-8388608"), ("1", "1")]),
    (["", "", "MEDIUMINT UNSIGNED"], [("16777215", "16777215"), ("1", "1")]),
    (["", "", "INT UNSIGNED"], [("4294967295", "4294967295"), ("1", "1")]),
    (["BIGINT"; 3], [("-9223372036854775807", "-9223372036854775807"), ("1", "1")]),
    (["", "NUMERIC(20)", "BIGINT UNSIGNED"], [("18446744073709551615", "18446744073709551615"), ("1", "1")]),
    (["DECIMAL(12,3)"; 3], [("-1234567.5", "-1234567.50"), ("0.25", "0.25")]),
    (["", "", "BIT(12)"], [("2049", "2049"), ("1", "1")]),
    (["", "", "YEAR"], [("2024", "2024"), ("1999", "1999")]),
    (["BOOLEAN", "BOOLEAN", ""], [("true", "true"), ("false", "false")]),
    (["DATE"; 3], [("'2024-02-29'", "2024-02-29"), ("'1969-01-01'", "1969-01-01")]),
    (["TIME", "TIME", "TIME(3)"], [("'23:59:10.25'", "23:59:10.25"), ("'00:00:01'", "00:00:01")]),
    (["", "", "TIME(1)"], [("'-00:00:00.1'", "-00:00:00.1"), ("'00:00:01'", "00:00:01")]),
    (["", "", "TIME(6)"], [("'-838:01:02.000003'", "-838:01:02.000003"), ("'00:00:01'", "00:00:01")]),
    (["", "TIMESTAMP", "DATETIME(6)"], [("'2024-02-29 23:59:10.000123'", "2024-02-29T23:59:10.000123"), ("'1960-01-01'", "1960-01-01T00:00:00")]),
    (["DATETIME", "", ""], [("'2024-02-29T23:59:10'", "2024-02-29T23:59:10"), ("'1960-01-01T00:00:00'", "1960-01-01T00:00:00")]),
    (["", "TIMESTAMPTZ", "TIMESTAMP(3) NULL"], [("'2024-02-29 21:00:00.5'", "2024-02-29T23:00:00.5+02:00"), ("'2001-01-01'", "2001-01-01T00:00:00Z")]),
    (["UUID"; 3], [("'a0eebc99-9c0b-11f8-bb6d-6bb9bd380a00'", "a0eebc99-9c0b-11f8-bb6d-6bb9bd380a00"), ("'00000000-9c0b-4ef8-bb6d-6bb9bd380a11'", "00000000-9c0b-4ef8-bb6d-6bb9bd380a11")]),
    (["", "mood", "ENUM('sad', 'ok')"], [("'ok'", "ok"), ("'sad'", "sad")]),
    (["", "CHAR(5)", "CHAR(200)"], [("'ab'", "ab"), ("'c'", "c")]),
    (["TEXT", "TEXT", "VARCHAR(99) COLLATE utf8mb4_bin"], [("'é😀'", "é😀"), ("'e'", "e")]),
    (["", "", "VARCHAR(9) CHARACTER SET latin1"], [("'Ab'", "aB"), ("'e'", "e")]),
    (["BLOB", "BYTEA", "VARBINARY(4)"], [("CAST('ab' AS $BYTES)", "ab"), ("CAST('c' AS $BYTES)", "c")]),
    (["", "", "BINARY(3)"], [("'ab'", "ab\0"), ("'cde'", "cde")]),
];

fn keys_of_every_type_are_recognised(db: Db) {
    let keys: Vec<_> = KEYS.iter().filter(|it| !db.pick_type(it.0).is_empty()).collect();
    let list = |item: &dyn Fn(usize) -> String, gap| {
        (0..keys.len()).map(item).collect::<Vec<_>>().join(gap)
    };
    let row = |which: usize| {
        list(
            &|at| keys[at].1[which].0.replace("$BYTES", db.pick(["BLOB", "BYTEA", "BINARY"])),
            ", ",
        )
    };
    // Ahead of the keys stand columns that the feed only has to get past.
    let schema = format!(
        "{}CREATE TABLE t (id INT PRIMARY KEY, j JSON, f DOUBLE PRECISION, x TEXT, name VARCHAR(9), {});
        INSERT INTO t VALUES (1, '[1]', 1.5, NULL, 'one', {}), (2, NULL, NULL, 'x', 'two', {})",
        db.pick(["", "CREATE TYPE mood AS ENUM ('sad', 'ok');", ""]),
        list(&|at| format!("c{at} {} UNIQUE", db.pick(keys[at].0)), ", "),
        row(0),
        row(1)
    );
    let routes = list(
        &|at| format!("[[route]]\nkey = 'k{at}:{{*c{at}}}'\ntable = 't'\ncolumns = ['name']"),
        "\n",
    );
    let reads = |which: usize, reply: &str| {
        list(&|at| format!("GET k{at}:{} => {reply}\n", keys[at].1[which].1), "")
    };
    let others = reads(1, "two");
    let mut fed = Fed::new(db, &schema, &routes);
    fed.change("UPDATE t SET name = 'new' WHERE id = 1", &(reads(0, "one -> new") + &others));
    fed.change("DELETE FROM t WHERE id = 1", &(reads(0, "new -> nil") + &others));
}

fn a_million_rows_in_one_transaction_take_bounded_memory(db: Db) {
    let schema = "CREATE TABLE users (id INT PRIMARY KEY, name VARCHAR(20)); INSERT INTO users VALUES (0, 'Ada')";
    let mut fed = Fed::new(db, schema, NAME_ROUTE);
    fed.client.warm("GET name:0 => Ada \n GET name:1 => nil \n GET name:999999 => nil");
    let before = fed.forebay.peak_memory_bytes();
    fed.db.fill("users", 999_999);
    // In steps, so that only a feed that stands still runs out of time.
    for rows in (0..1_000_000).step_by(100_000).filter(|_| fed.db.engine != Engine::Sqlite) {
        eventually("the feed gets on", || fed.client.stat("changed_rows") >= rows);
    }
    eventually("the feed has caught up", || fed.client.call("FOREBAY.SYNC") == "OK");
    fed.client.expect("GET name:1 => n1 \n GET name:999999 => n999999");
    // Holding every key would take over 100 MiB.
    assert!(fed.forebay.peak_memory_bytes() - before < 48 << 20);
    // SQLite's triggers keep only the latest rows.
    if fed.db.engine != Engine::Sqlite {
        assert_eq!(fed.client.loads_of("GET name:0 => Ada"), 0);
    }
}

/// 10,000 in all, from clients whose SYNCs overlap.
fn every_read_after_sync_is_fresh(db: Db) {
    let mut fed = Fed::users(db);
    fed.db.run("INSERT INTO users (id) VALUES (4), (5), (6), (7), (8)");
    let (db, forebay) = (&fed.db, &fed.forebay);
    let write_and_read = |id| {
        let (mut sql, mut client) = (db.connect(), forebay.client());
        sql.run(db.pick(["PRAGMA synchronous = OFF", "SELECT 1", "SELECT 1"]));
        for round in 0..1250 {
            // Such a commit is visible before it is flushed, and PostgreSQL sends only what is flushed.
            let is_lazy = db.engine == Engine::Postgres && round % 50 == 0;
            let lazy = if is_lazy { "SET LOCAL synchronous_commit = off; " } else { "" };
            sql.run(&format!("{lazy}UPDATE users SET name = 'v{round}' WHERE id = {id}"));
            client.expect_pipelined(&format!("FOREBAY.SYNC => OK \n GET name:{id} => v{round}"));
        }
    };
    std::thread::scope(|scope| (1..=8).for_each(|id| _ = scope.spawn(move || write_and_read(id))));
    fed.client.warm("GET name:1 => v1249");
}

fn a_change_shows_by_itself(db: Db) {
    let mut fed = Fed::users(db);
    fed.client.warm("GET name:1 => Ada");
    fed.db.run("UPDATE users SET name = 'Eve' WHERE id = 1");
    eventually("it shows", || fed.client.call("GET name:1") == "Eve");
    assert_eq!((fed.client.stat("changed_rows"), fed.client.stat("change_gaps")), (1, 1));
}

fn the_echo_of_a_write_evicts_no_other_key(db: Db) {
    let mut fed = Fed::users(db);
    let others = "GET name:2 => Bob \n GET by:b => Bob";
    fed.client.warm(others);
    fed.client.expect("GET by:a => Ada \n SET name:1 Eve => OK \n GET by:a => Eve \n FOREBAY.SYNC => OK \n GET by:a => Eve");
    assert_eq!(fed.client.loads_of(others), 0);
}

fn what_a_trigger_writes_arrives(db: Db) {
    let copy = "UPDATE copies SET name = NEW.name WHERE id = NEW.id";
    let trigger = "CREATE TRIGGER copy AFTER UPDATE ON users FOR EACH ROW";
    let trigger = match db.engine {
        Engine::Postgres => format!(
            "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {copy}; RETURN NULL; END $$;
            {trigger} EXECUTE FUNCTION f()"
        ),
        _ => format!("{trigger} BEGIN {copy}; END"),
    };
    let schema = format!(
        "{USERS}; CREATE TABLE copies (id INT PRIMARY KEY, name TEXT); INSERT INTO copies VALUES (1, 'Ada')"
    );
    let route = "[[route]]\nkey = 'copy:{id}'\ntable = 'copies'\ncolumns = ['name']";
    let mut fed = Fed::new(db, &schema, &format!("{NAME_ROUTE}{route}"));
    // It comes after the start, when Forebay's own writes were still known to fire none.
    fed.change(&trigger, "GET copy:1 => Ada -> Ada");
    fed.client.warm("GET copy:1 => Ada");
    fed.client.expect("SET name:1 Eve => OK \n FOREBAY.SYNC => OK \n GET copy:1 => Eve");
}
