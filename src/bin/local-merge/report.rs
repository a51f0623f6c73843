//! An [`Outcome`] as text, JSON and a page.

use std::collections::BTreeSet;
use std::slice;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use ucx_comm::tools::page::{Chart, Destination, Page, Phase, Span, Worker};
use ucx_comm::tools::{self, Build, Table, Text, format_bytes, format_rate};

use crate::args::Memory;
use crate::conductor::Outcome;
use crate::node::NodeSummary;
use crate::orders::{Job, Round};
use crate::workload::ROW_BYTES;

const TITLE: &str = "Merge benchmark";

/// Reports the run, and then fails if its result was wrong.
pub fn publish(outcome: &Outcome, json: bool, destination: Option<Destination>) -> Result<()> {
    let report = Report::new(outcome);
    match json {
        true => tools::print_json(&report)?,
        false => tools::print(report.text())?,
    }
    if let Some(destination) = destination {
        destination.write(&Page {
            title: TITLE.into(),
            results: report.results(),
            charts: charts(outcome, &report),
            settings: report.settings(),
        })?;
    }
    ensure!(
        report.verified,
        "the join is wrong: it has {} rows with checksum {}, and should have {} with {}",
        report.rows_joined,
        report.checksum,
        report.rows_expected,
        report.checksum_expected,
    );
    Ok(())
}

/// The JSON report. Sizes are bytes and times are seconds.
#[derive(Serialize)]
struct Report<'a> {
    workers: usize,
    rows_joined: u64,
    rows_expected: u64,
    verified: bool,
    checksum: String,
    checksum_expected: String,
    #[serde(flatten)]
    job: Job,
    object_type: Memory,
    transports: &'a BTreeSet<String>,
    #[serde(flatten)]
    total: Figures,
    iterations: Vec<Figures>,
    /// Warm-up included.
    bytes_lent: u64,
    /// Of the worker that used most.
    host_memory: Option<usize>,
    device_memory: usize,
    nodes: &'a [NodeSummary],
    build: Build,
}

impl<'a> Report<'a> {
    fn new(outcome: &'a Outcome) -> Self {
        let Outcome { job, nodes, transports, iterations, footprints, expected, joined } = outcome;
        Self {
            workers: footprints.len(),
            rows_joined: joined.rows,
            rows_expected: expected.rows,
            verified: joined == expected,
            checksum: format!("{:016x}", joined.checksum),
            checksum_expected: format!("{:016x}", expected.checksum),
            job: *job,
            object_type: nodes[0].options.object_type,
            transports,
            total: Figures::new(job, iterations),
            iterations: iterations.iter().map(|i| Figures::new(job, slice::from_ref(i))).collect(),
            bytes_lent: footprints.iter().map(|footprint| footprint.lent).sum(),
            host_memory: footprints.iter().filter_map(|footprint| footprint.host_memory).max(),
            device_memory: footprints.iter().map(|f| f.device_memory).max().unwrap_or(0),
            nodes,
            build: Build::CURRENT,
        }
    }

    fn text(&self) -> Text {
        let columns = |a: &str, b: &str, c: &str| format!("{a:<14} | {b:<14} | {c}");
        let runs = self.iterations.iter().enumerate().map(|(run, figures)| {
            let [bandwidth, throughput] = [figures.bandwidth, figures.throughput].map(format_rate);
            (run, columns(&format_time(figures.wall_clock), &bandwidth, &throughput))
        });
        let heading = columns("Wall-clock", "Bandwidth", "Throughput");
        let text = Text::new(TITLE).block(&self.settings()).block(&self.results());
        text.headed_block("Run", &heading, &runs.collect())
    }

