//! One stream of the feed, turned into fences.
//!
//! A change is fenced when it arrives, and its fence comes down once its commit is visible, which
//! can be later. A heartbeat is a *mark*: a place in the log, past every commit that was visible
//! when it was asked for. Once the stream is there, all those commits are fenced or evicted.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::lease::Lease;
use crate::cache::Cache;
use crate::clock::Moment;
use crate::feed::{Changes, Commit, Feed, Inspection, Log, Position, Status, SyncRequest, within};
use crate::fence::Owner;
use crate::key::{RouteId, Scope};
use crate::sql::{Fault, FaultKind};

/// Past this, the log is left unread until some commits are visible, and the routes stall.
const MAX_FENCED_SCOPES: usize = 100_000;
const SCOPES_A_MESSAGE: usize = 4096;
const MAX_MARKS: usize = 1024;
/// A commit that was not flushed is sent only when something flushes it. FOREBAY.SYNC waits this long for that.
const SYNC_HURRY: Duration = Duration::from_millis(2);
const VISIBILITY_POLL: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(50)];
/// A connection is taken for dead after `max_lag` of silence, or this if it is longer.
const SHORTEST_SILENCE: Duration = Duration::from_secs(2);
const REINSPECTION_PERIOD: Duration = Duration::from_secs(5);
/// Emptying an aside route takes a scan of all plain keys, which is too much for every heartbeat.
const LOST_ASIDE_PERIOD: Duration = Duration::from_secs(10);

pub struct Pump {
    pub feed: Arc<Feed>,
    pub cache: Arc<Cache>,
    pub status: Arc<Status>,
    pub lease: Arc<Lease>,
    /// They outlive a stream: no other can tell when their commits are visible, but its gap covers them.
    fenced: Vec<Fenced>,
    marks: VecDeque<Mark>,
    next_aside_sweep: Instant,
    /// For the other members.
    next_beat: Instant,
}

/// The routes whose changes the log does not all bring.
pub struct Blind {
    /// They were promised a feed, so every heartbeat evicts them.
    pub lost: Vec<RouteId>,
    /// FOREBAY.SYNC evicts them.
    pub all: Vec<RouteId>,
}

struct Fenced {
    owner: Owner,
    commits: Vec<Commit>,
    scopes: usize,
    since: Instant,
    changes_schema: bool,
    is_announced: bool,
}

struct Mark {
    asked: Moment,
    target: Position,
    hurry_at: Option<Instant>,
    requests: Vec<SyncRequest>,
}

fn whole(routes: impl IntoIterator<Item = RouteId>) -> Vec<Scope> {
    routes.into_iter().map(Scope::Route).collect()
}

impl Pump {
    pub fn new(feed: Arc<Feed>, cache: Arc<Cache>, status: Arc<Status>, lease: Arc<Lease>) -> Pump {
        Pump {
            feed,
            cache,
            status,
            lease,
            fenced: Vec::new(),
            marks: VecDeque::new(),
            next_aside_sweep: Instant::now(),
            next_beat: Instant::now(),
        }
    }

    /// Anything may have changed in `routes` before the new stream, up to these commits.
    pub fn bridge_gap(&mut self, routes: Vec<RouteId>, commits: Vec<Commit>) {
        let earlier = std::mem::take(&mut self.fenced);
        self.raise(commits, &whole(routes), false);
        self.lower(&earlier);
        self.cache.stats.change_gaps.increment(1);
    }

    /// Another member follows the feed now, and its gap covers what is fenced here.
    pub fn stand_down(&mut self) {
        let fenced = std::mem::take(&mut self.fenced);
        self.lower(&fenced);
        self.status.put_back(self.marks.drain(..).flat_map(|mark| mark.requests));
    }

    fn raise(&mut self, commits: Vec<Commit>, scopes: &[Scope], changes_schema: bool) {
        let owner = self.cache.fences.new_owner();
        self.cache.fences.raise(owner, scopes);
        self.fenced.push(Fenced {
            owner,
            commits,
            scopes: scopes.len() + 1,
            since: Instant::now(),
            changes_schema,
            is_announced: false,
        });
    }

    fn lower(&self, ended: &[Fenced]) {
        self.pass_on(|| self.scopes_of(ended));
        ended
            .iter()
            .for_each(|it| self.cache.announce(&self.cache.fences.lower(it.owner), |_| None));
    }

