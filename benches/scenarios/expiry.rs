//! One hot key expires; many keys expire together; all are lost in a restart.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::contestant::{BOTH, CONNECTIONS, Contestant, ITEM, Kind, Route};
use crate::report::{row, target};
use crate::servers::Postgres;
use crate::support::Sql;
use crate::traffic::{Crowd, random};

const KEYS: u32 = 100_000;
const CLIENTS: usize = 200;

pub fn hot_key(postgres: &mut Postgres) {
    let route = Route { query_seconds: 0.05, ttl_seconds: 1, ..ITEM };
    let [own, _] = BOTH.map(|kind| {
        let contestant = Contestant::start(kind, postgres, 256, &[route]);
        contestant.fill(route, 0..1);
        let record = contestant.run_for(10.0, &[Crowd::new(route, CLIENTS, random(0..1))]);
        row(
            kind,
            "",
            &record,
            &format!("{} reads waited for the database", record.growth("misses")),
        );
        record
    });
    target(own.growth("misses") == 0.0, "no client waits");
    let rate = own.growth("db_reads") / own.last().at;
    target(rate < 2.0, &format!("under 2 queries a second: {rate:.2}"));
}

/// With the most statements on `items` that PostgreSQL was seen to run at once.
fn watching<T>(postgres: &Postgres, work: impl FnOnce() -> T) -> (T, usize) {
    let (is_over, url) = (AtomicBool::new(false), &postgres.url);
    let running = "SELECT count(*) FROM pg_stat_activity \
        WHERE state = 'active' AND query LIKE '%items%' AND pid <> pg_backend_pid()";
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let (mut sql, mut most) = (Sql::open(url).unwrap(), 0);
            while !is_over.load(Relaxed) {
                most = most.max(sql.run(running).parse().unwrap());
                std::thread::sleep(Duration::from_millis(5));
            }
            most
        });
        let outcome = work();
        is_over.store(true, Relaxed);
        (outcome, watcher.join().unwrap())
    })
}

fn targets([(own, at_once), (other, _)]: [(f64, usize); 2]) {
    target(other / own >= 20.0, &format!("20× fewer statements: {:.0}×", other / own));
    target(at_once <= CONNECTIONS, "never more than `connections` at a time");
}

pub fn mass_expiry(postgres: &mut Postgres) {
    let route = Route { ttl_seconds: 20, ..ITEM };
    targets(BOTH.map(|kind| {
        let contestant = Contestant::start(kind, postgres, 256, &[route]);
        contestant.fill(route, 0..KEYS);
        let crowd = [Crowd::new(route, CLIENTS, random(0..KEYS))];
        let (record, at_once) = watching(postgres, || contestant.run_for(25.0, &crowd));
        let also =
            format!("{} reads waited; {at_once} statements at once", record.growth("misses"));
        row(kind, "", &record, &also);
        (record.growth("db_reads"), at_once)
    }));
}

pub fn restart(postgres: &mut Postgres) {
    let warm = Route { settings: "warm = 'SELECT id FROM items WHERE id < 100000'", ..ITEM };
    let cases =
        [(Kind::Forebay, ", `warm`", warm), (Kind::Forebay, "", ITEM), (Kind::Aside, "", ITEM)];
    let [warm, _, aside] = cases.map(|(kind, variant, route)| {
        let began = Instant::now();
        let (mut record, at_once) = watching(postgres, || {
            let contestant = Contestant::start(kind, postgres, 256, &[route]);
            contestant.run_for(10.0, &[Crowd::new(route, CLIENTS, random(0..KEYS))])
        });
        // What it sent before it took clients counts too.
        record.glimpses[0].info.clear();
        let start = (record.began - began).as_secs_f64();
        row(
            kind,
            variant,
            &record,
            &format!("serves after {start:.1} s; {at_once} statements at once"),
        );
        (record.growth("db_reads"), at_once)
    });
    targets([warm, aside]);
}
