//! In a fleet, a load asks the shared tier first. That takes no connection to the database.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Cache;
use super::queue::MAX_BATCH_KEYS;
use super::rounds::{Line, keep_running};
use crate::clock::Moment;
use crate::fence::{Load, Loaded};
use crate::fleet::{Fleet, Lookup, Outcome, Ticket};
use crate::key::RouteId;
use crate::stats::Event;
use crate::value::Packed;

/// While Redis fails, each load would wait to find that out.
const AFTER_FAILURE: Duration = Duration::from_millis(500);
const SHORTEST_POLL: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Lookups {
    line: Line<Arc<Load>>,
    rests_until: Mutex<Moment>,
}

impl Lookups {
    /// One that is not taken goes straight to the database's queue.
    pub fn offer(&self, load: &Arc<Load>, now: Moment) -> bool {
        now >= *self.rests_until.lock() && self.line.offer(load.clone()).is_none()
    }
}

/// What is left to do after a round of lookups.
struct Rest {
    lookup: Lookup,
    /// By route, so that a slow one holds up no other's fills.
    claimed: BTreeMap<RouteId, Vec<(Ticket, u64)>>,
    /// Others are loading these, and have been waited for since then.
    taken: (Vec<Ticket>, Instant),
}

impl Cache {
    pub(super) async fn run_lookups(&self) {
        let Some(fleet) = self.fleet.as_deref() else { return std::future::pending().await };
        keep_running(|| async {
            let (tickets, others) =
                fleet.admit(self.lookups.line.next_round(MAX_BATCH_KEYS, |_| 1).await);
            others.iter().for_each(|load| self.send_to_database(load));
            vec![self.follow_up(fleet, self.look_up(fleet, tickets, Instant::now()).await)]
        })
        .await
    }

    /// Its pauses grow, so it recurses only some dozens of times.
    fn follow_up<'a>(&'a self, fleet: &'a Fleet, rest: Rest) -> BoxFuture<'a, ()> {
        let Rest { lookup, claimed, taken: (taken, since) } = rest;
        let fills = join_all(claimed.into_values().map(|it| self.fill(fleet, lookup.clone(), it)));
        let look_again = async move {
            if since.elapsed() > self.timeout / 2 {
                taken.iter().for_each(|ticket| self.send_to_database(&ticket.load));
            } else if !taken.is_empty() {
                sleep((since.elapsed() / 8).max(SHORTEST_POLL)).await;
                self.follow_up(fleet, self.look_up(fleet, taken, since).await).await;
            }
        };
        async { _ = tokio::join!(biased; fills, look_again) }.boxed()
    }

    async fn look_up(&self, fleet: &Fleet, tickets: Vec<Ticket>, since: Instant) -> Rest {
        let (lookup, outcomes) = fleet.look_up(&tickets, self.timeout).await;
        let (mut rest, now) = (
            Rest { lookup, claimed: BTreeMap::new(), taken: (Vec::new(), since) },
            self.clock.now(),
        );
        if !outcomes.is_empty() && outcomes.iter().all(|it| matches!(it, Outcome::Failed)) {
            *self.lookups.rests_until.lock() = now.after(AFTER_FAILURE);
            self.lookups.line.take_all().iter().for_each(|load| self.send_to_database(load));
        }
        for (ticket, outcome) in tickets.into_iter().zip(outcomes) {
            match outcome {
                Outcome::Found { value, deadline } => {
                    self.adopt(&ticket.load, value, deadline, now)
                }
                Outcome::Claimed(redis_ms) => {
                    self.send_to_database(&ticket.load);
                    rest.claimed
                        .entry(ticket.load.key.place.route)
                        .or_default()
                        .push((ticket, redis_ms));
                }
                Outcome::Taken => rest.taken.0.push(ticket),
                Outcome::Failed => self.send_to_database(&ticket.load),
            }
        }
        rest
    }

    fn adopt(&self, load: &Arc<Load>, value: Packed, deadline: Moment, now: Moment) {
        let lifetime = self.router.route(load.key.place.route).lifetime;
        let life = lifetime.longest(!value.view().exists());
        let is_own_limit = deadline < value.found().deadline;
        let refresh_lead =
            if is_own_limit { lifetime.refresh_lead(life, Duration::ZERO) } else { Duration::ZERO };
        self.count(load.key.place.route, Event::SharedHit, 1);
        let deadline = deadline.min(value.found().deadline);
        self.fences.finish(load, Ok(Loaded { value: value.at(now), deadline, refresh_lead }), now);
    }

    async fn fill(&self, fleet: &Fleet, lookup: Lookup, claimed: Vec<(Ticket, u64)>) {
        let mut fills = Vec::new();
        for (ticket, redis_ms) in claimed {
            let entry = ticket.load.wait().await.as_ref().ok().cloned();
            fills.push((ticket, redis_ms, entry));
        }
        fleet.fill(lookup, fills).await;
    }
}
