//! The same random commands go to Forebay and to a real Redis, and must get the same replies.

use fastrand::Rng;

use crate::support::{Client, Forebay, Redis, Reply, server_address};

/// Lower-case words stand for a value of that class, and `a|b` for one of them. `?` marks a word
/// that may be left out, and `+` joins words that go together.
const BUILT_IN: &str = "
    GET key; GET key; SET key value; SET key value ?NX|XX ?GET ?EX+ttl|PX+ms|EXAT+4000000000|KEEPTTL; SETNX key value;
    GETSET key value; SETEX key ttl value; PSETEX key ms value; GETDEL key; GETEX key; GETEX key PERSIST|EX+ttl;
    MGET key ?key ?key; MSET key value ?key+value; MSETNX key value ?key+value; STRLEN key; APPEND key value;
    GETRANGE key index index; SUBSTR key index index; SETRANGE key index value; INCR key; DECR key; INCRBY key int;
    DECRBY key int; INCRBYFLOAT key float; LCS key key ?LEN ?IDX ?MINMATCHLEN+index ?WITHMATCHLEN;
    HSET key field value ?field+value; HMSET key field value; HSETNX key field value; HGET key field; HGETALL key;
    HMGET key field ?field; HDEL key field ?field; HLEN key; HKEYS key; HVALS key; HEXISTS key field; HSTRLEN key field;
    HINCRBY key field int; HINCRBYFLOAT key field float; HSCAN key 0 ?MATCH+glob ?COUNT+index; HRANDFIELD key 100|0|x;
    DEL key ?key; UNLINK key; EXISTS key ?key; TOUCH key; TYPE key; RENAME key key; RENAMENX key key;
    COPY key key ?DB+db ?REPLACE; MOVE key db; KEYS glob; SCAN 0 COUNT 1000 ?MATCH+glob ?TYPE+type; DBSIZE;
    EXPIRE key ttl; PEXPIRE key ms ?NX|XX; EXPIREAT key when ?NX|XX|GT|LT ?XX|GT|LT; PERSIST key; TTL key; EXPIRETIME key;
    OBJECT NOSUCH key; PING ?value; ECHO value; SELECT db; NOSUCH ?value";

const ONLY_BUILT_IN: &str = "SWAPDB db db";

const ONLY_PASSED: &str = "
    LPUSH key value ?value; RPOP key ?index; LRANGE key index index; LMOVE key key LEFT RIGHT; LMPOP 2 key key LEFT;
    SADD key field ?field; SISMEMBER key field; SMEMBERS key; SINTERSTORE key key key; SORT key ALPHA ?STORE+key;
    ZADD key float field; ZINCRBY key float field; ZRANGE key index index ?WITHSCORES; ZSCORE key field;
    ZUNIONSTORE key 2 key key; XADD key id field value; XRANGE key - id; XREAD STREAMS key 0; XINFO GROUPS|NOSUCH key;
    SETBIT key index 1; BITCOUNT key; PFADD key field; GEOADD key 1.5 2.5 field; PUBLISH field value;
    EVAL return{KEYS[1],ARGV[1],1.5,false} 1 key value; EVAL return(redis.pcall('incr',KEYS[1])) 1 key";

const CLASSES: &[(&str, &[&str])] = &[
    ("key", &["a", "b", "c", "d", "e\r\n", ""]),
    ("field", &["f", "g", "h", "1"]),
    (
        "value",
        &[
            "",
            "x",
            "10",
            "-7",
            "007",
            "1.5",
            "9223372036854775807",
            "ohmytext",
            "mynewtext",
            "\0\r\n",
            " 1",
        ],
    ),
    ("int", &["1", "-3", "0", "9223372036854775807", "-9223372036854775808", "1.0", "+1"]),
    ("index", &["0", "1", "2", "5", "-1", "-3", "-100", "100"]),
    ("float", &["0.1", "0.2", "-1.5", "1000.1", "3e25", "1e-20", ".5", "5.", "1e", "abc"]),
    // Nothing expires while the test runs.
    ("ttl", &["100000", "200000", "0", "-1", "9223372036854775807"]),
    ("ms", &["100000000", "0", "-1", "9223372036854775807"]),
    ("when", &["4000000000", "5000000000", "1000"]),
    ("db", &["0", "1", "0", "1", "16", "-1"]),
    ("glob", &["*", "?", "[a-c]", "[^a]*", "\\a"]),
    ("type", &["string", "HASH"]),
    ("id", &["1-1", "2-1", "3-0"]),
];

