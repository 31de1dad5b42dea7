//! The change feed in a fleet. One member follows it, and the others hear of it through the log.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast, watch};
use tokio::time::{sleep, timeout};

use super::lease::Lease;
use crate::cache::Cache;
use crate::feed::Status;
use crate::fleet::{Ask, Beat, Duty, Event, Fleet};
use crate::key::RouteId;
use crate::sql::Database;

/// Then it is asked again, since the leader may have changed.
const ANSWER_WAIT: Duration = Duration::from_millis(500);
const HANDOVER_WAIT: Duration = Duration::from_secs(3);
const MAX_ASKS: usize = 1024;
const POLL_PERIOD: Duration = Duration::from_millis(10);

pub struct Relay {
    pub fleet: Arc<Fleet>,
    cache: Arc<Cache>,
    database: Database,
    status: Arc<Status>,
    /// `None` if this member wants no feed.
    lease: Option<Arc<Lease>>,
    asks: Mutex<Vec<Ask>>,
    asked: Notify,
    answers: broadcast::Sender<Vec<Ask>>,
    /// A leader has said how the feed is.
    has_news: watch::Sender<bool>,
    /// It was running then, so it is never off again.
    has_run: AtomicBool,
    /// The routes that the last leader has fed wholly, now or once.
    promised: Mutex<Vec<RouteId>>,
    is_resigning: AtomicBool,
    handed_over: Notify,
}

impl Relay {
    pub fn new(
        fleet: Arc<Fleet>,
        cache: Arc<Cache>,
        database: Database,
        status: Arc<Status>,
        lease: Option<Arc<Lease>>,
    ) -> Relay {
        let (asks, asked, has_news, has_run, promised, is_resigning, handed_over) =
            Default::default();
        let answers = broadcast::Sender::new(MAX_ASKS);
        Relay {
            fleet,
            cache,
            database,
            status,
            lease,
            asks,
            asked,
            answers,
            has_news,
            has_run,
            promised,
            is_resigning,
            handed_over,
        }
    }

    /// Returns once this member has left the fleet.
    pub async fn run(&self) {
        let hear = |event| self.hear(event);
        tokio::select! {
            () = self.fleet.run(&hear) => {}
            () = self.keep_asking() => {}
            () = self.keep_answering() => {}
        }
    }

    fn is_leading(&self) -> bool {
        matches!(*self.fleet.duty().borrow(), Duty::Lead(_))
    }

    fn hear(&self, event: Event) {
        match event {
            Event::Changed(scopes) => {
                self.status.note_progress();
                self.cache.announce(&scopes, |_| None);
            }
            Event::Shortened(key) => self.cache.tracking.routed_changed(&key, None),
            Event::Fenced(transaction) => self.database.echoes().expect(&transaction),
            Event::Beat(beat) => self.take_beat(beat),
            Event::Asked(ask)
                if self.is_leading() && (!ask.is_handover || self.is_resigning.load(Relaxed)) =>
            {
                let mut asks = self.asks.lock();
                let has_room = asks.len() < MAX_ASKS;
                asks.extend(has_room.then_some(ask));
                self.asked.notify_one();
            }
            Event::Asked(_) => {}
            Event::Answered(asks) => _ = self.answers.send(asks),
        }
    }

    fn take_beat(&self, beat: Option<Beat>) {
        let Some(lease) = &self.lease else { return };
        let is_recent = beat
            .as_ref()
            .is_none_or(|it| self.cache.clock.now() < it.proven.after(self.status.max_lag));
        match beat {
            // Its own beats come back to it too.
            _ if self.is_leading() && *self.has_news.borrow() => {}
            None if self.has_run() => {}
            None => lease.cancel(),
            Some(Beat { proven, covered, mut fed, lost, unknown }) => {
                *self.promised.lock() = [&fed[..], &lost].concat();
                lease.hold(unknown);
                lease.cover(covered.into_iter());
                fed.sort_unstable();
                self.status.set_fed_routes(fed);
                lease.prove(proven);
                self.has_run.fetch_or(is_recent, Relaxed);
            }
        }
        self.has_news.send_if_modified(|has_news| {
            !std::mem::replace(has_news, *has_news || is_recent) && is_recent
        });
    }

    pub fn has_run(&self) -> bool {
        self.has_run.load(Relaxed)
    }

    pub fn require_feed(&self) {
        self.has_run.store(true, Relaxed);
    }

    pub fn promised(&self) -> Vec<RouteId> {
        self.promised.lock().clone()
    }

    pub async fn news(&self) {
        _ = self.has_news.subscribe().wait_for(|&has_news| has_news).await;
    }

    /// Whether a leader has had the log bring all that was committed before this call.
    async fn ask(&self, is_handover: bool, patience: Duration) -> bool {
        let ask = Ask { number: getrandom::u64().expect("the system has randomness"), is_handover };
        let mut answers = self.answers.subscribe();
        self.fleet.ask(ask.clone());
        let answered =
            async { while !answers.recv().await.is_ok_and(|asks| asks.contains(&ask)) {} };
        timeout(patience, answered).await.is_ok()
    }

    /// FOREBAY.SYNC, on a member that does not follow the feed itself.
    async fn keep_asking(&self) {
        let (mut duty, mut patience) = (self.fleet.duty(), ANSWER_WAIT);
        loop {
            let is_resting = *duty.borrow_and_update() == Duty::Rest;
            let requests = if is_resting && self.fleet.members() > 0 {
                self.status.take_requests()
            } else {
                Vec::new()
            };
            if requests.is_empty() {
                tokio::select! {
                    _ = duty.changed() => {}
                    _ = timeout(ANSWER_WAIT, self.status.requested.notified()), if is_resting => {}
                }
            } else if self.ask(false, patience).await {
                requests.into_iter().for_each(|request| _ = request.send(()));
                patience = ANSWER_WAIT;
            } else {
                // The leader may also be working through a backlog.
                patience = (patience * 2).min(HANDOVER_WAIT);
                self.status.put_back(requests);
            }
        }
    }

    async fn keep_answering(&self) {
        loop {
            self.asked.notified().await;
            let asks = std::mem::take(&mut *self.asks.lock());
            let is_handover = asks.iter().any(|ask| ask.is_handover);
            while self.is_leading() && self.status.sync(self.cache.timeout).await.is_ok() {
                // The successor would not hear of a commit that is logged and not visible yet.
                if is_handover && self.status.has_fences() {
                    sleep(POLL_PERIOD).await;
                    continue;
                }
                self.fleet.answer(asks);
                is_handover.then(|| self.handed_over.notify_one());
                break;
            }
        }
    }

    /// Whether the last leader has covered all that came before this member's own stream.
    pub async fn take_over(&self) -> bool {
        self.ask(true, HANDOVER_WAIT / 2).await
    }

    /// Goes on following the feed until a successor does.
    pub async fn hand_over(&self) {
        self.is_resigning.store(true, Relaxed);
        if self.fleet.resign() && self.status.proven().is_some() {
            _ = timeout(HANDOVER_WAIT, self.handed_over.notified()).await;
        }
    }
}
