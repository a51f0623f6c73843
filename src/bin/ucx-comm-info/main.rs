//! `ucx-comm-info`: what this machine offers, which paths data takes, and what to do about them.

mod diagnosis;
mod findings;
mod probe;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use ucx_comm::tools;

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
}

fn main() -> ExitCode {
    tools::run(async || report(Args::parse()).await, probe::run)
}

async fn report(args: Args) -> Result<()> {
    if args.fetch_ucx {
        tools::fetch_ucx()?;
    }
    let findings = Findings::gather().await;
    if args.json {
        tools::print_json(&findings)?;
    } else {
        tools::print(findings.text())?;
    }
    ensure!(findings.works(), "transfers do not work here; see the problems in the report");
    Ok(())
}