fn pick<'a>(random: &mut Rng, choices: impl IntoIterator<Item = &'a str>) -> &'a str {
    random.choice(choices.into_iter().collect::<Vec<_>>()).unwrap()
}

fn command(random: &mut Rng, grammar: &str) -> Vec<String> {
    let mut words = Vec::new();
    for slot in pick(random, grammar.split(';')).split_whitespace() {
        if slot.starts_with('?') && random.bool() {
            continue;
        }
        for word in pick(random, slot.trim_start_matches('?').split('|')).split('+') {
            let class = CLASSES.iter().find(|(name, _)| *name == word);
            words.push(
                class.map_or(word, |(_, values)| pick(random, values.iter().copied())).to_owned(),
            );
        }
    }
    let at = random.usize(1..=words.len());
    match random.u8(..30) {
        0 => words.truncate(at),
        1 => words.insert(at, "junk".into()),
        2 if at < words.len() => words[at] = "junk".into(),
        3 => words[0].make_ascii_lowercase(),
        _ => {}
    }
    words
}

/// Takes out what may differ between two right answers: an order, and time that has passed.
fn normalized(name: &str, reply: Reply) -> Reply {
    match (name.to_uppercase().as_str(), reply) {
        ("KEYS" | "SMEMBERS" | "HRANDFIELD", Reply::Nested(marker, mut items)) => {
            items.sort();
            Reply::Nested(marker, items)
        }
        ("SCAN", Reply::Nested(marker, items)) => {
            Reply::Nested(marker, items.into_iter().map(|it| normalized("KEYS", it)).collect())
        }
        ("TTL" | "EXPIRETIME", Reply::Line(':', seconds)) if seconds.len() > 3 => {
            Reply::Line(':', format!("{} digits", seconds.len().max(6)))
        }
        (_, reply) => reply,
    }
}

fn transaction(
    random: &mut Rng,
    grammar: &str,
    is_passed: bool,
    may_nest: bool,
) -> Vec<Vec<String>> {
    let line = |text: &str| text.split(' ').map(String::from).collect::<Vec<_>>();
    let mut commands = Vec::new();
    if random.bool() {
        commands.extend([command(random, "WATCH key ?key"), command(random, grammar)]);
    }
    commands.push(line("MULTI"));
    // With an upstream, these take several requests, and are refused in a transaction.
    let is_allowed = |words: &Vec<String>| {
        !is_passed || !["KEYS", "SCAN", "DBSIZE"].contains(&words[0].to_uppercase().as_str())
    };
    commands.extend((0..random.usize(..5)).map(|_| command(random, grammar)).filter(is_allowed));
    commands.extend(
        [line("MULTI"), line("WATCH a")].into_iter().filter(|_| random.u8(..10) == 0 && may_nest),
    );
    commands.push(line(if random.u8(..8) == 0 { "DISCARD" } else { "EXEC" }));
    commands
}

