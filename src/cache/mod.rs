//! The order of steps in a read and in a write.
//!
//! Work waits in one queue. Each lane owns a database connection and takes whatever is queued when
//! it becomes free, so batches grow with load and a lone request waits for nothing. Clients keep
//! their own deadlines: a lane's statement is never cut short because one of them gave up.

mod allowance;
mod aside;
mod attempt;
mod behind;
mod breaker;
mod claims;
mod fencing;
mod lane;
mod load;
mod loan;
mod pending;
mod queue;
mod read;
mod refresh;
mod rounds;
mod settle;
mod shared;
mod write;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

pub use allowance::Allowances;
pub use aside::Asides;
pub use fencing::{Alone, Fencing};
pub use loan::Loan;
pub use pending::{UNKNOWN, Write};
pub use read::Miss;
pub use write::MAX_BATCH_STEPS;

use crate::behind::Backlog;
use crate::clock::{Clock, Moment};
use crate::error::Error;
use crate::fence::Fences;
use crate::fleet::Fleet;
use crate::key::{Key, Place, RouteId, Scope};
use crate::route::{Route, Router};
use crate::sql::{Fault, FaultKind, Session, Store};
use crate::stats::{Event, RouteTally, Stats};
use crate::tracking::{self, ClientId, Tracking};
use breaker::Breaker;
use queue::Queue;
use refresh::Refreshes;
use settle::Doubts;
use shared::Lookups;

/// Until a route has loaded something.
const ASSUMED_VALUE_BYTES: usize = 64 << 10;

pub struct Parts {
    pub router: Arc<Router>,
    pub fences: Arc<Fences>,
    pub fencing: Arc<dyn Fencing>,
    pub store: Arc<dyn Store>,
    pub asides: Asides,
    pub allowances: Allowances,
    pub fleet: Option<Arc<Fleet>>,
    pub backlog: Option<Arc<Backlog>>,
    pub tracking: Arc<Tracking>,
    pub clock: Clock,
    pub stats: Arc<Stats>,
    pub connections: usize,
    pub timeout: Duration,
}

pub struct Cache {
    pub router: Arc<Router>,
    pub fences: Arc<Fences>,
    pub store: Arc<dyn Store>,
    pub asides: Asides,
    pub allowances: Allowances,
    pub fleet: Option<Arc<Fleet>>,
    pub backlog: Option<Arc<Backlog>>,
    pub tracking: Arc<Tracking>,
    pub clock: Clock,
    pub timeout: Duration,
    pub stats: Arc<Stats>,
    pub breaker: Breaker,
    /// By route.
    pub tallies: Vec<Arc<RouteTally>>,
    fencing: Arc<dyn Fencing>,
    connections: usize,
    refreshes: Refreshes,
    lookups: Lookups,
    lines: behind::Lines,
    queue: Mutex<Queue>,
    /// Connections, the latest last: that one has the most statements prepared.
    idle: Mutex<Vec<Box<dyn Session>>>,
    /// The largest value of each route's last batch.
    value_bytes: Vec<AtomicUsize>,
    work: Notify,
    doubts: Doubts,
}

impl Cache {
    pub fn new(parts: Parts) -> Arc<Cache> {
        let Parts {
            router,
            fences,
            fencing,
            store,
            asides,
            allowances,
            fleet,
            backlog,
            tracking,
            clock,
            stats,
            connections,
            timeout,
        } = parts;
        let queue = Mutex::new(Queue::new(&router, connections, store.max_writers(), timeout));
        let value_bytes =
            router.routes().iter().map(|_| AtomicUsize::new(ASSUMED_VALUE_BYTES)).collect();
        let (work, doubts, breaker, refreshes, idle, lookups, lines) = Default::default();
        // What a hidden route does is not a client's doing.
        let tally = |it: &Route| {
            if it.is_hidden() { Arc::default() } else { stats.of_route(it.db, it.name()) }
        };
        Arc::new(Cache {
            tallies: router.routes().iter().map(tally).collect(),
            router,
            fences,
            store,
            asides,
            allowances,
            fleet,
            backlog,
            tracking,
            clock,
            timeout,
            fencing,
            stats,
            connections,
            queue,
            value_bytes,
            work,
            doubts,
            breaker,
            refreshes,
            idle,
            lookups,
            lines,
        })
    }

