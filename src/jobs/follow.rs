//! Keeping a stream of the feed running, and saying so when there is none.
//!
//! Under `auto` a feed that has never run is off, and is tried again now and then. One that has run
//! is never off again: its routes stall until it is back.

use std::collections::BTreeSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::pump::{Blind, Pump};
use super::relay::Relay;
use crate::feed::{Changes, Cover, Inspection, Log, State, explain, within};
use crate::fleet::Duty;
use crate::key::RouteId;
use crate::sql::{Fault, FaultKind};

const RETRY_WHILE_OFF: Duration = Duration::from_secs(5);
const RETRY_WHILE_STALLED: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(500)];
/// However long an attempt takes, trying takes at most this part of the time while the feed is off.
const TIME_SHARE: u32 = 20;
const LEADING_IN_VAIN: Duration = Duration::from_secs(2);
const STARTING: Duration = Duration::from_secs(20);

/// How the first attempt is going.
#[derive(Clone, PartialEq, Eq)]
pub enum Launch {
    Inspecting,
    Starting,
    Started,
    Failed(String),
}

pub struct Follower {
    pump: Pump,
    relay: Option<Arc<Relay>>,
    is_required: bool,
    launch: watch::Sender<Launch>,
    /// Each route and table that the feed has covered, and the routes that it has covered wholly.
    promised: BTreeSet<(RouteId, Option<String>)>,
    /// The routes stall, and are not left to `ttl`, while there is no stream.
    is_bound: bool,
    may_take_over: bool,
    /// The last warning, which is not repeated.
    said: String,
}

impl Follower {
    pub fn new(
        pump: Pump,
        relay: Option<Arc<Relay>>,
        is_required: bool,
    ) -> (Follower, watch::Receiver<Launch>) {
        let (launch, watched) = watch::channel(Launch::Inspecting);
        (
            Follower {
                pump,
                relay,
                is_required,
                launch,
                promised: BTreeSet::new(),
                is_bound: is_required,
                may_take_over: false,
                said: String::new(),
            },
            watched,
        )
    }

    pub async fn run(self) {
        let lease = self.pump.lease.clone();
        tokio::join!(self.take_turns(), lease.bridge_outages());
    }

    /// In a fleet, it follows the feed only while that is its duty.
    async fn take_turns(mut self) {
        let Some(relay) = self.relay.clone() else { return self.keep_streaming().await };
        let mut duty = relay.fleet.duty();
        self.is_required.then(|| relay.require_feed());
        loop {
            let is_resting = *duty.borrow_and_update() == Duty::Rest;
            self.is_bound |= relay.has_run();
            self.promised.extend(relay.promised().into_iter().map(|route| (route, None)));
            self.may_take_over = relay.fleet.has_predecessor()
                && self.pump.status.state(self.pump.cache.clock.now()) == State::Streaming;
            tokio::select! {
                _ = duty.changed() => {}
                () = async { if is_resting { self.rest(&relay).await } else { self.keep_streaming().await } } => {}
            }
            self.pump.feed.database.echoes().reset(false);
        }
    }

    async fn rest(&mut self, relay: &Relay) {
        self.pump.stand_down();
        if self.is_required && *self.launch.borrow() == Launch::Inspecting {
            let opened = self.pump.feed.open().await;
            match opened.and_then(|(_, it)| it.shortfall(true).map_or(Ok(it), Err)) {
                Ok(inspection) => {
                    _ = self
                        .pump
                        .lease
                        .cover(inspection.dependents(true).into_iter().map(|it| it.0))
                }
                Err(cause) => self.advance(Launch::Failed(cause)),
            }
        }
        self.advance(Launch::Starting);
        relay.news().await;
        self.advance(Launch::Started);
        std::future::pending().await
    }

    /// Whether the last leader has left no gap before this stream.
    async fn take_over(
        &mut self,
        log: &mut dyn Log,
        inspection: &Inspection,
    ) -> Result<bool, Fault> {
        let Some(relay) = self.relay.clone().filter(|_| std::mem::take(&mut self.may_take_over))
        else {
            return Ok(false);
        };
        // A log's first look takes everything for changed. The last leader answers for what it brings.
        let mut passed_over = Changes::new(self.pump.cache.router.clone());
        within(STARTING, log.mark(&mut passed_over)).await?;
        log.read(&mut passed_over).await?;
        Ok(self.pump.feed.inspect(log).await?.is_like(inspection) && relay.take_over().await)
    }