fn compare(mut clients: [Client; 2], version: &str, grammar: &str, is_passed: bool) {
    let seed = std::env::var("FOREBAY_TEST_SEED").map_or(1, |seed| seed.parse().unwrap())
        + version.parse::<u64>().unwrap();
    let (mut random, mut history) = (Rng::with_seed(seed), Vec::new());
    // Valkey refuses MULTI and WATCH in a transaction otherwise than Redis does.
    let may_nest = !clients[1].call("INFO server").contains("valkey_version");
    for client in &mut clients {
        client.call(&format!("HELLO {version}"));
        client.expect("FLUSHALL => OK");
    }
    for _ in 0..2500 {
        let pipeline = match random.u8(..100) {
            0 => vec![command(&mut random, "FLUSHDB; FLUSHALL ASYNC; EXEC; DISCARD; UNWATCH")],
            1..20 => transaction(&mut random, grammar, is_passed, may_nest),
            _ => (0..random.usize(1..8)).map(|_| command(&mut random, grammar)).collect(),
        };
        let bytes: Vec<u8> = pipeline.iter().flat_map(|words| Client::encode(words)).collect();
        clients.iter_mut().for_each(|client| client.send_raw(&bytes));
        let mut queued = Vec::new();
        for words in pipeline {
            let [ours, theirs] = clients.each_mut().map(|client| match client.reply() {
                Reply::Nested(marker, items) if words[0] == "EXEC" => Reply::Nested(
                    marker,
                    items
                        .into_iter()
                        .zip(&queued)
                        .map(|(item, name): (_, &String)| normalized(name, item))
                        .collect(),
                ),
                reply => normalized(&words[0], reply),
            });
            queued.extend((theirs.to_string() == "QUEUED").then(|| words[0].clone()));
            history.push(format!("{words:?} -> {theirs}"));
            let recent = history[history.len().saturating_sub(12)..].join("\n");
            // Newer servers leave an empty list of arguments out.
            let is_only_wordier = matches!((&ours, &theirs), (Reply::Line('-', ours), Reply::Line('-', theirs))
                if ours.strip_suffix(", with args beginning with: ") == Some(theirs));
            assert!(
                ours == theirs || is_only_wordier,
                "seed {seed}, RESP{version}\n{recent}\n   ours: {ours:?}\n theirs: {theirs:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn the_built_in_keyspace_answers_as_redis_does() {
    let (forebay, _db) = Forebay::with_users("");
    for version in ["2", "3"] {
        let clients = [forebay.client(), Client::connect(server_address("FOREBAY_TEST_REDIS"))];
        compare(clients, version, &format!("{BUILT_IN}; {ONLY_BUILT_IN}"), false);
    }
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn pass_through_answers_as_redis_does() {
    let (upstream, reference) = (Redis::start(), Redis::start());
    let (forebay, _db) = Forebay::with_users(&upstream.settings());
    for version in ["2", "3"] {
        compare(
            [forebay.client(), reference.client()],
            version,
            &format!("{BUILT_IN}; {ONLY_PASSED}"),
            true,
        );
    }
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_dump_from_either_is_restored_by_the_other() {
    let (redis, (forebay, _db)) = (Redis::start(), Forebay::with_users(""));
    let mut clients = [redis.client(), forebay.client()];
    let long = "abc".repeat(9000);
    let wide: String = (0..600).map(|field| format!(" f{field} {field}")).collect();
    for (write, read) in [
        ("SET k -70000".into(), "GET copy"),
        (format!("SET k {long}"), "GET copy"),
        (
            format!(
                "HSET k a 5 b -3000 c 30000 d 8000000 e -2000000000 f 9000000000000 g {}",
                &long[..64]
            ),
            "HMGET copy a b c d e f g",
        ),
        (format!("HSET k{wide} long {long}"), "HMGET copy f0 f599 long"),
    ] {
        for _ in 0..2 {
            let [source, target] = &mut clients;
            source.pipeline(["DEL k", &write, "COPY k copy REPLACE"]);
            let Reply::Bulk(_, mut payload) = source.call_words(&["DUMP", "k"]) else { panic!() };
            let mut restore = |payload: &[u8]| {
                target
                    .call_words(&[b"RESTORE", &b"copy"[..], b"0", payload, b"REPLACE"])
                    .to_string()
            };
            assert_eq!(restore(&payload), "OK");
            payload[1] ^= 1;
            assert!(restore(&payload).contains("checksum"));
            assert_eq!(target.call(read), source.call(read));
            clients.reverse();
        }
    }
}
