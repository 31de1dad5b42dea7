//! What keeps load from the database: refreshes, fair and bounded queues, and the breaker.

use std::sync::atomic::Ordering::SeqCst;

use tokio::time::sleep;

use super::*;
use crate::sql::Values;

type Reading = oneshot::Sender<std::result::Result<Values, Fault>>;

impl Rig {
    async fn reading(&mut self, expected: &str) -> Reading {
        let Call::Read(keys, answer) = self.next().await else { panic!("expected a read") };
        assert_eq!(names(&keys), expected);
        answer
    }

    /// Lets the lanes do all that they can, and then a moment pass.
    async fn is_quiet(&mut self) -> bool {
        sleep(Duration::from_millis(1)).await;
        self.calls.is_empty()
    }

    /// Leaves its route known as slow, with batches of one key.
    async fn load_slowly(&mut self, key: &str) {
        self.miss(key);
        let reading = self.reading(key).await;
        advance(TIMEOUT / 2).await;
        answer(reading, &["v"]);
        assert!(self.is_quiet().await);
    }
}

fn answer(reading: Reading, values: &[&str]) {
    _ = reading.send(Ok(values.iter().map(|&it| Ok(Some(Packed::string(it.into())))).collect()));
}

#[tokio::test(start_paused = true)]
async fn hot_keys_are_reloaded_together_while_they_hit_and_cold_ones_expire() {
    let mut rig = Rig::new();
    for key in ["a1", "a2", "a3"] {
        rig.load(key, "old").await;
    }
    advance(Duration::from_secs(160)).await;
    assert!(rig.cached("a3").is_some(), "a hit this early does not make it hot");
    advance(Duration::from_secs(90)).await;
    for key in ["a1", "a2", "a1"] {
        assert_eq!(rig.cached(key).as_deref(), Some("old"));
        assert!(rig.is_quiet().await);
    }
    let reading = rig.reading("a1 a2").await;
    assert_eq!(rig.cached("a1").as_deref(), Some("old"));
    answer(reading, &["new", "new"]);
    assert!(rig.is_quiet().await);
    advance(Duration::from_secs(60)).await;
    assert_eq!((rig.cached("a1").as_deref(), rig.cached("a3")), (Some("new"), None));
    assert!(rig.is_quiet().await);
}

#[tokio::test(start_paused = true)]
async fn keys_loaded_together_come_due_at_different_times() {
    let mut rig = Rig::new();
    let loads: Vec<_> = (0..500).map(|id| rig.miss(&format!("a{id}"))).collect();
    let Call::Read(_, reading) = rig.next().await else { panic!("expected a read") };
    answer(reading, &["v"; 500]);
    assert!(rig.is_quiet().await);
    let due_at = |seconds| {
        let now = rig.cache.clock.now().after(Duration::from_secs(seconds));
        loads
            .iter()
            .filter(|it| it.answered().unwrap().as_ref().unwrap().claims_refresh(now))
            .count()
    };
    let counts = [185, 205, 226].map(due_at);
    assert!(counts.iter().all(|&it| it > 80) && counts.iter().sum::<usize>() == 500, "{counts:?}");
}

