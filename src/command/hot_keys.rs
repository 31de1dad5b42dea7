//! The busiest keys, by sampling.
//!
//! Each thread takes one command in a *stride*, which it lengthens until that is one or two thousand
//! a second. So light traffic is counted exactly, and heavy traffic costs a subtraction a group.

use std::cell::Cell;
use std::cmp::Reverse;

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};

use crate::clock::Moment;
use crate::key::KeyText;

const SAMPLES_A_STRIDE: usize = 1024;
/// Past this, the less busy half are forgotten.
const MAX_KEYS: usize = 4096;
const MAX_KEY_BYTES: usize = 1024;
const HALF_LIFE_MS: u64 = 30_000;

#[derive(Clone, Copy)]
struct Pace {
    /// Commands to pass over before the next sample.
    skip: usize,
    stride: usize,
    samples: usize,
    second: u64,
}

thread_local! {
    static PACE: Cell<Pace> = const { Cell::new(Pace { skip: 0, stride: 1, samples: 0, second: 0 }) };
}

/// Calls `sample` for some of `count` commands, with the index of each and how many it stands for.
#[inline]
pub fn pick(count: usize, now: Moment, mut sample: impl FnMut(usize, u64)) {
    let (mut pace, second) = (PACE.get(), now.0 / 1000);
    if second > pace.second {
        let stride = (pace.stride >> (second - pace.second).min(31)).max(1);
        pace = Pace { skip: fastrand::usize(..stride), stride, samples: 0, second };
    }
    while pace.skip < count {
        sample(pace.skip, pace.stride as u64);
        pace.samples += 1;
        pace.stride <<= usize::from(pace.samples.is_multiple_of(SAMPLES_A_STRIDE));
        // At random, or a client's own rhythm could hide a key.
        pace.skip += fastrand::usize(1..2 * pace.stride);
    }
    PACE.set(Pace { skip: pace.skip - count, ..pace });
}

#[derive(Default)]
pub struct HotKeys(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    /// By database and key.
    uses: HashMap<(usize, KeyText), u64>,
    halved: u64,
}

impl HotKeys {
    fn counts(&self, now: Moment) -> MutexGuard<'_, Counts> {
        let mut counts = self.0.lock();
        if let halvings @ 1.. = now.0.saturating_sub(counts.halved) / HALF_LIFE_MS {
            counts.halved = now.0;
            counts.uses.values_mut().for_each(|uses| *uses >>= halvings.min(63));
            counts.uses.retain(|_, uses| *uses > 0);
        }
        counts
    }

    pub fn add(&self, db: usize, key: &[u8], weight: u64, now: Moment) {
        let uses = &mut self.counts(now).uses;
        if uses.len() >= MAX_KEYS {
            let mut all: Vec<_> = uses.drain().collect();
            all.select_nth_unstable_by_key(MAX_KEYS / 2, |(_, uses)| Reverse(*uses));
            uses.extend(all.into_iter().take(MAX_KEYS / 2));
        }
        if key.len() <= MAX_KEY_BYTES {
            *uses.entry((db, key.into())).or_default() += weight;
        }
    }

    pub fn uses(&self, db: usize, key: &[u8], now: Moment) -> u64 {
        self.counts(now).uses.get(&(db, key.into())).copied().unwrap_or_default()
    }

    /// The busiest first.
    pub fn ranking(&self, db: usize, now: Moment) -> Vec<(KeyText, u64)> {
        let counts = self.counts(now);
        let own = counts.uses.iter().filter(|((other, _), _)| *other == db);
        let mut ranking: Vec<_> = own.map(|((_, key), uses)| (key.clone(), *uses)).collect();
        drop(counts);
        ranking.sort_unstable_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
        ranking
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hot_key_is_found_among_millions_by_few_samples_and_then_fades() {
        fastrand::seed(1);
        let (hot_keys, mut samples, start) = (HotKeys::default(), 0, Moment(1 << 40));
        for group in 0..500_000 {
            let now = Moment(start.0 + group / 100);
            pick(20, now, |index, weight| {
                let key = if index == 7 { 0 } else { group * 20 + index as u64 };
                samples += 1;
                hot_keys.add(0, &key.to_be_bytes(), weight, now);
            });
        }
        let ranking = hot_keys.ranking(0, start);
        assert!(samples < 25_000 && ranking.len() <= MAX_KEYS, "{samples}");
        assert!(
            *ranking[0].0 == [0; 8] && ranking[0].1.abs_diff(500_000) < 100_000,
            "{:?}",
            ranking[0]
        );
        assert!(hot_keys.ranking(0, Moment(start.0 + 30 * HALF_LIFE_MS)).is_empty());
    }
}
