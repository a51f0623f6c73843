//! A distributed hash join, after ucx-py's `cudf-merge.py`. See `docs/local-merge.md`.
//!
//! A [`worker`] is one process, and a rank of a group. A [`node`] starts and watches one host's workers. The
//! [`conductor`] leads them through the job, directly or, across hosts, through a [`cluster`].

mod args;
mod cluster;
mod conductor;
mod engine;
mod exchange;
mod node;
mod orders;
mod report;
mod worker;
mod workload;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use ucx_comm::tools::{self, page::Destination};

use args::Args;
use cluster::Cluster;
use node::{Node, NodePlan};

fn main() -> ExitCode {
    tools::run(launch, worker::work)
}

async fn launch() -> Result<()> {
    let args = Args::parse();
    let page = args.report.as_deref().map(Destination::new).transpose()?;
    if args.fetch_ucx {
        tools::fetch_ucx()?;
    }
    if let Some(server) = &args.server_address {
        return cluster::join(server, &args).await;
    }

    let job = args.job.resolve();
    let outcome = if args.server {
        Cluster::conduct(&args, job).await?
    } else {
        let plan = NodePlan::new(&args)?;
        let address = args.listen_address.map_or_else(tools::own_address, Ok)?;
        let mut node = Node::start(&plan, job, 0..plan.workers, plan.workers, address).await?;
        let outcome = conductor::conduct(&mut node, job, vec![plan.summary()]).await?;
        node.dismiss().await?;
        outcome
    };
    report::publish(&outcome, args.json, page)
}
