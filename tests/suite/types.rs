//! Every common column type, through GET and back through SET.

use crate::support::{Db, Engine, Forebay, Reply};

on_each_database!(
    every_type_reads_as_json_and_is_written_back_whole,
    a_value_that_does_not_fit_is_refused_and_changes_nothing,
    values_and_hash_fields_are_the_columns_own_bytes,
    large_batches_keep_nulls_bytes_and_absent_rows_apart,
);

/// The type on SQLite, PostgreSQL and MariaDB ("" where there is none), a literal, and its JSON.
#[rustfmt::skip]
const TYPES: &[([&str; 3], &str, &str)] = &[
    (["SMALLINT"; 3], "-32768", "-32768"),
    (["MEDIUMINT", "", "MEDIUMINT"], "-8388608", "-8388608"),
    (["BIGINT"; 3], "-9223372036854775807", "-9223372036854775807"),
    (["", "NUMERIC(20)", "BIGINT UNSIGNED"], "18446744073709551615", "18446744073709551615"),
    (["BIGINT UNSIGNED", "", ""], "9223372036854775807", "9223372036854775807"),
    (["", "DECIMAL(38)", "DECIMAL(38)"], "12345678901234567890123456789012345678", "12345678901234567890123456789012345678"),
    (["", "DECIMAL(38,10)", "DECIMAL(38,10)"], "-1234567890123456789012345678.0123456780", "-1234567890123456789012345678.0123456780"),
    (["DECIMAL(38)", "", ""], "1234567890123456789", "1234567890123456789"),
    (["TEXT", "", ""], "'12345678901234567890123456789012345678'", "\"12345678901234567890123456789012345678\""),
    (["DECIMAL(8,2)", "DECIMAL(8,2)", "DECIMAL(8,2) ZEROFILL"], "0.25", "0.25"),
    (["DOUBLE PRECISION"; 3], "0.30000000000000004", "0.30000000000000004"),
    (["DOUBLE PRECISION"; 3], "1.5e300", "1.5e+300"),
    (["REAL", "REAL", "FLOAT"], "0.1", "0.1"),
    (["", "REAL", ""], "'NaN'", "\"NaN\""),
    (["BOOLEAN", "BOOLEAN", ""], "true", "true"),
    (["", "", "TINYINT(1)"], "-7", "-7"),
    (["", "", "TINYINT(1) UNSIGNED"], "200", "200"),
    (["", "", "BIT(12)"], "2049", "2049"),
    (["", "BIT(4)", ""], "B'1010'", "\"1010\""),
    (["", "", "YEAR"], "2024", "2024"),
    (["VARCHAR(9)"; 3], "'é\"😀''; --'", "\"é\\\"😀'; --\""),
    (["TEXT", "TEXT", "TEXT COLLATE utf8mb4_bin"], "'two\nlines'", "\"two\\nlines\""),
    (["CHAR(5)"; 3], "'ab'", "\"ab\""),
    (["TEXT"; 3], "''", "\"\""),
    (["TEXT"; 3], "NULL", "null"),
    (["", "mood", "ENUM('sad', 'it''s ok')"], "'it''s ok'", "\"it's ok\""),
    (["", "", "SET('a', 'b')"], "'a,b'", "\"a,b\""),
    (["", "short", ""], "'abc'", "\"abc\""),
    (["UUID"; 3], "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'", "\"a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11\""),
    (["BLOB", "", "BLOB"], "X'00ff0d0a'", "\"AP8NCg==\""),
    (["", "BYTEA", ""], "'\\x00ff0d0a'", "\"AP8NCg==\""),
    (["", "", "VARBINARY(4)"], "'text'", "\"dGV4dA==\""),
    (["DATE"; 3], "'2024-02-29'", "\"2024-02-29\""),
    (["TIME", "TIME", "TIME(6)"], "'23:59:10.25'", "\"23:59:10.25\""),
    (["", "", "TIME"], "'-838:00:00'", "\"-838:00:00\""),
    (["", "TIMETZ", ""], "'12:00:00+02'", "\"12:00:00+02\""),
    (["DATETIME", "TIMESTAMP", "DATETIME(6)"], "'2024-02-29 23:59:10.000123'", "\"2024-02-29T23:59:10.000123\""),
    (["DATETIME", "TIMESTAMP", "DATETIME"], "'2024-02-29 00:00:00'", "\"2024-02-29T00:00:00\""),
    (["TIMESTAMPTZ", "TIMESTAMPTZ", ""], "'2024-02-29 21:00:00+00:00'", "\"2024-02-29T21:00:00+00:00\""),
    (["", "", "TIMESTAMP NULL"], "'2024-02-29 21:00:00'", "\"2024-02-29T21:00:00+00:00\""),
    (["", "TIMESTAMP", ""], "'infinity'", "\"infinity\""),
    (["", "", "DATE"], "'0000-00-00'", "\"0000-00-00\""),
    (["DATETIME", "", ""], "1700000000", "1700000000"),
    (["", "INTERVAL", ""], "'1 day 02:00:00'", "\"1 day 02:00:00\""),
    (["", "INET", "INET6"], "'::1'", "\"::1\""),
    (["JSON", "JSONB", "JSON"], "'{\"a\": [12345678901234567890, null]}'", "{\"a\": [12345678901234567890, null]}"),
    (["JSON"; 3], "'\"text\"'", "\"text\""),
    (["", "INT[]", ""], "'{{1,2},{3,NULL}}'", "[[1,2],[3,null]]"),
    (["", "TEXT[]", ""], "ARRAY['a,b', '\"😀', 'NULL']", "[\"a,b\",\"\\\"😀\",\"NULL\"]"),
    (["", "NUMERIC[]", ""], "'{0.10000000000000000001}'", "[0.10000000000000000001]"),
    (["", "pair", ""], "ROW(1, 'x')", "{\"n\":1,\"s\":\"x\"}"),
];

