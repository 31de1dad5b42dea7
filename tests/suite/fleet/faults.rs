//! Counters that only grow, written and read on every proxy while something fails.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use super::{Fleet, ROUTES, cache, table};
use crate::support::{Cluster, Db, Forebay, REPLICATING, Redis, Relay, eventually, free_port};

on_each_server!(
    proxies_die_freeze_and_are_cut_off,
    redis_restarts_is_flushed_and_evicts,
    sentinel_fails_over,
    cluster_shards_fail_over,
    a_dead_writers_fence_is_finished_once_its_transaction_has_ended,
);
on_server!(on_mysql: proxies_die_freeze_and_are_cut_off);

const ROWS: usize = 3;

/// What the clients have seen.
#[derive(Default)]
pub struct Load {
    addresses: Mutex<Vec<SocketAddr>>,
    is_over: AtomicBool,
    /// For each row: the highest value, and the increments that were acknowledged, and in doubt.
    known: [AtomicU64; ROWS],
    acknowledged: [AtomicU64; ROWS],
    doubtful: [AtomicU64; ROWS],
    /// For each proxy.
    writes: [AtomicU64; 3],
    pub errors: [AtomicU64; 3],
}

fn call(connection: &mut BufReader<TcpStream>, command: &str) -> Option<Result<u64, String>> {
    connection.get_mut().write_all(format!("{command}\r\n").as_bytes()).ok()?;
    let mut lines = connection.lines().map_while(Result::ok);
    let line = lines.find(|line| !line.starts_with('$'))?;
    Some(line.trim_start_matches(':').parse().or(Err(line)))
}

impl Load {
    fn client(&self, proxy: usize, writes: bool) {
        while !self.is_over.load(SeqCst) {
            let address = self.addresses.lock().unwrap()[proxy];
            let mut connection = TcpStream::connect(address).ok().map(BufReader::new);
            while !self.is_over.load(SeqCst) {
                std::thread::sleep(Duration::from_millis(fastrand::u64(
                    ..if writes { 80 } else { 10 },
                )));
                if connection.as_mut().and_then(|it| self.request(it, proxy, writes)).is_none() {
                    break;
                }
            }
        }
    }

    /// `None` if the connection has closed.
    fn request(
        &self,
        connection: &mut BufReader<TcpStream>,
        proxy: usize,
        writes: bool,
    ) -> Option<()> {
        let row = fastrand::usize(..ROWS);
        let (known, command) = (
            self.known[row].load(SeqCst),
            format!("{} n:{}", if writes { "INCR" } else { "GET" }, row + 1),
        );
        let reply = call(connection, &command);
        match &reply {
            Some(Ok(value)) => {
                assert!(
                    *value >= known + u64::from(writes),
                    "{command} gave {value} after {known}"
                );
                self.known[row].fetch_max(*value, SeqCst);
                self.acknowledged[row].fetch_add(writes.into(), SeqCst);
                self.writes[proxy].fetch_add(writes.into(), SeqCst);
            }
            Some(Err(error)) => {
                assert!(error.starts_with("-DBERR"), "{error}");
                self.errors[proxy].fetch_add(1, SeqCst);
                self.doubtful[row].fetch_add((writes && error.contains("unknown")).into(), SeqCst);
            }
            None => _ = self.doubtful[row].fetch_add(writes.into(), SeqCst),
        }
        reply.map(drop)
    }

    /// Waits until each of these proxies has written, and caches again.
    pub fn progress(&self, fleet: &Fleet, proxies: &[usize]) {
        *self.addresses.lock().unwrap() = fleet.proxies.iter().map(|it| it.address).collect();
        let before = self.writes.each_ref().map(|it| it.load(SeqCst));
        for &proxy in proxies {
            eventually("it writes", || self.writes[proxy].load(SeqCst) > before[proxy] + 5);
            cache(&mut fleet.proxies[proxy].client(), "GET n:9 => 0");
        }
    }

    pub fn run(fleet: &mut Fleet, trouble: impl FnOnce(&mut Fleet, &Load)) {
        let load = &Load::default();
        load.progress(fleet, &[]);
        std::thread::scope(|scope| {
            (0..6).for_each(|client| {
                _ = scope.spawn(move || load.client(client / 2, client % 2 == 0))
            });
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                load.progress(fleet, ALL);
                trouble(fleet, load);
            }));
            load.is_over.store(true, SeqCst);
            outcome.unwrap();
        });
        fleet.wait_until_whole();
        for row in 0..ROWS {
            let stored: u64 =
                fleet.db.run(&format!("SELECT n FROM t WHERE id = {}", row + 1)).parse().unwrap();
            let [least, more] = [&load.acknowledged, &load.doubtful].map(|it| it[row].load(SeqCst));
            assert!(
                (least..=least + more).contains(&stored),
                "{stored}: {least} and {more} in doubt"
            );
            fleet
                .proxies
                .iter()
                .for_each(|it| cache(&mut it.client(), &format!("GET n:{} => {stored}", row + 1)));
        }
    }
}

pub const ALL: &[usize] = &[0, 1, 2];

fn three(db: Db, redis: &str) -> Fleet {
    table(&db);
    Fleet::start(db, format!("[database]\nurl = '$URL'\ntimeout = '1500ms'\n{ROUTES}{redis}"), 3)
}

