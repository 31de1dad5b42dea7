//! A lane's side of a read: one batch of loads, and what it says of the next.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use metrics::histogram;
use tokio::time::Instant;

use super::Cache;
use super::lane::{Lane, within};
use super::queue::{MAX_BATCH_KEYS, Pace};
use crate::clock::Moment;
use crate::fence::{Load, Loaded};
use crate::key::RouteId;
use crate::route::Route;
use crate::sql::{Fault, FaultKind};
use crate::stats::Event;
use crate::value::Packed;

/// A batch aims to take this part of `timeout`, and to load no more than this many bytes.
const TIMEOUT_SHARE: u32 = 8;
const BATCH_BYTES: usize = 16 << 20;

pub(super) fn with_lifetime(
    route: &Route,
    row: Option<Packed>,
    started: Moment,
    now: Moment,
) -> Loaded {
    let row = row.map(|value| value.at(now));
    let is_absent = row.as_ref().is_none_or(|value| !value.view().exists());
    let value = row.unwrap_or_else(|| route.shape.empty());
    let (deadline, expiry) = (route.lifetime.deadline(started, is_absent), value.found().deadline);
    let since_start = |moment: Moment| Duration::from_millis(moment.millis_since(started));
    let refresh_lead = match deadline < expiry {
        true => route.lifetime.refresh_lead(since_start(deadline), since_start(now)),
        false => Duration::ZERO,
    };
    Loaded { value, deadline: deadline.min(expiry), refresh_lead }
}

impl Cache {
    pub(super) async fn run_loads(
        &self,
        lane: &mut Lane,
        route: RouteId,
        loads: Vec<Arc<Load>>,
    ) -> Pace {
        let (mut parts, mut pace) = (vec![(loads, true)], Pace::default());
        while let Some((mut loads, may_repeat)) = parts.pop() {
            let now = self.clock.now();
            let expired: Vec<_> = loads.extract_if(.., |load| load.deadline() <= now).collect();
            pace.has_expired |= !expired.is_empty();
            self.fail_loads(&expired, &Fault::timeout());
            let Err(fault) = self.query(lane, route, &loads, &mut pace).await else {
                continue;
            };
            self.drop_unfit(lane, &fault);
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
        pace
    }

    async fn query(
        &self,
        lane: &mut Lane,
        route: RouteId,
        loads: &[Arc<Load>],
        pace: &mut Pace,
    ) -> Result<(), Fault> {
        if loads.is_empty() {
            return Ok(());
        }
        let until = Instant::now() + self.timeout;
        let session = self.session(lane, until).await?;
        let (started, stopwatch) = (self.clock.now(), Instant::now());
        loads.iter().for_each(|load| self.fences.start(load));
        self.count(route, Event::Load, loads.len() as u64);
        let keys: Vec<_> = loads.iter().map(|load| &load.key).collect();
        let values = within(until, session.read(&keys)).await;

        let sizes = values.iter().flatten().flatten().flatten().map(|value| value.bytes.len());
        let value_bytes = sizes.max().unwrap_or_default().max(1);
        self.value_bytes[route.index()].store(value_bytes, Relaxed);
        let (took, aim) = (stopwatch.elapsed(), self.timeout / TIMEOUT_SHARE);
        let in_time = (aim.as_nanos() / (took / loads.len() as u32).as_nanos().max(1)) as usize;
        // The time may be the way to a distant database, which only a larger batch can show.
        let in_time = if took < aim { in_time.max(loads.len() + 1) } else { in_time };
        pace.batch_keys = Some(in_time.min(BATCH_BYTES / value_bytes).clamp(1, MAX_BATCH_KEYS));
        pace.slowness = (took > aim / 2).then_some(took);

        let (route, now) = (self.router.route(route), self.clock.now());
        self.stats.micros.add(0, took.as_micros() as u64);
        let labels = [("route", route.name().to_owned())];
        histogram!("forebay_load_duration_seconds", &labels).record(took);
        histogram!("forebay_load_batch_keys", &labels).record(loads.len() as f64);
        let filter = route.bloom.then(|| self.fences.filter(route.id, now)).flatten();
        let reader = self.fences.tier().reader();
        loads.iter().for_each(|load| reader.prefetch_bucket(load.key.place.identity));
        drop(reader);
        for (load, row) in loads.iter().zip(values?) {
            match (&row, &filter) {
                (Err(_), _) => self.stats.db_errors.increment(1),
                (Ok(None), Some(filter)) => filter.note_absent(load.key.place.identity),
                _ => {}
            }
            let loaded = row.map(|row| match load.is_private {
                true => Loaded {
                    value: row.unwrap_or(Packed::NIL),
                    ..with_lifetime(route, None, started, now)
                },
                false => with_lifetime(route, row, started, now),
            });
            self.fences.finish(load, loaded, now);
        }
        Ok(())
    }

    fn fail_loads(&self, loads: &[Arc<Load>], fault: &Fault) {
        if !loads.is_empty() {
            let reply = self.report(fault);
            loads.iter().for_each(|load| self.fences.fail(load, reply.clone()));
        }
    }
}
