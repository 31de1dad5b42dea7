//! One route with a query of a second is flooded, and another has misses of its own.

use crate::contestant::{BOTH, Contestant, ITEM, Route};
use crate::report::{row, target};
use crate::servers::{Postgres, ROWS};
use crate::traffic::{ALWAYS, Crowd, percentile_ms};

const SECONDS: f64 = 10.0;

pub fn run(postgres: &mut Postgres) {
    let slow = Route { name: "slow", query_seconds: 1.0, ..ITEM };
    let [ratio, _] = BOTH.map(|kind| {
        let contestant = Contestant::start(kind, postgres, 256, &[ITEM, slow]);
        let other = |ids| Crowd::new(ITEM, 4, ids).pausing(4);
        let quiet = contestant.run_for(SECONDS, &[other(0..ROWS / 2)]);
        let flood = Crowd::new(slow, 200, 0..ROWS).pausing(100);
        let record = contestant.run_for(SECONDS, &[other(ROWS / 2..ROWS), flood]);
        let [before, during] = [&quiet, &record].map(|it| percentile_ms(it.of(0, ALWAYS), 99));
        let (failed, median) = (record.of(0, ALWAYS).filter(|it| it.has_failed).count(), percentile_ms(record.of(1, ALWAYS), 50));
        let also = format!(
            "the other route's p99 is {before:.2} ms, then {during:.2} ms, with {failed} errors; the flood's median is {median:.2} ms"
        );
        row(kind, "", &record, &also);
        during / before
    });
    target(ratio <= 2.0, &format!("the other route's p99 is within 2×: {ratio:.2}×"));
}
