//! Medians, spreads and verdicts, saved after every row so that a run cut short loses nothing.

mod markdown;
mod plot;
mod units;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result};
use serde::Serialize;

use self::units::{figure, number};
use crate::job::{Metric, Outcome};
use crate::machine::Machine;
use crate::plan::{Cell, Row, Rule, Target};
use crate::runner::{Missing, Samples};
use crate::usage::quantile;

#[derive(Serialize)]
pub struct Report {
    machine: Machine,
    optimized: bool,
    rounds: u32,
    turn_seconds: f64,
    rows: Vec<RowReport>,
}

impl Report {
    pub fn new(machine: &Machine, rounds: u32, turn: Duration) -> Self {
        let (optimized, turn_seconds) = (!cfg!(debug_assertions), turn.as_secs_f64());
        Self { machine: machine.clone(), optimized, rounds, turn_seconds, rows: Vec::new() }
    }

    pub fn add(&mut self, row: &Row, samples: Vec<Samples>) {
        let cells: Vec<_> = row.cells.iter().zip(samples).map(CellReport::new).collect();
        let targets = row.targets.iter().map(|target| Verdict::new(target, &cells)).collect();
        let (name, title, sweep) = (row.name.clone(), row.title.clone(), row.is_sweep());
        self.rows.push(RowReport { name, title, sweep, cells, targets });
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        let files = [
            ("compare.json", serde_json::to_string_pretty(self)?),
            ("compare.md", self.markdown()),
            ("compare.svg", plot::draw(self)?),
        ];
        files.into_iter().try_for_each(|(name, text)| {
            let path = folder.join(name);
            std::fs::write(&path, text + "\n").with_context(|| format!("cannot write {path:?}"))
        })
    }

    pub fn markdown(&self) -> String {
        markdown::render(self)
    }
}

#[derive(Serialize)]
struct RowReport {
    name: String,
    title: String,
    sweep: bool,
    cells: Vec<CellReport>,
    targets: Vec<Verdict>,
}

impl RowReport {
    /// The contenders of a sweep, in order.
    fn series(&self) -> impl Iterator<Item = &'static str> {
        self.cells.iter().take_while(|cell| cell.size == self.cells[0].size).map(|cell| cell.label)
    }
}

#[derive(Serialize)]
struct CellReport {
    label: &'static str,
    metric: Metric,
    size: Option<usize>,
    #[serde(flatten)]
    result: Measurement,
}

impl CellReport {
    fn new((cell, samples): (&Cell, Samples)) -> Self {
        let result = match samples.and_then(|samples| Figures::new(cell.metric, samples)) {
            Ok(figures) => Measurement::Taken(figures),
            Err(missing) => Measurement::Missing(missing),
        };
        Self { label: cell.label, metric: cell.metric, size: cell.size(), result }
    }

