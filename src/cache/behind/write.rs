//! A round of writes: look at the queue, decide, store, and evict.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use indexmap::IndexMap;
use tokio::time::{sleep, timeout};

use super::POLL_PERIOD;
use super::draft::{Draft, Need};
use super::read::{OTHER_SPELLING, SILENT};
use crate::behind::{Backlog, Change, Found, Name, Put, Record, Sketch, UNANSWERED};
use crate::cache::queue::FULL;
use crate::cache::{Cache, Write};
use crate::clock::Moment;
use crate::error::{Error, Result};
use crate::fence::Joined;
use crate::key::Key;
use crate::local::Entry;
use crate::op::Answer;
use crate::sql::Step;

/// A write waits for this part of `timeout` for a row that it can do without.
const SOFT_SHARE: u32 = 16;

/// Then a round asks for a turn, or a proxy that is nearer to Redis could win a hot key for ever.
const PATIENT_CONFLICTS: usize = 2;

const QUEUE_FULL: Error = Error::fixed(
    "DBERR the write-behind queue, with its failed list, is at `limits.behind`; nothing was written",
);
const UNHEARD: Error = Error::fixed(
    "DBERR the outcome of this write is unknown: it is queued, but other proxies may not show it yet",
);

/// One connection's consecutive writes.
pub struct Run {
    /// Each with the names of its steps' keys.
    writes: Vec<(Arc<Write>, Vec<Name>)>,
    /// Rows that it has waited for, each with the mark that its key had before.
    bases: HashMap<Name, (i64, Result<Entry>)>,
    soft_until: Moment,
}

type Rests<'a> = Vec<BoxFuture<'a, ()>>;
type Drafts = IndexMap<Name, (Key, Draft)>;
type Decided = Vec<(Arc<Write>, Result<Vec<Answer>>)>;

impl Run {
    fn steps(&self) -> impl Iterator<Item = (Name, &Step)> {
        self.writes.iter().flat_map(|(write, names)| names.iter().copied().zip(&write.steps))
    }

    fn deadline(&self) -> Moment {
        self.writes.iter().map(|(write, _)| write.deadline).min().unwrap_or_default()
    }

    fn fail(&self, error: &Error) {
        self.writes.iter().for_each(|(write, _)| write.answer(Err(error.clone())));
    }
}

impl Cache {
    pub(in crate::cache) fn write_behind(&self, backlog: &Backlog, writes: &[Arc<Write>]) {
        let named = |write: &Arc<Write>| {
            (write.clone(), write.steps.iter().map(|it| backlog.name(&it.key)).collect())
        };
        let soft_until = self.clock.now().after(self.timeout / SOFT_SHARE);
        let run =
            Run { writes: writes.iter().map(named).collect(), bases: HashMap::new(), soft_until };
        self.lines.runs.offer(run).inspect(|run| run.fail(&FULL));
    }

    pub(super) async fn write_round<'a>(&'a self, backlog: &'a Backlog) -> Rests<'a> {
        let (mut runs, mut rests) = (
            self.lines.runs.next_round(super::MAX_ROUND_KEYS, |run| run.steps().count()).await,
            Vec::new(),
        );
        if let Err(error) = self.store_runs(backlog, &mut runs, &mut rests).await {
            runs.iter().for_each(|run| run.fail(&error));
        }
        rests
    }

