//! The built-in keyspace, for keys that no route matches.
//!
//! Keys are spread over shards, each under a reentrant lock. A command on several keys takes its
//! shards' locks first, in order, and then runs the ordinary one-key code inside them.

pub mod dump;
mod eviction;
mod item;
mod shard;

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use foldhash::fast::RandomState;
use parking_lot::ReentrantMutex;
use smallvec::SmallVec;

use crate::clock::Moment;
use crate::config::Eviction;
use crate::error::Result;
use crate::op::{Answer, Op};
use crate::tracking::Tracking;
use crate::value::{Found, Value};
pub use item::{Item, SMALL_HASH_FIELDS};
use shard::Shard;

pub const DATABASES: usize = 16;
/// A set of shards is one `u64`.
const SHARDS: usize = 64;

pub struct Keyspace {
    shards: Vec<ReentrantMutex<RefCell<Shard>>>,
    spread: RandomState,
    used_bytes: Arc<AtomicUsize>,
    limit_bytes: usize,
    pub eviction: Eviction,
    tracking: Arc<Tracking>,
}

#[derive(Clone, Copy, Default)]
pub struct Census {
    pub keys: usize,
    pub expiring: usize,
}

impl Keyspace {
    pub fn new(limit_bytes: usize, eviction: Eviction, tracking: Arc<Tracking>) -> Keyspace {
        let used_bytes = Arc::new(AtomicUsize::new(0));
        let counts_uses = eviction.counts_uses();
        let shard = || Shard::new(used_bytes.clone(), counts_uses, tracking.clone());
        let shards = (0..SHARDS).map(|_| ReentrantMutex::new(RefCell::new(shard()))).collect();
        Keyspace {
            shards,
            spread: RandomState::default(),
            used_bytes,
            limit_bytes,
            eviction,
            tracking,
        }
    }

    #[inline]
    fn shard_of(&self, key: &[u8]) -> usize {
        self.spread.hash_one(key) as usize % SHARDS
    }

    #[inline]
    fn in_shard<T>(&self, shard: usize, work: impl FnOnce(&mut Shard) -> T) -> T {
        work(&mut self.shards[shard].lock().borrow_mut())
    }

