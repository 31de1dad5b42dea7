//! A load that must show the queued writes.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio::time::{sleep, timeout};

use super::POLL_PERIOD;
use crate::behind::{Backlog, Found, Record, Sketch};
use crate::cache::Cache;
use crate::cache::load::with_lifetime;
use crate::cache::queue::FULL;
use crate::clock::Moment;
use crate::error::{Error, Result};
use crate::fence::{Load, Loaded};
use crate::stats::Event;
use crate::value::Packed;

pub(super) const SILENT: Error = Error::fixed(
    "DBERR Redis, which holds the write-behind queue, did not answer within `timeout`",
);
pub(super) const OTHER_SPELLING: Error =
    Error::fixed("DBERR another spelling of this key has writes that are not flushed yet");

/// Times that a row is read again because it was flushed meanwhile.
const REPEATS: usize = 3;

/// A load whose record names only some columns, with its mark.
type Partial = (Arc<Load>, i64, Record);

impl Cache {
    pub(in crate::cache) fn load_behind(&self, load: &Arc<Load>) {
        if self.lines.loads.offer(load.clone()).is_some() {
            self.stats.db_rejects.increment(1);
            self.fences.fail(load, FULL);
        }
    }

    async fn look_for(&self, backlog: &Backlog, loads: Vec<&Arc<Load>>) -> Result<Vec<Found>> {
        let names: Vec<_> = loads.iter().map(|load| backlog.name(&load.key)).collect();
        timeout(self.timeout, backlog.look(&names)).await.unwrap_or(Err(SILENT))
    }

    pub(super) async fn read_round<'a>(&'a self, backlog: &'a Backlog) -> Vec<BoxFuture<'a, ()>> {
        let loads = self.lines.loads.next_round(super::MAX_ROUND_KEYS, |_| 1).await;
        let started = self.clock.now();
        loads.iter().for_each(|load| self.fences.start(load));
        let found = match self.look_for(backlog, loads.iter().collect()).await {
            Ok(found) => found,
            Err(error) => {
                loads.iter().for_each(|load| self.fences.fail(load, error.clone()));
                return Vec::new();
            }
        };
        let (mut partial, mut rests, now) = (Vec::new(), Vec::new(), self.clock.now());
        for (load, Found { mark, record, .. }) in loads.into_iter().zip(found) {
            let route = self.router.route(load.key.place.route);
            match record {
                // Only now may the filter speak: its scan may have missed a queued insert.
                None if route.bloom && self.fences.is_known_absent(load.key.place, now) => {
                    self.count(route.id, Event::BloomReject, 1);
                    self.finish_unstored(&load, route.shape.empty());
                }
                None => self.queue_load(&load),
                Some(record) if record.is_for(route, &load.key.text) => {
                    if !self.finish_with(&load, record.over(route, Sketch::unknown(route)), started)
                    {
                        partial.push((load, mark, record));
                    }
                }
                Some(_) if load.deadline() <= now.after(POLL_PERIOD * 2) => {
                    self.fences.fail(&load, OTHER_SPELLING)
                }
                Some(_) => {
                    rests.push(sleep(POLL_PERIOD).map(|()| self.lines.loads.put_back(load)).boxed())
                }
            }
        }
        partial.sort_by_key(|(load, ..)| load.key.place.route);
        // By route, so that a slow one holds up no other.
        for own in partial.chunk_by(|a, b| a.0.key.place.route == b.0.key.place.route) {
            rests.push(self.complete(backlog, own.to_vec(), started).boxed());
        }
        rests
    }

    /// A row that was flushed while it was read may show a later write than its record does, and the
    /// record would hide a part of that write. So it looks again.
    async fn complete(&self, backlog: &Backlog, mut partial: Vec<Partial>, started: Moment) {
        for repeats in (0..=REPEATS).rev() {
            let rows: Vec<_> = partial
                .iter()
                .map(|(it, ..)| self.load_privately(&it.key, it.deadline()))
                .collect();
            let rows = join_all(rows.iter().map(|row| row.wait())).await;
            let later = self.look_for(backlog, partial.iter().map(|it| &it.0).collect()).await;
            let mut later = later.into_iter().flatten();
            for ((load, mark, first), row) in std::mem::take(&mut partial).into_iter().zip(rows) {
                let (route, now) = (self.router.route(load.key.place.route), self.clock.now());
                let is_own = |record: &Record| record.is_for(route, &load.key.text);
                match (row, later.next().map(|found| (found.mark, found.record.filter(is_own)))) {
                    (Ok(_), Some((_, None))) => self.queue_load(&load),
                    (Ok(_), Some((new, Some(record)))) if new != mark && repeats > 0 => {
                        partial.push((load, new, record))
                    }
                    (Ok(row), later) => {
                        let records = [first].into_iter().chain(later.and_then(|it| it.1));
                        let row = records.fold(Sketch::of(route, &row.to_packed()), |row, it| {
                            it.over(route, row)
                        });
                        self.finish_with(&load, row, started);
                    }
                    (Err(error), _) => match first
                        .spare(route, now)
                        .and_then(|it| first.over(route, it).value(route))
                    {
                        Some(value) => self
                            .finish_unstored(&load, value.unwrap_or(route.shape.empty()).at(now)),
                        None => self.fences.fail(&load, error.clone()),
                    },
                }
            }
            if partial.is_empty() {
                return;
            }
        }
    }

    /// Returns whether `row` was enough.
    fn finish_with(&self, load: &Arc<Load>, row: Sketch, started: Moment) -> bool {
        let (route, now) = (self.router.route(load.key.place.route), self.clock.now());
        let loaded = row.value(route).map(|value| with_lifetime(route, value, started, now));
        loaded.map(|loaded| self.fences.finish(load, Ok(loaded), now)).is_some()
    }

    fn finish_unstored(&self, load: &Arc<Load>, value: Packed) {
        let now = self.clock.now();
        self.fences.finish(
            load,
            Ok(Loaded { value, deadline: now, refresh_lead: Default::default() }),
            now,
        );
    }
}
