//! The built-in keyspace, for keys that no route matches.
//!
//! Keys are spread over shards, each under a reentrant lock. A command on several keys takes its
//! shards' locks first, in order, and then runs the ordinary one-key code inside them.

mod item;
mod shard;

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foldhash::fast::RandomState;
use parking_lot::ReentrantMutex;
use smallvec::SmallVec;

use crate::clock::Moment;
use crate::error::{Error, Result};
use crate::op::{Answer, Op};
use crate::value::Found;
use shard::Shard;

pub const DATABASES: usize = 16;
/// A set of shards is one `u64`.
const SHARDS: usize = 64;

const OUT_OF_MEMORY: Error =
    Error::fixed("OOM command not allowed when used memory > 'maxmemory'.");

pub struct Keyspace {
    shards: Vec<ReentrantMutex<RefCell<Shard>>>,
    spread: RandomState,
    used_bytes: Arc<AtomicUsize>,
    limit_bytes: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Census {
    pub keys: usize,
    pub expiring: usize,
}

impl Keyspace {
    pub fn new(limit_bytes: usize) -> Keyspace {
        let used_bytes = Arc::new(AtomicUsize::new(0));
        let shard = |_| ReentrantMutex::new(RefCell::new(Shard::new(used_bytes.clone())));
        let shards = (0..SHARDS).map(shard).collect();
        Keyspace { shards, spread: RandomState::default(), used_bytes, limit_bytes }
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

    #[inline]
    pub fn read<T>(&self, db: usize, key: &[u8], now: Moment, look: impl FnOnce(Found) -> T) -> T {
        self.in_shard(self.shard_of(key), |shard| shard.read(db, key, now, look))
    }

    /// Call once before a command that may take more memory.
    pub fn make_room(&self) -> Result<()> {
        if self.used_bytes() > self.limit_bytes { Err(OUT_OF_MEMORY) } else { Ok(()) }
    }

    pub fn apply(&self, db: usize, key: &[u8], op: &Op, now: Moment) -> Result<Answer> {
        self.in_shard(self.shard_of(key), |shard| shard.apply(db, key, op, now))
    }

    pub fn flush(&self, db: Option<usize>) {
        let dbs = || (0..DATABASES).filter(|&it| db.is_none_or(|db| db == it));
        self.exclusively(|| {
            for shard in 0..SHARDS {
                self.in_shard(shard, |shard| dbs().for_each(|db| shard.clear(db)));
            }
        });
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
