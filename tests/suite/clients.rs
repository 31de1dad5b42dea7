//! Real clients, configured as they come.

use std::collections::HashMap;
use std::process::Command;

use redis::Commands;

use crate::support::{Db, Forebay, server_address};

fn serve() -> (Forebay, Db) {
    let db = Db::sqlite();
    db.run("CREATE TABLE users (id INT PRIMARY KEY, name TEXT, visits INT); INSERT INTO users VALUES (1, 'Ada', 0)");
    let routes = r#"
        [[route]]
        key = "user:{id}"
        table = "users"
        format = "hash"
        writes = "through"
        [[route]]
        key = "name:{id}"
        table = "users"
        columns = ["name"]
        writes = "through"
        inserts = true
    "#;
    (Forebay::serve(&db, routes), db)
}

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}\n{printed}");
    printed
}

fn tool(name: &str, forebay: &Forebay, arguments: &str) -> String {
    run(Command::new(name)
        .args(["-p", &forebay.address.port().to_string()])
        .args(arguments.split(' ')))
}

#[test]
fn redis_rs() {
    let (forebay, _db) = serve();
    for protocol in ["resp2", "resp3"] {
        let client =
            redis::Client::open(format!("redis://{}?protocol={protocol}", forebay.address));
        let mut connection = client.unwrap().get_connection().unwrap();
        let () = connection.set("name:1", protocol).unwrap();
        let user: HashMap<String, String> = connection.hgetall("user:1").unwrap();
        assert_eq!(user["name"], protocol);
        let names: (String, Option<String>) =
            redis::pipe().get("name:1").get("name:2").query(&mut connection).unwrap();
        assert_eq!(names, (protocol.into(), None));
    }
}

#[test]
#[ignore = "needs the clients of tests/run"]
fn redis_py() {
    let (forebay, db) = serve();
    let python = format!("{}/python/bin/python", server_address("FOREBAY_TEST_CLIENTS"));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/redis_py.py");
    run(Command::new(python).arg(script).arg(forebay.address.port().to_string()));
    assert_eq!(db.run("SELECT name, visits FROM users"), "Eve,2");
}

#[test]
#[ignore = "needs the clients of tests/run"]
fn redis_cli_and_redis_benchmark() {
    let (forebay, db) = serve();
    assert_eq!(tool("redis-cli", &forebay, "SET name:1 Eve"), "OK\n");
    assert_eq!(tool("redis-cli", &forebay, "-3 GET name:1"), "Eve\n");
    let printed =
        tool("redis-benchmark", &forebay, "-q -n 500 -P 4 -t ping,set,get,incr,hset,mset");
    assert!(
        !printed.contains("WARN") && printed.matches("requests per second").count() == 7,
        "{printed}"
    );
    tool("redis-benchmark", &forebay, "-q -n 2000 -P 8 -r 10 SET name:__rand_int__ x");
    assert_eq!(db.run("SELECT count(*) FROM users WHERE name = 'x'"), "10");
}
