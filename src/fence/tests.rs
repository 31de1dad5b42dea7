//! Each rule, under the schedule that breaks without it, for a key's fence and for a route's.

use std::sync::atomic::AtomicBool;

use super::*;
use crate::error::Error;
use crate::key::KeyText;
use crate::value::Packed;

const ROUTE: RouteId = RouteId(0);
const PLACE: Place = Place { route: ROUTE, identity: 0x9e37_79b9_7f4a_7c15, irregular: false };
const SCOPES: [Scope; 2] =
    [Scope::Key(Key { place: PLACE, text: KeyText::new_const() }), Scope::Route(ROUTE)];
const NOW: Moment = Moment(1000);
const LATER: Moment = Moment(2000);

fn fences() -> Fences {
    Fences::new(Tier::new(1 << 20), 1)
}

impl Fences {
    fn miss(&self) -> Joined {
        self.join(PLACE, b"k", NOW, LATER, || true)
    }

    fn queued(&self) -> Arc<Load> {
        let Joined::Started(load) = self.miss() else { panic!("expected a load of its own") };
        load
    }

    fn running(&self) -> Arc<Load> {
        let load = self.queued();
        self.start(&load);
        load
    }

    fn answer(&self, load: &Arc<Load>) {
        let value = Packed::string(b"v".to_vec());
        self.finish(load, Ok(Loaded { value, deadline: LATER, refresh_lead: Duration::ZERO }), NOW);
    }

    fn hits_at(&self, now: Moment) -> bool {
        self.find(&self.tier.reader(), PLACE, b"k", now).is_some()
    }

    fn raised_over(&self, scope: &Scope) -> Owner {
        let owner = self.new_owner();
        self.raise(owner, std::slice::from_ref(scope));
        owner
    }
}

#[test]
fn an_undisturbed_load_is_shared_and_then_served_until_its_deadline() {
    let fences = fences();
    let load = fences.running();
    assert!(matches!(fences.miss(), Joined::Shared(shared) if Arc::ptr_eq(&shared, &load)));
    fences.answer(&load);
    assert!(fences.hits_at(NOW) && !fences.hits_at(LATER));
    assert!(matches!(fences.miss(), Joined::Stored(_)), "a late misser makes no second query");
    assert!(fences.slots.is_empty());
}

#[test]
fn a_fence_evicts_at_once() {
    for scope in &SCOPES {
        let fences = fences();
        fences.answer(&fences.running());
        fences.raised_over(scope);
        assert!(!fences.hits_at(NOW), "{scope:?}");
    }
}

/// 1. The fence goes up.
/// 2. A load reads the old row and stores it.
/// 3. The write commits and is seen in SQL.
/// 4. A reader hits the old row.
#[test]
fn nothing_is_stored_under_a_fence() {
    for scope in &SCOPES {
        let fences = fences();
        fences.raised_over(scope);
        fences.answer(&fences.running());
        assert!(!fences.hits_at(NOW), "{scope:?}");
    }
}

/// 1. Under a fence, a load reads the old row.
/// 2. The write commits, and someone sees the new row.
/// 3. A reader arrives and joins the first load.
#[test]
fn under_a_fence_a_reader_shares_only_a_query_that_has_yet_to_start() {
    for scope in &SCOPES {
        let fences = fences();
        fences.raised_over(scope);
        let running = fences.running();
        assert!(!fences.rejoin(&running, b"k", NOW, LATER));
        let queued = fences.queued();
        assert!(matches!(fences.miss(), Joined::Shared(shared) if Arc::ptr_eq(&shared, &queued)));
    }
}

/// 1. A load reads the old row.
/// 2. A write raises, commits and lowers.
/// 3. A reader joins the load, or the load stores the old row.
#[test]
fn lowering_voids_running_loads() {
    for (scope, starts_first) in SCOPES.iter().flat_map(|s| [(s, true), (s, false)]) {
        let fences = fences();
        let early = starts_first.then(|| fences.running());
        let owner = fences.raised_over(scope);
        let slow = early.unwrap_or_else(|| fences.running());
        fences.lower(owner);
        let fresh = fences.running();
        fences.answer(&slow);
        assert!(slow.answered().is_some_and(Result::is_ok), "its waiters get the answer");
        assert!(!fences.hits_at(NOW), "{scope:?}");
        fences.answer(&fresh);
        assert!(fences.hits_at(NOW));
    }
}

/// 1. A load finds no fence.
/// 2. A write raises, commits and lowers.
/// 3. The load stores the old row.
#[test]
fn no_fence_can_rise_between_a_loads_check_and_its_store() {
    static WROTE_IN_BETWEEN: AtomicBool = AtomicBool::new(true);
    let fences = fences();
    let write_unless_locked_out = |fences: &Fences| {
        let is_free = !fences.slots.try_get_mut(&PLACE.identity).is_locked();
        WROTE_IN_BETWEEN.store(is_free, Relaxed);
    };
    assert!(fences.before_store.set(write_unless_locked_out).is_ok());
    fences.answer(&fences.running());
    assert!(!WROTE_IN_BETWEEN.load(Relaxed));
}

