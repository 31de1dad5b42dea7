//! moka, which decides what stays once the tier is filling up.
//!
//! It holds a weight and a serial number for each entry, and its listener removes only the entry
//! with the serial that it evicted. It costs more time and memory than the rest of an entry
//! together, so it is not consulted while there is plenty of room. When that ends, new entries go
//! to it at once, and the old ones a segment at a time, all before the tier is full.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use crossbeam_epoch::pin;
use moka::sync::Cache;

use super::shelf::Shelf;
use super::{Entry, SEGMENTS};
use crate::key::{ByIdentity, Identity};

#[derive(Clone, Copy)]
struct Ticket {
    serial: u32,
    weight: u32,
}

pub struct Judge {
    shelf: Arc<Shelf>,
    moka: Cache<Identity, Ticket, ByIdentity>,
    pub capacity: u64,
    is_sitting: AtomicBool,
    /// Since it began to sit.
    admitted_bytes: AtomicU64,
    enrolled_segments: AtomicUsize,
}

impl Judge {
    pub fn new(shelf: Arc<Shelf>, capacity: u64) -> Judge {
        let evict_from = shelf.clone();
        let moka = Cache::builder()
            .max_capacity(capacity)
            .weigher(|_, ticket: &Ticket| ticket.weight)
            .eviction_listener(move |identity, ticket: Ticket, _| {
                evict_from.remove_if(*identity, |entry| entry.serial() == ticket.serial);
            })
            .build_with_hasher(ByIdentity::default());
        let (is_sitting, admitted_bytes, enrolled_segments) = Default::default();
        Judge { shelf, moka, capacity, is_sitting, admitted_bytes, enrolled_segments }
    }

    /// `entry` is on the shelf already, so either this or its segment's enrolment hands it over.
    pub fn admit(&self, entry: &Entry) {
        if !self.is_sitting.load(SeqCst) {
            if self.shelf.used_bytes() <= self.capacity / 4 * 3 {
                return;
            }
            self.is_sitting.store(true, SeqCst);
        }
        let weight = entry.weight().into();
        let admitted = self.admitted_bytes.fetch_add(weight, Relaxed) + weight;
        self.enrol(entry);
        let due =
            (admitted.saturating_mul(8 * SEGMENTS as u64) / self.capacity).min(SEGMENTS as u64);
        let claim = |next: usize| (next < due as usize).then_some(next + 1);
        while let Ok(segment) = self.enrolled_segments.fetch_update(SeqCst, SeqCst, claim) {
            let is_new = |entry: &Entry| !self.moka.contains_key(&entry.identity());
            self.shelf
                .index
                .entries(segment, &pin())
                .filter(|it| is_new(it))
                .for_each(|it| self.enrol(&it));
        }
        // moka evicts after a number of inserts, however large they are.
        let step = self.capacity / 64;
        if admitted / step != (admitted - weight) / step {
            self.moka.run_pending_tasks();
        }
    }

    fn enrol(&self, entry: &Entry) {
        self.moka
            .insert(entry.identity(), Ticket { serial: entry.serial(), weight: entry.weight() });
    }

    pub fn forget(&self, identity: Identity) {
        if self.is_sitting.load(Relaxed) {
            self.moka.invalidate(&identity);
        }
    }

    /// A key that was never asked for is refused when the tier is full.
    pub fn note_demand(&self, identity: Identity) {
        if self.is_sitting.load(Relaxed) {
            self.moka.get(&identity);
        }
    }

    /// A period is inserts of half the capacity. It is 0, as in a new entry, until moka sits.
    #[inline]
    pub fn period(&self) -> u8 {
        match self.admitted_bytes.load(Relaxed) {
            0 => 0,
            bytes => (bytes / (self.capacity / 2) % 255) as u8 + 1,
        }
    }

    pub fn catch_up(&self) {
        self.moka.run_pending_tasks();
    }
}
