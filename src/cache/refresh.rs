//! Reloading hot keys before they expire. A key is hot if it is read in the last part of its life,
//! so nothing has to look for such keys, and the others just expire.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout_at;

use super::Cache;
use super::queue::MAX_BATCH_KEYS;
use crate::clock::Moment;
use crate::key::Key;
use crate::local::Entry;

/// Nobody waits for a refresh, so keys gather into batches for a quarter of the life that they have
/// left, or this long.
const LONGEST_GATHERING: Duration = Duration::from_secs(1);
/// Past this, keys are left to expire.
const MAX_KEYS: usize = 65_536;

/// Keys, each with its entry's deadline, and when they must go.
type Gathered = (Vec<(Key, Moment)>, Option<Moment>);

#[derive(Default)]
pub struct Refreshes {
    gathered: Mutex<Gathered>,
    hastened: Notify,
}

impl Cache {
    #[cold]
    pub(super) fn refresh_soon(&self, entry: &Entry, now: Moment) {
        let left = Duration::from_millis(entry.stamp().deadline.millis_since(now));
        let (keys, due) = &mut *self.refreshes.gathered.lock();
        keys.extend((keys.len() < MAX_KEYS).then(|| (entry.to_key(), entry.stamp().deadline)));
        let own = if keys.len() < MAX_BATCH_KEYS {
            now.after((left / 4).min(LONGEST_GATHERING))
        } else {
            now
        };
        if due.is_none_or(|due| own < due) {
            *due = Some(own);
            self.refreshes.hastened.notify_one();
        }
    }

    pub(super) async fn run_refreshes(&self) {
        let Refreshes { gathered, hastened } = &self.refreshes;
        loop {
            let (due, now) = (gathered.lock().1, self.clock.now());
            match due {
                None => hastened.notified().await,
                Some(due) if now < due => {
                    _ = timeout_at(self.clock.instant(due), hastened.notified()).await
                }
                Some(_) => {
                    let (keys, _) = std::mem::take(&mut *gathered.lock());
                    let may_load = |(key, _): &(Key, Moment)| {
                        !self.breaker.is_open() && self.fences.is_open(key.place.route, now)
                    };
                    let loads = keys.into_iter().filter(may_load).filter_map(|(key, expiry)| {
                        self.fences.reload(key, expiry, self.deadline(now))
                    });
                    self.stats
                        .refreshes
                        .increment(loads.inspect(|load| self.enqueue(load, now)).count() as u64);
                    tokio::task::yield_now().await;
                }
            }
        }
    }
}
