//! The index, and what its entries weigh.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam_epoch::{Guard, pin};

use super::Entry;
use super::index::Index;
use crate::key::Identity;

/// Entries this large are freed at once, not with the collector's next batch.
const LARGE_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Shelf {
    pub index: Index,
    used_bytes: Padded,
}

/// Keeps a counter that writers touch off the cache line that every hit reads.
#[derive(Default)]
#[repr(align(128))]
struct Padded(AtomicU64);

impl Shelf {
    pub fn put(&self, entry: &Entry) {
        let guard = pin();
        self.used_bytes.0.fetch_add(entry.weight().into(), Relaxed);
        self.index.insert(entry.clone(), &guard).inspect(|old| self.release(old, &guard));
    }

    pub fn remove_if(&self, identity: Identity, picks: impl Fn(&Entry) -> bool) -> bool {
        let guard = pin();
        self.index
            .remove_if(identity, picks, &guard)
            .inspect(|old| self.release(old, &guard))
            .is_some()
    }

    fn release(&self, entry: &Entry, guard: &Guard) {
        self.used_bytes.0.fetch_sub(entry.weight().into(), Relaxed);
        if entry.size() >= LARGE_BYTES {
            guard.flush();
        }
    }

    pub fn used_bytes(&self) -> u64 {
        self.used_bytes.0.load(Relaxed)
    }
}
