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
}

impl Filter {
    pub fn for_keys(count: usize) -> Filter {
        let capacity = count + (count / 4).max(MIN_SPARE_KEYS);
        let bits = AtomicBloomFilter::with_false_pos(FALSE_POSITIVE_RATE).expected_items(capacity);
        Filter { bits, capacity, keys: AtomicUsize::new(0) }
    }

    pub fn add(&self, identity: Identity) {
        if !self.bits.insert_hash(identity) {
            self.keys.fetch_add(1, Relaxed);
        }
    }

    pub fn may_hold(&self, identity: Identity) -> bool {
        self.bits.contains_hash(identity)
    }

    pub fn is_full(&self) -> bool {
        self.keys.load(Relaxed) > self.capacity
    }
}