    /// Does the queued work, until [`Self::close`] is called and the queue is empty.
    pub async fn run(self: Arc<Self>) {
        let mut lanes = tokio::task::JoinSet::new();
        for _ in 0..self.connections {
            lanes.spawn(self.clone().run_lane());
        }
        tokio::select! {
            _ = lanes.join_all() => {}
            () = self.support_lanes() => {}
        }
    }

    async fn support_lanes(&self) {
        tokio::join!(biased; self.run_lookups(), self.run_refreshes(), self.settle_doubts(), self.run_breaker(), self.run_behind());
    }

    pub fn close(&self) {
        self.queue.lock().is_closed = true;
        self.work.notify_waiters();
    }

    #[inline]
    pub fn count(&self, route: RouteId, event: Event, times: u64) {
        self.tallies[route.index()].add(event as usize, times);
    }

    /// Whether every write that it was given has ended, and is known to have.
    pub fn has_no_writes(&self) -> bool {
        self.queue.lock().has_no_writes() && self.doubts.are_settled()
    }

    pub fn queued_writes(&self) -> usize {
        self.queue.lock().queued_steps()
    }

    pub fn queued_loads(&self) -> usize {
        self.queue.lock().queued_loads()
    }

    /// A little early, so that the error reaches the client within `timeout`.
    pub fn deadline(&self, now: Moment) -> Moment {
        now.after(self.timeout - (self.timeout / 100).min(Duration::from_millis(10)))
    }

    /// Drops every spelling of a key, and says whether a value was cached for it.
    pub fn evict(&self, place: Place, key: &[u8], now: Moment) -> bool {
        let was_cached = (self.fences.tier().reader().get(place.identity))
            .is_some_and(|entry| self.fences.is_live(&entry, now) && entry.value().exists());
        let mut scopes = Vec::new();
        self.router.route(place.route).cover(Key { place, text: key.into() }, &mut scopes);
        self.evict_everywhere(&scopes);
        self.announce(&scopes, |_| tracking::author());
        was_cached
    }

    pub fn evict_everywhere(&self, scopes: &[Scope]) {
        self.fleet.iter().for_each(|fleet| fleet.evict(scopes));
        self.fences.evict(scopes);
    }

    pub fn shorten_life(&self, key: &Key, deadline: Moment) {
        self.fleet.iter().for_each(|fleet| fleet.shorten_life(key, deadline));
        self.fences.expire_by(key.place, deadline);
        self.tracking.routed_changed(key, None);
    }

    /// Passes a change that is now visible on to the caches that others keep: the keys of aside
    /// routes, and clients' own. `author` gives the client that need not hear of a key.
    pub fn announce(&self, scopes: &[Scope], author: impl Fn(&Key) -> Option<ClientId>) {
        if self.asides.is_empty() && !self.tracking.is_in_use() {
            return;
        }
        for scope in scopes {
            let route = self.router.route(scope.route());
            match scope {
                _ if route.is_hidden() => {}
                _ if route.is_aside() => self.asides.changed(scope),
                Scope::Key(key) => self.tracking.routed_changed(key, author(key)),
                Scope::Irregular(_) => self.tracking.invalidate_irregular(route.id),
                Scope::Route(_) => {
                    self.tracking.invalidate_route(route.id);
                    self.tracking.broadcast_unknown(route.pattern.prefix());
                }
            }
        }
    }

    /// Drops the routes of one Redis database, or of all.
    pub fn flush(&self, db: Option<usize>) -> Vec<Scope> {
        let routes = self
            .router
            .routes()
            .iter()
            .filter(|it| !it.is_aside() && db.is_none_or(|db| it.db == db));
        let scopes: Vec<_> = routes.map(|route| Scope::Route(route.id)).collect();
        self.evict_everywhere(&scopes);
        scopes
    }

    /// The reply for a fault that a client is to hear of.
    fn report(&self, fault: &Fault) -> Error {
        if fault.ends_connection() {
            self.breaker.suspect();
        }
        if fault.kind != FaultKind::Refused {
            self.stats.db_errors.increment(1);
            tracing::warn!(reply = fault.reply.line(), cause = ?fault.detail, "database error");
        }
        fault.reply.clone()
    }
}

#[cfg(test)]
mod fake;
#[cfg(test)]
mod tests;
