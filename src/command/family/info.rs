//! INFO. Clients take Forebay for one standalone Redis master.

use std::fmt::{Display, Write};

use bytesize::ByteSize;

use crate::command::Service;
use crate::command::session::{Outcome, Turn};
use crate::plain::DATABASES;
use crate::resp::Args;

/// Some clients refuse features below this version, and use newer commands from 8.0.
pub const REDIS_VERSION: &str = "7.4.0";

/// Ours is last: redis-cli takes the first field whose name ends in the one that it wants.
const SECTIONS: &[(&str, Fill)] = &[
    ("Server", server),
    ("Clients", clients),
    ("Memory", memory),
    ("Persistence", persistence),
    ("Stats", stats),
    ("Replication", replication),
    ("Cluster", |_, lines| lines.add("cluster_enabled", 0)),
    ("Keyspace", keyspace),
    ("Forebay", forebay),
];

type Fill = fn(&Service, &mut Lines);

struct Lines(String);

impl Lines {
    fn add(&mut self, name: impl Display, value: impl Display) {
        _ = write!(self.0, "{name}:{value}\r\n");
    }
}

pub fn info(turn: &mut Turn, args: Args) -> Outcome {
    turn.publish_hits();
    let is_asked = |name: &str| (1..args.count()).any(|at| args.is(at, name));
    let wants_all = args.count() == 1 || ["all", "default", "everything"].into_iter().any(is_asked);
    let sections =
        SECTIONS.iter().filter(|(name, _)| wants_all || is_asked(name)).map(|(name, fill)| {
            let mut lines = Lines(format!("# {name}\r\n"));
            fill(turn.service, &mut lines);
            lines.0
        });
    let text = sections.collect::<Vec<_>>().join("\r\n");
    turn.out().verbatim(&text);
    Ok(())
}

fn server(service: &Service, lines: &mut Lines) {
    let clock = service.cache.clock;
    let uptime_seconds = clock.now().millis_since(clock.started()) / 1000;
    lines.add("redis_version", REDIS_VERSION);
    lines.add("redis_mode", "standalone");
    lines.add("server_name", "forebay");
    lines.add("forebay_version", env!("CARGO_PKG_VERSION"));
    lines.add("os", std::env::consts::OS);
    lines.add("arch_bits", usize::BITS);
    lines.add("process_id", std::process::id());
    lines.add("run_id", format_args!("{:040x}", service.run_id));
    lines.add("tcp_port", service.port);
    lines.add("uptime_in_seconds", uptime_seconds);
    lines.add("uptime_in_days", uptime_seconds / 86_400);
}

fn clients(service: &Service, lines: &mut Lines) {
    lines.add("connected_clients", service.clients.count());
    lines.add("maxclients", service.limits.clients);
    lines.add("blocked_clients", 0);
}

fn memory(service: &Service, lines: &mut Lines) {
    let (tier, plain) = (service.cache.fences.tier(), &service.plain);
    let used = tier.used_bytes() + plain.used_bytes() as u64;
    lines.add("used_memory", used);
    lines.add("used_memory_human", ByteSize(used).display().iec_short());
    lines.add("maxmemory", tier.capacity_bytes() + plain.limit_bytes() as u64);
    lines.add("maxmemory_policy", "noeviction");
}

fn persistence(_: &Service, lines: &mut Lines) {
    for name in ["loading", "rdb_bgsave_in_progress", "aof_enabled", "aof_rewrite_in_progress"] {
        lines.add(name, 0);
    }
}

fn stats(service: &Service, lines: &mut Lines) {
    let sum = |names: &[&str]| names.iter().map(|name| service.stats.total(name)).sum::<u64>();
    lines.add("total_connections_received", sum(&["connections"]));
    lines.add("total_commands_processed", sum(&["commands"]));
    lines.add("rejected_connections", sum(&["refused_connections"]));
    lines.add("keyspace_hits", sum(&["local_hits", "null_hits", "bloom_rejects"]));
    lines.add("keyspace_misses", sum(&["db_loads", "coalesced"]));
}

fn replication(_: &Service, lines: &mut Lines) {
    lines.add("role", "master");
    lines.add("connected_slaves", 0);
}

fn keyspace(service: &Service, lines: &mut Lines) {
    for (db, census) in
        (0..DATABASES).map(|db| (db, service.plain.census(db))).filter(|it| it.1.keys > 0)
    {
        lines.add(
            format_args!("db{db}"),
            format_args!("keys={},expires={},avg_ttl=0", census.keys, census.expiring),
        );
    }
}

fn forebay(service: &Service, lines: &mut Lines) {
    let (cache, now) = (&service.cache, service.cache.clock.now());
    service.stats.totals().for_each(|(name, total)| lines.add(name, total));
    // There is no shared tier, audit, write-behind queue or change feed to count.
    ["shared_hits", "audit_mismatches", "behind_pending"]
        .iter()
        .for_each(|name| lines.add(name, 0));
    lines.add("changes", "off");
    lines.add("routes", cache.router.routes().len());
    lines.add("local_entries", cache.fences.tier().entry_count());
    lines.add("local_bytes", cache.fences.tier().used_bytes());
    let filtered = cache.router.routes().iter().filter(|it| cache.fences.has_filter_at(it.id, now));
    lines.add("bloom_filters", filtered.count());
    lines.add("open_fences", cache.fences.open_count());
}
