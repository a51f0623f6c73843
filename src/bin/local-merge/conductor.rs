//! Leads the workers through a run, and checks every iteration's result.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::Result;
use ucx_comm::tools::progress_bar;

use crate::node::NodeSummary;
use crate::orders::{Crew, Footprint, Job, Order, Round};
use crate::workload::{Digest, Workload};

/// All that a run found.
#[derive(Debug)]
pub struct Outcome {
    pub job: Job,
    pub nodes: Vec<NodeSummary>,
    pub transports: BTreeSet<String>,
    /// For each measured iteration, each worker's account.
    pub iterations: Vec<Vec<Round>>,
    pub footprints: Vec<Footprint>,
    pub expected: Digest,
    /// The first wrong result of any iteration, warm-up included, or else the right one.
    pub joined: Digest,
}

pub async fn conduct(crew: &mut impl Crew, job: Job, nodes: Vec<NodeSummary>) -> Result<Outcome> {
    let addresses: Vec<SocketAddr> = crew.ask(&Order::Listen).await?;
    let workload = Workload::new(addresses.len(), job.chunk_size, job.frac_match);
    let transports = crew.ask::<Vec<String>>(&Order::Connect(addresses[0])).await?;

    let (mut iterations, mut digests) = (Vec::new(), Vec::<Digest>::new());
    let total = job.warmup_iter + job.iter;
    let progress = progress_bar(total as u64);
    for round in 0..total {
        let accounts: Vec<Round> = crew.ask(&Order::Run { round }).await?;
        digests.push(accounts.iter().map(|account| account.digest).sum());
        if round >= job.warmup_iter {
            iterations.push(accounts);
        }
        progress.inc(1);
    }
    let footprints = crew.ask(&Order::Close).await?;

    let expected = workload.expected();
    Ok(Outcome {
        job,
        nodes,
        transports: transports.into_iter().flatten().collect(),
        iterations,
        footprints,
        expected,
        joined: *digests.iter().find(|digest| **digest != expected).unwrap_or(&digests[0]),
    })
}
