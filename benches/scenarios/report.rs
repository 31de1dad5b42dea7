//! One table for each scenario, and its targets.

use crate::contestant::Kind;
use crate::traffic::{Record, percentile_ms};

pub fn heading(name: &str) {
    println!("\n{name}\n\n| | requests | statements | peak a second | errors | p99 | also |");
    println!("|---|---|---|---|---|---|---|");
}

pub fn row(kind: Kind, variant: &str, record: &Record, also: &str) {
    println!(
        "| {}{variant} | {} | {} | {} | {} | {:.2} ms | {also} |",
        if kind == Kind::Forebay { "Forebay" } else { "cache-aside" },
        record.requests.len(),
        record.growth("db_reads"),
        record.peak_statements(),
        record.requests.iter().filter(|it| it.has_failed).count(),
        percentile_ms(record.requests.iter(), 99),
    );
}

pub fn target(holds: bool, text: &str) {
    println!("{} {text}", if holds { "met:" } else { "MISSED:" });
}