    fn settings(&self) -> Table {
        let mut table = Table::new();
        for node in self.nodes {
            table.push("Host", &node.host);
            table.push("Device(s)", format!("{:?} {}", node.devs, node.gpus.join(", ")).trim_end());
            table.push("Chunks per device", node.chunks_per_dev);
            if let Some(size) = node.options.initial_pool_size {
                table.push("Initial pool size", format_bytes(size as f64));
            }
        }
        let processed = self.total.bytes_processed as f64;
        table
            .row("Workers", self.workers)
            .row("Rows per chunk", self.job.chunk_size)
            .row("Total data processed", format_bytes(processed))
            .row("Data processed per iter", format_bytes(processed / self.job.iter as f64))
            .row("Row matching fraction", self.job.frac_match)
            .row(
                "Iterations",
                format!("{}, after {} to warm up", self.job.iter, self.job.warmup_iter),
            )
            .row("Object type", self.object_type)
            .row("Backend", self.job.backend)
            .row("Transport", self.transport())
            .row("Build", self.build)
    }

    fn results(&self) -> Table {
        let verdict = if self.verified { "verified" } else { "WRONG" };
        let mut table = Table::new()
            .row("Wall-clock", format_time(self.total.wall_clock))
            .row("Bandwidth", format_rate(self.total.bandwidth))
            .row("Throughput", format_rate(self.total.throughput))
            .row("Partition", format_time(self.total.partition))
            .row("Exchange", format_time(self.total.exchange))
            .row("Join", format_time(self.total.join))
            .row(
                "Rows joined",
                format!("{} of {}, {verdict}", self.rows_joined, self.rows_expected),
            );
        if let Some(bytes) = self.host_memory {
            table.push("Host memory per worker", format_bytes(bytes as f64));
        }
        if self.object_type == Memory::Cuda {
            table.push("GPU memory per worker", format_bytes(self.device_memory as f64));
        }
        table
    }

    fn transport(&self) -> String {
        let names = Vec::from_iter(self.transports.iter().cloned()).join(", ");
        match (self.workers, self.bytes_lent) {
            (1, _) => "none".into(),
            (_, 0) => names,
            _ => names + " (rows lent in place)",
        }
    }
}

/// Totals over some iterations.
#[derive(Serialize)]
struct Figures {
    /// This and the three phases are the slowest worker's time in each iteration.
    wall_clock: f64,
    partition: f64,
    exchange: f64,
    join: f64,
    /// The harmonic mean, over the workers that sent anything, of bytes sent over exchange time.
    bandwidth: f64,
    /// Input bytes over wall-clock.
    throughput: f64,
    bytes_processed: usize,
    bytes_sent: usize,
}

impl Figures {
    fn new(job: &Job, iterations: &[Vec<Round>]) -> Self {
        let workers = iterations[0].len();
        let total = |time: &dyn Fn(&Round) -> f64| -> f64 {
            iterations.iter().map(|rounds| slowest(rounds, time)).sum()
        };
        let paces = (0..workers).filter_map(|rank| {
            let rounds = || iterations.iter().map(move |rounds| &rounds[rank]);
            let bytes: usize = rounds().map(|round| round.bytes_sent).sum();
            let seconds: f64 = rounds().map(|round| round.seconds_in(Phase::Transfer)).sum();
            (bytes > 0).then(|| seconds / bytes as f64)
        });
        let paces: Vec<f64> = paces.collect();

        let wall_clock = total(&Round::seconds);
        let bytes_processed = iterations.len() * workers * 2 * job.chunk_size * ROW_BYTES;
        Self {
            wall_clock,
            partition: total(&|round| round.seconds_in(Phase::Partition)),
            exchange: total(&|round| round.seconds_in(Phase::Transfer)),
            join: total(&|round| round.seconds_in(Phase::Join)),
            bandwidth: match paces.len() {
                0 => 0.0,
                senders => senders as f64 / paces.iter().sum::<f64>(),
            },
            throughput: bytes_processed as f64 / wall_clock,
            bytes_processed,
            bytes_sent: iterations.iter().flatten().map(|round| round.bytes_sent).sum(),
        }
    }
}

