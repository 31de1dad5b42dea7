//! The in-memory tier.
//!
//! A lock-free index answers reads; moka decides what stays. The index owns the entries, and moka
//! holds only a weight and a serial number for each, so an evicted value is freed without waiting
//! for moka. Every indexed entry is handed to moka afterwards, and moka's listener removes only
//! the entry with the serial that it evicted.
//!
//! moka can sleep, so its calls are apart from the index's: [`Tier::put`] and [`Tier::take`] may
//! run under a fence's lock; [`Tier::admit`] and [`Tier::forget`] follow outside it.

mod entry;
mod filter;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use moka::sync::Cache;
use papaya::{Guard, HashMap, LocalGuard};

pub use entry::{Entry, Stamp};
pub use filter::Filter;

use crate::key::{ByIdentity, Identity, Key};
use crate::value::Packed;

/// What an entry costs beyond its key and value: its header, the index and moka's bookkeeping.
const OVERHEAD_BYTES: usize = 400;
/// Entries this large are freed at once, not with the index's next batch.
const LARGE_BYTES: usize = 16 << 10;

type Index = HashMap<Identity, Entry, ByIdentity>;

#[derive(Clone, Copy)]
struct Ticket {
    serial: u32,
    weight: u32,
}

pub struct Tier {
    index: Arc<Index>,
    judge: Cache<Identity, Ticket, ByIdentity>,
    capacity: u64,
    serials: AtomicU32,
    admitted_bytes: AtomicU64,
}

/// Keeps the entries that it hands out alive. Hold it briefly.
pub struct Reader<'t> {
    tier: &'t Tier,
    guard: LocalGuard<'t>,
    period: u8,
}

impl Tier {
    pub fn new(capacity_bytes: usize) -> Tier {
        let index = Arc::new(Index::default());
        let evict_from = index.clone();
        let judge = Cache::builder()
            .max_capacity(capacity_bytes as u64)
            .weigher(|_, ticket: &Ticket| ticket.weight)
            .eviction_listener(move |identity, ticket: Ticket, _| {
                remove_if(&evict_from, *identity, |entry| entry.serial() == ticket.serial);
            })
            .build_with_hasher(ByIdentity::default());
        let (serials, admitted_bytes) = Default::default();
        Tier { index, judge, capacity: capacity_bytes as u64, serials, admitted_bytes }
    }

    #[inline]
    pub fn reader(&self) -> Reader<'_> {
        // Period 0 is left for entries that were never hit.
        let periods = self.admitted_bytes.load(Relaxed) / (self.capacity / 2);
        Reader { tier: self, guard: self.index.guard(), period: (periods % 255) as u8 + 1 }
    }

    pub fn entry(&self, key: &Key, stamp: Stamp, value: &Packed) -> Entry {
        Entry::new(key, stamp, self.serials.fetch_add(1, Relaxed), value)
    }

    pub fn put(&self, identity: Identity, entry: &Entry) {
        let guard = self.index.guard();
        if self.index.insert(identity, entry.clone(), &guard).is_some_and(is_large) {
            guard.flush();
        }
    }

    pub fn admit(&self, identity: Identity, entry: &Entry) {
        // An allocator rounds a block up by as much as an eighth, and pages are seldom full.
        let weight = entry.size() + entry.size() / 6 + OVERHEAD_BYTES;
        let ticket =
            Ticket { serial: entry.serial(), weight: weight.try_into().unwrap_or(u32::MAX) };
        self.judge.insert(identity, ticket);
        // moka evicts after a number of inserts, however large they are.
        let (before, step) =
            (self.admitted_bytes.fetch_add(weight as u64, Relaxed), self.capacity / 64);
        if before / step != (before + weight as u64) / step {
            self.judge.run_pending_tasks();
        }
    }

    pub fn take(&self, identity: Identity) -> Option<Entry> {
        remove_if(&self.index, identity, |_| true)
    }

    pub fn forget(&self, identity: Identity) {
        self.judge.invalidate(&identity);
    }

    /// A key that was never asked for is refused when the tier is full.
    pub fn note_demand(&self, identity: Identity) {
        self.judge.get(&identity);
    }

    /// Reclaims the entries that `is_dead` picks.
    pub fn sweep(&self, is_dead: impl Fn(&Entry) -> bool) {
        let dead: Vec<Identity> =
            self.reader().entries().filter(|(_, entry)| is_dead(entry)).map(|(id, _)| id).collect();
        for identity in dead {
            if remove_if(&self.index, identity, &is_dead).is_some() {
                self.forget(identity);
            }
        }
        self.judge.run_pending_tasks();
    }

    pub fn entry_count(&self) -> usize {
        self.index.len()
    }

    pub fn used_bytes(&self) -> u64 {
        self.judge.weighted_size()
    }

    pub fn capacity_bytes(&self) -> u64 {
        self.capacity
    }
}

fn is_large(entry: &Entry) -> bool {
    entry.size() >= LARGE_BYTES
}

fn remove_if(index: &Index, identity: Identity, picks: impl Fn(&Entry) -> bool) -> Option<Entry> {
    let guard = index.guard();
    let (_, entry) = index.remove_if(&identity, |_, entry| picks(entry), &guard).ok()??;
    if is_large(entry) {
        guard.flush();
    }
    Some(entry.clone())
}

impl Reader<'_> {
    /// Whatever is stored under `identity`. The caller compares its key and its stamp.
    #[inline]
    pub fn get(&self, identity: Identity) -> Option<&Entry> {
        self.tier.index.get(&identity, &self.guard)
    }

    /// moka hears of each entry's first hit in a period, which is inserts of half the capacity.
    /// That ranks entries as well as hearing of every hit, and leaves the others free of writes.
    #[inline]
    pub fn note_hit(&self, identity: Identity, entry: &Entry) {
        if entry.is_first_hit_in(self.period) {
            self.tier.note_demand(identity);
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = (Identity, &Entry)> {
        self.tier.index.iter(&self.guard).map(|(identity, entry)| (*identity, entry))
    }
}
