//! `expires`: a column that holds the key's expiry.

use crate::support::{Db, Forebay, eventually};

on_each_database!(a_rows_expiry_works_as_a_keys_does_in_redis);

fn a_rows_expiry_works_as_a_keys_does_in_redis(db: Db) {
    let time = db.pick(["DATETIME", "TIMESTAMPTZ", "DATETIME(3)"]);
    db.run(&format!("CREATE TABLE t (id INT PRIMARY KEY, data TEXT, more TEXT, ends {time});
                     INSERT INTO t VALUES (1, 'old', 'old', '2001-01-01 00:00:00'), (2, 'old', 'old', '2001-01-01 00:00:00'),
                         (3, 'old', 'old', '2001-01-01 00:00:00')"));
    let forebay = Forebay::serve(
        &db,
        r#"
        [defaults]
        expires = "ends"
        [[route]]
        key = "table:{id}"
        table = "t"
        columns = ["data"]
        writes = "through"
        inserts = true
        deletes = true
        [[route]]
        key = "sql:{id}"
        read = "SELECT ends, data FROM t WHERE id = :id"
        write = "UPDATE t SET data = :value, ends = :ends WHERE id = :id"
        [[route]]
        key = "hash:{id}"
        table = "t"
        columns = ["data", "more"]
        format = "hash"
        writes = "through"
    "#,
    );
    let mut client = forebay.client();
    for (key, id) in [("table:1", 1), ("sql:2", 2)] {
        client.expect(
            &"
            GET KEY => nil
            TTL KEY => -2
            EXPIRE KEY 100 => 0
            SET KEY a NX EXAT 4000000000 => OK
            EXPIRETIME KEY => 4000000000
            SET KEY b KEEPTTL => OK
            EXPIREAT KEY 3000000000 GT => 0
            EXPIREAT KEY 3000000000 LT => 1
            GET KEY => b
        "
            .replace("KEY", key),
        );
        assert!(
            db.run(&format!("SELECT CAST(ends AS CHAR(19)) FROM t WHERE id = {id}"))
                .starts_with("2065-01-2")
        );
        client.expect(
            &"
            PERSIST KEY => 1
            TTL KEY => -1
            GETEX KEY EX 900000 => b
            SET KEY c => OK
            TTL KEY => -1
            EXPIRE KEY -1 => 1
            EXISTS KEY => 0
            PSETEX KEY 300 d => OK
        "
            .replace("KEY", key),
        );
        eventually("the cached row expires", || client.call(&format!("GET {key}")) == "nil");
    }
    client.expect(
        "
        HSET hash:3 data new => 1
        HGETALL hash:3 => [data, new]
        TTL hash:3 => -1
        INCR table:1 => 1
        SETEX table:4 900000 new => OK
        DEL table:2 table:4 => 1
        EXPIREAT hash:3 999999999999 => !ERR cannot hold that time
    ",
    );
    assert_eq!(db.run("SELECT id FROM t ORDER BY id"), "1;3");
}
