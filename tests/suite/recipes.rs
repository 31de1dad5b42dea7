//! Well-known Redis patterns, unchanged.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::support::{Client, Db, Forebay, Redis, eventually};

const RELEASE: &str = r#"'if redis.call("get", KEYS[1]) == ARGV[1] then return redis.call("del", KEYS[1]) end return 0'"#;
const RENEW: &str = r#"'if redis.call("get", KEYS[1]) == ARGV[1] then return redis.call("pexpire", KEYS[1], ARGV[2]) end return 0'"#;

fn start() -> (Forebay, Redis, Db) {
    let redis = Redis::start();
    let (forebay, db) = Forebay::with_users(&redis.settings());
    (forebay, redis, db)
}

fn in_parallel<T: Send>(workers: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> =
            (0..workers).map(|number| scope.spawn(move || work(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_lock_with_a_lua_release_and_a_watchdog() {
    let (forebay, _redis, _db) = start();
    let mut client = forebay.client();
    client.expect(&format!(
        "
        SET user:1:lock mine NX PX 60000 => OK
        SET user:1:lock yours NX PX 60000 => nil
        EVAL {RENEW} 1 user:1:lock yours 1 => 0
        EVAL {RENEW} 1 user:1:lock mine 900000 => 1
        EVAL {RELEASE} 1 user:1:lock yours => 0
    "
    ));
    assert!(client.call("PTTL user:1:lock").parse::<u32>().unwrap() > 60_000);
    client.expect(&format!("EVAL {RENEW} 1 user:1:lock mine 20 => 1"));
    eventually("it lapses with no renewal", || {
        client.call("SET user:1:lock yours NX PX 60000") == "OK"
    });
    client.expect(&format!("EVAL {RELEASE} 1 user:1:lock yours => 1"));

    // The lock is all that keeps this read and write of a row together.
    in_parallel(4, |token| {
        let mut client = forebay.client();
        for _ in 0..15 {
            eventually("the lock is free", || {
                client.call(&format!("SET user:1:lock {token} NX PX 60000")) == "OK"
            });
            let visits: u32 = client.call("HGET user:1 visits").parse().unwrap();
            client.expect_pipelined(&format!(
                "HSET user:1 visits {} => 0 \n EVAL {RELEASE} 1 user:1:lock {token} => 1",
                visits + 1
            ));
        }
    });
    client.expect("HGET user:1 visits => 60");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn redlock_over_three_proxies_survives_the_loss_of_one_upstream() {
    let (proxies, mut upstreams): (Vec<_>, Vec<_>) =
        (0..3).map(|_| start()).map(|(forebay, redis, db)| ((forebay, db), redis)).unzip();
    let holders = AtomicUsize::new(0);
    let contend = |token: usize| {
        let mut clients: Vec<Client> =
            proxies.iter().map(|(forebay, _)| forebay.client()).collect();
        let mut everywhere = |command: String| {
            clients.iter_mut().map(|it| it.call(&command)).filter(|it| it == "OK").count()
        };
        for _ in 0..10 {
            eventually("a majority agrees", || {
                let is_held = everywhere(format!("SET resource {token} NX PX 60000")) >= 2;
                if is_held {
                    assert_eq!(holders.fetch_add(1, SeqCst), 0);
                    everywhere("GET resource".into());
                    holders.fetch_sub(1, SeqCst);
                }
                everywhere(format!("EVAL {RELEASE} 1 resource {token}"));
                is_held
            });
        }
    };
    in_parallel(3, contend);
    upstreams.pop();
    in_parallel(3, contend);
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_delay_queue_hands_out_each_due_job_once_and_a_ranking_ranks() {
    let (forebay, _redis, _db) = start();
    let mut client = forebay.client();
    client.pipeline((0..200).map(|job| format!("ZADD delayed {job} {job}")));
    let taken = in_parallel(4, |_| {
        let (mut client, mut taken) = (forebay.client(), Vec::new());
        while let Ok(job) = client
            .call("ZRANGEBYSCORE delayed -inf 149 LIMIT 0 1")
            .trim_matches(['[', ']'])
            .parse::<u32>()
        {
            taken.extend((client.call(&format!("ZREM delayed {job}")) == "1").then_some(job));
        }
        taken
    });
    let mut taken = taken.concat();
    taken.sort_unstable();
    assert_eq!(taken, (0..150).collect::<Vec<_>>());
    client.expect(
        "
        ZCARD delayed => 50
        ZADD board 5 ada 9 bob => 2
        ZINCRBY board 7 ada => 12
        ZREVRANGE board 0 -1 WITHSCORES => [ada, 12, bob, 9]
        ZREVRANK board bob => 1
    ",
    );
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_lua_stock_deduction_never_oversells() {
    let (forebay, _redis, _db) = start();
    let mut client = forebay.client();
    let sha = client.call(r#"SCRIPT LOAD 'if tonumber(redis.call("get", KEYS[1])) < 1 then return 0 end
        if redis.call("sadd", KEYS[2], ARGV[1]) == 0 then return 0 end redis.call("decr", KEYS[1]) return 1'"#);
    client.expect("SET stock 100 => OK");
    let replies = in_parallel(6, |_| {
        forebay
            .client()
            .pipeline((0..300).map(|buyer| format!("EVALSHA {sha} 2 stock buyers {buyer}")))
    });
    assert_eq!(replies.concat().iter().filter(|reply| *reply == "1").count(), 100);
    client.expect("GET stock => 0 \n SCARD buyers => 100");
}