    /// Nobody else sees or changes `keys` during `work`, which must touch no others.
    pub fn atomically<'k, T>(
        &self,
        keys: impl Iterator<Item = &'k [u8]>,
        work: impl FnOnce() -> T,
    ) -> T {
        self.holding(keys.fold(0, |set, key| set | 1 << self.shard_of(key)), work)
    }

    pub fn exclusively<T>(&self, work: impl FnOnce() -> T) -> T {
        self.holding(u64::MAX, work)
    }

    fn holding<T>(&self, set: u64, work: impl FnOnce() -> T) -> T {
        let shards = (0..SHARDS).filter(|shard| set >> shard & 1 == 1);
        let _locks: SmallVec<[_; 4]> = shards.map(|shard| self.shards[shard].lock()).collect();
        work()
    }

    /// Brings these keys into the processor's cache. Taking a lock waits for all earlier loads, so
    /// the locks come first; then the lookups' cache misses can overlap.
    pub fn prefetch<'k>(&self, db: usize, keys: impl Iterator<Item = &'k [u8]>) {
        let lock = |key| Some((self.shards[self.shard_of(key)].try_lock()?, key));
        let locked: SmallVec<[_; 32]> = keys.filter_map(lock).collect();
        let shards: SmallVec<[_; 32]> =
            locked.iter().map(|(shard, key)| (shard.borrow(), *key)).collect();
        let items: SmallVec<[_; 32]> =
            shards.iter().map(|(shard, key)| shard.peek(db, key, Moment(0))).collect();
        for item in items.iter().flatten() {
            if let Value::String(bytes) = item.found().value {
                std::hint::black_box((bytes.first().copied(), bytes.last().copied()));
            }
        }
    }

    #[inline]
    pub fn read<T>(&self, db: usize, key: &[u8], now: Moment, look: impl FnOnce(Found) -> T) -> T {
        self.in_shard(self.shard_of(key), |shard| shard.read(db, key, now, look))
    }

    pub fn apply(&self, db: usize, key: &[u8], op: &Op, now: Moment) -> Result<Answer> {
        self.in_shard(self.shard_of(key), |shard| shard.apply(db, key, op, now))
    }

    pub fn peek<T>(
        &self,
        db: usize,
        key: &[u8],
        now: Moment,
        look: impl FnOnce(&Item) -> T,
    ) -> Option<T> {
        self.in_shard(self.shard_of(key), |shard| shard.peek(db, key, now).map(look))
    }

    pub fn take(&self, db: usize, key: &[u8], now: Moment) -> Option<Item> {
        self.in_shard(self.shard_of(key), |shard| shard.take(db, key, now))
    }

    pub fn put(&self, db: usize, key: &[u8], item: Item, now: Moment) {
        self.in_shard(self.shard_of(key), |shard| shard.put(db, key, item, now));
    }

    /// Looks at about `count` keys, and returns the next cursor, or 0 at the end. A cursor is a
    /// shard and a position in it, where 0 is its top.
    pub fn scan(
        &self,
        db: usize,
        cursor: u64,
        mut count: usize,
        now: Moment,
        mut each: impl FnMut(&[u8], Found),
    ) -> u64 {
        let (first, mut end) = (cursor as usize % SHARDS, cursor as usize / SHARDS);
        let mut each_live =
            |key: &[u8], item: &Item| _ = (now < item.deadline).then(|| each(key, item.found()));
        for shard in first..SHARDS {
            let top = if end == 0 { usize::MAX } else { std::mem::take(&mut end) };
            let (rest, seen) =
                self.in_shard(shard, |shard| shard.scan(db, top, count, &mut each_live));
            if rest > 0 {
                return (rest * SHARDS + shard) as u64;
            }
            count -= seen;
        }
        0
    }

    pub fn random_key(&self, db: usize, now: Moment) -> Option<Vec<u8>> {
        let first = fastrand::usize(..SHARDS);
        let sample = |shard| {
            self.in_shard(shard % SHARDS, |it| it.sample(Some(db), false, |_, key, _| key.to_vec()))
        };
        // Reading an expired key removes it, so this ends.
        let mut samples = std::iter::from_fn(|| (first..first + SHARDS).find_map(sample));
        samples.find(|key| self.read(db, key, now, |found| found.value.exists()))
    }

    /// Sets `flag` when the key changes. Returns false if it watches the key already.
    pub fn watch(&self, db: usize, key: &[u8], flag: &Arc<AtomicBool>, now: Moment) -> bool {
        self.in_shard(self.shard_of(key), |shard| {
            // A key that has expired already does not change by being removed.
            shard.read(db, key, now, |_| ());
            shard.watch(db, key, flag)
        })
    }

    pub fn unwatch(&self, db: usize, key: &[u8], flag: &Arc<AtomicBool>) {
        self.in_shard(self.shard_of(key), |shard| shard.unwatch(db, key, flag));
    }

    pub fn swap(&self, a: usize, b: usize) {
        if a == b {
            return;
        }
        self.exclusively(|| {
            (0..SHARDS).for_each(|shard| self.in_shard(shard, |shard| shard.swap(a, b)))
        });
        self.tracking.flush();
    }

    pub fn flush(&self, db: Option<usize>) {
        let dbs = || (0..DATABASES).filter(|&it| db.is_none_or(|db| db == it));
        self.exclusively(|| {
            for shard in 0..SHARDS {
                self.in_shard(shard, |shard| dbs().for_each(|db| shard.clear(db)));
            }
        });
        self.tracking.flush();
    }

    /// Looks at some expiring keys. Returns whether so many were dead that it should go on at once.
    pub fn sweep(&self, now: Moment) -> bool {
        (0..SHARDS).filter(|&shard| self.in_shard(shard, |shard| shard.sweep(now))).count() > 0
    }

    pub fn census(&self, db: usize) -> Census {
        (0..SHARDS).map(|shard| self.in_shard(shard, |shard| shard.census(db))).fold(
            Census::default(),
            |a, b| Census { keys: a.keys + b.keys, expiring: a.expiring + b.expiring },
        )
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }
}