/// 1. Two writes raise.
/// 2. The first lowers.
/// 3. A load stores the row.
/// 4. The second commits.
#[test]
fn a_key_stays_fenced_until_its_last_owner_lowers() {
    for scope in &SCOPES {
        let fences = fences();
        let (first, second) = (fences.raised_over(scope), fences.raised_over(scope));
        fences.lower(first);
        fences.lower(first);
        fences.answer(&fences.running());
        assert!(!fences.hits_at(NOW), "{scope:?}");
        fences.lower(second);
        fences.answer(&fences.running());
        assert!(fences.hits_at(NOW));
    }
}

#[test]
fn past_serve_until_every_key_counts_as_fenced() {
    let fences = fences();
    fences.answer(&fences.running());
    fences.serve_until(ROUTE, NOW);
    assert!(!fences.hits_at(NOW));
    let _running = fences.running();
    let _not_shared = fences.queued();
}

#[test]
fn another_spelling_shares_neither_load_nor_entry() {
    let fences = fences();
    let load = fences.running();
    assert!(matches!(fences.join(PLACE, b"K", NOW, LATER, || true), Joined::Started(_)));
    fences.answer(&load);
    assert!(!matches!(fences.join(PLACE, b"K", NOW, LATER, || true), Joined::Stored(_)));
}

/// The scan misses the row in each of these: it commits after the scan's snapshot.
#[test]
fn a_filter_holds_keys_fenced_before_during_and_after_its_scan() {
    for moment in ["before", "during", "after", "never"] {
        let fences = fences();
        let write_if = |now| (now == moment).then(|| fences.raised_over(&SCOPES[0]));
        let early = write_if("before");
        let scan = fences.begin_scan(ROUTE, 0, LATER);
        early.or(write_if("during")).inspect(|owner| _ = fences.lower(*owner));
        fences.end_scan(scan, true);
        write_if("after").inspect(|owner| _ = fences.lower(*owner));
        assert_eq!(fences.is_known_absent(PLACE, NOW), moment == "never", "{moment}");
        assert!(!fences.is_known_absent(PLACE, LATER), "it lapses at its deadline");
    }
}

#[test]
fn a_route_fence_or_a_broken_scan_leaves_no_filter() {
    for case in ["fence before", "fence during", "fence after", "broken"] {
        let fences = fences();
        let fence_if = |now| (now == case).then(|| fences.raised_over(&SCOPES[1]));
        fence_if("fence before");
        let scan = fences.begin_scan(ROUTE, 0, LATER);
        fence_if("fence during").inspect(|owner| _ = fences.lower(*owner));
        fences.end_scan(scan, case != "broken");
        fence_if("fence after").inspect(|owner| _ = fences.lower(*owner));
        assert!(!fences.is_known_absent(PLACE, NOW), "{case}");
    }
}

fn key() -> Key {
    Key { place: PLACE, text: b"k"[..].into() }
}

/// 1. A refresh reads the old row.
/// 2. A write is fenced, committed and lowered.
/// 3. The refresh ends.
#[test]
fn a_refresh_is_fenced_like_any_load() {
    for scope in &SCOPES {
        let fences = fences();
        fences.answer(&fences.running());
        let refresh = fences.reload(key(), LATER, LATER).unwrap();
        fences.start(&refresh);
        assert!(fences.hits_at(NOW) && fences.reload(key(), LATER, LATER).is_none());
        fences.evict(std::slice::from_ref(scope));
        fences.answer(&refresh);
        assert!(!fences.hits_at(NOW), "{scope:?}");
    }
}

#[test]
fn an_expired_entry_is_kept_for_failures_only_while_nothing_contradicts_it() {
    let (grace, expired) = (Duration::from_secs(1), Moment(2500));
    for case in ["nothing", "failure", "key", "route", "no lease", "bad row", "too old"] {
        let fences = fences();
        fences.answer(&fences.running());
        let load = fences.reload(key(), LATER, LATER).unwrap();
        fences.start(&load);
        match case {
            "failure" => fences.fail(&load, Error::database("down")),
            "key" | "route" => fences.evict(&SCOPES[usize::from(case == "route")..][..1]),
            "no lease" => fences.serve_until(ROUTE, LATER),
            "bad row" => fences.finish(&load, Err(Error::database("two rows")), expired),
            _ => {}
        }
        let now = if case == "too old" { LATER.after(grace) } else { expired };
        let is_kept = fences.stale(&key(), now, grace).is_some();
        assert_eq!(is_kept, matches!(case, "nothing" | "failure"), "{case}");
    }
}
