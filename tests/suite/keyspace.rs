//! The built-in keyspace: listing, eviction, and what needs a real Redis.

use std::collections::HashSet;

use crate::support::{Client, Forebay, Reply};

/// Runs `command CURSOR` to its end, and `between` after each step.
pub fn scan_all(
    client: &mut Client,
    command: &str,
    mut between: impl FnMut(&mut Client),
) -> HashSet<String> {
    let (mut found, mut cursor) = (HashSet::new(), "0".to_owned());
    loop {
        client.send(&command.replace("CURSOR", &cursor));
        let Reply::Nested(_, reply) = client.reply() else { panic!("{command}") };
        let Reply::Nested(_, keys) = &reply[1] else { panic!("{reply:?}") };
        found.extend(keys.iter().map(Reply::to_string));
        cursor = reply[0].to_string();
        assert!(cursor.parse::<u64>().unwrap() < 1 << 53);
        if cursor == "0" {
            return found;
        }
        between(client);
    }
}

#[test]
fn a_scan_finds_all_that_stays_while_other_keys_come_and_go() {
    let (forebay, _db) = Forebay::with_users("");
    for (scan, set, delete) in
        [("SCAN CURSOR COUNT 20", "SET", "DEL"), ("HSCAN h CURSOR COUNT 20", "HSET h", "HDEL h")]
    {
        let (mut client, mut step) = (forebay.client(), 0);
        client.pipeline(
            (0..2000).flat_map(|id| [format!("{set} goes{id} 1"), format!("{set} stays{id} 1")]),
        );
        let found =
            scan_all(&mut client, scan, |client| {
                client.pipeline((step..step + 12).flat_map(|id| {
                    [format!("{delete} goes{id}"), format!("{set} comes{} 1", id / 2)]
                }));
                step += 12;
            });
        assert!((0..2000).all(|id| found.contains(&format!("stays{id}"))), "{scan}");
    }
}

#[test]
fn listings_show_cached_keys_but_none_whose_del_deletes_a_row() {
    let (forebay, _db) = Forebay::with_users("");
    let mut client = forebay.client();
    client.pipeline(["SET plain 1", "GET name:1", "GET name:9", "HGETALL user:1"]);
    assert_eq!(
        scan_all(&mut client, "SCAN CURSOR COUNT 1", |_| ()),
        ["plain", "name:1"].map(String::from).into()
    );
    client.expect(
        "
        KEYS n* => [name:1]
        SCAN 0 TYPE hash => [0, []]
        DBSIZE => 2
        SELECT 1 => OK
        DBSIZE => 0
        SET user:1 shadow => OK
        SWAPDB 0 1 => OK
        SELECT 0 => OK
        RANDOMKEY => nil
    ",
    );
}

#[test]
fn other_commands_name_the_route_or_say_that_they_need_redis() {
    Forebay::with_users("").0.client().expect(
        "
        LPUSH list 1 => !ERR needs a Redis behind Forebay
        EVAL 'return 1' 0 => !ERR [redis]
        SUBSCRIBE news => !ERR [redis]
        LPUSH name:1 1 => !ERR route name:{id}
        APPEND name:1 x => !ERR route name:{id}
        GETDEL name:1 => !ERR route name:{id}
        RENAME plain name:1 => !ERR route name:{id}
        MSETNX plain 1 name:abc 1 => !ERR route name:{id}
    ",
    );
}

#[test]
fn each_eviction_policy_drops_what_it_should() {
    let value = "x".repeat(1000);
    for (policy, keeps_lasting, keeps_used) in [
        ("noeviction", true, true),
        ("allkeys-lru", false, true),
        ("allkeys-lfu", false, true),
        ("allkeys-random", false, false),
        ("volatile-lru", true, true),
        ("volatile-lfu", true, true),
        ("volatile-random", true, false),
        ("volatile-ttl", true, true),
    ] {
        let (forebay, _db) = Forebay::with_users(&format!(
            "[cache]\nplain_memory = '500KB'\nplain_eviction = '{policy}'"
        ));
        let mut client = forebay.client();
        client.pipeline((0..20).flat_map(|id| {
            [format!("SET lasting{id} {value}"), format!("SET used{id} {value} EX 900000")]
        }));
        let mut refused = 0;
        for round in 0..100 {
            // Recency is counted in milliseconds.
            std::thread::sleep(std::time::Duration::from_millis(1));
            client.pipeline((0..100).map(|id| format!("GET used{}", id % 20)));
            let replies =
                client.pipeline((0..30).map(|id| format!("SET other{round}:{id} {value} EX 9000")));
            refused += replies.iter().filter(|reply| reply.starts_with("!OOM")).count();
        }
        let mut kept = |name| {
            client
                .pipeline((0..20).map(|id| format!("EXISTS {name}{id}")))
                .iter()
                .filter(|it| *it == "1")
                .count()
        };
        assert_eq!(
            (kept("lasting") == 20, kept("used") >= 15),
            (keeps_lasting, keeps_used),
            "{policy}"
        );
        assert_eq!(refused > 0, policy == "noeviction", "{policy}");
        assert!(client.stat("used_memory") < 502_000, "{policy}");
    }
}

#[test]
fn commands_on_several_keys_are_atomic_across_threads() {
    let (forebay, _db) = Forebay::with_users("workers = 2");
    std::thread::scope(|scope| {
        scope.spawn(|| forebay.client().pipeline((0..3000).map(|n| format!("MSET a {n} b {n}"))));
        scope.spawn(|| {
            forebay.client().pipeline(["MULTI", "INCR a", "INCR b", "EXEC"].repeat(1000))
        });
        for pair in forebay.client().pipeline(vec!["MGET a b"; 5000]) {
            let (a, b) = pair.trim_matches(['[', ']']).split_once(", ").unwrap();
            assert_eq!(a, b);
        }
    });
}
