//! A cache's worst minutes, through Forebay and through cache-aside code on Valkey:
//! `cargo bench --bench scenarios [-- NAME...]`. All servers are started here, on loopback.

mod absent;
mod contestant;
mod expiry;
mod outage;
mod report;
#[allow(dead_code, reason = "shared with the other benchmark, which uses more of it")]
#[path = "../compare/servers.rs"]
mod servers;
mod slow_route;
#[allow(dead_code, unused_imports, reason = "shared with the tests, which use more of it")]
#[path = "../../tests/suite/support/mod.rs"]
mod support;
mod traffic;

use servers::Postgres;

type Scenario = fn(&mut Postgres);

const SCENARIOS: &[(&str, Scenario)] = &[
    ("hot-key", expiry::hot_key),
    ("absent-keys", absent::flood),
    ("mass-expiry", expiry::mass_expiry),
    ("restart", expiry::restart),
    ("outage", outage::run),
    ("slow-route", slow_route::run),
    ("large-filter", absent::large_filter),
];

fn main() {
    let wanted: Vec<String> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let mut postgres = Postgres::start();
    for (name, run) in SCENARIOS {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            report::heading(name);
            run(&mut postgres);
        }
    }
}
