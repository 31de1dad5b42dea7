//! Building bloom filters from the database, one at a time and on a connection of their own.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::cache::Cache;
use crate::route::Route;
use crate::sql::{Fault, FaultKind};

const CHECK_PERIOD: Duration = Duration::from_millis(100);
const SCAN_TIMEOUT: Duration = Duration::from_secs(600);
/// However often a filter is discarded, scanning takes at most this part of the time.
const TIME_SHARE: u32 = 10;
const AFTER_FAILURE: Duration = Duration::from_secs(2);

pub async fn keep_filters_built(cache: Arc<Cache>) {
    let routes = cache.router.routes().iter().filter(|route| route.bloom);
    let mut schedule: Vec<_> = routes.map(|route| (route, Instant::now(), true)).collect();
    while !schedule.is_empty() {
        for (route, not_before, last_succeeded) in &mut schedule {
            // The next filter is built while this one still serves.
            let soon = cache.clock.now().after((route.lifetime.ttl / 5).min(SCAN_TIMEOUT));
            if Instant::now() < *not_before || cache.fences.has_filter_at(route.id, soon) {
                continue;
            }
            let started = Instant::now();
            let built = build(&cache, route).await;
            *not_before = started + started.elapsed() * TIME_SHARE;
            if let Err(fault) = &built {
                let is_lasting = fault.kind == FaultKind::Data;
                *not_before += if is_lasting { SCAN_TIMEOUT } else { AFTER_FAILURE };
                if *last_succeeded {
                    tracing::warn!(route = route.name(), cause = ?fault.detail, "no bloom filter");
                }
            }
            *last_succeeded = built.is_ok();
        }
        sleep(CHECK_PERIOD).await;
    }
}

async fn build(cache: &Cache, route: &Route) -> Result<(), Fault> {
    let late = |_| Fault::timeout();
    let mut session = timeout(cache.timeout, cache.store.connect()).await.map_err(late)??;
    let count = timeout(SCAN_TIMEOUT, session.count_keys(route.id)).await.map_err(late)??;
    let scan =
        cache.fences.begin_scan(route.id, count, cache.clock.now().after(route.lifetime.ttl));
    let mut add = |place: crate::key::Place| scan.add(place.identity);
    let scanned = timeout(SCAN_TIMEOUT, session.scan_keys(route.id, &mut add)).await;
    let scanned = scanned.map_err(late).flatten();
    cache.fences.end_scan(scan, scanned.is_ok());
    _ = timeout(cache.timeout, session.close()).await;
    scanned
}