#[tokio::test(start_paused = true)]
async fn slow_routes_together_leave_a_connection_for_a_quick_one_and_one_for_writes() {
    let mut rig = Rig::new();
    for key in ["a0", "b0", "c0", "d0"] {
        rig.load_slowly(key).await;
    }
    ["a1", "b1", "c1", "d1", "a2"].iter().for_each(|key| _ = rig.miss(key));
    let _slow = (rig.reading("a1").await, rig.reading("b1").await);
    rig.miss("e1");
    let _quick = rig.reading("e1").await;
    assert!(rig.is_quiet().await);
    let [write] = rig.run(["e2"]);
    rig.commit("e2").await;
    assert!(rig.cache.written(&write).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn late_loads_are_dropped_unsent_and_then_excess_is_refused_at_once() {
    let mut rig = Rig::new();
    rig.load_slowly("a0").await;
    let flood: Vec<_> = (1..=9).map(|id| rig.miss(&format!("a{id}"))).collect();
    let (first, second) = (rig.reading("a1").await, rig.reading("a2").await);
    advance(TIMEOUT - Duration::from_millis(5)).await;
    answer(first, &["v"]);
    assert!(rig.is_quiet().await && flood[2..].iter().all(|it| it.answered().unwrap().is_err()));

    let flood = ["a11", "a12", "a13"].map(|key| rig.miss(key));
    assert_eq!(flood[2].answered().unwrap().as_ref().err(), Some(&queue::FULL));
    answer(second, &["v"]);
    for key in ["a11", "a12"] {
        answer(rig.reading(key).await, &["v"]);
    }
    assert!(rig.is_quiet().await);
    let mut burst = (20..5000).map(|id| rig.miss(&format!("a{id}")));
    assert!(burst.all(|load| load.answered().is_none()), "the route is quick again");
}

#[tokio::test(start_paused = true)]
async fn a_scan_takes_the_place_of_a_lane() {
    let mut rig = Rig::new();
    let cache = rig.cache.clone();
    let loan = cache.borrow().await;
    ["a1", "b1", "c1"].iter().for_each(|key| _ = rig.miss(key));
    let _running = (rig.reading("a1").await, rig.reading("b1").await);
    assert!(rig.is_quiet().await);
    loan.give_back().await;
    rig.reading("c1").await;
}

#[tokio::test(start_paused = true)]
async fn the_breaker_opens_only_if_a_probe_fails_too_and_closes_when_one_succeeds() {
    let mut rig = Rig::new();
    rig.load("a1", "v").await;
    for is_down in [false, true] {
        rig.puppet.is_down.store(is_down, SeqCst);
        let load = rig.miss("a2");
        let _silent = rig.reading("a2").await;
        assert!(load.wait().await.is_err());
        sleep(TIMEOUT / 4).await;
        assert_eq!(rig.cache.breaker.is_open(), is_down);
    }
    let (key, [write]) = (rig.key("a3"), rig.run(["a3"]));
    let refused = rig.cache.miss(key.place, &key.text, rig.cache.clock.now(), CLIENT);
    assert_eq!(refused.err(), Some(breaker::OPEN));
    assert_eq!(rig.cache.written(&write).await, Err(breaker::OPEN));
    assert!(rig.cached("a1").is_some() && rig.is_quiet().await);
    rig.puppet.is_down.store(false, SeqCst);
    sleep(TIMEOUT / 5).await;
    rig.load("a3", "v").await;
}

#[tokio::test(start_paused = true)]
async fn the_breaker_stays_closed_while_a_connection_that_it_has_works() {
    let mut rig = Rig::new();
    rig.miss("a1");
    let reading = rig.reading("a1").await;
    rig.puppet.is_full.store(true, SeqCst);
    assert!(rig.miss("b1").wait().await.is_err());
    answer(reading, &["v"]);
    sleep(TIMEOUT * 2).await;
    rig.load("b1", "v").await;
}

#[tokio::test(start_paused = true)]
async fn quick_routes_do_not_starve_a_slow_one() {
    let mut rig = Rig::new();
    rig.load_slowly("a0").await;
    ["b1", "c1", "d1"].iter().for_each(|key| _ = rig.miss(key));
    let (first, _others) =
        (rig.reading("b1").await, [rig.reading("c1").await, rig.reading("d1").await]);
    ["a1", "b2"].iter().for_each(|key| _ = rig.miss(key));
    answer(first, &["v"]);
    rig.reading("a1").await;
}

#[tokio::test(start_paused = true)]
async fn a_refresh_does_not_undo_expire() {
    for has_begun in [false, true] {
        let mut rig = Rig::new();
        rig.load("a1", "old").await;
        advance(Duration::from_secs(250)).await;
        rig.cached("a1");
        let reading = if has_begun { Some(rig.reading("a1").await) } else { None };
        rig.cache.fences.expire_by(rig.key("a1").place, rig.cache.clock.now().after(TIMEOUT * 5));
        reading.into_iter().for_each(|reading| answer(reading, &["old"]));
        sleep(TIMEOUT * 5).await;
        assert!(rig.cached("a1").is_none() && rig.is_quiet().await);
    }
}
