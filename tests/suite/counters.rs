//! Counters on one row share an update, and each gets the reply that it would have got alone.

use crate::feed::FOLLOWING;
use crate::support::{Db, Forebay};

on_each_database!(a_run_of_counters_is_one_update_with_each_callers_own_reply);

fn a_run_of_counters_is_one_update_with_each_callers_own_reply(db: Db) {
    db.run(
        "CREATE TABLE t (id INT PRIMARY KEY, n BIGINT, capped INT DEFAULT 5, CHECK (capped <= 7));
        INSERT INTO t VALUES (1, 2, 5), (2, 9223372036854775805, 5), (3, 1000, 5)",
    );
    let routes = "
        [[route]]
        key = 'n:{id}'
        table = 't'
        columns = ['n']
        writes = 'through'
        min = 0
        [[route]]
        key = 'row:{id}'
        table = 't'
        format = 'hash'
        writes = 'through'
        inserts = true";
    let forebay = Forebay::following(&db, &format!("{FOLLOWING}{routes}"));
    let mut client = forebay.client();
    client.expect_pipelined(
        "DECRBY n:1 3 => !ERR below `min`
        DECRBY n:1 2 => 0
        DECR n:1 => !ERR below `min`
        INCR n:2 => 9223372036854775806
        INCRBY n:2 2 => !ERR overflow
        INCR n:2 => 9223372036854775807
        HINCRBY row:9 n 4 => 4
        HINCRBY row:9 n 4 => 8
        HINCRBY row:9 capped 1 => 6
        HINCRBY row:9 capped 2 => !DBERR constraint
        HINCRBY row:9 capped -3 => 3
        MGET n:1 n:2 n:9 => [0, 9223372036854775807, 8]",
    );
    let row_versions = |client: &mut crate::support::Client| {
        client.expect("FOREBAY.SYNC => OK");
        match db.pick([
            "SELECT max(id) FROM forebay_changes",
            "SELECT ctid::text FROM t WHERE id = 3",
            "",
        ]) {
            "" => client.stat("changed_rows"),
            sql => db.run(sql).trim_start_matches("(0,").trim_end_matches(')').parse().unwrap(),
        }
    };
    let before = row_versions(&mut client);
    let replies = client.pipeline(["DECR n:3"; 100]);
    assert!((900..1000).rev().zip(replies).all(|(left, reply)| reply == left.to_string()));
    assert!(row_versions(&mut client) < before + 30);
    assert_eq!(db.run("SELECT n FROM t WHERE id = 3"), "900");
}
