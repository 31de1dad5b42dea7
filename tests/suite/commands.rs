//! Commands on routed keys.

use crate::support::{Db, Forebay};

on_each_database!(
    reads_in_all_four_formats,
    writes_on_a_table_route,
    writes_on_a_sql_route,
    hashes_on_both_kinds_of_route,
    counters_are_atomic_and_stop_at_min,
    habits_of_cache_clients_change_no_row,
    ttl_is_the_cached_entrys_life,
    a_pipeline_has_the_effect_of_its_commands_one_by_one,
    a_write_that_breaks_a_constraint_fails_alone,
    mset_is_all_or_nothing,
    a_partial_write_on_a_sql_route_leaves_other_columns_as_they_are,
    a_conditional_upsert_has_one_winner_across_routes,
);

const ROUTES: &str = r#"
    [[route]]
    key = "user:{id}"
    table = "users"
    columns = ["id", "name", "email"]
    writes = "through"
    inserts = true
    deletes = true
    [[route]]
    key = "name:{id}"
    table = "users"
    columns = ["name"]
    [[route]]
    key = "email:{id}"
    table = "users"
    columns = ["email"]
    writes = "through"
    [[route]]
    key = "hash:{id}"
    table = "users"
    format = "hash"
    writes = "through"
    min = 0
    [[route]]
    key = "points:{id}"
    table = "users"
    columns = ["points"]
    writes = "through"
    min = 0
    [[route]]
    key = "bio:{id}"
    read = "SELECT bio FROM users WHERE id = :id"
    write = "UPDATE users SET bio = :value WHERE id = :id"
    delete = "UPDATE users SET bio = NULL WHERE id = :id AND bio IS NOT NULL"
    depends = { users = "bio:{id}" }
    [[route]]
    key = "profile:{id}"
    read = "SELECT id, name, bio, upper(name) AS loud FROM users WHERE id = :id; -- a comment"
    write = "UPDATE users SET name = :name, bio = :bio WHERE id = :id"
    [[route]]
    key = "card:{id}"
    read = "SELECT name, bio, points FROM users u WHERE u.id = :id"
    write = "UPDATE users SET name = :name, bio = :bio WHERE id = :id"
    incr = "UPDATE users SET points = points + :delta WHERE id = :id"
    format = "hash"
    [[route]]
    key = "score:{id}"
    read = "SELECT points FROM users WHERE id = :id"
    incr = "UPDATE users SET points = coalesce(points, 0) + :delta WHERE id = :id"
    min = 0
    [[route]]
    key = "above:{id}"
    read = "SELECT id, name FROM users WHERE id > :id ORDER BY id DESC"
    format = "rows"
    [[route]]
    key = "names:{id}"
    read = "SELECT name FROM users WHERE id > :id ORDER BY -id"
    format = "rows"
    [[route]]
    key = "several"
    read = "SELECT name FROM users"
"#;

