//! The command line. Flags that `cudf-merge.py` has keep its names and defaults.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::orders::Job;

/// The partition kernel keeps two counters a worker in shared memory.
pub const MAX_WORKERS: usize = 1024;

/// The join indexes rows with 32 bits.
const MAX_ROWS: usize = 1_000_000_000;

/// Joins two tables that are spread over several processes, and checks the result.
#[derive(Debug, Parser)]
#[command(name = "local-merge", version, allow_negative_numbers = true)]
pub struct Args {
    /// The GPUs to use, as positions in CUDA_VISIBLE_DEVICES. On the host, only their number counts
    #[arg(short, long, value_name = "LIST", value_delimiter = ',', default_value = "0")]
    pub devs: Vec<usize>,

    /// Worker processes for each device
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1, MAX_WORKERS))]
    pub chunks_per_dev: usize,

    /// Where the tables are kept and joined [default: cuda if there is a GPU, else host]
    #[arg(short, long, alias = "object_type", value_name = "MEMORY")]
    pub object_type: Option<Memory>,

    #[command(flatten)]
    pub job: JobFlags,

    /// The size at which each worker's pool starts, such as 2097152 or "2 GB"
    #[arg(long, value_name = "BYTES", value_parser = ucx_comm::parse_size)]
    pub rmm_init_pool_size: Option<usize>,

    /// Copy host rows between the workers of one host, instead of lending them
    #[arg(long)]
    pub no_loans: bool,

    /// Mark the measured iterations for `nsys --capture-range=cudaProfilerApi`
    #[arg(long)]
    pub cuda_profile: bool,

    /// Accepted for cudf-merge.py's sake. There is no garbage to collect
    #[arg(long, hide = true)]
    collect_garbage: bool,

    /// Print one JSON object instead of the text report
    #[arg(long, conflicts_with = "server_address")]
    pub json: bool,

    /// Also write the report as an HTML page with charts
    #[arg(long, value_name = "FILE.html", conflicts_with = "server_address")]
    pub report: Option<PathBuf>,

    /// Download UCX if no usable copy is installed
    #[arg(long)]
    pub fetch_ucx: bool,

    /// The address to listen on [default: loopback on one host, or the RDMA device's if only that is
    /// allowed; ucx-py's choice for a server; for a node, the one from which it reaches the server]
    #[arg(short, long, value_name = "IP", value_parser = reachable, help_heading = HOSTS)]
    pub listen_address: Option<IpAddr>,

    /// Start no workers: wait for the nodes, lead the run and print the report
    #[arg(long, group = "role", requires = "num_workers", help_heading = HOSTS)]
    pub server: bool,

    /// The server's port [default: any free one]
    #[arg(short, long, requires = "server", conflicts_with = "server_address", help_heading = HOSTS)]
    pub port: Option<u16>,

    /// Be a node: run this host's workers for the server at this address
    #[arg(long, value_name = "HOST:PORT", group = "role", requires = "node_idx", help_heading = HOSTS)]
    pub server_address: Option<ucx_comm::Address>,

    /// The number of workers on all nodes together
    #[arg(long, value_name = "N", requires = "role", value_parser = within(1, MAX_WORKERS), help_heading = HOSTS)]
    pub num_workers: Option<usize>,

    /// This node's number, different on each. Workers are numbered in the order of their nodes
    #[arg(long, value_name = "N", requires = "server_address", conflicts_with = "server", help_heading = HOSTS)]
    pub node_idx: Option<usize>,
}

const HOSTS: &str = "Several hosts";

/// What every worker must agree on. A node may leave these to its server.
#[derive(Clone, Copy, Debug, clap::Args, Serialize, Deserialize)]
pub struct JobFlags {
    /// Rows in each of a worker's two tables [default: 4]
    #[arg(short, long, value_name = "ROWS", value_parser = within(1, MAX_ROWS))]
    chunk_size: Option<usize>,

    /// The fraction of the rows that match [default: 0.3]
    #[arg(long, value_name = "FRACTION", value_parser = fraction)]
    frac_match: Option<f64>,

    /// Measured iterations [default: 1]
    #[arg(long, value_name = "N", value_parser = within(1, u32::MAX as usize))]
    iter: Option<usize>,

    /// Iterations before those [default: 5]
    #[arg(long, value_name = "N", value_parser = within(0, u32::MAX as usize))]
    warmup_iter: Option<usize>,

    /// What carries the rows [default: ucx]
    #[arg(long)]
    backend: Option<Backend>,
}

impl JobFlags {
    pub fn resolve(self) -> Job {
        self.or(Job {
            chunk_size: 4,
            frac_match: 0.3,
            iter: 1,
            warmup_iter: 5,
            backend: Backend::Ucx,
        })
    }

    /// Checks that a node's flags do not contradict the server's.
    pub fn agree_with(self, server: Job) -> Result<()> {
        let own = self.or(server);
        ensure!(
            own == server,
            "it asks for `{own}`, but the server runs `{server}`; leave these flags to the server"
        );
        Ok(())
    }

    fn or(self, defaults: Job) -> Job {
        Job {
            chunk_size: self.chunk_size.unwrap_or(defaults.chunk_size),
            frac_match: self.frac_match.unwrap_or(defaults.frac_match),
            iter: self.iter.unwrap_or(defaults.iter),
            warmup_iter: self.warmup_iter.unwrap_or(defaults.warmup_iter),
            backend: self.backend.unwrap_or(defaults.backend),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    Host,
    Cuda,
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "host",
            Self::Cuda => "cuda",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// This library
    Ucx,
    /// tokio's TcpStream, as a baseline
    Tcp,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ucx => "ucx",
            Self::Tcp => "tcp",
        })
    }
}

fn within(min: usize, max: usize) -> RangedU64ValueParser<usize> {
    (min as u64..=max as u64).into()
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|x| (0.0..=1.0).contains(x)).ok_or("give a number from 0 to 1")
}

fn reachable(text: &str) -> Result<IpAddr, &'static str> {
    let address = text.parse().ok().filter(|address: &IpAddr| !address.is_unspecified());
    address.ok_or("give one of this host's IP addresses, which the others will connect to")
}
