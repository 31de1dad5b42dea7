//! `warm` and FOREBAY.WARM: loading a route's keys before anyone asks for them.
//!
//! Only keys are listed. Their values come by ordinary loads, and so are fenced like any other.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::SCAN_TIMEOUT;
use super::sweep::sweep_tier_once;
use crate::cache::{Cache, Loan};
use crate::error::Error;
use crate::feed::within;
use crate::key::{Key, RouteId};
use crate::local::Entry;
use crate::route::{Route, Routed};
use crate::sql::{Fault, FaultKind, Listing};

/// The listing is left unread while this many keys wait. A short one ends, and frees its locks, at once.
const KEYS_AHEAD: usize = 32_768;
/// In a row. A bad row is passed over, but not a database that fails.
const MAX_FAILURES: usize = 8;
const LOG_PERIOD: Duration = Duration::from_secs(2);
/// For a fence over the whole route to come down, or a stalled feed to catch up.
const OPENING: Duration = Duration::from_secs(10);
const POLL_PERIOD: Duration = Duration::from_millis(10);

pub struct Warmer {
    cache: Arc<Cache>,
    /// One route is warmed at a time.
    turn: tokio::sync::Mutex<()>,
}

struct Warming<'w> {
    cache: &'w Cache,
    route: &'w Route,
    loaded: usize,
    /// Since the last key that loaded.
    failures: Vec<Fault>,
    is_full: bool,
    /// Hidden unless standard error is a terminal.
    bar: ProgressBar,
    logged: Instant,
}

impl Warmer {
    pub fn new(cache: Arc<Cache>) -> Warmer {
        Warmer { cache, turn: Default::default() }
    }

    pub fn is_busy(&self) -> bool {
        self.turn.try_lock().is_err()
    }

    pub async fn warm_at_start(&self) {
        let _turn = self.turn.lock().await;
        for route in self.cache.router.routes().iter().filter(|route| route.warm) {
            _ = self.warm_route(route).await;
        }
    }

    /// Returns how many keys it has loaded.
    pub async fn warm(&self, routes: &[RouteId]) -> Result<usize, Error> {
        let (_turn, mut loaded) = (self.turn.lock().await, 0);
        // What has been flushed or has expired takes room until it is swept.
        sweep_tier_once(self.cache.clone()).await;
        for &route in routes {
            loaded += self.warm_route(self.cache.router.route(route)).await?;
        }
        Ok(loaded)
    }

    async fn warm_route(&self, route: &Route) -> Result<usize, Error> {
        let style =
            ProgressStyle::with_template("warming {msg} {wide_bar} {human_pos}/{human_len} {eta}");
        let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
        let bar = bar.with_message(route.name().to_owned()).with_finish(ProgressFinish::AndClear);
        let mut warming = Warming {
            cache: &self.cache,
            route,
            loaded: 0,
            failures: Vec::new(),
            is_full: false,
            bar,
            logged: Instant::now(),
        };
        let outcome = warming.run().await;
        let has_failed = warming.loaded == 0 || self.cache.breaker.is_open();
        let outcome =
            outcome.and(warming.failures.pop().filter(|_| has_failed).map_or(Ok(()), Err));
        let (Warming { loaded: keys, is_full, bar, .. }, route) = (warming, route.name());
        drop(bar);
        match &outcome {
            Err(fault) => tracing::warn!(route, keys, cause = ?fault.detail, "warming has failed"),
            Ok(()) if is_full => tracing::info!(route, keys, "warmed until the cache was full"),
            Ok(()) => tracing::info!(route, keys, "warmed"),
        }
        outcome.map(|()| keys).map_err(|fault| fault.reply)
    }
}