fn shop(db: &Db) -> Forebay {
    db.run("CREATE TABLE users (id INT PRIMARY KEY, name VARCHAR(20) NOT NULL, email VARCHAR(40) UNIQUE, bio TEXT, points BIGINT);
            INSERT INTO users VALUES (1, 'Ada', 'ada@x', NULL, 5), (2, 'Bob', 'bob@x', 'hi', NULL), (3, 'Cy', NULL, NULL, 0)");
    Forebay::serve(db, ROUTES)
}

fn reads_in_all_four_formats(db: Db) {
    let script = r#"
        GET user:1 => {"id":1,"name":"Ada","email":"ada@x"}
        GET user:9 => nil
        GET name:2 => Bob
        GET bio:1 => nil
        GET profile:2 => {"id":2,"name":"Bob","bio":"hi","loud":"BOB"}
        GET above:1 => [{"id":3,"name":"Cy"},{"id":2,"name":"Bob"}]
        GET above:2 => [{"id":3,"name":"Cy"}]
        GET above:3 => []
        GET above:0 => [{"id":3,"name":"Cy"},{"id":2,"name":"Bob"},{"id":1,"name":"Ada"}]
        GET names:0 => [{"name":"Cy"},{"name":"Bob"},{"name":"Ada"}]
        GET names:1 => [{"name":"Cy"},{"name":"Bob"}]
        GET several => !DBERR several rows match
        MGET name:3 name:9 hash:1 plain name:x name:3 => [Cy, nil, nil, nil, nil, Cy]
        MGET name:1 several => !DBERR several rows
        EXISTS user:1 user:9 bio:1 hash:2 => 2
        STRLEN name:1 => 3
        GETRANGE name:1 -2 -1 => da
        TYPE name:1 => string
        TYPE hash:1 => hash
        TYPE hash:9 => none
        HGETALL hash:3 => [id, 3, name, Cy, points, 0]
        HGETALL hash:9 => []
        HGET hash:1 name => Ada
        HMGET hash:1 bio points => [nil, 5]
        HKEYS card:2 => [name, bio]
        HVALS card:2 => [Bob, hi]
        HLEN hash:1 => 4
        HEXISTS hash:1 bio => 0
        GET hash:1 => !WRONGTYPE
        HGET user:1 name => !WRONGTYPE
    "#;
    let forebay = shop(&db);
    let mut client = forebay.client();
    client.expect(script);
    client.expect_pipelined(script);
    client.expect("FLUSHALL => OK \n HELLO 4 => !NOPROTO");
    client.call("HELLO 3");
    client.expect_pipelined(script);
}

fn writes_on_a_table_route(db: Db) {
    shop(&db).client().expect(
        r#"
        SET user:1 {"name":"Eve"} => OK
        GET user:1 => {"id":1,"name":"Eve","email":"ada@x"}
        SET user:1 {"email":null} NX => nil
        SET user:1 {"email":null} XX GET => {"id":1,"name":"Eve","email":"ada@x"}
        SETNX email:1 e@x => 1
        SETNX email:1 f@x => 0
        GETSET email:1 g@x => e@x
        SET email:1 g@x KEEPTTL => OK
        SET user:4 {"name":"Dee"} XX => nil
        SET user:04 {"id":4,"name":"Dee"} NX => OK
        SET user:5 {} => !DBERR
        SET email:9 x => !ERR `inserts` is not set
        SET name:1 x => !ERR `writes = "through"`
        SET user:abc {} => !ERR {id} must be an integer
        SET hash:1 x => !WRONGTYPE
        HSET user:1 name x => !WRONGTYPE
        DEL user:2 user:2 user:9 user:abc => 1
        GET user:2 => nil
        SET plain 1 => OK
        DEL user:3 plain => 2
    "#,
    );
    assert_eq!(
        db.run("SELECT id, name, email, points FROM users ORDER BY id"),
        "1,Eve,g@x,5;4,Dee,NULL,NULL"
    );
}

fn writes_on_a_sql_route(db: Db) {
    shop(&db).client().expect(
        r#"
        SET bio:1 first NX => OK
        SET bio:1 second NX => nil
        GETSET bio:1 'x"; DROP TABLE users; --' => first
        GET bio:1 => x"; DROP TABLE users; --
        SET bio:2 hi => OK
        SET bio:9 x => !ERR matched no row
        DEL bio:1 bio:3 => 1
        GET bio:1 => nil
        SET profile:2 {"name":"Rob"} => OK
        GET profile:2 => {"id":2,"name":"Rob","bio":"hi","loud":"ROB"}
        SET profile:2 {"id":2,"name":"Rob","bio":"yo","loud":"ROB"} => OK
        SET profile:2 {"loud":"X"} => !ERR does not set `loud`
        SET profile:2 {"email":"x"} => !ERR not one of the route's columns
        SET profile:2 {"id":3} => !ERR contradicts the key
        SET score:1 1 => !ERR `write`
        INCR bio:1 => !ERR `incr`
    "#,
    );
    assert_eq!(db.run("SELECT name, bio FROM users ORDER BY id"), "Ada,NULL;Rob,yo;Cy,NULL");
}

fn hashes_on_both_kinds_of_route(db: Db) {
    let forebay = shop(&db);
    for (key, row) in [("hash:1", "Al,NULL,7"), ("card:3", "Al,NULL,2")] {
        forebay.client().expect(
            &r#"
            HSET KEY name Al bio new => 1
            HSETNX KEY bio other => 0
            HMGET KEY name bio => [Al, new]
            HMSET KEY bio a bio b => OK
            HGET KEY bio => b
            HDEL KEY bio bio nothing => 1
            HDEL KEY bio => 0
            HDEL KEY name => !DBERR NOT NULL
            HSET KEY nothing 1 => !ERR not one of the route's columns
            HINCRBY KEY name 1 => !ERR
        "#
            .replace("KEY", key),
        );
        forebay.client().call(&format!("HINCRBY {key} points 2"));
        assert_eq!(
            db.run(&format!("SELECT name, bio, points FROM users WHERE id = {}", &key[5..])),
            row
        );
    }
    forebay
        .client()
        .expect("HINCRBY hash:1 points -8 => !ERR `min` \n HDEL hash:1 id => !ERR contradicts");
}

fn counters_are_atomic_and_stop_at_min(db: Db) {
    let forebay = shop(&db);
    for route in ["points", "score"] {
        db.run("UPDATE users SET points = NULL WHERE id = 2");
        forebay.client().expect(
            &"
            INCR KEY:2 => 1
            INCRBY KEY:2 100 => 101
            DECR KEY:2 => 100
            DECRBY KEY:2 101 => !ERR below `min`
            INCRBY KEY:2 x => !ERR not an integer
            GET KEY:2 => 100
            INCR KEY:9 => !ERR no row
        "
            .replace("KEY", route),
        );
        let replies: Vec<String> = std::thread::scope(|scope| {
            let buyer = || forebay.client().pipeline(vec![format!("DECR {route}:2"); 15]);
            let buyers: Vec<_> = (0..10).map(|_| scope.spawn(buyer)).collect();
            buyers.into_iter().flat_map(|buyer| buyer.join().unwrap()).collect()
        });
        let mut sold: Vec<u32> = replies.iter().filter_map(|reply| reply.parse().ok()).collect();
        sold.sort_unstable();
        assert_eq!(sold, (0..100).collect::<Vec<_>>());
        assert_eq!(replies.iter().filter(|reply| reply.contains("below `min`")).count(), 50);
        assert_eq!(db.run("SELECT points FROM users WHERE id = 2"), "0");
    }
    forebay.client().expect(
        "
        SET points:1 -1 => !ERR below `min`
        INCRBY points:1 9223372036854775807 => !ERR overflow
        INCR user:1 => !ERR not an integer
    ",
    );
}

fn habits_of_cache_clients_change_no_row(db: Db) {
    let forebay = shop(&db);
    let (mut client, before) = (forebay.client(), db.run("SELECT * FROM users ORDER BY id"));
    client.expect(
        "
        MGET name:1 email:1 name:9 => [Ada, ada@x, nil]
        DEL name:1 email:1 name:2 name:9 => 2
        UNLINK name:1 => 0
        SET email:1 x EX 10 => !ERR would not expire
        SETEX email:1 10 x => !ERR would not expire
        EXPIRE email:1 0 => !ERR would not expire
        PERSIST user:1 => !ERR would not expire
        GETEX email:1 EX 1 => !ERR would not expire
        GETEX email:1 => ada@x
        SETEX name:1 10 x => !ERR `writes
        SET plain 1 => OK
        FLUSHDB => OK
        FLUSHALL ASYNC => OK
        GET plain => nil
    ",
    );
    assert_eq!(db.run("SELECT * FROM users ORDER BY id"), before);
    for (round, evict) in
        ["DEL name:1", "FOREBAY.EVICT user:1 name:01", "FLUSHDB", "FLUSHALL", "EXPIRE name:1 -1"]
            .iter()
            .enumerate()
    {
        let old = client.call("GET name:1");
        db.run(&format!("UPDATE users SET name = 'v{round}'"));
        assert_eq!(client.call("GET name:1"), old, "it is cached");
        client.call(evict);
        assert_eq!(client.call("GET name:1"), format!("v{round}"), "{evict}");
    }
    assert_eq!(db.run("SELECT count(*) FROM users"), "3");
}

fn ttl_is_the_cached_entrys_life(db: Db) {
    db.run("CREATE TABLE t (id INT PRIMARY KEY, name TEXT)");
    db.fill("t", 200);
    let forebay = Forebay::serve(
        &db,
        r#"
        [defaults]
        ttl = "100h"
        jitter = 0.5
        [[route]]
        key = "t:{id}"
        table = "t"
        [[route]]
        key = "forever:{id}"
        table = "t"
        ttl = "never"
        null_ttl = "0s"
        db = 3
    "#,
    );
    let mut client = forebay.client();
    let hours = |seconds: &String| seconds.parse::<u32>().unwrap() / 3600;
    let lives: Vec<_> =
        client.pipeline((1..=200).map(|id| format!("TTL t:{id}"))).iter().map(hours).collect();
    assert!(
        matches!((lives.iter().min(), lives.iter().max()), (Some(49..60), Some(90..=100))),
        "{lives:?}"
    );
    client.expect_pipelined(
        "
        FLUSHALL => OK
        EXPIRE t:1 9000 => 1
        EXPIRE t:1 99999 => 1
        PERSIST t:1 => 0
        EXPIRE t:999 1 => 0
        TTL t:999 => -2
    ",
    );
    assert_eq!(hours(&client.call("TTL t:1")), 2);
    let reads = client.stat("db_reads");
    client.expect("GET t:999 => nil \n GET forever:1 => nil");
    assert_eq!((client.stat("db_reads"), client.stat("null_hits") > 0), (reads, true));
    client.expect(
        "SELECT 3 => OK \n TTL forever:1 => -1 \n GET forever:999 => nil \n GET forever:999 => nil",
    );
    assert_eq!(client.stat("db_reads"), reads + 3);
}

fn a_pipeline_has_the_effect_of_its_commands_one_by_one(db: Db) {
    shop(&db).client().expect_pipelined(
        r#"
        GET email:1 => ada@x
        PING => PONG
        SET email:1 one => OK
        GETSET email:1 two => one
        SET email:2 one => OK
        SET bio:1 b => OK
        HSET hash:1 bio c => 0
        GET bio:1 => c
        GET email:1 => two
        DEL user:1 => 1
        SET email:1 three => !ERR no row
        SET user:1 {"name":"New"} => OK
        SET plain 1 => OK
        INCR points:1 => 1
        INCR points:1 => 2
        MGET plain name:1 points:1 => [1, New, 2]
        INCR plain => 2
    "#,
    );
}

fn a_write_that_breaks_a_constraint_fails_alone(db: Db) {
    let forebay = shop(&db);
    let mut client = forebay.client();
    let email = |id| if id % 50 == 0 { "ada@x".into() } else { format!("{id}@x") };
    let replies = client.pipeline(
        (10..210).map(|id| format!(r#"SET user:{id} {{"name":"n","email":"{}"}}"#, email(id))),
    );
    for (id, reply) in (10..).zip(replies) {
        let is_refused = reply.starts_with("!DBERR a unique constraint is violated");
        assert!(if id % 50 == 0 { is_refused } else { reply == "OK" }, "{id}: {reply}");
    }
    assert_eq!(db.run("SELECT count(*) FROM users"), "199");
    assert!(client.stat("db_commits") < 50, "the others still share transactions");
    // A later write to the same row must not hide the violation.
    client.expect_pipelined("SET email:2 ada@x => !DBERR unique \n SET email:2 free@x => OK");
}

fn mset_is_all_or_nothing(db: Db) {
    shop(&db).client().expect(
        "
        MSET email:1 a email:2 b bio:1 c => OK
        MSET email:1 x email:9 y => !ERR no row
        MSET bio:1 x email:1 x email:2 x => !DBERR unique
        MSET email:1 x plain x => !ERR cannot be written together
        MSET email:1 x name:1 x => !ERR `writes
        MGET email:1 email:2 bio:1 plain => [a, b, c, nil]
    ",
    );
    assert_eq!(db.run("SELECT email, bio FROM users WHERE id = 1"), "a,c");
}

fn upsert(db: &Db, columns: &str, values: &str, set: &str) -> String {
    let conflict = db.pick([
        "ON CONFLICT (id) DO UPDATE SET",
        "ON CONFLICT (id) DO UPDATE SET",
        "ON DUPLICATE KEY UPDATE",
    ]);
    format!("INSERT INTO t (id, {columns}) VALUES (:id, {values}) {conflict} {set}")
}

fn a_partial_write_on_a_sql_route_leaves_other_columns_as_they_are(db: Db) {
    let time = db.pick(["DATETIME", "TIMESTAMP", "DATETIME"]);
    db.run(&format!("CREATE TABLE t (id INT PRIMARY KEY, title TEXT, body TEXT, at {time});
        INSERT INTO t VALUES (1, 'hidden', 'kept', '2024-01-01 10:00:00'), (2, 'shown', NULL, '2024-01-01 10:00:00')"));
    let set = "title = :title, body = :body, at = :at";
    let writes = [
        format!("UPDATE t SET {set} WHERE id = :id"),
        upsert(&db, "title, body, at", ":title, :body, :at", set),
        format!("UPDATE t SET {set} WHERE id = :id AND title <> :title"),
    ];
    let read = "SELECT title, coalesce(body, 'none') AS body, at FROM t WHERE id = :id AND id > 1";
    let route = |(at, write)| {
        format!(
            "[[route]]\nkey = 'w{at}:{{id}}'\nformat = 'hash'\nread = \"{read}\"\nwrite = '{write}'\n"
        )
    };
    Forebay::serve(&db, &writes.iter().enumerate().map(route).collect::<String>()).client().expect(
        "
        HMSET w0:1 title a => OK
        HMSET w0:2 title a => OK
        HMSET w1:1 title b => OK
        HMSET w1:2 title b => OK
        HMSET w2:2 title c => !ERR needs the field `body`
        HMSET w0:3 title a => !ERR matched no row
        HMSET w1:3 title new => OK
    ",
    );
    let stored = db.run("SELECT title, body, CAST(at AS CHAR(19)) FROM t ORDER BY id");
    assert_eq!(stored, "b,kept,2024-01-01 10:00:00;b,NULL,2024-01-01 10:00:00;new,NULL,NULL");
}

fn a_conditional_upsert_has_one_winner_across_routes(db: Db) {
    db.run("CREATE TABLE t (id INT PRIMARY KEY, name TEXT)");
    let write = upsert(&db, "name", ":value", "name = :value");
    let route = |name| {
        format!(
            "[[route]]\nkey = '{name}:{{id}}'\nread = 'SELECT name FROM t WHERE id = :id'\nwrite = '{write}'\n"
        )
    };
    let forebay = Forebay::serve(&db, &["a", "b"].map(route).concat());
    let mut clients = [("a", forebay.client()), ("b", forebay.client())];
    for id in 0..100 {
        clients
            .iter_mut()
            .for_each(|(route, client)| client.send(&format!("SETNX {route}:{id} x")));
        let winners =
            clients.iter_mut().map(|(_, client)| client.reply().to_string()).filter(|it| it == "1");
        assert_eq!(winners.count(), 1, "key {id}");
    }
}