    fn scopes_of(&self, fenced: &[Fenced]) -> Vec<Scope> {
        fenced.iter().flat_map(|it| self.cache.fences.raised_by(it.owner)).collect()
    }

    fn pass_on(&self, scopes: impl FnOnce() -> Vec<Scope>) {
        if let Some(fleet) = &self.cache.fleet {
            scopes().chunks(SCOPES_A_MESSAGE).for_each(|scopes| fleet.pass_on(scopes));
        }
    }

    fn fence(&mut self, changes: &mut Changes) {
        self.cache.stats.changed_rows.increment(std::mem::take(&mut changes.rows) as u64);
        for mut batch in std::mem::take(&mut changes.batches) {
            batch.scopes.sort_unstable();
            batch.scopes.dedup();
            self.raise(vec![batch.commit], &batch.scopes, batch.changes_schema);
        }
    }

    fn may_read(&self) -> bool {
        !self.awaits_schema()
            && self.fenced.iter().map(|it| it.scopes).sum::<usize>() < MAX_FENCED_SCOPES
    }

    fn awaits_schema(&self) -> bool {
        self.fenced.iter().any(|fenced| fenced.changes_schema)
    }

    fn patience(&self) -> Duration {
        self.status.max_lag.max(SHORTEST_SILENCE)
    }

    /// Returns when the schema calls for a new stream.
    pub async fn run(
        &mut self,
        log: &mut dyn Log,
        inspection: &Inspection,
        blind: &Blind,
    ) -> Result<(), Fault> {
        let mut changes = Changes::new(self.cache.router.clone());
        // It may have changed between the inspection and the stream's start.
        changes.add_schema_change(&Commit::Visible);
        let (mut next_beat, mut heard, mut inspected) =
            (Instant::now(), Instant::now(), Instant::now());
        let mut are_marks_stale = true;
        loop {
            let requests = self.status.take_requests();
            if !requests.is_empty()
                || Instant::now() >= next_beat
                || are_marks_stale
                || changes.wants_mark
            {
                changes.wants_mark = false;
                self.mark(log, &mut changes, requests, std::mem::take(&mut are_marks_stale))
                    .await?;
                next_beat = Instant::now() + self.lease.beat();
            }
            if !blind.lost.is_empty() && inspected.elapsed() > REINSPECTION_PERIOD {
                changes.add_schema_change(&Commit::Visible);
            }
            let read = if self.may_read() { log.read(&mut changes).await } else { Ok(()) };
            self.fence(&mut changes);
            read?;
            if std::mem::take(&mut changes.messages) > 0 {
                self.status.note_progress();
                heard = Instant::now();
            }

            let visible = self.visible(log).await?;
            if self
                .fenced
                .iter()
                .zip(&visible)
                .any(|(fenced, &is_visible)| is_visible && fenced.changes_schema)
            {
                if !self.feed.inspect(log).await?.is_like(inspection) {
                    return Ok(());
                }
                // The catalog may be ahead of the log, and then rows are misread until the log has caught up.
                (are_marks_stale, inspected) = (true, Instant::now());
            }
            let mut visible = visible.into_iter();
            let ended: Vec<_> =
                self.fenced.extract_if(.., |_| visible.next() == Some(true)).collect();
            self.lower(&ended);

            if are_marks_stale || changes.wants_mark {
                continue;
            }
            if self.pass_marks(log.position(), blind) || self.marks.is_empty() || !self.may_read() {
                heard = Instant::now();
            } else if heard.elapsed() > self.patience() {
                return Err(Fault::new(FaultKind::Connection, "the stream has fallen silent"));
            }
            self.rest(log, next_beat).await?;
        }
    }

    /// With `moves_others`, the earlier marks must get as far as this one.
    async fn mark(
        &mut self,
        log: &mut dyn Log,
        changes: &mut Changes,
        requests: Vec<SyncRequest>,
        moves_others: bool,
    ) -> Result<(), Fault> {
        let wait = if requests.is_empty() { self.lease.beat() } else { SYNC_HURRY };
        let hurry_at = Some(Instant::now() + wait);
        // It is queued first, so that its requests outlive a failure.
        let mut mark =
            Mark { asked: self.cache.clock.now(), target: Position::MAX, hurry_at, requests };
        while let Some(earlier) =
            (moves_others || self.marks.len() >= MAX_MARKS).then(|| self.marks.pop_back()).flatten()
        {
            mark.hurry_at = mark.hurry_at.min(Some(Instant::now() + SYNC_HURRY));
            mark.requests
                .extend(earlier.requests.into_iter().filter(|request| !request.is_closed()));
        }
        self.marks.push_back(mark);
        let target = within(self.patience(), log.mark(changes)).await?;
        self.marks.back_mut().into_iter().for_each(|mark| mark.target = target);
        Ok(())
    }

