//! A fleet on a paused clock: the real cache, fences, fleet and scripts, with a fake database and
//! Redis. One seed decides every delay and fault, so `FOREBAY_TEST_SEED` replays a failure.

mod database;
mod proxy;
mod redis;
mod schedules;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use database::Tables;
use proxy::{Proxy, read};
use redis::Redis;

const SEEDS: u64 = 2000;
const ROWS: usize = 4;
const DIRECT_ROW: usize = 2;
const EVENTUAL_ROW: usize = 3;
const TROUBLE: Duration = Duration::from_secs(6);
const RECOVERY: Duration = Duration::from_secs(20);

struct World {
    tables: Arc<Mutex<Tables>>,
    redis: Arc<Redis>,
    ttl: Duration,
    began: Instant,
    /// Of each row, the latest version that any client has been told of.
    known: Mutex<[u64; ROWS]>,
    history: Mutex<DefaultHasher>,
    violation: Mutex<Option<String>>,
    /// A proxy has ended outside the fleet, so only `ttl` bounds what its eventual writes left stale.
    has_unseen_death: Mutex<bool>,
}

/// Something that lasts until a moment.
#[derive(Clone, Default)]
struct Outage(Arc<Mutex<Option<Instant>>>);

#[derive(Debug, Default, PartialEq)]
struct Summary {
    history: u64,

    shared_hits: u64,
    commits: u64,
}

impl Outage {
    fn begin(&self, millis: u64) {
        *self.0.lock() = Some(Instant::now() + Duration::from_millis(millis));
    }

    fn end(&self) -> Option<Instant> {
        self.0.lock().filter(|end| Instant::now() < *end)
    }

    fn is_on(&self) -> bool {
        self.end().is_some()
    }
}

