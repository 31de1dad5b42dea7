//! Keys that have no row.

use crate::contestant::{BOTH, Contestant, ITEM, Kind, Route};
use crate::report::{row, target};
use crate::servers::{Postgres, ROWS};
use crate::support::eventually;
use crate::traffic::{ALWAYS, Crowd, Record, percentile_ms, random};

const ABSENT: u32 = 1_000_000;
const LARGE_ROWS: u32 = 10_000_000;
const FILTERED: Route = Route { settings: "bloom = true", ..ITEM };

/// Each order of magnitude of rank is as likely, which is Zipf's law with exponent 1.
fn popular() -> impl Iterator<Item = u32> {
    std::iter::repeat_with(|| f64::from(ROWS).powf(fastrand::f64()) as u32 - 1)
}

/// The cache is too small for the real keys, so whatever else it keeps costs them hits.
pub fn flood(postgres: &mut Postgres) {
    let cases = [
        (Kind::Forebay, ", `bloom`", FILTERED),
        (Kind::Forebay, "", ITEM),
        (Kind::Aside, "", ITEM),
    ];
    let [(reached, drop), ..] = cases.map(|(kind, variant, route)| {
        let contestant = Contestant::start(kind, postgres, 32, &[route]);
        let mut client = contestant.server.client();
        eventually("the filter is built", || {
            variant.is_empty() || client.stat("bloom_filters") == 1
        });
        let real = |count| Crowd::new(route, 100, popular().take(count));
        contestant.run(&[real(1_000_000)], |_| false);
        let quiet = contestant.run(&[real(300_000)], |_| false);
        let absent = Crowd::new(route, 100, ROWS..ROWS + ABSENT);
        let record = contestant.run(&[absent, real(usize::MAX)], |_| false);
        let reached = f64::from(ABSENT) - record.growth("bloom_rejects");
        let hit_percent = |record: &Record, crowd, other_misses: f64| {
            100.0
                - 100.0 * (record.growth("misses") - other_misses)
                    / record.of(crowd, ALWAYS).count() as f64
        };
        let (before, during) = (hit_percent(&quiet, 0, 0.0), hit_percent(&record, 1, reached));
        let also = format!(
            "{reached} absent keys reached it; real keys hit {before:.1}%, then {during:.1}%"
        );
        row(kind, variant, &record, &also);
        (reached, before - during)
    });
    target(reached <= f64::from(ABSENT) / 100.0, "at most 1% reach the database");
    target(drop < 2.0, "the hit ratio drops by under 2 points");
}

pub fn large_filter(postgres: &mut Postgres) {
    postgres.run(&format!(
        "CREATE TABLE many AS SELECT id, '' AS body FROM generate_series(-{LARGE_ROWS}, -1) id;
        ALTER TABLE many ADD PRIMARY KEY (id); ALTER PUBLICATION forebay ADD TABLE many"
    ));
    postgres.run("VACUUM ANALYZE many");
    let (many, mut seconds) = (Route { name: "many", table: "many", ..FILTERED }, 0.0);
    let [bytes, _] = BOTH.map(|kind| {
        let contestant = Contestant::start(kind, postgres, 256, &[ITEM, many]);
        let crowds = [Crowd::new(ITEM, 20, random(0..1000)).pausing(1), Crowd::new(many, 20, random(ROWS..ROWS + 1000)).pausing(10)];
        let is_built = |now: &crate::traffic::Glimpse| now.number("bloom_filters") > 0.0 || now.at > 300.0;
        let record = if kind == Kind::Forebay { contestant.run(&crowds, is_built) } else { contestant.run_for(seconds, &crowds) };
        let (last, keys) = (record.last(), f64::from(LARGE_ROWS));
        let (bytes, resident) = (last.number("bytes") / keys, (last.resident_bytes - record.glimpses[0].resident_bytes) / keys);
        seconds = last.at;
        let built = format!("; built in {seconds:.1} s; {bytes:.2} bytes a key, and the process grew by {resident:.2}");
        let slowest = percentile_ms(record.requests.iter(), 100);
        row(kind, "", &record, &format!("slowest {slowest:.0} ms{}", if bytes > 0.0 { &built } else { "" }));
        bytes
    });
    target(bytes > 0.0 && bytes <= 2.0, "at most 2 bytes a key");
}
