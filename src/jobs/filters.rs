//! Building bloom filters from the database, one at a time, and again when they no longer fit.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::SCAN_TIMEOUT;
use crate::cache::Cache;
use crate::feed::{Status, within};
use crate::key::Key;
use crate::route::Route;
use crate::sql::{Fault, FaultKind, Listing, Session};

const CHECK_PERIOD: Duration = Duration::from_millis(100);
/// However often a filter is discarded, scanning takes at most this part of the time.
const TIME_SHARE: u32 = 10;
const AFTER_FAILURE: Duration = Duration::from_secs(2);
/// Whatever the feed and `ttl` say, since a write can bypass the log.
const LONGEST_LIFE: Duration = Duration::from_secs(3600);
const MIN_CHANGES_TO_RECOUNT: usize = 256;

struct Upkeep<'c> {
    cache: &'c Cache,
    route: &'c Route,
    scanned: Instant,
    not_before: Instant,
    has_failed: bool,
    /// The filter's `repeats` when the rows were last counted.
    counted_at: usize,
}

enum Need {
    Scan,
    /// Many keys have changed, and may have been deleted. The filter holds this many.
    Recount(usize),
}

pub async fn keep_filters_built(cache: Arc<Cache>, feed: Arc<Status>) {
    let (cache, now) = (&*cache, Instant::now());
    let routes = cache.router.routes().iter().filter(|route| route.bloom);
    let mut all: Vec<_> = routes
        .map(|route| Upkeep {
            cache,
            route,
            scanned: now,
            not_before: now,
            has_failed: false,
            counted_at: 0,
        })
        .collect();
    while !all.is_empty() {
        for upkeep in &mut all {
            upkeep.follow(&feed);
            upkeep.tend().await;
        }
        sleep(CHECK_PERIOD).await;
    }
}

impl Upkeep<'_> {
    /// A heartbeat proves as much as a scan: a gap in the feed would have discarded the filter.
    fn follow(&self, feed: &Status) {
        if let Some(proven) = feed.proven()
            && self.route.powers.mirrors_table
            && feed.fed_routes().contains(&self.route.id)
        {
            self.cache.fences.extend_filter(self.route.id, proven.after(self.route.lifetime.ttl));
        }
    }

    fn need(&mut self) -> Option<Need> {
        // The next filter is built while this one still serves.
        let soon = self.cache.clock.now().after((self.route.lifetime.ttl / 5).min(SCAN_TIMEOUT));
        let Some(filter) = self
            .cache
            .fences
            .filter(self.route.id, soon)
            .filter(|it| it.fill() <= 1.0 && self.scanned.elapsed() < LONGEST_LIFE)
        else {
            return Some(Need::Scan);
        };
        let (keys, repeats) = (filter.keys(), filter.repeats());
        (repeats >= self.counted_at + (keys / 4).max(MIN_CHANGES_TO_RECOUNT)).then(|| {
            self.counted_at = repeats;
            Need::Recount(keys)
        })
    }

    async fn tend(&mut self) {
        let (started, cache) = (Instant::now(), self.cache);
        let is_due =
            started >= self.not_before && cache.fences.is_open(self.route.id, cache.clock.now());
        let Some(need) = is_due.then(|| self.need()).flatten() else { return };
        let mut loan = cache.borrow().await;
        let outcome = async { self.build(loan.session().await?, need).await }.await;
        match &outcome {
            Ok(()) => {
                self.not_before = started + (started.elapsed() * TIME_SHARE).min(SCAN_TIMEOUT);
                loan.give_back().await;
            }
            Err(fault) => {
                let is_lasting = fault.kind == FaultKind::Data;
                self.not_before =
                    Instant::now() + if is_lasting { SCAN_TIMEOUT } else { AFTER_FAILURE };
                if !self.has_failed {
                    tracing::warn!(route = self.route.name(), cause = ?fault.detail, "no bloom filter");
                }
            }
        }
        self.has_failed = outcome.is_err();
    }

    async fn build(&mut self, session: &mut dyn Session, need: Need) -> Result<(), Fault> {
        let (Cache { fences, clock, .. }, route) = (self.cache, self.route);
        let count = within(SCAN_TIMEOUT, session.count_keys(route.id, Listing::All)).await?;
        if matches!(need, Need::Recount(held) if count > held / 4 * 3) {
            return Ok(());
        }
        let (scan, mut is_complete) =
            (fences.begin_scan(route.id, count, clock.now().after(route.lifetime.ttl)), true);
        let mut add = |key: Option<Key>| match key.filter(|key| !key.place.irregular) {
            Some(key) => scan.add(key.place.identity),
            None => is_complete = false,
        };
        let scanned =
            within(SCAN_TIMEOUT, session.scan_keys(route.id, Listing::All, &mut add)).await;
        fences.end_scan(scan, scanned.is_ok() && is_complete);
        scanned?;
        (self.scanned, self.counted_at) = (Instant::now(), 0);
        let cause = "it has a key whose equal spellings only the database knows";
        if is_complete { Ok(()) } else { Err(Fault::new(FaultKind::Data, cause)) }
    }
}