    async fn store_runs<'a>(
        &'a self,
        backlog: &Backlog,
        runs: &mut Vec<Run>,
        rests: &mut Rests<'a>,
    ) -> Result<()> {
        let names: HashSet<_> = runs.iter().flat_map(Run::steps).map(|(name, _)| name).collect();
        let names = Vec::from_iter(names);
        let looked = timeout(self.timeout, backlog.look(&names)).await.unwrap_or(Err(SILENT))?;
        let mut found: HashMap<_, _> = names.into_iter().zip(looked).collect();
        let mut conflicts = 0;
        loop {
            let (mut drafts, mut decided, now) = (Drafts::new(), Decided::new(), self.clock.now());
            for mut run in std::mem::take(runs) {
                run.writes.retain(|(write, _)| write.is_waiting(now));
                match self.prepare(&run, &found, &mut drafts, now) {
                    Some(wait) => rests.push(self.resume(run, wait).boxed()),
                    None => {
                        decided.extend(self.decide(&run, &mut drafts, now));
                        runs.push(run);
                    }
                }
            }
            // A reply may rest on another's write, which may not show everywhere yet.
            let shown = drafts
                .iter()
                .filter(|(name, (_, it))| it.has_changed || found[*name].record.is_some());
            let changed: Vec<_> = shown.map(|(_, (key, _))| key.clone()).collect();
            if !drafts.values().any(|(_, draft)| draft.has_changed) {
                return Ok(rests.push(self.publish(&changed, decided, None).boxed()));
            }
            let names: Vec<_> = drafts.keys().copied().collect();
            let change = |(name, (key, draft)): (Name, (Key, Draft))| {
                let (route, is_blind) = (self.router.route(key.place.route), draft.is_blind);
                Change {
                    name,
                    route: route.id,
                    found: &found[&name],
                    is_blind,
                    body: draft.into_body(route),
                }
            };
            let put = backlog
                .put(drafts.into_iter().map(change).collect(), conflicts >= PATIENT_CONFLICTS);
            let put = timeout(self.timeout, put).await.unwrap_or(Err(UNANSWERED));
            if matches!(put, Ok(Put::Done)) || put.as_ref().is_err_and(|it| *it == UNANSWERED) {
                rests.push(self.publish(&changed, decided, put.err()).boxed());
                return Ok(());
            }
            decided.iter().for_each(|(write, _)| write.release());
            match put? {
                Put::Conflict(fresh) => {
                    conflicts += 1;
                    self.stats.behind_conflicts.increment(1);
                    found.extend(names.into_iter().zip(fresh));
                }
                Put::NotOurTurn => sleep(POLL_PERIOD / 20).await,
                _ => {
                    let wait = |run| self.resume(run, Wait::Poll(QUEUE_FULL)).boxed();
                    return Ok(rests.extend(runs.drain(..).map(wait)));
                }
            }
        }
    }

    /// Adds the drafts of a run's keys, and says what it must wait for first.
    fn prepare(
        &self,
        run: &Run,
        found: &HashMap<Name, Found>,
        drafts: &mut Drafts,
        now: Moment,
    ) -> Option<Wait> {
        let (mut loads, mut most) = (HashMap::new(), Need::Nothing);
        for (name, Step { key, op }) in run.steps() {
            let (route, Found { mark, record, .. }) =
                (self.router.route(key.place.route), &found[&name]);
            let (_, draft) = drafts.entry(name).or_insert_with(|| {
                let record = record.clone().unwrap_or_else(|| Record::new(key, now));
                (key.clone(), Draft { record, base: None, is_blind: true, has_changed: false })
            });
            if !draft.record.is_for(route, &key.text) {
                return Some(Wait::Poll(OTHER_SPELLING));
            }
            // Another run may have been less patient.
            draft.base.take_if(|base| base.is_err());
            let (need, has_waited) = (draft.need(route, op, now), run.bases.contains_key(&name));
            let lacks_spare = route.shape.has_fields() && draft.record.spare(route, now).is_none();
            let is_wanted = need > Need::Nothing || has_waited || lacks_spare;
            if draft.base.is_some() || !is_wanted {
                continue;
            }
            // Elsewhere the cache may lag behind a flush, or hide an expired row.
            let may_share = route.is_strong && route.shape.expires.is_none();
            let cached = || {
                self.fences
                    .find(&self.fences.tier().reader(), key.place, &key.text, now)
                    .map(|it| it.clone())
            };
            let own = run.bases.get(&name);
            let base = match (may_share.then(cached).flatten(), own) {
                (Some(entry), _) => Some(Ok(entry)),
                (_, Some((_, Err(error)))) => {
                    Some(route.is_strong.then(cached).flatten().ok_or(error.clone()))
                }
                (_, Some((before, Ok(entry)))) if before == mark => Some(Ok(entry.clone())),
                _ => None,
            };
            draft.base = base
                .map(|it| it.map(|it| (Sketch::of(route, &it.to_packed()), it.stamp().deadline)));
            if draft.base.is_none()
                && (need == Need::Hard || need == Need::Soft && now < run.soft_until)
            {
                most = most.max(need);
                loads.entry(name).or_insert_with(|| {
                    (*mark, self.load_base(key, may_share, run.deadline(), now))
                });
            }
        }
        let until = if most == Need::Hard { self.last_call(run) } else { run.soft_until };
        (!loads.is_empty()).then_some(Wait::Rows(loads, until))
    }

    /// An attempt that the deadline cut short would leave its writes in doubt.
    fn last_call(&self, run: &Run) -> Moment {
        run.deadline().before(self.timeout / 8)
    }

    fn load_base(&self, key: &Key, may_share: bool, deadline: Moment, now: Moment) -> Joined {
        if !may_share {
            return Joined::Shared(self.load_privately(key, deadline));
        }
        let joined = self.fences.join(key.place, &key.text, now, deadline, || true);
        if let Joined::Started(load) = &joined {
            self.enqueue(load, now);
        }
        joined
    }

    async fn resume(&self, mut run: Run, wait: Wait) {
        match wait {
            Wait::Poll(error) if self.last_call(&run) <= self.clock.now().after(POLL_PERIOD) => {
                return run.fail(&error);
            }
            Wait::Poll(_) => sleep(POLL_PERIOD).await,
            Wait::Rows(loads, until) => {
                for (name, (mark, joined)) in loads {
                    let row = match joined {
                        Joined::Stored(entry) => Ok(entry),
                        Joined::Shared(load) | Joined::Started(load) => {
                            self.awaited(&load, until).await
                        }
                        Joined::Refused => unreachable!("it was allowed"),
                    };
                    run.bases.insert(name, (mark, row));
                }
            }
        }
        self.lines.runs.put_back(run);
    }

    fn decide(&self, run: &Run, drafts: &mut Drafts, now: Moment) -> Decided {
        let decide = |(write, names): &(Arc<Write>, Vec<Name>)| {
            let own: HashSet<_> = names.iter().filter(|_| names.len() > 1).collect();
            let undo: Vec<_> = own.into_iter().map(|name| (*name, drafts[name].clone())).collect();
            let apply = |(name, step): (&Name, &Step)| {
                drafts[name].1.apply(self.router.route(step.key.place.route), step, now)
            };
            let outcome: Result<Vec<_>> = names.iter().zip(&write.steps).map(apply).collect();
            if outcome.is_err() {
                // What it has looked at must still hold when the others are stored.
                drafts.extend(
                    undo.into_iter()
                        .map(|(name, (key, it))| (name, (key, Draft { is_blind: false, ..it }))),
                );
            }
            (write.clone(), outcome)
        };
        run.writes.iter().filter(|(write, _)| write.claim(now)).map(decide).collect()
    }

    /// Evicts at once, and returns the rest: the wait for the other proxies, and the replies.
    fn publish(
        &self,
        keys: &[Key],
        decided: Decided,
        failure: Option<Error>,
    ) -> impl Future<Output = ()> + use<'_> {
        let mut scopes = Vec::new();
        keys.iter()
            .for_each(|key| self.router.route(key.place.route).cover(key.clone(), &mut scopes));
        if !scopes.is_empty() {
            self.evict_everywhere(&scopes);
        }
        let author =
            decided.iter().map(|(write, _)| write.author).reduce(|a, b| a.filter(|_| a == b));
        self.announce(&scopes, |_| author.flatten());
        let fleet = self
            .fleet
            .as_ref()
            .filter(|it| scopes.iter().any(|scope| it.is_awaited(scope.route())));
        async move {
            let until = decided.iter().map(|(write, _)| write.deadline).max().unwrap_or_default();
            let failure = match fleet.filter(|_| failure.is_none()) {
                Some(fleet) => {
                    fleet.evicted(self.clock.instant(until)).await.err().and(Some(UNHEARD))
                }
                None => failure,
            };
            self.stats
                .behind_writes
                .increment(decided.iter().filter(|it| it.1.is_ok()).count() as u64);
            for (write, outcome) in decided {
                write.answer(failure.clone().map_or(outcome, Err));
            }
        }
    }
}

enum Wait {
    /// Each with the mark that its key has now, and until when.
    Rows(HashMap<Name, (i64, Joined)>, Moment),
    /// With the reply for when the time is up.
    Poll(Error),
}
