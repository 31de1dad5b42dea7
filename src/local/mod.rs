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
mod index;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use crossbeam_epoch::{Guard, pin};
use moka::sync::Cache;

pub use entry::{Entry, Stamp};
pub use filter::Filter;
use index::Index;
pub use index::{Pinned, SEGMENTS};

use crate::key::{ByIdentity, Identity, Key};
use crate::value::Packed;

/// What an entry costs beyond its key and value: its header, the index and moka's bookkeeping.
const OVERHEAD_BYTES: usize = 400;
/// Entries this large are freed at once, not with the index's next batch.
const LARGE_BYTES: usize = 16 << 10;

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
    guard: Guard,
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
        Reader { tier: self, guard: pin(), period: (periods % 255) as u8 + 1 }
    }

    pub fn entry(&self, key: &Key, stamp: Stamp, value: &Packed) -> Entry {
        Entry::new(key, stamp, self.serials.fetch_add(1, Relaxed), value)
    }

    pub fn put(&self, entry: &Entry) {
        let guard = pin();
        hurry_if_large(self.index.insert(entry.clone(), &guard).as_deref(), &guard);
    }

    pub fn admit(&self, entry: &Entry) {
        // An allocator rounds a block up by as much as an eighth, and pages are seldom full.
        let weight = entry.size() + entry.size() / 6 + OVERHEAD_BYTES;
        let ticket =
            Ticket { serial: entry.serial(), weight: weight.try_into().unwrap_or(u32::MAX) };
        self.judge.insert(entry.identity(), ticket);
        // moka evicts after a number of inserts, however large they are.
        let (before, step) =
            (self.admitted_bytes.fetch_add(weight as u64, Relaxed), self.capacity / 64);
        if before / step != (before + weight as u64) / step {
            self.judge.run_pending_tasks();
        }
    }

    /// Returns whether there was an entry.
    pub fn take(&self, identity: Identity) -> bool {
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
        for segment in 0..SEGMENTS {
            let reader = self.reader();
            for entry in reader.entries(segment).filter(|entry| is_dead(entry)) {
                if remove_if(&self.index, entry.identity(), &is_dead) {
                    self.forget(entry.identity());
                }
            }
            reader.guard.flush();
        }
        self.judge.run_pending_tasks();
    }

    pub fn entry_count(&self) -> usize {
        self.index.count()
    }

    pub fn used_bytes(&self) -> u64 {
        self.judge.weighted_size()
    }

    pub fn capacity_bytes(&self) -> u64 {
        self.capacity
    }
}

fn hurry_if_large(unlinked: Option<&Entry>, guard: &Guard) {
    if unlinked.is_some_and(|entry| entry.size() >= LARGE_BYTES) {
        guard.flush();
    }
}

fn remove_if(index: &Index, identity: Identity, picks: impl Fn(&Entry) -> bool) -> bool {
    let guard = pin();
    let removed = index.remove_if(identity, picks, &guard);
    hurry_if_large(removed.as_deref(), &guard);
    removed.is_some()
}

impl Reader<'_> {
    /// Whatever is stored under `identity`. The caller compares its key and its stamp.
    #[inline]
    pub fn get(&self, identity: Identity) -> Option<Pinned<'_>> {
        self.tier.index.get(identity, &self.guard)
    }

    /// Starts fetching these keys' entries from memory, so that a group of lookups waits only once.
    #[inline]
    pub fn prefetch(&self, identities: impl Iterator<Item = Identity> + Clone) {
        let (index, guard) = (&*self.tier.index, &self.guard);
        identities.clone().for_each(|identity| index.prefetch_bucket(identity, guard));
        identities.for_each(|identity| index.prefetch_entry(identity, guard));
    }

    /// moka hears of each entry's first hit in a period, which is inserts of half the capacity.
    /// That ranks entries as well as hearing of every hit, and leaves the others free of writes.
    #[inline]
    pub fn note_hit(&self, entry: &Entry) {
        if entry.is_first_hit_in(self.period) {
            self.tier.note_demand(entry.identity());
        }
    }

    /// The entries of one of the [`SEGMENTS`], live or not.
    pub fn entries(&self, segment: usize) -> impl Iterator<Item = Pinned<'_>> {
        self.tier.index.entries(segment, &self.guard)
    }
}
