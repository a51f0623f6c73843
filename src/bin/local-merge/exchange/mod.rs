//! The all-to-all exchange of parts: by the group's shuffle, or for the baseline over TCP.

#[cfg(feature = "cuda")]
mod staging;
mod tcp;

use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use futures::future::try_join_all;
use futures::{TryStreamExt, stream};
use ucx_comm::{Endpoint, Group, Message};

use crate::args::{Backend, Memory};
use crate::engine::Part;
use crate::orders::{Arrival, Setup};
use tcp::Sockets;

/// Starts every error of an exchange or a barrier.
pub const LOST_PEER: &str = "cannot exchange rows with the other workers";

/// The parts are slices of one buffer that exists already, and the join needs all that arrive at once.
const NO_BUDGET: usize = usize::MAX;

pub enum Exchange {
    Shuffle(Group),
    Tcp(Sockets),
}

pub struct Exchanged {
    /// What every worker had for this one, its own part included.
    pub parts: Vec<Part>,
    pub arrivals: Vec<Arrival>,
    pub bytes_sent: usize,
}

/// A part, with the worker that it came from and when.
type Received = (usize, Part, Instant);

impl Exchange {
    /// Makes every link, so that no iteration is timed with that.
    pub async fn connect(setup: &Setup, group: &Group) -> Result<Self> {
        if setup.job.backend == Backend::Tcp {
            return Sockets::connect(group, setup.address).await.map(Self::Tcp);
        }
        let others = (0..group.size()).filter(|&rank| rank != group.rank());
        try_join_all(others.map(|rank| group.peer(rank))).await?;
        Ok(Self::Shuffle(group.clone()))
    }

    /// Sends `parts[n]` to worker `n` and receives a part from each, all at once.
    pub async fn run(&mut self, rank: usize, parts: Vec<Part>) -> Result<Exchanged> {
        let start = Instant::now();
        let bytes: usize = parts.iter().map(|part| part.rows.len()).sum();
        let bytes_sent = bytes - parts[rank].rows.len();
        let received = match self {
            Self::Shuffle(group) => shuffle(group, parts).await,
            Self::Tcp(sockets) => sockets.swap(parts).await,
        };
        let received = received.context(LOST_PEER)?;
        let arrivals = received.iter().filter(|(from, ..)| *from != rank);
        let arrivals = arrivals.map(|&(from, ref part, arrived)| Arrival {
            from,
            bytes: part.rows.len(),
            seconds: (arrived - start).as_secs_f64(),
        });
        let arrivals = arrivals.collect();
        let parts = received.into_iter().map(|(_, part, _)| part).collect();
        Ok(Exchanged { parts, arrivals, bytes_sent })
    }

    /// The paths that rows in `memory` take to the peers.
    pub fn transports(&self, memory: Memory) -> Vec<String> {
        let name = |(_, endpoint): (usize, Endpoint)| match memory {
            Memory::Host => endpoint.transports().host().to_string(),
            Memory::Cuda => {
                endpoint.transports().device().map_or("none".into(), |path| path.to_string())
            }
        };
        match self {
            Self::Shuffle(group) => group.links().into_iter().map(name).collect(),
            Self::Tcp(sockets) => vec!["tokio TCP".into(); sockets.peers()],
        }
    }
}

/// There is one partition for each worker.
async fn shuffle(group: &Group, parts: Vec<Part>) -> Result<Vec<Received>> {
    let messages = parts.into_iter().enumerate().map(|(worker, part)| {
        anyhow::Ok((worker, Message::new(&(group.rank(), part.left_rows))?.with_frame(part.rows)))
    });
    let arrivals = group.shuffle_stream(group.size(), NO_BUDGET, stream::iter(messages)).await?;
    let parts = arrivals.and_then(async |(_, message)| {
        let (from, left_rows) = message.header()?;
        ensure!(from < group.size(), "received rows from worker {from}, which does not exist");
        let rows = message.into_frames().pop().context("received a message without rows")?;
        Ok((from, Part::received(left_rows, rows)?, Instant::now()))
    });
    parts.try_collect().await
}