fn create_types(db: &Db) {
    if db.engine == Engine::Postgres {
        db.run(
            "CREATE TYPE mood AS ENUM ('sad', 'it''s ok'); CREATE DOMAIN short AS VARCHAR(3);
                CREATE TYPE pair AS (n INT, s TEXT)",
        );
    }
}

fn every_type_reads_as_json_and_is_written_back_whole(db: Db) {
    let types: Vec<_> = TYPES
        .iter()
        .filter(|it| !db.pick_type(it.0).is_empty())
        .filter(|it| !(it.1 == "'0000-00-00'" && db.is_mysql()))
        .collect();
    let list =
        |item: &dyn Fn(usize) -> String| (0..types.len()).map(item).collect::<Vec<_>>().join(",");
    create_types(&db);
    db.run(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, {})",
        list(&|at| format!("c{at} {}", db.pick(types[at].0)))
    ));
    db.run(&format!("INSERT INTO t VALUES (1, {})", list(&|at| types[at].1.into())));
    db.run("INSERT INTO t (id) VALUES (2), (3), (4), (5)");
    let forebay = Forebay::serve(
        &db,
        &format!(
            r#"
        [[route]]
        key = "t:{{id}}"
        table = "t"
        writes = "through"
        inserts = true
        [[route]]
        key = "q:{{id}}"
        read = "SELECT * FROM t WHERE id = :id"
        write = "UPDATE t SET {} WHERE id = :id"
    "#,
            list(&|at| format!("c{at} = :c{at}"))
        ),
    );
    let row =
        |id: usize| format!("{{\"id\":{id},{}}}", list(&|at| format!("\"c{at}\":{}", types[at].2)));
    let mut client = forebay.client();
    assert_eq!(client.call("GET t:1"), row(1));
    assert_eq!(client.call("GET q:1"), row(1));

    // One by one and in batches, as updates and as inserts.
    for keys in [&["t:2"][..], &["q:3"], &["t:4", "t:5"], &["t:6"], &["t:7", "t:8"]] {
        let pairs = keys.iter().flat_map(|key| [key.to_string(), row(key[2..].parse().unwrap())]);
        let words: Vec<_> = ["MSET".into()].into_iter().chain(pairs).collect();
        assert_eq!(client.call_words(&words).to_string(), "OK", "{keys:?}");
    }
    for route in ["t", "q"] {
        let rows = client.pipeline((1..=8).map(|id| format!("GET {route}:{id}")));
        assert_eq!(rows, (1..=8).map(row).collect::<Vec<_>>());
    }
    let as_text = |at| {
        format!("{}(c{at}{})", db.pick(["quote", "CAST", "HEX"]), db.pick(["", " AS TEXT", ""]))
    };
    let stored = db.run(&format!(
        "SELECT count(*) FROM (SELECT DISTINCT {} FROM t) q",
        list(&|at| format!("{} AS c{at}", as_text(at)))
    ));
    assert_eq!(stored, "1", "every copy equals the original in the database too");
}

