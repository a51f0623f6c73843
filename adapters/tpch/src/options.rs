//! The command line.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZero;
use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use serde::Serialize;

use crate::queries::Query;

/// Runs TPC-H on DataFusion over ucx-comm, over gRPC and on one node, and compares the results.
///
/// Exits with 1 if a result differs from the single node's, and with 2 if something fails.
#[derive(Debug, Parser)]
pub struct Options {
    /// The size of the tables, in about gigabytes of text
    #[arg(long, default_value = "1", value_parser = scale_factor)]
    pub scale_factor: f64,
    /// How many worker processes to start
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(2..))]
    pub workers: u16,
    /// Threads in each worker [default: its share of the cores]
    #[arg(long)]
    threads: Option<NonZero<usize>>,
    /// Numbers from 1 to 22, or `repartition`, with commas between [default: all]
    #[arg(long, value_delimiter = ',')]
    queries: Vec<Query>,
    /// What to compare with one node, with commas between [default: all]
    #[arg(long, value_delimiter = ',')]
    modes: Vec<Mode>,
    /// Timed runs of each query after a warm-up; the median is shown. With 0 the warm-up is shown
    #[arg(long, default_value_t = 3)]
    pub rounds: usize,
    /// The address of this host on which the workers listen
    #[arg(long, default_value = "127.0.0.1")]
    pub listen: IpAddr,
    /// Makes UCX use the network, which is RDMA where there is any
    #[arg(long)]
    pub no_shared_memory: bool,
    /// Makes UCX use TCP
    #[arg(long)]
    pub tcp_only: bool,
    /// Keeps the tables in this folder, for the next run too [default: a temporary one]
    #[arg(long, value_name = "FOLDER")]
    pub data: Option<PathBuf>,
    /// Prints JSON instead of tables
    #[arg(long)]
    pub json: bool,
    /// Runs as a worker
    #[arg(long, hide = true)]
    pub serve: Option<Mode>,
}

/// How the stages of a query exchange their batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Plain DataFusion, whose results the others must match
    OneNode,
    /// ucx-comm
    Ucx,
    /// gRPC with LZ4, the engine's default
    GrpcLz4,
    /// gRPC without compression
    Grpc,
    /// The same stages in one process, handing batches over in memory
    NoTransport,
}

impl Options {
    pub fn cores(&self) -> usize {
        std::thread::available_parallelism().map_or(1, NonZero::get)
    }

    pub fn threads(&self) -> usize {
        self.threads.map_or((self.cores() / usize::from(self.workers)).max(1), NonZero::get)
    }

    pub fn queries(&self) -> Vec<Query> {
        if self.queries.is_empty() { Query::all().collect() } else { self.queries.clone() }
    }

    /// One node is always among them, and first.
    pub fn modes(&self) -> Vec<Mode> {
        let is_chosen = |mode: &Mode| {
            *mode == Mode::OneNode || self.modes.is_empty() || self.modes.contains(mode)
        };
        Mode::value_variants().iter().copied().filter(is_chosen).collect()
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("no mode is skipped").get_name())
    }
}

fn scale_factor(text: &str) -> Result<f64, &'static str> {
    let factor = text.parse().ok().filter(|factor| (0.001..=100_000.0).contains(factor));
    factor.ok_or("give a number from 0.001 to 100000")
}
