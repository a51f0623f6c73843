//! The rows that set some work beside ten times as much.

use std::time::Duration;

use super::Job::Fresh;
use super::Rule::Within;
use super::{KIB, Row};
use crate::job::Memory::Host;
use crate::job::Metric::Median;
use crate::job::Peer::Ours;
use crate::job::{Pattern, Pile, Work};

/// Ten times, and some room for a working set that outgrows a cache.
const LINEAR: f64 = 15.0;

pub fn rows() -> Vec<Row> {
    let pile = |pile, size| move |count| Work::new(Pattern::Pile(pile), Host, count, size);
    let connect = |idle_files| Work {
        idle_files,
        pause: Duration::from_millis(5),
        ..Work::new(Pattern::Connect, Host, 1, 8)
    };
    vec![
        row("probes", "N pending probes", 2000, pile(Pile::Probes, 8), LINEAR),
        row("loans", "N outstanding loans", 400, pile(Pile::Loans, 64 * KIB), LINEAR),
        row("cancelled", "N cancelled receives", 2000, pile(Pile::CancelledReceives, 8), LINEAR),
        row("connections", "Making N connections", 20, pile(Pile::Connections, 8), LINEAR).once(),
        row("open-files", "One connection with N files open", 1000, connect, 1.5).pace(6.0).once(),
    ]
}

fn row(name: &str, title: &str, n: usize, work: impl Fn(usize) -> Work, factor: f64) -> Row {
    Row::new(format!("growth-{name}"), format!("{title}, N = {n}"))
        .cell("N", Fresh(Ours, work(n)), Median)
        .cell("10 N", Fresh(Ours, work(10 * n)), Median)
        .target_for("10 N", Within(factor, "N"))
}