#[rustfmt::skip]
const MISFITS: &[([&str; 3], &str, &str)] = &[
    (["INTEGER"; 3], "\"abc\"", "an integer"),
    (["INTEGER"; 3], "1.5", "an integer"),
    (["BIGINT"; 3], "9223372036854775808", "an integer"),
    (["", "SMALLINT", "SMALLINT"], "32768", "to 32767"),
    (["BIGINT UNSIGNED", "", "BIGINT UNSIGNED"], "-1", "from 0"),
    (["DECIMAL(5,2)"; 3], "1.005", "2 of them after the point"),
    (["DECIMAL(5,2)"; 3], "1000", "at most 5 digits"),
    (["DECIMAL(38)", "", ""], "12345678901234567890123456789012345678", "more digits than SQLite keeps"),
    (["DOUBLE PRECISION"; 3], "1e999", "a number"),
    (["DOUBLE PRECISION", "", "DOUBLE"], "\"NaN\"", "must"),
    (["VARCHAR(3)"; 3], "\"abcd\"", "at most 3 characters"),
    (["", "short", ""], "\"abcd\"", "at most 3 characters"),
    (["", "TEXT", ""], "\"a\\u0000\"", "NUL"),
    (["TEXT"; 3], "{}", "text"),
    (["", "mood", "ENUM('sad', 'ok')"], "\"1\"", "one of sad"),
    (["BOOLEAN", "BOOLEAN", ""], "2", "true or false"),
    (["UUID"; 3], "\"a0eebc99\"", "a UUID"),
    (["BLOB", "BYTEA", "BLOB"], "\"no base64\"", "base64"),
    (["DATE"; 3], "\"2023-02-29\"", "a date"),
    (["DATE"; 3], "\"2024-01-01T10:00:00\"", "a date"),
    (["TIME"; 3], "\"10:61:00\"", "a time"),
    (["", "TIMESTAMP", "DATETIME"], "\"2024-01-01T10:00:00+02:00\"", "no offset"),
    (["DATETIME", "TIMESTAMPTZ", "TIMESTAMP NULL"], "\"soon\"", "a time"),
    (["", "INT[]", "TEXT CHARACTER SET latin1"], "\"😀\"", "does not fit"),
    (["", "VARCHAR(2)[]", ""], "[\"abc\"]", "does not fit"),
];

fn a_value_that_does_not_fit_is_refused_and_changes_nothing(db: Db) {
    let cases: Vec<_> =
        MISFITS.iter().filter(|it| !db.pick_type(it.0).is_empty()).enumerate().collect();
    let columns: Vec<_> =
        cases.iter().map(|(at, case)| format!("c{at} {}", db.pick(case.0))).collect();
    create_types(&db);
    db.run(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, name TEXT, {}); INSERT INTO t (id) VALUES (1)",
        columns.join(",")
    ));
    let forebay = Forebay::serve(&db, "[[route]]\nkey = 't:{id}'\ntable = 't'\nwrites = 'through'");
    let (mut client, before) = (forebay.client(), db.run("SELECT * FROM t"));
    for (at, (_, json, cause)) in cases {
        let reply = client
            .call_words(&["SET", "t:1", &format!("{{\"name\":\"x\",\"c{at}\":{json}}}")])
            .to_string();
        assert!(reply.starts_with('!') && reply.contains(cause), "{json}: {reply}");
    }
    client.expect(
        r#"
        SET t:1 nonsense => !ERR must be a JSON object
        SET t:1 [1] => !ERR must be a JSON object
        SET t:1 {"name":"x"}x => !ERR must be a JSON object
        SET t:1 {"name":"x","other":1} => !ERR `other` is not one of the route's columns
        SET t:1 {"name":"x","id":2} => !ERR `id` contradicts the key
    "#,
    );
    assert_eq!(db.run("SELECT * FROM t"), before);
}