fn charts(outcome: &Outcome, report: &Report<'_>) -> Vec<Chart> {
    let hosts = outcome.nodes.iter().flat_map(|node| (0..node.workers).map(|_| &node.host));
    let names = hosts.enumerate().map(|(rank, host)| match outcome.nodes.len() {
        1 => format!("worker {rank}"),
        _ => format!("worker {rank} on {host}"),
    });
    let mut workers: Vec<_> = names.map(|name| Worker { name, spans: Vec::new() }).collect();

    // Iterations start at a barrier, so laying them end to end needs no common clock.
    let mut origin = 0.0;
    let mut traffic = vec![vec![(0, 0.0); workers.len()]; workers.len()];
    for (iteration, rounds) in outcome.iterations.iter().enumerate() {
        for (rank, round) in rounds.iter().enumerate() {
            workers[rank].spans.extend(round.spans.iter().map(|span| Span {
                phase: span.phase,
                start: origin + span.start,
                end: origin + span.end,
                note: format!("iteration {iteration}"),
            }));
            for arrival in &round.arrivals {
                let (bytes, seconds) = &mut traffic[arrival.from][rank];
                *bytes += arrival.bytes;
                *seconds += arrival.seconds;
            }
        }
        origin += slowest(rounds, &Round::seconds);
    }

    let rate = |&(bytes, seconds): &(usize, f64)| (bytes > 0).then(|| bytes as f64 / seconds);
    let rates: Vec<_> = traffic.iter().map(|row| row.iter().map(rate).collect()).collect();
    let memory = report.object_type.to_string();
    vec![
        Chart::timeline(&workers),
        Chart::bandwidth_matrix(&workers, &rates),
        Chart::bandwidth_by_memory(&[(&memory, report.total.bandwidth)]),
        Chart::time_by_phase(&workers),
    ]
}

fn slowest(rounds: &[Round], time: &dyn Fn(&Round) -> f64) -> f64 {
    rounds.iter().map(time).fold(0.0, f64::max)
}

fn format_time(seconds: f64) -> String {
    format!("{:.2?}", Duration::from_secs_f64(seconds))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::args::Backend;
    use crate::orders::{Footprint, WorkerOptions};
    use crate::workload::Digest;

    #[test]
    fn bandwidth_is_the_harmonic_mean_and_times_are_the_slowest_workers() {
        let figures = Report::new(&outcome()).total;
        assert_eq!(figures.bandwidth, 2.0 / (1.0 / 64.0 + 1.0 / 16.0));
        assert_eq!((figures.wall_clock, figures.exchange), (4.0, 4.0));
        assert_eq!(figures.throughput, (2 * 2 * 10 * 16) as f64 / 4.0);
    }

    #[test]
    fn the_right_count_with_a_wrong_checksum_fails_the_run() {
        let outcome = Outcome { joined: Digest { rows: 6, checksum: 2 }, ..outcome() };
        assert!(!Report::new(&outcome).verified);
        let error = publish(&outcome, true, None).unwrap_err();
        assert!(error.to_string().starts_with("the join is wrong"), "{error}");
    }

    fn outcome() -> Outcome {
        let digest = Digest { rows: 6, checksum: 1 };
        let round = |end| Round {
            spans: vec![Span { phase: Phase::Transfer, start: 0.0, end, note: String::new() }],
            bytes_sent: 64,
            arrivals: Vec::new(),
            digest,
        };
        let node = NodeSummary {
            host: "a".into(),
            workers: 2,
            devs: vec![0],
            chunks_per_dev: 2,
            gpus: Vec::new(),
            options: WorkerOptions {
                object_type: Memory::Host,
                initial_pool_size: None,
                loans: true,
                cuda_profile: false,
            },
        };
        let backend = Backend::Ucx;
        Outcome {
            job: Job { chunk_size: 10, frac_match: 0.3, iter: 1, warmup_iter: 0, backend },
            nodes: vec![node],
            transports: BTreeSet::new(),
            iterations: vec![vec![round(1.0), round(4.0)]],
            footprints: vec![Footprint { host_memory: None, device_memory: 0, lent: 0 }; 2],
            expected: digest,
            joined: digest,
        }
    }
}
