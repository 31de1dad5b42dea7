//! Connections, the handshake, and plain keys.

use std::net::Shutdown;

use crate::support::{Client, Db, Forebay, Reply, eventually};

fn serve(settings: &str) -> (Forebay, Db) {
    let db = Db::sqlite();
    db.run("CREATE TABLE t (id INT PRIMARY KEY, name TEXT); INSERT INTO t VALUES (1, 'one')");
    let route = "[[route]]\nkey = 't:{id}'\ntable = 't'\nformat = 'hash'\nwrites = 'through'";
    (
        Forebay::serve(
            &db,
            &format!("{settings}\n[database]\nurl = '$URL'\ntimeout = '30s'\n{route}"),
        ),
        db,
    )
}

#[test]
fn nulls_and_hashes_follow_the_protocol_version() {
    let (forebay, _db) = serve("");
    let mut client = forebay.client();
    for (version, nil, map) in
        [("2", Reply::Line('$', "-1".into()), '*'), ("3", Reply::Line('_', String::new()), '%')]
    {
        let Reply::Nested(marker, hello) = client.call_words(&["HELLO", version]) else { panic!() };
        assert_eq!((marker, &hello[5]), (map, &Reply::Line(':', version.into())));
        assert_eq!(client.call_words(&["GET", "t:2"]), nil);
        assert!(
            matches!(client.call_words(&["HGETALL", "t:1"]), Reply::Nested(marker, _) if marker == map)
        );
    }
}

#[test]
fn inline_commands_work_and_a_half_closed_client_gets_its_replies() {
    let (forebay, _db) = serve("");
    let mut client = forebay.client();
    client.send_raw("HSET t:1 name \"a b\"\n\r\nHGET t:1 name\r\n");
    client.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!([(); 3].map(|()| client.reply().to_string()), ["0", "a b", "closed"]);
}

#[test]
fn a_bad_frame_is_named_after_the_replies_before_it_and_nothing_behind_it_runs() {
    let (forebay, db) = serve("[limits]\nrequest = '1MiB'");
    let oversized = Client::encode(&["HSET", "t:1", "name", &"x".repeat(3 << 20)]);
    for (frame, cause) in [
        (&b"*1\r\n+x\r\n"[..], "expected '$'"),
        (&oversized, "at most 1048576 bytes"),
        (b"POST / HTTP/1.1\r\n", "closed"),
    ] {
        let mut client = forebay.client();
        client.send_raw([b"HGET t:1 name\n", frame, b"HSET t:1 name lost\n"].concat());
        assert_eq!(client.reply().to_string(), "one");
        assert!(client.reply().to_string().contains(cause), "{cause}");
        assert_eq!(client.reply(), Reply::Closed);
    }
    assert_eq!(db.run("SELECT name FROM t"), "one");
}

#[test]
fn an_unknown_command_leaves_the_connection_open() {
    let (forebay, _db) = serve("");
    let mut client = forebay.client();
    let reply = client.call_words(&["NO\r\n+OK", "a"]).to_string();
    assert_eq!(reply, "!ERR unknown command 'NO  +OK', with args beginning with: 'a' ");
    client.expect(
        "
        GET => !ERR wrong number of arguments for 'get' command
        CLIENT MAINT_NOTIFICATIONS ON => !ERR unknown subcommand
        CLUSTER INFO => !ERR cluster support disabled
        READONLY => OK
        SELECT 16 => !ERR out of range
        CONFIG GET databases => [databases, 16]
        ECHO hi => hi
    ",
    );
}

#[test]
fn a_password_guards_everything_but_the_handshake() {
    let (forebay, _db) = serve("password = 'secret'");
    forebay.client().expect_pipelined(&format!(
        "
        HGET t:1 name => !NOAUTH
        HELLO 3 => !NOAUTH
        AUTH wrong => !WRONGPASS
        AUTH other secret => !WRONGPASS
        AUTH secret => OK
        SET big {} => OK
    ",
        "x".repeat(100_000)
    ));
    let mut client = forebay.client();
    assert!(client.call("HELLO 3 AUTH default secret SETNAME me").contains("proto, 3"));
    client.expect("CLIENT GETNAME => me \n HGET t:1 name => one");
    forebay.client().expect(&format!("ECHO {} => !ERR at most 16384 bytes", "x".repeat(20_000)));
}

#[test]
fn clients_past_the_limit_are_told_so() {
    let (forebay, _db) = serve("[limits]\nclients = 1");
    let mut first = forebay.client();
    first.expect("PING => PONG");
    assert_eq!(forebay.client().reply().to_string(), "!ERR max number of clients reached");
    first.expect("QUIT => OK");
    eventually("the place is free", || forebay.client().call("PING") == "PONG");
}

#[test]
fn a_client_may_send_a_long_pipeline_before_it_reads() {
    let (forebay, _db) = serve("");
    let (mut client, value) = (forebay.client(), "x".repeat(1000));
    let replies = client.pipeline(vec![format!("ECHO {value}"); 40_000]);
    assert!(replies.iter().all(|reply| *reply == value));
}

#[test]
fn sigterm_answers_what_was_accepted() {
    let (mut forebay, db) = serve("");
    let (mut writer, mut idle, mut other_program) =
        (forebay.client(), forebay.client(), db.connect());
    other_program.run("BEGIN IMMEDIATE");
    let before = idle.stat("commands");
    writer.send_raw("HSET t:1 name two\nHGET t:1 name\n");
    let mut own = before..;
    eventually("the write is accepted", || idle.stat("commands") > own.next().unwrap() + 1);
    forebay.process.signal("TERM");
    assert_eq!(idle.reply(), Reply::Closed);
    other_program.run("COMMIT");
    assert_eq!([(); 3].map(|()| writer.reply().to_string()), ["0", "two", "closed"]);
    assert!(forebay.process.0.wait().unwrap().success());
}

#[test]
fn plain_keys_count_expire_and_stay_within_their_memory() {
    let (forebay, _db) = serve("[cache]\nplain_memory = '64KiB'");
    let mut client = forebay.client();
    client.expect(&format!(
        "
        SET a 1 EX 100000 => OK
        INCR a => 2
        PERSIST a => 1
        TTL a => -1
        SELECT 1 => OK
        GET a => nil
        SET big {} => OK
        SET more 1 => !OOM
        PEXPIRE big 1 => 1
    ",
        "x".repeat(70_000)
    ));
    eventually("it is swept unread", || client.call("SET more 1") == "OK");
    client.expect("SELECT 0 => OK \n DEL a big => 1");
}
