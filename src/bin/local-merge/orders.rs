//! What the conductor and the workers say to each other. No rows travel this way.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use ucx_comm::tools::page::{Phase, Span};

use crate::args::{Backend, Memory};
use crate::workload::Digest;

/// Workers that take orders together.
pub trait Crew {
    /// Gives every worker the order, and returns their answers by rank.
    async fn ask<A: DeserializeOwned>(&mut self, order: &Order) -> Result<Vec<A>>;
}

/// The orders of a run, in sequence. Every worker answers one before any is given the next.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Make the tables and listen. The answer is a [`SocketAddr`].
    Listen,
    /// Form a group at the first worker's address. The answer lists the transports taken.
    Connect(SocketAddr),
    /// Partition, exchange and join once. The answer is a [`Round`].
    Run { round: usize },
    /// Disconnect. The answer is a [`Footprint`].
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub chunk_size: usize,
    pub frac_match: f64,
    pub iter: usize,
    pub warmup_iter: usize,
    pub backend: Backend,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { chunk_size, frac_match, iter, warmup_iter, backend } = self;
        write!(f, "--chunk-size {chunk_size} --frac-match {frac_match} --iter {iter} ")?;
        write!(f, "--warmup-iter {warmup_iter} --backend {backend}")
    }
}

/// The first thing that a worker hears.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub job: Job,
    pub rank: usize,
    pub workers: usize,
    pub address: IpAddr,
    pub options: WorkerOptions,
}

/// What each node chooses for its own workers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WorkerOptions {
    pub object_type: Memory,
    pub initial_pool_size: Option<usize>,
    pub loans: bool,
    pub cuda_profile: bool,
}

/// One worker's account of one iteration. Times are seconds from its start.
#[derive(Debug, Serialize, Deserialize)]
pub struct Round {
    pub spans: Vec<Span>,
    pub bytes_sent: usize,
    pub arrivals: Vec<Arrival>,
    pub digest: Digest,
}

impl Round {
    pub fn seconds(&self) -> f64 {
        self.spans.last().map_or(0.0, |span| span.end)
    }

    pub fn seconds_in(&self, phase: Phase) -> f64 {
        let spans = self.spans.iter().filter(|span| span.phase == phase);
        spans.map(|span| span.end - span.start).sum()
    }
}

/// A part that came from another worker.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Arrival {
    pub from: usize,
    pub bytes: usize,
    /// From the start of the exchange.
    pub seconds: f64,
}

/// What a worker used over the whole run, in bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Footprint {
    /// Its peak resident set, if the kernel says.
    pub host_memory: Option<usize>,
    pub device_memory: usize,
    /// Host rows that peers read in place.
    pub lent: u64,
}
