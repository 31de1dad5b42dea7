//! A read: the local tier, the filter, then a load that others may share.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::{Instant, timeout_at};

use super::Cache;
use super::lane::{Lane, within};
use super::queue::MAX_BATCH_KEYS;
use crate::clock::Moment;
use crate::error::Result;
use crate::fence::{Joined, Load};
use crate::key::{Place, RouteId};
use crate::local::{Entry, Pinned, Reader};
use crate::sql::{Fault, FaultKind};
use crate::value::Packed;

/// A batch aims to take this part of `timeout`, and to load no more than this many bytes.
const TIMEOUT_SHARE: u32 = 8;
const BATCH_BYTES: usize = 16 << 20;

pub enum Miss {
    /// The route's filter knows of no such row.
    Absent,
    Stored(Entry),
    Loading(Arc<Load>),
}

impl Cache {
    #[inline(always)]
    pub fn hit<'r>(
        &self,
        reader: &'r Reader,
        place: Place,
        key: &[u8],
        now: Moment,
    ) -> Option<Pinned<'r>> {
        let entry =
            reader.get(place.identity).filter(|it| self.fences.serves(it, place, key, now))?;
        reader.note_hit(&entry);
        Some(entry)
    }

    pub fn miss(&self, place: Place, key: &[u8], now: Moment) -> Miss {
        if self.router.route(place.route).bloom && self.fences.is_known_absent(place, now) {
            self.stats.bloom_rejects.increment(1);
            return Miss::Absent;
        }
        self.fences.tier().note_demand(place.identity);
        match self.fences.join(place, key, now, self.deadline(now)) {
            Joined::Stored(entry) => Miss::Stored(entry),
            Joined::Shared(load) => {
                self.stats.coalesced.increment(1);
                Miss::Loading(load)
            }
            Joined::Started(load) => {
                let queued = self.queue.lock().push_load(&load);
                match queued {
                    Ok(true) => self.wake_lane(),
                    Ok(false) => {}
                    Err(full) => self.fences.finish(&load, Err(full), now),
                }
                Miss::Loading(load)
            }
        }
    }

    /// Shares `load` and no other, if a read that arrives now may.
    pub fn rejoin(&self, load: &Arc<Load>, key: &[u8], now: Moment) -> bool {
        let may = self.fences.rejoin(load, key, now, self.deadline(now));
        self.stats.coalesced.increment(may.into());
        may
    }

    pub async fn loaded(&self, load: &Load, deadline: Moment) -> Result<Entry> {
        if load.answered().is_none() {
            // Boxed, because most of a pipeline's loads are answered before anyone waits for them.
            _ = Box::pin(timeout_at(self.clock.instant(deadline), load.wait())).await;
        }
        load.answered().cloned().unwrap_or_else(|| Err(Fault::timeout().reply))
    }

    /// About how large a value of this route is.
    pub fn value_bytes(&self, route: RouteId) -> usize {
        self.value_bytes[route.index()].load(Relaxed)
    }

    /// Returns how many keys the route's next batch should have.
    pub(super) async fn run_loads(
        &self,
        lane: &mut Lane,
        route: RouteId,
        loads: Vec<Arc<Load>>,
    ) -> Option<usize> {
        let (mut parts, mut next_batch_keys) = (vec![(loads, true)], None);
        while let Some((mut loads, may_repeat)) = parts.pop() {
            let now = self.clock.now();
            let expired: Vec<_> = loads.extract_if(.., |load| load.deadline() <= now).collect();
            self.fail_loads(&expired, &Fault::timeout());
            let Err(fault) = self.query(lane, route, &loads, &mut next_batch_keys).await else {
                continue;
            };
            if fault.ends_connection() {
                self.abandon(lane, &fault);
            }
            match fault.kind {
                // The connection may have died while it was idle.
                FaultKind::Connection | FaultKind::Conflict if may_repeat => {
                    parts.push((loads, false))
                }
                FaultKind::Data | FaultKind::Refused if loads.len() > 1 => {
                    let second = loads.split_off(loads.len() / 2);
                    parts.extend([(second, may_repeat), (loads, may_repeat)]);
                }
                _ => self.fail_loads(&loads, &fault),
            }
        }
        next_batch_keys
    }

    async fn query(
        &self,
        lane: &mut Lane,
        route: RouteId,
        loads: &[Arc<Load>],
        next_batch_keys: &mut Option<usize>,
    ) -> std::result::Result<(), Fault> {
        if loads.is_empty() {
            return Ok(());
        }
        let until = Instant::now() + self.timeout;
        let session = lane.open(&*self.store, until).await?;
        let (started, stopwatch) = (self.clock.now(), Instant::now());
        loads.iter().for_each(|load| self.fences.start(load));
        self.stats.db_loads.increment(loads.len() as u64);
        let keys: Vec<_> = loads.iter().map(|load| &load.key).collect();
        let values = within(until, session.read(&keys)).await;

        let sizes = values.iter().flatten().flatten().flatten().map(|value| value.bytes.len());
        let value_bytes = sizes.max().unwrap_or_default().max(1);
        let per_key = (stopwatch.elapsed() / loads.len() as u32).as_nanos().max(1);
        let in_time = ((self.timeout / TIMEOUT_SHARE).as_nanos() / per_key) as usize;
        let batch_keys = in_time.min(BATCH_BYTES / value_bytes).clamp(1, MAX_BATCH_KEYS);
        *next_batch_keys = Some(batch_keys);
        self.value_bytes[route.index()].store(value_bytes, Relaxed);

        let (route, now) = (self.router.route(route), self.clock.now());
        let stamped = |row: Option<Packed>| {
            let row = row.map(|value| value.at(now));
            let is_absent = row.as_ref().is_none_or(|value| !value.view().exists());
            let value = row.unwrap_or_else(|| route.shape.empty());
            let deadline = route.lifetime.deadline(started, is_absent).min(value.found().deadline);
            (value, deadline)
        };
        let reader = self.fences.tier().reader();
        loads.iter().for_each(|load| reader.prefetch_bucket(load.key.place.identity));
        drop(reader);
        for (load, value) in loads.iter().zip(values?) {
            self.stats.db_errors.increment(value.is_err().into());
            self.fences.finish(load, value.map(stamped), now);
        }
        Ok(())
    }

    fn fail_loads(&self, loads: &[Arc<Load>], fault: &Fault) {
        if !loads.is_empty() {
            let (reply, now) = (self.report(fault), self.clock.now());
            loads.iter().for_each(|load| self.fences.finish(load, Err(reply.clone()), now));
        }
    }
}
