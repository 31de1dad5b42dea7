//! A bloom filter over the identities of one route's keys.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fastbloom::AtomicBloomFilter;

use crate::key::Identity;

/// At capacity. A fresh filter, which has room to grow, does several times better.
const FALSE_POSITIVE_RATE: f64 = 0.005;
const MIN_SPARE_KEYS: usize = 4096;

pub struct Filter {
    bits: AtomicBloomFilter,
    capacity: usize,
    keys: AtomicUsize,
    /// How often a key that it holds was added again, as every update and delete does.
    repeats: AtomicUsize,
    rejects: AtomicUsize,
    false_positives: AtomicUsize,
}

impl Filter {
    pub fn for_keys(count: usize) -> Filter {
        let capacity = count + (count / 4).max(MIN_SPARE_KEYS);
        let bits = AtomicBloomFilter::with_false_pos(FALSE_POSITIVE_RATE).expected_items(capacity);
        let (keys, repeats, rejects, false_positives) = Default::default();
        Filter { bits, capacity, keys, repeats, rejects, false_positives }
    }

    pub fn add(&self, identity: Identity) {
        if self.bits.insert_hash(identity) { &self.repeats } else { &self.keys }
            .fetch_add(1, Relaxed);
    }

    pub fn may_hold(&self, identity: Identity) -> bool {
        self.bits.contains_hash(identity)
    }

    pub fn note_reject(&self) {
        self.rejects.fetch_add(1, Relaxed);
    }

    /// The database has no row for this key.
    pub fn note_absent(&self, identity: Identity) {
        self.false_positives.fetch_add(self.may_hold(identity).into(), Relaxed);
    }

    pub fn keys(&self) -> usize {
        self.keys.load(Relaxed)
    }

    pub fn repeats(&self) -> usize {
        self.repeats.load(Relaxed)
    }

    pub fn bytes(&self) -> usize {
        self.bits.num_bits() / 8
    }

    /// The share of its capacity that is taken.
    pub fn fill(&self) -> f64 {
        self.keys() as f64 / self.capacity as f64
    }

    /// Of the absent keys that it was asked about, the share that it let through.
    pub fn false_positive_rate(&self) -> f64 {
        let passed = self.false_positives.load(Relaxed);
        passed as f64 / (passed + self.rejects.load(Relaxed)).max(1) as f64
    }
}
