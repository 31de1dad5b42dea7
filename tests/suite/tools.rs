//! Redis's own tools, and the commands that operators use.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use crate::clients::on_both_keyspaces;
use crate::support::{Forebay, Process, Redis, Reply, eventually, free_port, run};

pub fn tool(name: &str, forebay: &Forebay, arguments: &str) -> Command {
    let mut command = Command::new(name);
    command.args(["-p", &forebay.address.port().to_string()]).args(arguments.split(' '));
    command
}

/// Reads until `text` has come.
pub fn read_until(from: &mut impl Read, text: &str) -> String {
    let mut seen = Vec::new();
    while !String::from_utf8_lossy(&seen).contains(text) {
        let mut buffer = [0; 4096];
        let length = from.read(&mut buffer).unwrap();
        assert!(length > 0, "no {text:?} in {}", String::from_utf8_lossy(&seen));
        seen.extend(&buffer[..length]);
    }
    String::from_utf8_lossy(&seen).into_owned()
}

#[test]
#[ignore = "needs the clients of tests/run"]
fn redis_cli_in_each_of_its_modes() {
    on_both_keyspaces(|forebay, db, _| {
        let cli = |arguments| tool("redis-cli", forebay, arguments);
        assert_eq!(run(&mut cli("SET name:1 Eve")), "OK\n");
        assert_eq!(run(&mut cli("-3 GET name:1")), "Eve\n");
        let input = db.directory.path().join("commands");
        std::fs::write(
            &input,
            (0..500).map(|id| format!("HSET plain{id} f 1\r\n")).collect::<String>(),
        )
        .unwrap();
        assert!(
            run(cli("--pipe").stdin(std::fs::File::open(input).unwrap()))
                .contains("errors: 0, replies: 500")
        );
        assert_eq!(run(&mut cli("--scan")).lines().count(), 501);
        assert!(run(&mut cli("--bigkeys")).contains("Sampled 501 keys"));
        let mut stat = Command::new("timeout");
        stat.args([
            "60",
            "stdbuf",
            "-oL",
            "redis-cli",
            "-p",
            &forebay.address.port().to_string(),
            "--stat",
        ]);
        let mut stat = Process::spawn(stat.stdout(Stdio::piped()));
        assert!(read_until(stat.0.stdout.as_mut().unwrap(), "(+0)").contains("\n500 "));
        stat.signal("TERM");

        // The prompt needs a terminal, which asks where the cursor is if it has no size.
        // Only a process in the foreground may use it.
        let session = format!(
            "stty cols 200 rows 50; timeout --foreground 60 redis-cli -p {}",
            forebay.address.port()
        );
        let mut terminal = Command::new("script");
        terminal
            .args(["-qfec", &session, "/dev/null"])
            .env("SHELL", "/bin/sh")
            .env("TERM", "xterm")
            .env("REDISCLI_HISTFILE", "/dev/null");
        let mut terminal = Process::spawn(terminal.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let (mut keyboard, mut screen) =
            (terminal.0.stdin.take().unwrap(), terminal.0.stdout.take().unwrap());
        read_until(&mut screen, "> ");
        keyboard.write_all(b"hget ").unwrap();
        read_until(&mut screen, "key field");
        keyboard.write_all(b"\x15help forebay.evict\r").unwrap();
        read_until(&mut screen, "Drops routed keys");
    });
}

#[test]
#[ignore = "needs the clients of tests/run"]
fn redis_benchmarks_default_run() {
    let redis = Redis::start();
    let (forebay, db) = Forebay::with_users(&redis.settings());
    let printed = run(&mut tool("redis-benchmark", &forebay, "-q -n 300"));
    assert!(
        !printed.contains("WARN") && printed.matches("requests per second").count() >= 20,
        "{printed}"
    );
    // It pads the numbers with zeros.
    db.run("INSERT INTO users (id) VALUES (0)");
    run(&mut tool(
        "redis-benchmark",
        &forebay,
        "-q -n 400 -c 10 -P 4 -r 3 HINCRBY user:__rand_int__ visits 1",
    ));
    assert!(db.run("SELECT sum(visits) FROM users").parse::<u32>().unwrap() >= 400);
}

#[test]
#[ignore = "needs the clients of tests/run"]
fn redis_exporter_finds_what_it_asks_for() {
    on_both_keyspaces(|forebay, _, _| {
        forebay.client().expect("SET plain 1 => OK");
        let address = format!("127.0.0.1:{}", free_port());
        let mut exporter = Command::new("prometheus-redis-exporter");
        exporter.args([
            "-redis.addr",
            &forebay.address.to_string(),
            "-web.listen-address",
            &address,
            "-export-client-list",
        ]);
        let mut exporter = Process::spawn(exporter.stderr(Stdio::piped()));
        eventually("it listens", || std::net::TcpStream::connect(&address).is_ok());
        let (mut http, mut page) = (std::net::TcpStream::connect(&address).unwrap(), String::new());
        http.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        http.read_to_string(&mut page).unwrap();
        for line in [
            "redis_up 1",
            "redis_db_keys{db=\"db0\"} 1",
            "redis_slowlog_length",
            "redis_connected_clients",
            "redis_config_maxclients",
        ] {
            assert!(page.contains(line), "{line}");
        }
        let (mut stderr, mut log) = (exporter.0.stderr.take().unwrap(), String::new());
        drop(exporter);
        stderr.read_to_string(&mut log).unwrap();
        assert!(!log.contains("level=error"), "{log}");
    });
}

#[test]
fn clients_are_listed_and_killed_and_slow_commands_logged() {
    let (forebay, db) = Forebay::with_users("");
    let (mut operator, mut victim, mut other_program) =
        (forebay.client(), forebay.client(), db.connect());
    victim.expect("CLIENT SETNAME victim => OK \n SELECT 3 => OK");
    let id = victim.call("CLIENT ID");
    let listed = operator.call(&format!("CLIENT LIST ID {id}"));
    assert!(
        listed.contains("name=victim") && listed.contains("db=3") && listed.lines().count() == 1,
        "{listed}"
    );
    operator.expect(&format!(
        "CLIENT KILL ID {id} => 1 \n CLIENT KILL 127.0.0.1:1 => !ERR No such client"
    ));
    assert_eq!(victim.reply(), Reply::Closed);

    let mut writer = forebay.client();
    eventually("a write that waits for a lock is logged", || {
        other_program.run("BEGIN IMMEDIATE");
        writer.send("SET name:1 private");
        std::thread::sleep(std::time::Duration::from_millis(30));
        other_program.run("COMMIT");
        writer.reply();
        operator.call("SLOWLOG GET 1").contains("[SET, name:1]")
    });
    operator.expect("SLOWLOG RESET => OK \n SLOWLOG LEN => 0");
}
