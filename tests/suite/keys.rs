//! Typed keys, and spellings that the database holds to be equal.

use crate::support::{Db, Engine, Forebay};

on_each_database!(
    a_key_of_the_wrong_type_is_nil_with_no_query,
    equal_spellings_are_never_left_stale,
    composite_keys_are_matched_by_position,
    a_query_that_folds_case_is_evicted_in_every_spelling,
);

const UUID: &str = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";

fn a_key_of_the_wrong_type_is_nil_with_no_query(db: Db) {
    let uuid = if db.is_mysql() { "CHAR(36)" } else { "UUID" };
    db.run(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, u {uuid} UNIQUE, name TEXT);
                     INSERT INTO t VALUES (0, NULL, 'zero'), (1, '{UUID}', 'one')"
    ));
    let forebay = Forebay::serve(
        &db,
        r#"
        plain = ["t:count"]
        [database]
        url = "$URL"
        [[route]]
        key = "t:{id}"
        table = "t"
        writes = "through"
        [[route]]
        key = "q:{id}"
        read = "SELECT name FROM t WHERE id = :id"
        [[route]]
        key = "u:{u:uuid}"
        table = "t"
    "#,
    );
    let mut client = forebay.client();
    client.expect("
        MGET t:abc t:1abc t:1.0 t:99999999999999999999 q:abc q:1abc u:1 => [nil, nil, nil, nil, nil, nil, nil]
        SET t:1abc {} => !ERR must be an integer
        SET t:count 1 => OK
        SET t:1:lock 1 => OK
    ");
    assert_eq!(client.stat("db_reads"), 0);
}

fn equal_spellings_are_never_left_stale(db: Db) {
    if db.engine == Engine::Postgres {
        db.run("CREATE EXTENSION citext; CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level1', deterministic = false)");
    }
    let caseless = db.pick(["TEXT COLLATE NOCASE", "CITEXT", "VARCHAR(9)"]);
    let loose = db.pick(["", "TEXT COLLATE loose", "VARCHAR(9) COLLATE utf8mb4_unicode_ci"]);
    let cases = [
        ("INT", "7", vec!["7", "007", "+7"]),
        ("DECIMAL(20,2)", "1.5", vec!["1.5", "01.50"]),
        (db.pick_type(["", "UUID", "UUID"]), UUID, vec![UUID, "A0EEBC999C0B4EF8BB6D6BB9BD380A11"]),
        (caseless, "Bob", vec!["bob", "BOB"]),
        (
            db.pick(["TEXT COLLATE RTRIM", "CHAR(9)", "VARCHAR(9) COLLATE utf8mb4_bin"]),
            "Bob",
            vec!["Bob", "Bob  "],
        ),
        (loose, "Straße", vec!["strasse", "Straße", "STRÁSSE"]),
        (
            db.pick(["", "", "VARCHAR(9) COLLATE utf8mb4_roman_ci"]),
            "julius",
            vec!["julius", "ivlivs"],
        ),
        (
            db.pick(["", "TIMESTAMPTZ", "TIMESTAMP"]),
            "2024-01-01 00:00:00",
            vec!["2024-01-01T00:00:00Z", "2024-01-01T02:00+02:00"],
        ),
    ];
    for (table, (ty, stored, spellings)) in
        cases.iter().filter(|case| !case.0.is_empty()).enumerate()
    {
        db.run(&format!("CREATE TABLE t{table} (id INT PRIMARY KEY, k {ty} UNIQUE, n INT)"));
        let forebay = Forebay::serve(
            &db,
            &format!(
                r#"
            [[route]]
            key = "k:{{*k}}"
            table = "t{table}"
            columns = ["n"]
            writes = "through"
            [[route]]
            key = "row:{{id}}"
            table = "t{table}"
            writes = "through"
            inserts = true
        "#
            ),
        );
        let mut client = forebay.client();
        let everywhere = |command: &str| {
            spellings.iter().map(|it| format!("{command} 'k:{it}'")).collect::<Vec<_>>()
        };
        for spelling in spellings {
            client.expect(&format!("GET 'k:{spelling}' => nil"));
        }
        client.expect(&format!(r#"SET row:1 '{{"k":"{stored}","n":0}}' => OK"#));
        let mut count = 0;
        for (written, read) in
            spellings.iter().flat_map(|a| spellings.iter().rev().map(move |b| (a, b)))
        {
            client.expect(&format!(
                "GET 'k:{read}' => {count} \n INCR 'k:{written}' => {0} \n GET 'k:{read}' => {0}",
                count + 1
            ));
            count += 1;
        }
        let sums: Vec<_> = (1..=spellings.len()).map(|step| (count + step).to_string()).collect();
        assert_eq!(client.pipeline(everywhere("INCR")), sums, "{ty}: one batch, one row");
        assert_eq!(
            client.pipeline(everywhere("GET")),
            vec![sums.last().unwrap().clone(); sums.len()],
            "{ty}"
        );
    }
}

fn composite_keys_are_matched_by_position(db: Db) {
    let q = db.pick(["\"", "\"", "`"]);
    db.run(&format!("CREATE TABLE {q}Order Lines{q} ({q}order{q} INT, {q}Item{q} VARCHAR(9), day DATE, n INT, PRIMARY KEY ({q}order{q}, {q}Item{q}, day));
        INSERT INTO {q}Order Lines{q} VALUES (1, 'a', '2024-01-01', 10), (1, 'b%', '2024-01-01', 20), (2, 'a', '2024-01-02', 30)"));
    let forebay = Forebay::serve(
        &db,
        r#"
        [[route]]
        key = "{{line:{order}}}:{item}:{day}"
        table = "Order Lines"
        columns = ["n"]
        writes = "through"
        inserts = true
        deletes = true
    "#,
    );
    forebay.client().expect("
        MGET {line:2}:a:2024-01-02 {line:1}:b_:2024-01-01 {line:1}:b%:2024-01-01 {line:01}:a:2024-01-01 {line:1}:a:2024-01-01 => [30, nil, 20, 10, 10]
        MSET {line:1}:a:2024-01-01 11 {line:2}:a:2024-01-02 31 {line:3}:😀:2024-01-03 41 {line:3}:c:2024-01-03 51 => OK
        DEL {line:1}:b%:2024-01-01 {line:3}:c:2024-01-03 => 2
        MGET {line:1}:a:2024-01-01 {line:1}:b%:2024-01-01 {line:3}:😀:2024-01-03 => [11, nil, 41]
    ");
}

fn a_query_that_folds_case_is_evicted_in_every_spelling(db: Db) {
    db.run("CREATE TABLE users (id INT PRIMARY KEY, email VARCHAR(20), name TEXT); INSERT INTO users VALUES (1, 'Ada@x', 'old')");
    Forebay::serve(
        &db,
        r#"
        [[route]]
        key = "name:{id}"
        table = "users"
        columns = ["name"]
        writes = "through"
        [[route]]
        key = "by:{email:text}"
        read = "SELECT name FROM users WHERE lower(email) = lower(:email)"
        depends = { users = "by:{email}" }
    "#,
    )
    .client()
    .expect("GET by:ADA@X => old \n SET name:1 new => OK \n GET by:ADA@X => new");
}
