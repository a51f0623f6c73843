//! The results, as JSON or as tables.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use crate::engine::Run;
use crate::options::{Mode, Options};
use crate::queries::Query;

#[derive(Debug, Serialize)]
pub struct Report {
    scale_factor: f64,
    workers: u16,
    threads: usize,
    cores: usize,
    optimised: bool,
    ucx_transports: BTreeSet<String>,
    #[serde(skip)]
    modes: Vec<Mode>,
    queries: Vec<Row>,
}

#[derive(Debug, Serialize)]
pub struct Row {
    query: String,
    #[serde(skip)]
    is_tpch: bool,
    rows: usize,
    modes: BTreeMap<Mode, Runs>,
}

#[derive(Debug, Default, Serialize)]
struct Runs {
    differs: bool,
    bytes: usize,
    seconds: Vec<f64>,
    cpu_seconds: Vec<f64>,
}

/// One figure for each mode.
type Figures = BTreeMap<Mode, f64>;

/// Says how a result differs from the single node's, if it does.
pub fn difference(expected: &[String], found: &[String]) -> Option<String> {
    let at = (0..expected.len().max(found.len())).find(|&at| expected.get(at) != found.get(at))?;
    let [expected, found] = [expected, found].map(|rows| rows.get(at).map_or("missing", |row| row));
    Some(format!("row {} is {found}, and on one node {expected}", at + 1))
}

impl Row {
    pub fn new(query: Query) -> Self {
        let is_tpch = query != Query::Repartition;
        Self { query: query.to_string(), is_tpch, rows: 0, modes: BTreeMap::new() }
    }

    pub fn add(&mut self, mode: Mode, run: &Run, matches: bool, is_timed: bool) {
        if mode == Mode::OneNode {
            self.rows = run.rows.len();
        }
        let runs = self.modes.entry(mode).or_default();
        runs.differs |= !matches;
        runs.bytes = run.bytes.unwrap_or(runs.bytes);
        if is_timed {
            runs.seconds.push(run.seconds);
            runs.cpu_seconds.push(run.cpu_seconds);
        }
    }
}

impl Report {
    pub fn new(options: &Options) -> Self {
        Self {
            scale_factor: options.scale_factor,
            workers: options.workers,
            threads: options.threads(),
            cores: options.cores(),
            optimised: !cfg!(debug_assertions),
            ucx_transports: BTreeSet::new(),
            modes: options.modes(),
            queries: Vec::new(),
        }
    }

    pub fn push(&mut self, row: Row) {
        self.queries.push(row);
    }

    pub fn set_lanes(&mut self, lanes: BTreeSet<String>) {
        self.ucx_transports = lanes;
    }

    pub fn all_match(&self) -> bool {
        self.queries.iter().flat_map(|row| row.modes.values()).all(|runs| !runs.differs)
    }

    /// A figure for each TPC-H query, for their total, and for the repartition.
    fn lines(&self, figure: impl Fn(&Runs) -> f64) -> Vec<(&str, Figures)> {
        let (mut lines, mut last, mut total) = (Vec::new(), Vec::new(), Figures::new());
        for row in &self.queries {
            let figures =
                Figures::from_iter(row.modes.iter().map(|(mode, runs)| (*mode, figure(runs))));
            if row.is_tpch {
                figures.iter().for_each(|(mode, value)| *total.entry(*mode).or_default() += value);
            }
            if row.is_tpch { &mut lines } else { &mut last }.push((row.query.as_str(), figures));
        }
        lines.extend((!total.is_empty()).then_some(("total", total)));
        lines.extend(last);
        lines
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { scale_factor, workers, threads, cores, modes, .. } = self;
        writeln!(
            f,
            "TPC-H at scale factor {scale_factor}; workers: {workers}, threads in each: {threads}, cores: {cores}"
        )?;
        self.ucx_transports.iter().try_for_each(|lanes| writeln!(f, "UCX uses {lanes}"))?;
        if !self.optimised {
            writeln!(f, "This build is not optimised, so its times mean nothing")?;
        }
        let between_processes = |mode: &Mode| !matches!(mode, Mode::OneNode | Mode::NoTransport);
        let transports = Vec::from_iter(modes.iter().copied().filter(between_processes));

        let seconds = self.lines(|runs| median(&runs.seconds));
        table(f, "Seconds, and the speed of ucx against the faster gRPC", modes, &seconds, true)?;
        let mut cpu = self.lines(|runs| median(&runs.cpu_seconds));
        table(f, "CPU seconds of all processes", modes, &cpu, false)?;
        if modes.contains(&Mode::NoTransport) {
            for (_, figures) in &mut cpu {
                let engine = figures[&Mode::NoTransport];
                figures.values_mut().for_each(|all| *all = 100.0 * (1.0 - engine / *all));
            }
            table(f, "The transport's share of that, in percent", &transports, &cpu, false)?;
        }
        let megabytes = self.lines(|runs| runs.bytes as f64 / 1e6);
        table(f, "Megabytes between processes", &transports, &megabytes, false)?;

        writeln!(f)?;
        for row in &self.queries {
            for (mode, _) in row.modes.iter().filter(|(_, runs)| runs.differs) {
                writeln!(f, "{} DIFFERS with {mode}", row.query)?;
            }
        }
        if self.all_match() {
            writeln!(f, "Every result matches the single node's")?;
        }
        Ok(())
    }
}

fn table(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    modes: &[Mode],
    lines: &[(&str, Figures)],
    with_speed: bool,
) -> fmt::Result {
    if modes.is_empty() {
        return Ok(());
    }
    write!(f, "\n{title}\n{:12}", "")?;
    modes.iter().try_for_each(|mode| write!(f, "{mode:>14}"))?;
    for (name, figures) in lines {
        write!(f, "\n{name:12}")?;
        modes.iter().try_for_each(|mode| write!(f, "{:14.3}", figures[mode]))?;
        if let Some(speed) = speed(figures).filter(|_| with_speed) {
            write!(f, "{speed:9.2}x")?;
        }
    }
    writeln!(f)
}

fn speed(seconds: &Figures) -> Option<f64> {
    let grpc = [Mode::GrpcLz4, Mode::Grpc].iter().filter_map(|mode| seconds.get(mode).copied());
    Some(grpc.reduce(f64::min)? / seconds.get(&Mode::Ucx)?)
}

fn median(values: &[f64]) -> f64 {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn a_wrong_missing_or_extra_row_differs() {
        let rows = ["a", "b", "c"].map(String::from);
        assert_eq!(difference(&rows, &rows), None);
        assert_eq!(difference(&rows, &rows[1..]).unwrap(), "row 1 is b, and on one node a");
        assert_eq!(difference(&rows, &rows[..2]).unwrap(), "row 3 is missing, and on one node c");
        assert_eq!(difference(&rows[..2], &rows).unwrap(), "row 3 is c, and on one node missing");
    }

    #[test]
    fn a_difference_in_any_round_fails_the_report() {
        let run = Run { rows: Vec::new(), seconds: 1.0, cpu_seconds: 1.0, bytes: None };
        let mut row = Row::new(Query::Tpch(1));
        row.add(Mode::OneNode, &run, true, true);
        row.add(Mode::Ucx, &run, false, false);
        row.add(Mode::Ucx, &run, true, true);
        let mut report = Report::new(&Options::parse_from(["tpch", "--modes=ucx"]));
        report.push(row);
        assert!(!report.all_match());
        assert!(report.to_string().ends_with("Q1 DIFFERS with ucx\n"));
    }
}
