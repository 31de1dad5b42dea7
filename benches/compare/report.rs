//! Interleaved rounds, and their medians.

use crate::servers::Server;

fn rounds() -> usize {
    std::env::var("ROUNDS").map_or(5, |count| count.parse().expect("ROUNDS is a number"))
}

/// Each contestant's figure in each round.
pub struct Rounds(Vec<Vec<f64>>);

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

impl Rounds {
    /// Prints a row. Contestant 0 is Forebay, and each round starts with another contestant.
    pub fn compare(
        label: &str,
        target: Option<f64>,
        contestants: usize,
        mut measure: impl FnMut(usize) -> f64,
    ) {
        if !is_wanted(label) {
            return;
        }
        let mut figures = vec![Vec::new(); contestants];
        for turn in 0..rounds() * contestants {
            let contestant = (turn + turn / contestants) % contestants;
            figures[contestant].push(measure(contestant));
        }
        Rounds(figures).print(label, target);
    }

    /// Prints the medians, and the median over the rounds of Forebay's ratio to that round's best peer.
    fn print(&self, label: &str, target: Option<f64>) {
        let best_peer =
            |round: usize| self.0[1..].iter().map(|peer| peer[round]).fold(0.0, f64::max);
        let ratio =
            median((0..rounds()).map(|round| self.0[0][round] / best_peer(round)).collect());
        let rates: String =
            self.0.iter().map(|it| format!(" {:.0}k |", median(it.clone()) / 1e3)).collect();
        let verdict = |target| format!("{target}×{}", if ratio >= target { "" } else { " MISSED" });
        println!("| {label} |{rates} {ratio:.2}× | {} |", target.map(verdict).unwrap_or_default());
    }
}

/// `ONLY` picks the rows whose label holds it.
pub fn is_wanted(label: &str) -> bool {
    label.contains(&std::env::var("ONLY").unwrap_or_default())
}

/// For rows that compare `servers`.
pub fn heading_for(title: &str, servers: &[Server]) {
    let names = servers.iter().map(|server| server.name.as_str());
    heading(
        title,
        &["work"].into_iter().chain(names).chain(["ratio", "target"]).collect::<Vec<_>>(),
    );
}

pub fn heading(title: &str, columns: &[&str]) {
    println!("\n{title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
