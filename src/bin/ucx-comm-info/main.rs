//! `ucx-comm-info`: what this machine offers, which paths data takes, and what to do about them.

mod comparison;
mod diagnosis;
mod findings;
mod probe;
mod two_hosts;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use serde::Serialize;
use ucx_comm::tools::{self, Text};

use findings::Findings;

/// Shows the UCX, settings and GPUs in use, tests a transfer between two processes on this host,
/// and suggests a remedy for each problem.
#[derive(Debug, Parser)]
#[command(name = "ucx-comm-info", version)]
struct Args {
    /// Print one JSON object instead of the report
    #[arg(long)]
    json: bool,
    /// Download UCX with pip, unless a usable one is installed
    #[arg(long)]
    fetch_ucx: bool,
    /// Wait for one test from another host. It takes port 13338, or the one given, and the next
    #[arg(long, value_name = "ADDRESS[:PORT]", num_args = 0..=1, default_missing_value = "0.0.0.0")]
    listen: Option<String>,
    /// Test the way to a host that runs --listen, and compare the two sides' settings
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with = "listen")]
    connect: Option<String>,
}

fn main() -> ExitCode {
    tools::run(async || report(Args::parse()).await, probe::run)
}

async fn report(args: Args) -> Result<()> {
    if args.fetch_ucx {
        tools::fetch_ucx()?;
    }
    let comparison = match (&args.listen, &args.connect) {
        (Some(address), _) => two_hosts::listen(address).await?,
        (_, Some(host)) => two_hosts::connect(host).await?,
        _ => {
            let findings = Findings::gather().await;
            args.print(&findings, findings.text())?;
            ensure!(findings.works(), "transfers do not work here; see the problems in the report");
            return Ok(());
        }
    };
    args.print(&comparison, comparison.text())?;
    ensure!(comparison.works(), "transfers between the two hosts do not work; see the report");
    Ok(())
}

impl Args {
    fn print(&self, json: &impl Serialize, text: Text) -> Result<()> {
        if self.json { tools::print_json(json) } else { tools::print(text) }
    }
}
