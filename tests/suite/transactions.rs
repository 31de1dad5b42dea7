//! MULTI, EXEC and WATCH on routed keys.

use crate::support::{Db, Forebay, Redis};

on_each_database!(
    routed_writes_are_one_sql_transaction,
    a_watched_row_is_compared_under_its_lock,
    optimistic_increments_lose_nothing,
);

fn routed_writes_are_one_sql_transaction(db: Db) {
    let forebay = Forebay::serve(&db, &db.users(""));
    let mut client = forebay.client();
    client.expect_pipelined("
        SET plain p => OK
        MULTI => OK
        GET seen:1 => QUEUED
        SET name:1 Eve => QUEUED
        PING => QUEUED
        HINCRBY user:2 visits 5 => QUEUED
        MGET seen:1 plain seen:x => QUEUED
        GET user:1 => QUEUED
        EXEC => [Ada, OK, PONG, 5, [Eve, p, nil], !WRONGTYPE Operation against a key holding the wrong kind of value]
    ");
    assert_eq!(client.stat("db_commits"), 1);
    for (second, reply) in [
        ("SET name:2 Eve => QUEUED", "!DBERR unique"),
        ("HSET user:9 visits 1 => QUEUED", "!ERR no row"),
        ("SET seen:2 x => !ERR `writes", "!EXECABORT"),
        ("SET plain x => !ERR cannot be written together", "!EXECABORT"),
        ("APPEND name:1 x => !ERR route name:{id}", "!EXECABORT"),
    ] {
        client.expect(&format!(
            "MULTI => OK \n HINCRBY user:2 visits 1 => QUEUED \n {second} \n EXEC => {reply}"
        ));
    }
    client.expect("MULTI => OK \n DEL user:1 => QUEUED \n DISCARD => OK \n GET plain => p");
    assert_eq!(db.run("SELECT name, visits FROM users ORDER BY id"), "Eve,0;Bob,5");
}

fn a_watched_row_is_compared_under_its_lock(db: Db) {
    let forebay = Forebay::serve(&db, &db.users(""));
    let (mut client, mut other) = (forebay.client(), forebay.client());
    let attempt =
        |reply| format!("MULTI => OK \n HINCRBY user:2 visits 1 => QUEUED \n EXEC => {reply}");
    client.expect(&format!("WATCH seen:1 user:2 name:9 => OK \n {}", attempt("[1]")));

    client.expect("WATCH seen:1 => OK");
    db.run("UPDATE users SET name = 'direct' WHERE id = 1");
    client.expect(&format!(
        "{} \n WATCH seen:1 => OK \n GET seen:1 => direct \n {}",
        attempt("nil"),
        attempt("[2]")
    ));

    client.expect("WATCH name:9 => OK");
    other.expect("SET name:9 New => OK");
    client.expect(&attempt("nil"));

    // It changes back, but the client has seen it in between.
    client.expect("WATCH name:9 => OK");
    other.expect("SET name:9 Between => OK");
    client.expect("GET name:9 => Between");
    other.expect("SET name:9 New => OK");
    client.expect(&attempt("nil"));

    client.expect(
        "
        WATCH plain => OK
        MULTI => OK
        SET name:1 x => !ERR cannot watch one kind of key
        EXEC => !EXECABORT
    ",
    );
    assert_eq!(db.run("SELECT visits FROM users WHERE id = 2"), "2");
}

fn optimistic_increments_lose_nothing(db: Db) {
    let forebay = Forebay::serve(&db, &db.users(""));
    increment_optimistically(&forebay, "user:1");
    assert_eq!(db.run("SELECT visits FROM users WHERE id = 1"), "80");
}

pub fn increment_optimistically(forebay: &Forebay, key: &str) {
    let worker = || {
        let (mut client, mut done) = (forebay.client(), 0);
        while done < 20 {
            let seen = client.pipeline([format!("WATCH {key}"), format!("HGET {key} visits")]);
            let next = seen[1].parse().unwrap_or(0) + 1;
            let replies = client.pipeline(["MULTI", &format!("HMSET {key} visits {next}"), "EXEC"]);
            assert!(replies[2] == "[OK]" || replies[2] == "nil", "{replies:?}");
            done += usize::from(replies[2] == "[OK]");
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(worker)));
    forebay.client().expect(&format!("HGET {key} visits => 80"));
}

#[test]
fn optimistic_increments_on_a_built_in_key() {
    increment_optimistically(&Forebay::with_users("").0, "plain");
}

#[test]
fn a_transaction_of_reads_uses_the_cache_and_an_endless_one_is_refused() {
    let (forebay, _db) = Forebay::with_users("[limits]\nrequest = '10KB'");
    let mut client = forebay.client();
    for _ in 0..2 {
        client.expect(
            "MULTI => OK \n GET seen:1 => QUEUED \n INCRBY plain 0 => QUEUED \n EXEC => [Ada, 0]",
        );
    }
    assert_eq!((client.stat("db_reads"), client.stat("db_commits")), (1, 0));
    let replies =
        client.pipeline([&["MULTI"], &["INCR plain"; 500][..], &["EXEC", "GET plain"]].concat());
    assert!(
        replies[500].contains("limits.request")
            && replies[501].starts_with("!EXECABORT")
            && replies[502] == "0"
    );
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn with_an_upstream_routed_and_plain_keys_share_commands_and_transactions() {
    let redis = Redis::start();
    let (forebay, db) = Forebay::with_users(&redis.settings());
    increment_optimistically(&forebay, "plain");
    forebay.client().expect_pipelined(
        "
        SET a 1 => OK
        MGET a seen:1 b plain seen:x => [1, Ada, nil, nil, nil]
        EXISTS a seen:1 b plain => 3
        MULTI => OK
        INCR a => QUEUED
        MGET seen:2 a => QUEUED
        ECHO between => QUEUED
        SELECT 1 => QUEUED
        LPUSH a x => QUEUED
        EXEC => [2, [Bob, 2], between, OK, 1]
        TYPE a => list
        SELECT 0 => OK
        MULTI => OK
        SET name:1 Eve => QUEUED
        GET a => QUEUED
        PUBLISH news x => QUEUED
        EXEC => [OK, 2, 0]
        MSET a 1 name:1 x => !ERR cannot be written together
        DEL a user:2 b => 2
        MULTI => OK
        SET name:1 Zed => QUEUED
        EVAL 'return 1' 0 => !ERR cannot be written together
        DISCARD => OK
    ",
    );
    assert_eq!(db.run("SELECT name FROM users"), "Eve");
    forebay.client().expect("TYPE a => none");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_row_that_appears_after_its_absence_was_checked_fails_the_transaction() {
    let db = Db::postgres();
    let forebay = Forebay::serve(&db, &db.users(""));
    let (mut client, mut other_program) = (forebay.client(), db.connect());
    client.expect("WATCH name:9 => OK \n MULTI => OK \n SET name:1 first => QUEUED \n SET name:9 mine => QUEUED");
    other_program.run("BEGIN; UPDATE users SET visits = 1 WHERE id = 1; INSERT INTO users VALUES (9, 'theirs', 0)");
    client.send("EXEC");
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    crate::support::eventually("it has checked, and waits for row 1", || db.run(waiting) == "1");
    other_program.run("COMMIT");
    assert_eq!(client.reply().to_string(), "nil");
    assert_eq!(db.run("SELECT name FROM users ORDER BY id"), "Ada;Bob;theirs");
}