fn values_and_hash_fields_are_the_columns_own_bytes(db: Db) {
    let binary = db.pick(["BLOB", "BYTEA", "LONGBLOB"]);
    db.run(&format!("CREATE TABLE t (id INT PRIMARY KEY, data {binary}, doc TEXT); INSERT INTO t (id) VALUES (1)"));
    let forebay = Forebay::serve(
        &db,
        r#"
        [[route]]
        key = "data:{id}"
        table = "t"
        columns = ["data"]
        writes = "through"
        [[route]]
        key = "hash:{id}"
        table = "t"
        format = "hash"
        writes = "through"
        [[route]]
        key = "doc:{id}"
        table = "t"
        columns = ["id", "doc"]
        json = ["doc"]
        writes = "through"
    "#,
    );
    let (mut client, bytes) =
        (forebay.client(), (0..=255).cycle().take(300_000).collect::<Vec<u8>>());
    client.expect("GET data:1 => nil \n HGETALL hash:1 => [id, 1]");
    assert_eq!(client.call_words(&[b"SET", &b"data:1"[..], &bytes]).to_string(), "OK");
    assert_eq!(client.call_words(&["GET", "data:1"]), Reply::Bulk('$', bytes.clone()));
    assert_eq!(client.call_words(&["HGET", "hash:1", "data"]), Reply::Bulk('$', bytes));
    client.expect(
        r#"
        SET data:1 '' => OK
        EXISTS data:1 => 1
        SET doc:1 {"doc":{"a":[1.10]}} => OK
        GET doc:1 => {"id":1,"doc":{"a":[1.10]}}
        HSET hash:1 doc {broken => 0
        GET doc:1 => !DBERR `doc` does not hold JSON
        SET doc:1 {"doc":"mended"} => OK
        HGET hash:1 doc => "mended"
    "#,
    );
}

/// On PostgreSQL such a batch comes back as one row of arrays.
fn large_batches_keep_nulls_bytes_and_absent_rows_apart(db: Db) {
    let binary = db.pick(["BLOB", "BYTEA", "BLOB"]);
    db.run(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(9) UNIQUE, a TEXT, b {binary})"
    ));
    db.fill("t", 400);
    db.run(&format!(
        "UPDATE t SET a = '{{\"é,' WHERE id % 3 = 0; UPDATE t SET b = {} WHERE id % 2 = 0",
        db.pick(["X'616263'", "'abc'", "'abc'"])
    ));
    let route = |key| format!("[[route]]\nkey = '{key}'\ntable = 't'\ncolumns = ['a', 'b']\n");
    let forebay = Forebay::serve(&db, &(route("t:{id}") + &route("by:{name}")));
    let row = |id: u32| match id {
        401.. => "nil".into(),
        _ => format!(
            r#"{{"a":{},"b":{}}}"#,
            if id.is_multiple_of(3) { r#""{\"é,""# } else { "null" },
            if id.is_multiple_of(2) { r#""YWJj""# } else { "null" }
        ),
    };
    for prefix in ["t:", "by:n"] {
        for ids in [1..200, 200..500, 500..800] {
            let keys: String = ids.clone().map(|id| format!(" {prefix}{id}")).collect();
            let rows: Vec<String> = ids.map(row).collect();
            assert_eq!(
                forebay.client().call(&format!("MGET{keys}")),
                format!("[{}]", rows.join(", "))
            );
        }
    }
}
