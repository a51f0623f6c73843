//! Timely dataflow across processes, over a ucx-comm group. Timely itself is unchanged.
//!
//! `cargo run -p example-timely` runs a bulk exchange and 5,000 small rounds, each over the group and
//! over TCP, and checks that every worker received the same on both. It starts its own ranks, unless a
//! launcher such as `ucx-comm-run` or `mpirun` has. Build it with `--release` to time it: a debug
//! build does less work.
//!
//! The `ucx` module is the part to copy, with the first lines of `dataflow::run`.

mod dataflow;
mod ranks;
mod tcp;
mod ucx;

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use futures::executor::block_on;
use ucx_comm::{Context, Group, GroupBuilder, Message};

use crate::dataflow::{Digest, Job};
use crate::ranks::Ranks;

/// Runs timely dataflow over a ucx-comm group and over TCP, and compares the two.
#[derive(Parser)]
struct Args {
    /// How many processes to run, if no launcher has started them
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u8).range(2..))]
    ranks: u8,
    /// Workers in each process
    #[arg(long, value_name = "N", default_value = "1")]
    threads: NonZeroUsize,
    /// How long a thread that reads may poll before it sleeps [default: the library's]
    #[arg(long, value_name = "MICROSECONDS")]
    spin: Option<u32>,
    /// Run only this work, and print its times as JSON
    #[arg(long, value_name = "WORK")]
    bench: Option<Work>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Work {
    Bulk,
    Rounds,
}

impl Work {
    fn job(self) -> Job {
        match (self, cfg!(debug_assertions)) {
            (Self::Bulk, false) => Job { rounds: 32, records: 1_000_000 },
            (Self::Bulk, true) => Job { rounds: 4, records: 250_000 },
            (Self::Rounds, false) => Job { rounds: 5000, records: 10 },
            (Self::Rounds, true) => Job { rounds: 500, records: 10 },
        }
    }
}

fn main() -> Result<()> {
    let (args, mut ranks) = (Args::parse(), Ranks::default());
    let group = match GroupBuilder::from_env()? {
        alone if alone.size() == 1 => ranks.start(args.ranks.into())?,
        launched => launched,
    };
    // Made outside a runtime, a context has a thread of its own, so this one is free to block.
    let mut context = Context::builder().strict_channels(true);
    if let Some(spin) = args.spin {
        context = context.spin(Duration::from_micros(spin.into()));
    }
    let group = block_on(group.join(&context.build()?))?;
    for work in args.bench.map_or(vec![Work::Bulk, Work::Rounds], |work| vec![work]) {
        block_on(compare(&group, work, &args))?;
    }
    block_on(group.close())?;
    ranks.wait()
}

async fn compare(group: &Group, work: Work, args: &Args) -> Result<()> {
    let (job, rank, threads) = (work.job(), group.rank(), args.threads.get());
    let ours = dataflow::run(job, ucx::connect(group).await?, rank, threads)?;
    let (ours, ours_seconds) = combine(group, &ours).await?;
    let baseline = dataflow::run(job, tcp::connect(group).await?, rank, threads)?;
    let (baseline, baseline_seconds) = combine(group, &baseline).await?;

    ensure!(ours == baseline, "the workers received {ours:?}, but over TCP {baseline:?}");
    let records: u64 = ours.iter().map(|digest| digest.records).sum();
    let sent = (group.size() * threads) as u64 * job.rounds * job.records;
    ensure!(records == sent, "{records} records arrived, of {sent}");

    if rank == 0 && args.bench.is_some() {
        let bytes = records * size_of::<u64>() as u64;
        println!(
            r#"{{"ours_seconds":{ours_seconds},"baseline_seconds":{baseline_seconds},"bytes":{bytes}}}"#
        );
    } else if rank == 0 {
        let (path, rounds) = (group.peer(1).await?.transports().host(), job.rounds);
        println!(
            "{work:?}: the same {records} records in {rounds} rounds, in {ours_seconds:.3} s over \
             ucx-comm ({path}) and {baseline_seconds:.3} s over timely's TCP"
        );
    }
    Ok(())
}

/// Every worker's digest, and the slowest one's seconds.
async fn combine(group: &Group, own: &[(Digest, f64)]) -> Result<(Vec<Digest>, f64)> {
    let mut all = Vec::<(Digest, f64)>::new();
    for message in group.all_gather(Message::new(&own)?).await? {
        all.extend(message.header::<Vec<(Digest, f64)>>()?);
    }
    let slowest = all.iter().map(|&(_, seconds)| seconds).fold(0.0, f64::max);
    Ok((all.into_iter().map(|(digest, _)| digest).collect(), slowest))
}
