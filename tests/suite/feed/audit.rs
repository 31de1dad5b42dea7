//! The audit finds what no feed tells of, and nothing else.

use super::{FOLLOWING, Fed, NAME_ROUTE, USERS};
use crate::support::{Db, Forebay, eventually};

on_each_database!(
    a_key_that_depends_misses_is_counted_logged_and_evicted,
    writes_raise_no_false_alarm
);

fn audited(db: Db) -> Fed {
    db.run(USERS);
    let settings = FOLLOWING.replace("audit = 0", "audit = 200").replace("'1m'", "'200ms'");
    let more = "
        [[route]]
        key = 'user:{id}'
        table = 'users'
        format = 'hash'
        [[route]]
        key = 'last'
        read = 'SELECT max(name) FROM users'
        depends = { users = 'ttl' }
        [[route]]
        key = 'wrong:{id:int}'
        read = 'SELECT name FROM users WHERE id = :id + 1'
        depends = { users = 'wrong:{id}' }
    ";
    Fed::around(Forebay::following(&db, &format!("{settings}{NAME_ROUTE}{more}")), db)
}

fn a_key_that_depends_misses_is_counted_logged_and_evicted(db: Db) {
    let mut fed = audited(db);
    // On a busy machine the feed can start anew, which evicts the key before the audit does.
    let mut round = 0;
    eventually("the audit has evicted it", || {
        round += 1;
        fed.client.call("GET wrong:1");
        fed.db.run(&format!("UPDATE users SET name = 'v{round}' WHERE id = 2"));
        eventually("it shows", || fed.client.call("GET wrong:1") == format!("v{round}"));
        fed.client.stat("audit_mismatches") > 0
    });
    eventually("it is logged", || fed.forebay.log().contains(r#"key="wrong:1""#));
}

fn writes_raise_no_false_alarm(db: Db) {
    let mut fed = audited(db);
    let (mut other_program, mut round) = (fed.db.connect(), 0);
    eventually("enough keys are compared", || {
        for _ in 0..10 {
            round += 1;
            other_program.run(&format!("UPDATE users SET name = 'v{round}' WHERE id = 1"));
            fed.client.pipeline([
                &format!("SET name:2 w{round}"),
                "GET last",
                "MGET name:1 name:2 name:3 name:4",
                "HGETALL user:1",
            ]);
        }
        fed.client.stat("audited") > 80
    });
    assert_eq!(fed.client.stat("audit_mismatches"), 0);
}
