//! `local-send-recv`: times round trips between two processes, as ucx-py's benchmark does.

mod args;
mod client;
#[cfg(feature = "cuda")]
mod device;
mod job;
mod launcher;
mod memory;
mod peer;
mod report;
mod server;
mod summary;
mod workload;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    ucx_comm::tools::run(async || launcher::run(args::Args::parse()).await, job::run)
}