impl Warming<'_> {
    async fn run(&mut self) -> Result<(), Fault> {
        if self.route.parts.is_empty() {
            let only = self
                .route
                .place([])
                .map(|place| Key { place, text: self.route.pattern.prefix().into() });
            return self.load(only.into_iter().collect()).await;
        }
        let mut loan = self.cache.borrow().await;
        self.stream(&mut loan).await?;
        if !self.is_full {
            loan.give_back().await;
        }
        Ok(())
    }

    async fn stream(&mut self, loan: &mut Loan<'_>) -> Result<(), Fault> {
        let (session, route) = (loan.session().await?, self.route.id);
        if !self.bar.is_hidden() {
            let count = within(SCAN_TIMEOUT, session.count_keys(route, Listing::ToWarm)).await?;
            self.bar.set_length(count as u64);
        }
        let listed = Mutex::new(VecDeque::new());
        let mut add = |key: Option<Key>| listed.lock().extend(key);
        let (mut listing, mut is_listed) =
            (session.scan_keys(route, Listing::ToWarm, &mut add), false);
        // A paused query on SQLite can hold up its writer, so there all that could fit is listed at once.
        let is_file = self.cache.store.max_writers() == 1;
        let could_fit = self.cache.fences.tier().capacity_bytes() / u64::from(Entry::weight_of(0));
        let ahead = if is_file { could_fit as usize } else { KEYS_AHEAD };
        loop {
            let top_up = poll_fn(|cx| match is_listed || listed.lock().len() >= ahead {
                true => Poll::Ready(Ok(())),
                false => listing.as_mut().poll(cx).map_ok(|()| is_listed = true),
            });
            within(SCAN_TIMEOUT, top_up).await?;
            if is_file {
                (listing, is_listed) = (Box::pin(async { Ok(()) }), true);
            }
            let (waiting, fitting) = (listed.lock().len(), self.keys_that_fit());
            self.is_full = waiting > 0 && fitting == 0;
            let count = waiting.min(fitting).min(self.cache.batch_keys(route));
            if count == 0 {
                return Ok(());
            }
            let keys = listed.lock().drain(..count).collect();
            self.load(keys).await?;
        }
    }

    /// In half of the room that is left, since the next values may be larger than the last.
    fn keys_that_fit(&self) -> usize {
        let (tier, size) = (self.cache.fences.tier(), self.cache.value_bytes(self.route.id));
        let (room, weight) = (tier.room_bytes(), u64::from(Entry::weight_of(size)));
        // Until a value has been seen its size is a guess, which may be too much for a small tier.
        (room / 2 / weight).max((room > tier.used_bytes()).into()) as usize
    }

    /// One batch, and then a rest that is as long.
    async fn load(&mut self, keys: Vec<Key>) -> Result<(), Fault> {
        let (cache, route) = (self.cache, self.route);
        self.until_open().await?;
        let (started, now) = (Instant::now(), cache.clock.now());
        // A row can spell a key that is plain, or another route's.
        let own = keys
            .iter()
            .filter(|key| cache.router.locate(route.db, &key.text) == Routed::At(key.place));
        let loads: Vec<_> = own.filter_map(|key| cache.preload(key, now)).collect();
        for load in &loads {
            match load.wait().await {
                Ok(_) => {
                    self.loaded += 1;
                    self.failures.clear();
                    cache.stats.warmed.increment(1);
                }
                Err(error) => self.failures.push(Fault::refused(error.clone())),
            }
        }
        if self.failures.len() >= MAX_FAILURES {
            return Err(self.failures.swap_remove(0));
        }
        self.bar.inc(keys.len() as u64);
        if self.bar.is_hidden() && self.logged.elapsed() >= LOG_PERIOD {
            self.logged = Instant::now();
            tracing::info!(route = route.name(), keys = self.loaded, "warming");
        }
        Ok(sleep(started.elapsed()).await)
    }

    async fn until_open(&self) -> Result<(), Fault> {
        let limit = Instant::now() + OPENING;
        while !self.cache.fences.is_open(self.route.id, self.cache.clock.now()) {
            if Instant::now() > limit {
                let cause = self.route.trouble(
                    "nothing can be cached now; its feed is stalled, or a write is in doubt",
                );
                return Err(Fault::new(FaultKind::Timeout, cause));
            }
            sleep(POLL_PERIOD).await;
        }
        Ok(())
    }
}