fn proxies_die_freeze_and_are_cut_off(db: Db) {
    let redis = Redis::start();
    let (mut fleet, relay) =
        (three(db, &redis.settings()), Relay::to(&format!("@127.0.0.1:{}", redis.port)));
    Load::run(&mut fleet, |fleet, load| {
        fleet.stop(0, "KILL");
        load.progress(fleet, &[1, 2]);
        let through_relay =
            fleet.settings.replace(&format!("127.0.0.1:{}", redis.port), &relay.url);
        fleet.proxies[0] = Forebay::serve(&fleet.db, &through_relay);
        load.progress(fleet, ALL);

        fleet.proxies[1].process.signal("STOP");
        eventually("it is dropped", || fleet.proxies[2].client().stat("fleet_members") == 2);
        load.progress(fleet, &[0, 2]);
        fleet.proxies[1].process.signal("CONT");
        load.progress(fleet, ALL);

        relay.fall_silent();
        let mut alone = fleet.proxies[0].client();
        eventually("it knows", || alone.call("SET n:8 1").contains("Redis cannot be reached"));
        load.progress(fleet, &[1, 2]);
        for value in 1..3 {
            fleet.db.run(&format!("UPDATE t SET n = {value} WHERE id = 7"));
            eventually("it caches nothing", || alone.call("GET n:7") == value.to_string());
        }
        relay.release();
        load.progress(fleet, ALL);
    });
}

fn redis_restarts_is_flushed_and_evicts(db: Db) {
    let (port, directory) =
        (free_port(), format!("dir {}\nsave ''", db.directory.path().display()));
    let mut redis = Some(Redis::configured(port, &directory, &[]));
    let mut fleet = three(db, &redis.as_ref().unwrap().settings());
    Load::run(&mut fleet, |fleet, load| {
        let survive = |trouble: &mut dyn FnMut()| {
            let joins = fleet.total("fleet_joins");
            eventually("all have joined again", || {
                if fleet.total("fleet_joins") == joins {
                    trouble();
                }
                fleet.total("fleet_joins") >= joins + 3
            });
            load.progress(fleet, ALL);
        };
        let direct = || crate::support::Client::connect(("127.0.0.1", port));
        // It comes back with what it held some writes ago.
        direct().expect("SAVE => OK");
        survive(&mut || _ = direct().call("FLUSHALL"));
        drop(redis.take());
        survive(&mut || _ = redis.get_or_insert_with(|| Redis::configured(port, &directory, &[])));
        direct().expect("CONFIG SET maxmemory-policy allkeys-lru => OK");
        survive(&mut || {
            _ = direct().pipeline(["CONFIG SET maxmemory 1", "PING", "CONFIG SET maxmemory 4mb"])
        });
        let filler = "x".repeat(20_000);
        for round in 0..3 {
            direct().pipeline((0..300).map(|id| format!("SET filler{round}:{id} {filler}")));
            load.progress(fleet, ALL);
        }
    });
}

fn sentinel_fails_over(db: Db) {
    let master = Redis::configured(free_port(), REPLICATING, &[]);
    let replica = Redis::configured(
        free_port(),
        &format!("{REPLICATING}\nreplicaof 127.0.0.1 {}", master.port),
        &[],
    );
    replica.wait_until_replicating();
    let watch = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 3000",
        master.port
    );
    let sentinel = Redis::configured(free_port(), &watch, &["--sentinel"]);
    eventually("the replica is known", || {
        sentinel.client().call("SENTINEL REPLICAS main").contains("status, ok")
    });
    let mut fleet =
        three(db, &format!("[redis]\nurl = 'redis+sentinel://127.0.0.1:{}/main'", sentinel.port));
    Load::run(&mut fleet, |fleet, load| {
        // So that the replica lacks the last writes.
        replica
            .client()
            .expect("CONFIG SET masterauth wrong => OK \n CLIENT KILL TYPE master => 1");
        load.progress(fleet, ALL);
        drop(master);
        load.progress(fleet, ALL);
        assert!(replica.client().call("ROLE").starts_with("[master"));
    });
}

fn cluster_shards_fail_over(db: Db) {
    let mut cluster = Cluster::start();
    let mut fleet = three(db, &cluster.settings());
    let has_log = |node: &Redis| node.client().call("EXISTS forebay:{fleet}") == "1";
    let log = cluster.0.iter().position(has_log).unwrap();
    Load::run(&mut fleet, |fleet, load| {
        for shard in [(log + 1) % 3, log] {
            cluster.fail_over(shard);
            load.progress(fleet, ALL);
        }
    });
    let [mut first, mut second] = fleet.clients();
    let mut hundreds = 1..10;
    eventually("the shared tier works on every shard", || {
        let hundred = hundreds.next().unwrap();
        let script: String = (0..100).map(|id| format!("GET n:{hundred}{id:02} => 0\n")).collect();
        first.expect(&script);
        second.loads_of(&script) == 0
    });
}

fn a_dead_writers_fence_is_finished_once_its_transaction_has_ended(db: Db) {
    let (redis, relay) = (Redis::start(), Relay::to(&db.url));
    let mut fleet = Fleet::with_routes(db, "", &redis, 1);
    let settings =
        format!("[database]\nurl = '{}'\ntimeout = '30s'\n{}", relay.url, fleet.settings);
    fleet.proxies.push(Forebay::serve(&fleet.db, &settings));
    let [mut reader, mut writer] = fleet.clients();
    cache(&mut reader, "GET n:1 => 0");
    relay.stall_at("COMMIT");
    writer.send("SET n:1 5");
    relay.wait_for_stall();
    fleet.stop(1, "KILL");
    eventually("it is dropped", || reader.stat("fleet_members") == 1);
    reader.expect("GET n:1 => 0 \n GET n:1 => 0");
    // PostgreSQL's commit lands now. MariaDB's connection has been killed, or is about to be.
    relay.release();
    eventually("the fence is down", || reader.stat("open_fences") == 0);
    cache(&mut reader, &format!("GET n:1 => {}", fleet.db.run("SELECT n FROM t WHERE id = 1")));
}