thread_local! {
    static IS_CALM: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

fn happens(chance: f64) -> bool {
    !IS_CALM.get() && fastrand::f64() < chance
}

/// One way through the network.
async fn delay() {
    let longest = if happens(0.01) {
        1200
    } else if happens(0.08) {
        150
    } else {
        4
    };
    sleep(Duration::from_millis(fastrand::u64(..longest))).await;
}

impl World {
    /// Its clients are busy for [`TROUBLE`] from `began`.
    fn new(ttl: Duration, began: Instant) -> Arc<World> {
        let (tables, known, history, violation, has_unseen_death) = Default::default();
        Arc::new(World {
            tables,
            redis: Arc::new(Redis::new()),
            ttl,
            began,
            known,
            history,
            violation,
            has_unseen_death,
        })
    }
    fn is_busy(&self) -> bool {
        self.began.elapsed() < TROUBLE
    }

    fn learn(&self, row: usize, version: u64) {
        let known = &mut self.known.lock()[row];
        *known = version.max(*known);
    }

    fn note(&self, key: &str, began: Instant, version: u64, known: u64) {
        let at = began - self.began;
        (key, at, version).hash(&mut *self.history.lock());
        if version < known {
            self.violation
                .lock()
                .get_or_insert(format!("at {at:?}, {key} was {version} after {known}"));
        }
    }

    fn replace(self: &Arc<World>, proxy: &mut Proxy, is_rolling: bool) {
        let members =
            self.redis.shards[0].lock().data.hash.get(&b"members"[..]).cloned().unwrap_or_default();
        let is_member =
            String::from_utf8(members).unwrap().contains(&format!("{:016x}", proxy.member));
        *self.has_unseen_death.lock() |= !is_member;
        *proxy = Proxy::start(self, is_rolling && fastrand::bool());
    }

    async fn make_trouble(self: &Arc<World>, proxies: &mut [Proxy], is_rolling: bool) {
        let proxy = &mut proxies[fastrand::usize(..proxies.len())];
        let shard = &self.redis.shards[fastrand::usize(..2)];
        match fastrand::u8(..12) {
            0 | 1 => proxy.pause.begin(fastrand::u64(50..3000)),
            2 | 3 => proxy.partition.begin(fastrand::u64(50..3000)),
            4 => self.replace(proxy, is_rolling),
            5 => {
                proxy.fleet.leave();
                delay().await;
                self.replace(proxy, is_rolling);
            }
            6..=8 => {
                let replica = shard.lock().data.clone();
                sleep(Duration::from_millis(fastrand::u64(..600))).await;
                let mut shard = shard.lock();
                (shard.data, shard.failovers) = (replica, shard.failovers + 1);
            }
            9 | 10 => shard.lock().data = Default::default(),
            _ => *self.redis.step_ms.lock() = fastrand::u64(..20_000),
        }
    }

    /// Every proxy comes to serve each row's last version from its cache, with no fence left.
    async fn has_recovered(&self, proxies: &[Proxy]) -> bool {
        let versions = self.tables.lock().versions;
        for Proxy { cache, fleet, .. } in proxies {
            for (key, row) in [("a0", 0), ("b0", 0), ("a1", 1), ("e3", EVENTUAL_ROW)] {
                if row == EVENTUAL_ROW && *self.has_unseen_death.lock() {
                    continue;
                }
                let misses = cache.stats.total("misses");
                if read(cache, key).await != Some(versions[row])
                    || cache.stats.total("misses") > misses
                {
                    return false;
                }
            }
            if cache.fences.open_count() > 0 || fleet.members() != proxies.len() {
                return false;
            }
        }
        true
    }
}

async fn simulate() -> Result<Summary, String> {
    let began = Instant::now();
    let world = World::new(Duration::from_secs(if happens(0.2) { 2 } else { 300 }), began);
    let (is_rolling, rest_ms) = (happens(0.3), [600, 1500, 4000][fastrand::usize(..3)]);
    let mut proxies: Vec<_> =
        (0..fastrand::usize(2..=3)).map(|_| Proxy::start(&world, false)).collect();
    while world.is_busy() {
        sleep(Duration::from_millis(fastrand::u64(..rest_ms))).await;
        world.make_trouble(&mut proxies, is_rolling).await;
        if proxies.iter_mut().any(Proxy::has_panicked) {
            return Err("a proxy has panicked".into());
        }
    }
    let total = |name| proxies.iter().map(|it| it.cache.stats.total(name)).sum::<u64>();
    let (shared_hits, commits) = (total("shared_hits"), world.tables.lock().versions[0]);
    IS_CALM.set(true);
    while !world.has_recovered(&proxies).await {
        if began.elapsed() > TROUBLE + RECOVERY {
            return Err(world.violation.lock().take().unwrap_or("it has not recovered".into()));
        }
        sleep(Duration::from_millis(50)).await;
    }
    let summary = Summary { history: world.history.lock().finish(), shared_hits, commits };
    world.violation.lock().take().map_or(Ok(summary), Err)
}

fn run(seed: u64) -> Summary {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    fastrand::seed(seed);
    IS_CALM.set(false);
    runtime.unwrap().block_on(simulate()).unwrap_or_else(|cause| panic!("seed {seed}: {cause}"))
}

/// In two halves, for two cores.
fn run_half(half: u64) {
    let only = std::env::var("FOREBAY_TEST_SEED").ok().map(|seed| vec![seed.parse().unwrap()]);
    let seeds = only.unwrap_or_else(|| (half..SEEDS).step_by(2).collect());
    let summaries: Vec<_> = seeds.into_iter().map(run).collect();
    let with_work = summaries.iter().filter(|it| it.shared_hits > 0 && it.commits > 0).count();
    assert!(summaries.len() == 1 || with_work > summaries.len() / 2, "only {with_work} did much");
}

#[test]
fn a_fleet_is_linearizable_and_recovers_under_even_seeds() {
    run_half(0);
}

#[test]
fn a_fleet_is_linearizable_and_recovers_under_odd_seeds() {
    run_half(1);
}

#[test]
fn a_seed_replays_its_history() {
    (0..10).for_each(|seed| assert_eq!(run(seed), run(seed)));
    assert_ne!(run(0), run(1));
}
