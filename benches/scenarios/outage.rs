//! PostgreSQL is frozen for five seconds, dead for five more, and then started again.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::contestant::{BOTH, Contestant, ITEM, TIMEOUT};
use crate::report::{row, target};
use crate::servers::{Postgres, ROWS};
use crate::traffic::{Crowd, percentile_ms, random};

const HOT_KEYS: u32 = 10_000;
const PHASE: f64 = 5.0;
const MIB: f64 = (1 << 20) as f64;

/// Returns when it takes connections again.
fn disrupt(postgres: &mut Postgres) -> Instant {
    for signal in ["STOP", "KILL"] {
        sleep(Duration::from_secs_f64(PHASE));
        postgres.signal(signal);
    }
    sleep(Duration::from_secs_f64(PHASE));
    postgres.restart();
    Instant::now()
}

pub fn run(postgres: &mut Postgres) {
    let [targets, _] = BOTH.map(|kind| {
        postgres.run("CHECKPOINT");
        let contestant = Contestant::start(kind, postgres, 256, &[ITEM]);
        contestant.fill(ITEM, 0..HOT_KEYS);
        let crowds = [Crowd::new(ITEM, 20, random(0..HOT_KEYS)), Crowd::new(ITEM, 100, HOT_KEYS..ROWS).pausing(50)];
        let (record, is_up) = std::thread::scope(|scope| {
            let disruption = scope.spawn(|| disrupt(postgres));
            (contestant.run_for(4.5 * PHASE, &crowds), disruption.join().unwrap())
        });
        let (outage, is_up) = (PHASE..3.0 * PHASE, (is_up - record.began).as_secs_f64());
        let hits = |sent: std::ops::Range<f64>| record.of(0, sent.clone()).filter(|it| !it.has_failed).count() as f64 / (sent.end - sent.start);
        let (speed, slowest) = (hits(outage.clone()) / hits(0.0..PHASE), percentile_ms(record.requests.iter(), 100));
        let failed_hits = record.of(0, outage.clone()).filter(|it| it.has_failed).count();
        let during: Vec<_> = record.glimpses.iter().filter(|it| outage.contains(&it.at)).collect();
        let growth = (during.iter().map(|it| it.resident_bytes).fold(0.0, f64::max) - during[0].resident_bytes) / MIB;
        let opened = during.iter().find(|it| it.info.contains("breaker:open")).map_or(outage.end, |it| it.at);
        let refusal = percentile_ms(record.of(1, opened..outage.end), 99);
        let last_failure = record.requests.iter().filter(|it| it.has_failed).map(|it| it.sent + it.took).fold(0.0, f64::max);
        let back = (last_failure - is_up).max(0.0);
        let breaker = format!("; the breaker opens after {:.1} s and answers in {refusal:.2} ms (p99)", opened - PHASE);
        let also = format!(
            "hits at {speed:.2}× their rate; slowest {slowest:.0} ms; memory +{growth:.1} MiB; back after {back:.2} s{}",
            if refusal.is_nan() { "" } else { &breaker }
        );
        row(kind, "", &record, &also);
        [
            (speed >= 0.9 && failed_hits == 0, "hits keep their speed"),
            (slowest <= TIMEOUT.as_secs_f64() * 1e3 + 100.0, "no reply takes over `timeout` plus 100 ms"),
            (refusal < 5.0, "an open breaker answers in under 5 ms"),
            (growth < 4.0, "memory stays flat"),
            (back < 2.0, "service is back within 2 s"),
        ]
    });
    targets.into_iter().for_each(|(holds, text)| target(holds, text));
}
