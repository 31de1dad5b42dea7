//! Input past a limit is refused quickly, in little memory, while other clients carry on.

use std::process::Command;

use crate::support::{Client, Db, Forebay, Reply, config_file, eventually};

on_each_database!(deep_json_and_a_million_rows_are_refused);

const SETTINGS: &str = "
    [limits]
    request = '1MiB'
    [[route]]
    key = 'name:{id}'
    table = 't'
    columns = ['name']
";
const MEMORY_CAP: &str = "--data=268435456";

fn serve_under(limit: &str, db: &Db, routes: &str) -> Forebay {
    let mut command = Command::new("prlimit");
    command.args([limit, &Forebay::program(), "serve", "--config"]);
    // Or the allocator would ask for a gigabyte at once.
    command
        .arg(config_file(db, &format!("{SETTINGS}{routes}")))
        .env("MIMALLOC_ARENA_RESERVE", "32MiB");
    Forebay::spawn(&mut command)
}

fn table(db: &Db) {
    db.run("CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(20), doc TEXT)");
    db.fill("t", 100);
}

fn capped() -> (Forebay, Db) {
    let db = Db::sqlite();
    table(&db);
    (serve_under(MEMORY_CAP, &db, ""), db)
}

#[test]
fn huge_lengths_and_endless_lines_end_only_their_own_connection() {
    let (forebay, _db) = capped();
    for (start, cause) in [
        ("*2000000000\r\n", "invalid multibulk length"),
        ("*2\r\n$3\r\nGET\r\n$999999999999\r\n", "invalid bulk length"),
        ("*1", "invalid multibulk length"),
        ("GET ", "too big inline request"),
    ] {
        let mut client = forebay.client();
        client.send_raw(format!("{start}{}", "1".repeat(100_000)));
        assert!(client.reply().to_string().contains(cause), "{cause}");
        assert_eq!(client.reply(), Reply::Closed);
        forebay.client().expect("GET name:1 => n1");
    }
}

#[test]
fn slow_senders_hold_only_what_they_have_sent() {
    let (forebay, _db) = capped();
    let mut slow: Vec<_> = (0..500).map(|_| forebay.client()).collect();
    for byte in b"*2\r\n$4\r\nECHO\r\n$1000000\r\nxx" {
        slow.iter_mut().for_each(|client| client.send_raw([*byte]));
        forebay.client().expect("GET name:1 => n1");
    }
    slow[0].send_raw("x".repeat(999_998) + "\r\n");
    assert_eq!(slow[0].reply().to_string().len(), 1_000_000);
}

#[test]
fn an_endless_transaction_keeps_nothing_past_the_limit() {
    let (forebay, _db) = capped();
    let (mut client, command) = (forebay.client(), Client::encode(&["ECHO", &"x".repeat(500_000)]));
    client.expect("MULTI => OK");
    for sent in 0..1000 {
        client.send_raw(&command);
        assert_eq!(client.reply().to_string().contains("over `limits.request`"), sent >= 2);
    }
    client.expect("EXEC => !EXECABORT \n GET name:1 => n1");
}

#[test]
fn a_glob_that_could_take_long_is_refused() {
    let (forebay, _db) = capped();
    let (mut client, long) = (forebay.client(), "a".repeat(400_000));
    client.expect(&format!(
        "SET {long} 1 => OK
        HSET h {long} 1 => 1
        KEYS {stars}b => []
        KEYS {prefix}b* => []
        KEYS *{tail}b => !ERR pattern
        KEYS [{tail}] => !ERR pattern
        SCAN 0 MATCH *{tail}b => !ERR pattern
        HSCAN h 0 MATCH *{tail}b => !ERR pattern",
        stars = "*a".repeat(30),
        prefix = &long[..2000],
        tail = &long[..200_000],
    ));
}

#[test]
fn with_few_descriptors_clients_are_turned_away_before_the_database_is() {
    let db = Db::sqlite();
    table(&db);
    let forebay = serve_under("--nofile=200", &db, "");
    let mut clients: Vec<_> = (0..300).map(|_| forebay.client()).collect();
    assert_eq!(clients.pop().unwrap().reply().to_string(), "!ERR max number of clients reached");
    clients[0].expect("GET name:1 => n1");
    assert!(forebay.log().contains("ulimit -n"), "{}", forebay.log());
    drop(clients);
    eventually("there is room again", || forebay.client().call("GET name:2") == "n2");
}

fn deep_json_and_a_million_rows_are_refused(db: Db) {
    table(&db);
    db.run("CREATE VIEW many AS SELECT a.id, b.name FROM t a, t b, t c, t d");
    let routes = "
        [[route]]
        key = 'doc:{id}'
        table = 't'
        columns = ['id', 'doc']
        json = ['doc']
        writes = 'through'
        [[route]]
        key = 'many:{id}'
        table = 'many'
        format = 'rows'";
    let forebay = serve_under(MEMORY_CAP, &db, routes);
    let (mut client, deep) = (forebay.client(), "[".repeat(400_000));
    client.expect(&format!("SET doc:1 {{\"doc\":{deep} => !ERR JSON"));
    // Nothing recurses over it, so it is a matter of what the column takes.
    let whole = format!("{{\"id\":1,\"doc\":{}{}}}", &deep[..30_000], "]".repeat(30_000));
    client.expect(&format!("SET doc:1 {whole} => OK \n GET doc:1 => {whole}"));
    let absent: String = (-20..0).map(|id| format!(" many:{id}")).collect();
    client.call(&format!("MGET{absent}"));
    let others = absent.replace('-', "-10");
    client.expect(&format!(
        "MGET{others} many:1 => !DBERR over `limits.request` \n GET name:1 => n1"
    ));
}

#[test]
fn a_few_words_cannot_multiply_a_value_without_bound() {
    let db = Db::sqlite();
    table(&db);
    let forebay = serve_under(MEMORY_CAP, &db, "[cache]\nplain_memory = '8MiB'");
    let (mut client, many) = (forebay.client(), " big".repeat(10_000));
    client.expect(&format!(
        "SETRANGE big 999999 x => 1000000
        EXISTS{many} => 10000
        MGET{many} => !ERR over 512 MiB
        MULTI => OK \n EXISTS name:1{many} => QUEUED \n EXEC => [10001]
        MULTI => OK"
    ));
    client.pipeline((0..1000).map(|number| format!("SETRANGE k{number} 999999 x")));
    let replies = client.call("EXEC");
    assert!(replies.starts_with("[1000000, ") && replies.matches("!OOM").count() > 900);
}

#[test]
fn a_transaction_whose_reply_grows_too_long_still_runs_to_its_end() {
    let (forebay, _db) = Forebay::with_users("");
    let mut client = forebay.client();
    client.expect("SETRANGE big 1048575 x => 1048576 \n MULTI => OK");
    client.pipeline(["GET big"; 2000].into_iter().chain(["INCR n"]));
    let Reply::Nested(_, replies) = client.call_words(&["EXEC"]) else { panic!("no array") };
    let is_cut =
        |reply: &Reply| matches!(reply, Reply::Line('-', it) if it.contains("over 512 MiB"));
    assert_eq!((replies.len(), replies.iter().position(is_cut)), (2001, Some(512)));
    assert!(replies[512..].iter().all(is_cut));
    client.expect("GET n => 1");
}
