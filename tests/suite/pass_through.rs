//! Plain keys with a Redis behind Forebay.

use crate::keyspace::scan_all;
use crate::support::{Client, Db, Forebay, Redis, Relay, Reply, check, eventually};

fn start(more: &str) -> (Forebay, Redis, Db) {
    let redis = Redis::start();
    let (forebay, db) = Forebay::with_users(&(redis.settings() + more));
    (forebay, redis, db)
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn no_clients_state_reaches_another() {
    let (forebay, redis, _db) = start("");
    let (mut first, mut second) = (forebay.client(), forebay.client());
    first.call("HELLO 3");
    first.expect(
        "SELECT 2 => OK \n HSET k f first => 1 \n WATCH k => OK \n MULTI => OK \n DEL k => QUEUED",
    );
    second.expect("HSET k f second => 1");
    assert!(matches!(second.call_words(&["HGETALL", "k"]), Reply::Nested('*', _)));
    first.expect("EXEC => [1] \n RESET => RESET \n HGET k f => second");
    let mut others: Vec<_> = (0..20).map(|_| forebay.client()).collect();
    others.iter_mut().for_each(|client| client.expect("HGET k f => second"));
    assert!(redis.client().stat("connected_clients") < 8, "they share connections");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_command_is_not_run_where_redis_refuses_its_database() {
    let (forebay, redis, _db) = start("");
    let (mut client, mut direct) = (forebay.client(), redis.client());
    client.expect("RPUSH jobs one two => 2 \n BLPOP jobs 1 => [jobs, one]");
    direct.expect("ACL SETUSER default -select => OK");
    client.expect(
        "SELECT 1 => OK \n BLPOP jobs 1 => !ERR was not run \n LPOP jobs => !ERR was not run",
    );
    direct.expect("LLEN jobs => 1");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_blocked_client_delays_nobody_and_takes_nothing_once_it_has_gone() {
    let (forebay, redis, _db) = start("");
    let (mut leaving, mut waiting, mut other) =
        (forebay.client(), forebay.client(), forebay.client());
    let blocked = |count| eventually("blocked", || redis.client().stat("blocked_clients") == count);
    leaving.send("BLPOP jobs 0");
    blocked(1);
    waiting.send("BLPOP jobs 0");
    waiting.send("GET seen:1");
    blocked(2);
    drop(leaving);
    blocked(1);
    let mut reader = forebay.client();
    reader.expect("XGROUP CREATE log streams 0 MKSTREAM => OK");
    reader.send("XREADGROUP GROUP streams streams BLOCK 0 STREAMS log >");
    reader.send_raw("PING\r\n".repeat(50_000));
    blocked(2);
    other.expect("EXISTS log => 1");
    drop(reader);
    blocked(1);
    other.expect("XREAD BLOCK 1 STREAMS s 0 => nil \n RPUSH jobs one => 1 \n WAIT 0 0 => 0");
    assert_eq!([(); 2].map(|()| waiting.reply().to_string()), ["[jobs, one]", "Ada"]);
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn subscribers_get_what_they_would_from_redis() {
    let (forebay, redis, _db) = start("");
    for version in ["2", "3"] {
        let transcripts = [forebay.client(), redis.client()].map(|mut client| {
            let mut heard = Vec::new();
            client.call(&format!("HELLO {version}"));
            let mut step = |command: &str, published: &str, frames| {
                client.send(command);
                heard.push(client.reply());
                published
                    .split(',')
                    .filter(|it| !it.is_empty())
                    .for_each(|it| _ = forebay.client().call(it));
                heard.extend((1..frames).map(|_| client.reply()));
            };
            step("UNSUBSCRIBE", "", 1);
            step("SUBSCRIBE a b", "", 2);
            step("PSUBSCRIBE a*", "PUBLISH a one", 3);
            step("SSUBSCRIBE s", "SPUBLISH s two", 2);
            step("PING", "", 1);
            step("GET k", "", 1);
            step("SUBSCRIBE", "", 1);
            step("UNSUBSCRIBE b a", "", 2);
            step("PUNSUBSCRIBE", "", 1);
            step("SUNSUBSCRIBE", "", 1);
            step("GET k", "", 1);
            heard
        });
        assert_eq!(transcripts[0], transcripts[1], "RESP{version}");
    }
    let mut client = forebay.client();
    client.call("HELLO 3");
    client.expect_pipelined("SUBSCRIBE a => [subscribe, a, 1] \n GET seen:1 => Ada");
    drop(redis);
    assert_eq!(client.reply(), Reply::Closed, "so that it subscribes again");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn forebays_own_keys_and_keys_that_a_route_hides_are_out_of_reach() {
    let (forebay, redis, db) = start("");
    redis.client().pipeline([
        "MSET forebay:own 1 user:1 legacy plain 1",
        "SELECT 3",
        "MSET forebay:own 1 plain 1",
    ]);
    let mut client = forebay.client();
    client.expect(
        "
        GET forebay:own => !ERR Forebay's own
        DEL plain forebay:own => !ERR Forebay's own
        MGET seen:1 forebay:own => !ERR Forebay's own
        RENAME plain forebay:x => !ERR Forebay's own
        EVAL 'return 1' 1 forebay:own => !ERR Forebay's own
        SORT list STORE forebay:x => !ERR Forebay's own
        XREAD COUNT 1 STREAMS s forebay:own 0 0 => !ERR Forebay's own
        EVAL 'return 1' 2 plain user:1 => !ERR route user:{id}
        ZUNIONSTORE out 2 a name:1 => !ERR route name:{id}
        KEYS * => [plain]
        DBSIZE => 1
        GET seen:1 => Ada
    ",
    );
    assert_eq!(
        scan_all(&mut client, "SCAN CURSOR COUNT 1", |_| ()),
        ["plain", "seen:1"].map(String::from).into()
    );
    client.expect("FLUSHALL => OK \n RANDOMKEY => nil");
    assert_eq!(
        redis.client().pipeline([
            "KEYS [^f]*",
            "EXISTS forebay:own forebay:{fleet}",
            "SELECT 3",
            "KEYS *"
        ]),
        ["[]", "2", "OK", "[forebay:own]"]
    );
    assert_eq!(db.run("SELECT count(*) FROM users"), "2");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn commands_that_would_stop_or_reconfigure_redis_need_a_setting() {
    let (forebay, redis, _db) = start("allow = ['CONFIG SET', 'monitor']");
    let mut client = forebay.client();
    for command in [
        "SHUTDOWN NOSAVE",
        "REPLICAOF NO ONE",
        "DEBUG HELP",
        "MODULE LIST",
        "CONFIG REWRITE",
        "ACL USERS",
        "SWAPDB 0 1",
        "MONITOR",
        "SAVE",
    ] {
        client.expect(&format!("{command} => !ERR not passed on"));
    }
    client.expect(
        "
        CONFIG SET maxmemory-policy allkeys-lru masterauth hunter2 => OK
        CONFIG GET maxmemory-* masterauth => [maxmemory-policy, allkeys-lru]
        CLIENT PAUSE 1 => !ERR unknown subcommand
    ",
    );
    assert!(client.call("INFO").contains("maxmemory_policy:allkeys-lru"));
    redis.client().expect("PING => PONG");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_command_that_may_have_run_is_not_sent_again() {
    let redis = Redis::start();
    let relay = Relay::to(&format!("redis://@127.0.0.1:{}", redis.port));
    let (forebay, _db) =
        Forebay::with_users(&format!("[redis]\nurl = '{}'\ntimeout = '1s'", relay.url));
    let mut client = forebay.client();
    relay.stall_at("INCR");
    eventually("it is held", || {
        client.call("INCR n").contains("outcome of this command is unknown")
    });
    relay.release();
    eventually("it arrives after all", || redis.client().call("GET n") != "nil");
    eventually("Redis is used again", || client.call("GET n") == "1");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn without_redis_routes_still_work_and_a_lost_watch_fails_its_transaction() {
    let (forebay, redis, db) = start("");
    let (mut client, port, settings) = (forebay.client(), redis.port, redis.settings());
    client.expect("WATCH k => OK");
    drop(redis);
    eventually("it is noticed", || {
        client.call("INCR n") == "!ERR Redis cannot be reached; the command was not run"
    });
    client.expect("GET seen:1 => Ada \n PING => PONG");
    assert!(client.call("INFO").contains("role:master"));
    assert!(check(&db, &settings).unwrap_err().contains("cannot use Redis"));
    let _redis = Redis::configured(port, "save ''", &[]);
    client.expect("MULTI => OK \n INCR n => QUEUED \n EXEC => nil \n INCR n => 1");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_client_that_never_reads_is_held_back_and_delays_nobody() {
    let (redis, value) = (Redis::start(), "x".repeat(1 << 20));
    for (settings, key) in
        [(redis.settings(), "big"), (String::new(), "big"), (String::new(), "seen:ID")]
    {
        let (forebay, db) = Forebay::with_users(&settings);
        db.run(&format!("UPDATE users SET name = '{value}' WHERE id = 1"));
        let (mut hog, mut other) = (forebay.client(), forebay.client());
        other.call_words(&["SET", "big", &value]);
        // Other spellings of one row, so that each is a load.
        let gets = (0..3000).map(|zeros| {
            Client::encode(&["GET", &key.replace("ID", &format!("{}1", "0".repeat(zeros % 200)))])
        });
        hog.send_raw(gets.collect::<Vec<_>>().concat());
        assert_eq!(hog.reply().to_string(), value);
        for round in 1..=300 {
            other.expect(&format!("INCR other => {round}"));
        }
        let taken = other.stat("commands") - 301;
        assert!(taken < 100, "{key}: it ran {taken} GETs of 1 MiB");
        other.expect("DEL other => 1");
        assert!(
            (0..150).all(|_| hog.reply().to_string() == value),
            "it goes on when the client reads"
        );
    }
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_subscriber_gets_one_error_from_a_busy_redis_and_goes_on() {
    let (forebay, redis, _db) = start("");
    let (mut subscriber, mut hog, mut operator) =
        (forebay.client(), redis.client(), redis.client());
    subscriber.expect("SUBSCRIBE a => [subscribe, a, 1]");
    operator.expect("CONFIG SET busy-reply-threshold 1 => OK");
    hog.send("EVAL 'while true do end' 0");
    eventually("it is busy", || operator.call("PING").starts_with("!BUSY"));
    subscriber.expect("SUBSCRIBE b => !BUSY \n PING => [pong, ]");
    operator.expect("SCRIPT KILL => OK");
    hog.reply();
    subscriber.expect("SUBSCRIBE b => [subscribe, b, 2]");
}
