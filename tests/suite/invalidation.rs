//! A write through one route evicts what it affects in every route, and little else.

use crate::support::{Client, Db, Forebay};

on_each_database!(
    a_row_leaves_its_old_keys_and_reaches_its_new_ones,
    a_table_with_no_depends_evicts_the_route_and_ttl_leaves_it,
    cascades_evict_the_routes_on_child_tables,
    statements_of_every_shape_evict_what_they_change,
);

const SCHEMA: &str = "
    CREATE TABLE users (id INT PRIMARY KEY, email VARCHAR(20) UNIQUE, name VARCHAR(20));
    CREATE TABLE orders (id INT PRIMARY KEY, user_id INT, total INT, contact VARCHAR(20),
        FOREIGN KEY (user_id) REFERENCES users (id) ON DELETE CASCADE,
        FOREIGN KEY (contact) REFERENCES users (email) ON UPDATE CASCADE ON DELETE SET NULL);
    CREATE TABLE notes (id INT PRIMARY KEY, order_id INT, FOREIGN KEY (order_id) REFERENCES orders (id) ON DELETE SET NULL);
    CREATE VIEW spending AS SELECT user_id, count(*) AS n FROM orders GROUP BY user_id;
    INSERT INTO users VALUES (1, 'a', 'Ada'), (2, 'b', 'Bob'), (3, 'c', 'Cy');
    INSERT INTO orders VALUES (10, 1, 5, 'a'), (20, 2, 7, NULL), (30, 3, 9, NULL);
    INSERT INTO notes VALUES (100, 10)";

const ROUTES: &str = r#"
    [[route]]
    key = "user:{id}"
    table = "users"
    format = "hash"
    writes = "through"
    deletes = true
    [[route]]
    key = "by-email:{email}"
    table = "users"
    columns = ["name"]
    [[route]]
    key = "order:{id}"
    table = "orders"
    format = "hash"
    writes = "through"
    inserts = true
    deletes = true
    [[route]]
    key = "note:{id}"
    table = "notes"
    columns = ["order_id"]
    [[route]]
    key = "user:{id}:orders"
    read = "SELECT id FROM orders WHERE user_id = :id ORDER BY id"
    format = "rows"
    depends = { orders = "user:{user_id}:orders" }
    [[route]]
    key = "spent:{user_id}"
    table = "spending"
    columns = ["n"]
    [[route]]
    key = "buyer:{id}"
    read = "SELECT u.name FROM orders o JOIN users u ON u.id = o.user_id WHERE o.id = :id"
    depends = { orders = ["buyer:{id}"] }
    [[route]]
    key = "top"
    read = "SELECT max(total) FROM orders"
    depends = { orders = "ttl" }
"#;

fn shop(db: &Db, more: &str) -> Forebay {
    db.run(SCHEMA);
    Forebay::serve(db, &format!("{ROUTES}{more}"))
}

#[track_caller]
fn expect_cached(client: &mut Client, script: &str) {
    let reads = client.stat("db_reads");
    client.expect(script);
    assert_eq!(client.stat("db_reads"), reads, "{script}");
}

fn a_row_leaves_its_old_keys_and_reaches_its_new_ones(db: Db) {
    let forebay = shop(&db, "");
    let mut client = forebay.client();
    let bystanders = r#"MGET by-email:c user:3:orders => [Cy, [{"id":30}]]"#;
    client.expect(bystanders);
    client.expect(
        r#"
        MGET user:1:orders user:2:orders user:9:orders => [[{"id":10}], [{"id":20}], []]
        HSET order:10 user_id 2 => 0
        MGET user:1:orders user:2:orders => [[], [{"id":10},{"id":20}]]
        HSET order:11 user_id 1 => 1
        DEL order:20 => 1
        MGET user:1:orders user:2:orders => [[{"id":11}], [{"id":10}]]
        MGET by-email:b by-email:z => [Bob, nil]
        HSET user:2 name Rob => 0
        GET by-email:b => Rob
    "#,
    );
    expect_cached(&mut client, bystanders);
    client.expect("HSET user:2 email z => 0 \n MGET by-email:b by-email:z => [nil, Rob]");
    expect_cached(&mut client, "GET by-email:c => Cy");
}