    /// For each of `fenced`.
    async fn visible(&self, log: &mut dyn Log) -> Result<Vec<bool>, Fault> {
        let is_open = |commit: &&Commit| **commit != Commit::Visible;
        let open: Vec<_> = self.fenced.iter().flat_map(|it| &it.commits).filter(is_open).collect();
        let answers = if open.is_empty() {
            Vec::new()
        } else {
            within(self.patience(), log.are_visible(&open)).await?
        };
        let mut answers = answers.into_iter();
        let all = |fenced: &Fenced| {
            fenced.commits.iter().filter(is_open).filter(|_| answers.next() != Some(true)).count()
                == 0
        };
        Ok(self.fenced.iter().map(all).collect())
    }

    /// Returns whether the stream has passed any.
    fn pass_marks(&mut self, position: Position, blind: &Blind) -> bool {
        let count = self
            .marks
            .iter()
            .take_while(|mark| mark.target <= position && !self.awaits_schema())
            .count();
        let Some(asked) = count.checked_sub(1).map(|last| self.marks[last].asked) else {
            return false;
        };
        let requests: Vec<_> = self.marks.drain(..count).flat_map(|mark| mark.requests).collect();
        self.evict_blind(blind, !requests.is_empty());
        // A fence can outlast a commit that is visible, and it protects no cache that others keep.
        for fenced in &mut self.fenced {
            if !std::mem::replace(&mut fenced.is_announced, true) || !requests.is_empty() {
                self.cache.announce(&self.cache.fences.raised_by(fenced.owner), |_| None);
            }
        }
        self.pass_on(|| self.scopes_of(&self.fenced));
        self.status.set_has_fences(!self.fenced.is_empty());
        self.lease.prove(asked);
        if let Some(fleet) = self.cache.fleet.as_ref().filter(|_| Instant::now() >= self.next_beat)
        {
            self.next_beat = Instant::now() + self.lease.beat() / 2;
            fleet.beat(asked, &self.lease.routes(), &self.status.fed_routes(), &blind.lost);
        }
        requests.into_iter().for_each(|request| _ = request.send(()));
        true
    }

    fn evict_blind(&mut self, blind: &Blind, is_sync: bool) {
        let sweeps = !blind.lost.is_empty() && Instant::now() >= self.next_aside_sweep;
        if sweeps {
            self.next_aside_sweep = Instant::now() + LOST_ASIDE_PERIOD;
        }
        let is_due = |route: &RouteId| sweeps || !self.cache.router.route(*route).is_aside();
        let scopes = match is_sync {
            true => whole(blind.all.iter().copied()),
            false => whole(blind.lost.iter().copied().filter(is_due)),
        };
        self.pass_on(|| scopes.clone());
        self.cache.fences.evict(&scopes);
        self.cache.announce(&scopes, |_| None);
    }

    /// Waits until there is something to do.
    async fn rest(&mut self, log: &mut dyn Log, next_beat: Instant) -> Result<(), Fault> {
        if self.marks.iter().filter_map(|mark| mark.hurry_at).any(|at| at <= Instant::now()) {
            self.marks.iter_mut().for_each(|mark| mark.hurry_at = None);
            within(self.patience(), log.hurry()).await?;
        }
        let [shortest, longest] = VISIBILITY_POLL;
        let poll = self
            .fenced
            .last()
            .map(|it| Instant::now() + (it.since.elapsed() / 4).clamp(shortest, longest));
        let until = self
            .marks
            .iter()
            .filter_map(|mark| mark.hurry_at)
            .chain(poll)
            .fold(next_beat, Instant::min);
        // A backlog must not keep clients from their turn.
        tokio::task::yield_now().await;
        tokio::select! {
            () = log.ready(), if self.may_read() => {}
            () = self.status.requested.notified() => {}
            () = sleep_until(until) => {}
        }
        Ok(())
    }
}