    fn figures(&self) -> Result<&Figures, &Missing> {
        match &self.result {
            Measurement::Taken(figures) => Ok(figures),
            Measurement::Missing(missing) => Err(missing),
        }
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Measurement {
    Taken(Figures),
    Missing(Missing),
}

#[derive(Serialize)]
struct Figures {
    median: f64,
    /// Each turn's figure, in ascending order.
    turns: Vec<f64>,
    /// Absent for a loan, whose delivery moves no bytes.
    bytes_per_second: Option<f64>,
    path: Option<String>,
}

impl Figures {
    fn new(metric: Metric, samples: Vec<Outcome>) -> Result<Self, Missing> {
        let turns: Option<Vec<_>> =
            samples.iter().map(|s| s.figures.get(&metric).copied()).collect();
        let (Some(mut turns), Some(last)) = (turns, samples.into_iter().next_back()) else {
            return Err(Missing::Failed(format!("no figure for {metric:?}")));
        };
        let median = quantile(&mut turns, 0.5);
        let timed = matches!(metric, Metric::Time | Metric::BaselineTime);
        let moved =
            last.bytes.filter(|&bytes| timed && bytes > 0 && last.path.as_deref() != Some("lent"));
        let bytes_per_second = moved.map(|bytes| bytes as f64 / median);
        Ok(Self { median, turns, bytes_per_second, path: last.path })
    }
}

#[derive(Serialize)]
struct Verdict {
    cell: &'static str,
    /// Only in a sweep.
    size: Option<usize>,
    target: String,
    /// The figure that the target is about, in words.
    measured: Option<String>,
    status: &'static str,
}

impl Verdict {
    fn new(&Target { cell, rule, size }: &Target, cells: &[CellReport]) -> Self {
        let find = |label| {
            let mut cells = cells.iter().filter(|cell| size.is_none() || cell.size == size);
            cells.find(|cell| cell.label == label).expect("targets name cells of their row")
        };
        // One that has failed might have been the fastest, so it comes first.
        let time = |other: &CellReport| match other.figures() {
            Ok(figures) => figures.median,
            Err(Missing::Failed(_)) => f64::MIN,
            Err(Missing::Skipped(_)) => f64::MAX,
        };
        let others = rule.others().iter().map(|&label| find(label));
        let ours = find(cell);
        let theirs = others.min_by(|a, b| time(a).total_cmp(&time(b))).unwrap_or(ours);
        let show = |value| figure(ours.metric, value);
        let target = match rule {
            Rule::Within(factor, other) => format!("within {factor}x of {other}"),
            Rule::WithinOr(1.0, slack, other) => format!("within {} of {other}", show(slack)),
            Rule::WithinOr(factor, slack, other) => {
                format!("within {} or {factor}x of {other}", show(slack))
            }
            Rule::Speed(factor, other) => format!("{factor}x the speed of {other}"),
            Rule::SpeedOfFastest(factor, _) => {
                format!("{factor}x the speed of the fastest, {}", theirs.label)
            }
            Rule::AtMost(limit) => format!("at most {}", show(limit)),
            Rule::AtLeast(limit) => format!("at least {}", show(limit)),
        };
        let (ours, theirs) = match (ours.figures(), theirs.figures()) {
            (Ok(ours), Ok(theirs)) => (ours.median, theirs.median),
            (Err(Missing::Failed(_)), _) | (_, Err(Missing::Failed(_))) => {
                return Self { cell, size, target, measured: None, status: "failed" };
            }
            _ => return Self { cell, size, target, measured: None, status: "skipped" },
        };
        let met = match rule {
            Rule::Within(factor, _) => ours <= factor * theirs,
            Rule::WithinOr(factor, slack, _) => ours <= (factor * theirs).max(theirs + slack),
            Rule::Speed(factor, _) | Rule::SpeedOfFastest(factor, _) => theirs >= factor * ours,
            Rule::AtMost(limit) => ours <= limit,
            Rule::AtLeast(limit) => ours >= limit,
        };
        let pair = format!("{} against {}", show(ours), show(theirs));
        let measured = match rule {
            Rule::WithinOr(1.0, ..) => pair,
            Rule::Within(..) | Rule::WithinOr(..) => format!("{}x: {pair}", number(ours / theirs)),
            Rule::Speed(..) | Rule::SpeedOfFastest(..) => {
                format!("{}x: {pair}", number(theirs / ours))
            }
            Rule::AtMost(_) | Rule::AtLeast(_) => show(ours),
        };
        Self {
            cell,
            size,
            target,
            measured: Some(measured),
            status: if met { "met" } else { "missed" },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verdicts_follow_the_figures() {
        let cell = |label, result| CellReport { label, metric: Metric::Time, size: None, result };
        let taken = |median| {
            Measurement::Taken(Figures {
                median,
                turns: vec![],
                bytes_per_second: None,
                path: None,
            })
        };
        let cells = [
            cell("ours", taken(300e-9)),
            cell("floor", taken(200e-9)),
            cell("slow", taken(900e-9)),
            cell("absent", Measurement::Missing(Missing::Skipped(String::new()))),
            cell("broken", Measurement::Missing(Missing::Failed(String::new()))),
        ];
        for (rule, status) in [
            (Rule::Within(1.3, "floor"), "missed"),
            (Rule::WithinOr(1.3, 150e-9, "floor"), "met"),
            (Rule::Speed(0.6, "floor"), "met"),
            (Rule::Speed(0.95, "floor"), "missed"),
            (Rule::AtMost(0.0), "missed"),
            (Rule::Speed(0.1, "absent"), "skipped"),
            (Rule::Speed(0.1, "broken"), "failed"),
            (Rule::SpeedOfFastest(0.8, &["slow", "floor"]), "missed"),
            (Rule::SpeedOfFastest(0.8, &["absent", "slow"]), "met"),
            (Rule::SpeedOfFastest(0.8, &["slow", "broken"]), "failed"),
        ] {
            let verdict = Verdict::new(&Target { cell: "ours", rule, size: None }, &cells);
            assert_eq!(verdict.status, status, "{}", verdict.target);
        }
    }
}