    async fn keep_streaming(&mut self) {
        let [shortest, longest] = RETRY_WHILE_STALLED;
        let (mut pause, mut failing_since) = (shortest, Instant::now());
        loop {
            let began = Instant::now();
            // The libraries can panic on a log that they do not expect.
            let ended = AssertUnwindSafe(self.stream()).catch_unwind().await;
            self.pump.feed.database.echoes().reset(false);
            let Err(cause) = ended.unwrap_or_else(|_| Err("its log cannot be read".into())) else {
                continue;
            };
            if self.is_bound {
                self.warn(format!(
                    "the change feed is stalled, so its routes are read from the database: {cause}"
                ));
                pause = if began.elapsed() > RETRY_WHILE_OFF {
                    shortest
                } else {
                    (pause * 2).min(longest)
                };
            } else {
                self.pump.lease.cancel();
                self.relay.iter().for_each(|relay| relay.fleet.say_there_is_no_feed());
                self.warn(format!(
                    "no change feed, so a direct SQL write shows only after `ttl`: {cause}"
                ));
                pause = RETRY_WHILE_OFF.max(began.elapsed() * TIME_SHARE);
            }
            self.advance(Launch::Failed(cause));
            if self.pump.status.state(self.pump.cache.clock.now()) == State::Streaming {
                failing_since = Instant::now();
            }
            // Another member may have better luck.
            if let Some(relay) =
                self.relay.as_ref().filter(|_| failing_since.elapsed() > LEADING_IN_VAIN)
            {
                relay.fleet.step_back();
            }
            sleep(pause).await;
        }
    }

    fn warn(&mut self, line: String) {
        if self.said != line {
            tracing::warn!("{}", line.replace(char::is_control, " "));
            self.said = line;
        }
    }

    fn advance(&self, next: Launch) {
        if matches!(*self.launch.borrow(), Launch::Inspecting | Launch::Starting) {
            self.launch.send_replace(next);
        }
    }

    /// Returns when the schema calls for a new stream, or with why this one has ended.
    async fn stream(&mut self) -> Result<(), String> {
        let (mut log, inspection) = self.pump.feed.open().await?;
        if let Some(line) =
            inspection.shortfall(self.is_required).filter(|_| self.promised.is_empty())
        {
            return Err(line);
        }
        let covered = || inspection.dependents(true).into_iter().map(|(route, _)| route);
        if *self.launch.borrow() == Launch::Inspecting {
            self.pump.lease.cover(covered());
            self.advance(Launch::Starting);
        }
        let commits = within(STARTING, log.start()).await.map_err(|fault| {
            // The feed is usable, and only has to wait.
            self.is_bound |=
                fault.kind == FaultKind::Timeout && self.pump.status.proven().is_some();
            fault.detail
        })?;
        let is_seamless =
            self.take_over(&mut *log, &inspection).await.map_err(|fault| fault.detail)?;
        let (routes, database) = (self.pump.lease.cover(covered()), &self.pump.feed.database);
        database.echoes().reset(database.fences_suffice(&inspection.survey));
        if !is_seamless {
            self.pump.bridge_gap(routes, commits);
        }
        self.pump.lease.hold(Vec::new());
        let blind = self.take_stock(&inspection);
        self.is_bound = true;
        self.advance(Launch::Started);
        self.pump.run(&mut *log, &inspection, &blind).await.map_err(|fault| fault.detail)
    }

    /// Works out which routes the new stream leaves short, and says so.
    fn take_stock(&mut self, inspection: &Inspection) -> Blind {
        let (survey, router) = (&inspection.survey, self.pump.cache.router.clone());
        let uncovered: BTreeSet<_> = inspection
            .dependents(false)
            .into_iter()
            .map(|(route, _)| route)
            .chain(survey.broken.iter().copied())
            .collect();
        let mut kept: BTreeSet<_> = inspection
            .dependents(true)
            .into_iter()
            .map(|(route, table)| (route, Some(table.to_owned())))
            .collect();
        let fed: BTreeSet<_> = kept
            .iter()
            .map(|(route, _)| *route)
            .filter(|route| !uncovered.contains(route))
            .collect();
        kept.extend(fed.iter().map(|&route| (route, None)));
        let lost: BTreeSet<_> = self
            .promised
            .difference(&kept)
            .map(|(route, _)| *route)
            .filter(|route| !fed.contains(route))
            .collect();
        self.promised.extend(kept);
        self.pump.status.set_fed_routes(
            fed.into_iter().filter(|route| !survey.left_to_expiry.contains(route)).collect(),
        );

        let names = |routes: &BTreeSet<RouteId>| {
            routes.iter().map(|&id| router.route(id).name()).collect::<Vec<_>>().join(", ")
        };
        let advice = Some(&inspection.coverage.needs)
            .filter(|it| !it.is_empty())
            .map_or("a table or column is gone".into(), |it| explain(it));
        if !lost.is_empty() {
            self.warn(format!(
                "the change feed has lost {}, which are evicted again and again: {advice}",
                names(&lost)
            ));
        } else if !uncovered.is_empty() {
            self.warn(format!(
                "no change feed for {}, so a direct SQL write shows only after `ttl`: {advice}",
                names(&uncovered)
            ));
        } else if inspection.coverage.tables.contains(&Cover::Routes)
            && !inspection.coverage.needs.is_empty()
        {
            tracing::info!("following changes, which evict whole routes for now: {advice}");
            self.said.clear();
        } else {
            tracing::info!("following changes");
            self.said.clear();
        }
        Blind { all: uncovered.union(&lost).copied().collect(), lost: lost.into_iter().collect() }
    }
}
