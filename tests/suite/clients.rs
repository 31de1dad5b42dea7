//! Real client libraries, configured as they come.

use std::collections::HashMap;
use std::process::Command;

use redis::Commands;

use crate::support::{Db, Forebay, Redis, run, server_address};

/// Runs `test` on the built-in keyspace and with an upstream, and tells it which.
pub fn on_both_keyspaces(test: impl Fn(&Forebay, &Db, bool)) {
    let redis = Redis::start();
    for settings in [String::new(), redis.settings()] {
        let (forebay, db) = Forebay::with_users(&settings);
        test(&forebay, &db, !settings.is_empty());
    }
}

/// Each script leaves user 1 named Eve, with two visits.
fn script(program: &str, name: &str) {
    let clients = server_address("FOREBAY_TEST_CLIENTS");
    on_both_keyspaces(|forebay, db, has_upstream| {
        let mut command = Command::new(program.replace("$CLIENTS", &clients));
        command.arg(format!("{}/tests/clients/{name}", env!("CARGO_MANIFEST_DIR")));
        command.arg(forebay.address.port().to_string()).args(has_upstream.then_some("upstream"));
        run(command.env("NODE_PATH", format!("{clients}/node/node_modules")));
        assert_eq!(db.run("SELECT name, visits FROM users ORDER BY id"), "Eve,2;Bob,0");
    });
}

#[test]
#[ignore = "needs the clients of tests/run"]
fn redis_py() {
    script("$CLIENTS/python/bin/python", "redis_py.py");
}

#[test]
#[ignore = "needs the clients of tests/run"]
fn django() {
    script("$CLIENTS/python/bin/python", "django_cache.py");
}

#[test]
#[ignore = "needs the clients of tests/run"]
fn node_redis() {
    script("node", "node_redis.cjs");
}

#[test]
#[ignore = "needs the clients of tests/run"]
fn ioredis() {
    script("node", "ioredis.cjs");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn redis_rs() {
    on_both_keyspaces(|forebay, _, has_upstream| {
        for (query, name) in [("", "Eve"), ("?protocol=resp3", "Zoe")] {
            let client = redis::Client::open(format!("redis://{}{query}", forebay.address));
            let connection = &mut client.unwrap().get_connection().unwrap();
            let () = connection.set("name:1", name).unwrap();
            let user: HashMap<String, String> = connection.hgetall("user:1").unwrap();
            assert_eq!(user["name"], name);
            let mut pipe = redis::pipe();
            pipe.atomic()
                .set_ex("plain", 1, 900)
                .ignore()
                .get("name:1")
                .get("name:9")
                .incr("plain", 1);
            assert_eq!(pipe.query(connection), Ok((name.to_owned(), None::<String>, 2)));
            assert_eq!(
                connection.scan_match("pl*").unwrap().collect::<Result<Vec<String>, _>>().unwrap(),
                ["plain"]
            );
            assert_eq!(
                redis::Script::new("return 7").invoke(connection).ok(),
                has_upstream.then_some(7)
            );
        }
    });
}