fn a_table_with_no_depends_evicts_the_route_and_ttl_leaves_it(db: Db) {
    shop(&db, "").client().expect(
        "
        MGET buyer:10 spent:1 top => [Ada, 1, 9]
        HSET user:1 name Eve => 0
        HSET order:11 user_id 1 total 99 => 2
        MGET buyer:10 spent:1 top => [Eve, 2, 9]
    ",
    );
}

fn cascades_evict_the_routes_on_child_tables(db: Db) {
    let forebay = shop(&db, "");
    let mut client = forebay.client();
    client.expect("HGET order:10 contact => a \n HSET user:1 name Eve => 0");
    expect_cached(&mut client, "HGET order:10 contact => a");
    client.expect(
        r#"
        HSET user:1 email e => 0
        HGET order:10 contact => e
        MGET note:100 user:1:orders => [10, [{"id":10}]]
        DEL user:1 => 1
        EXISTS order:10 => 0
        MGET note:100 user:1:orders => [nil, []]
    "#,
    );
}

fn statements_of_every_shape_evict_what_they_change(db: Db) {
    let conflict = "ON CONFLICT (id) DO UPDATE SET user_id = :value";
    let upsert = db.pick([conflict, conflict, "ON DUPLICATE KEY UPDATE user_id = :value"]);
    // Each gives order 10 to user 2. Those marked can be traced to their rows.
    let statements = [
        ("UPDATE orders SET user_id = :value WHERE id = :id", true),
        ("UPDATE orders AS o SET user_id = :value WHERE o.id = :id AND o.total > :value", true),
        ("UPDATE orders SET user_id = :value WHERE id = :id AND user_id = 1", false),
        (
            "UPDATE orders SET user_id = :value WHERE id = :id AND total IN (SELECT 5 FROM notes)",
            false,
        ),
        (&format!("INSERT INTO orders (id, user_id) VALUES (:id, :value) {upsert}"), false),
    ];
    let route = |(at, (write, _)): (usize, &(&str, bool))| {
        format!(
            "[[route]]\nkey = 'w{at}:{{id}}'\nread = 'SELECT user_id FROM orders WHERE id = :id'\nwrite = '{write}'\n"
        )
    };
    let more = r#"
        [[route]]
        key = "place:{id}"
        read = "SELECT user_id FROM orders WHERE id = :id"
        write = "INSERT INTO orders (id, user_id) VALUES (:id, :value)"
        delete = "DELETE FROM orders WHERE id = :id"
    "#;
    let forebay = shop(&db, &(statements.iter().enumerate().map(route).collect::<String>() + more));
    let mut client = forebay.client();
    let bystander = r#"GET user:3:orders => [{"id":30}]"#;
    for (at, (_, is_traced)) in statements.iter().enumerate() {
        client.expect(&format!(
            r#"
            HMSET order:10 user_id 1 => OK
            {bystander}
            MGET user:1:orders user:2:orders w0:10 => [[{{"id":10}}], [{{"id":20}}], 1]
            HGET order:10 user_id => 1
            SET w{at}:10 2 => OK
            MGET user:1:orders user:2:orders w0:10 => [[], [{{"id":10}},{{"id":20}}], 2]
            HGET order:10 user_id => 2
        "#
        ));
        if *is_traced {
            expect_cached(&mut client, bystander);
        }
    }
    client.expect(&format!(
        r#"
        {bystander}
        GET note:100 => 10
        SET place:11 1 => OK
        DEL place:10 => 1
        MGET user:1:orders user:2:orders note:100 => [[{{"id":11}}], [{{"id":20}}], nil]
    "#
    ));
    expect_cached(&mut client, bystander);
}
