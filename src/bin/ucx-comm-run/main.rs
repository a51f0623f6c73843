//! Starts the ranks of a group on this host. See `docs/tools.md`.

mod output;
mod rank;
mod signals;

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::builder::RangedU64ValueParser;
use rustix::process::Signal;
use tokio::time::timeout;
use ucx_comm::gpus::{self, WorkerPlan};
use ucx_comm::tools;

use output::Output;
use rank::{End, Rank};
use signals::{Event, Signals};

/// How long a rank has to end by itself, once it has been told to.
const GRACE: Duration = Duration::from_secs(3);

/// Starts copies of a program as the ranks of a group, and stops them all when one fails.
#[derive(Debug, Parser)]
#[command(name = "ucx-comm-run", version)]
struct Args {
    /// How many ranks to start [default with --gpus: one for each GPU]
    #[arg(short = 'n', long, value_name = "N", required_unless_present = "gpus")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(1..=4096))]
    ranks: Option<usize>,

    /// Give the ranks the visible GPUs in turn, each with the CPUs near it
    #[arg(long)]
    gpus: bool,

    /// Download UCX if no usable copy is installed
    #[arg(long)]
    fetch_ucx: bool,

    /// The program, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn main() -> ExitCode {
    launch(&Args::parse_from(arguments())).unwrap_or_else(|error| {
        eprintln!("error: {}", tools::describe(&error));
        ExitCode::FAILURE
    })
}

/// Takes `-np` for `-n`, as `mpirun` does. Clap would read it as `-n p`.
fn arguments() -> Vec<OsString> {
    let mut all = Vec::from_iter(std::env::args_os());
    let is_flag = |word: &&mut OsString| word.as_encoded_bytes().starts_with(b"-") && *word != "--";
    if let Some(flag) = all.iter_mut().skip(1).take_while(is_flag).find(|flag| *flag == "-np") {
        *flag = "-n".into();
    }
    all
}

fn launch(args: &Args) -> Result<ExitCode> {
    let plans = if args.gpus { plans()? } else { Vec::new() };
    if args.fetch_ucx {
        tools::fetch_ucx()?;
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run(args, &plans))
}

fn plans() -> Result<Vec<WorkerPlan>> {
    let visible = gpus::visible()?;
    ensure!(
        !visible.is_empty(),
        "--gpus found no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES, or leave the flag out"
    );
    Ok(gpus::plan(&visible, Ipv4Addr::LOCALHOST.into())?)
}

async fn run(args: &Args, plans: &[WorkerPlan]) -> Result<ExitCode> {
    let size = args.ranks.unwrap_or(plans.len());
    let (mut signals, output) = (Signals::listen()?, Output::new(size)?);
    let folder = tempfile::tempdir()
        .context("cannot make a folder for the ranks to meet in; set TMPDIR to a writable one")?;
    let ranks = (0..size).map(|rank| {
        let mut command = command(args, rank, size, folder.path());
        plans.iter().cycle().nth(rank).into_iter().for_each(|plan| plan.apply(&mut command));
        Rank::start(rank, command, &output)
    });
    let ranks: Vec<_> = ranks.collect::<Result<_>>()?;

    let cause = supervise(&ranks, &mut signals).await?;
    if let Some(cause) = &cause {
        ranks.iter().for_each(|rank| rank.signal(cause.signal()));
        let _ = timeout(GRACE, all_ended(&ranks, &mut signals)).await;
    }
    drop((ranks, folder));

    // Whoever reads our output may have stopped, so a signal must still end this process.
    let last_words = cause.as_ref().map(Cause::describe);
    tokio::select! {
        () = output.finish(last_words) => Ok(cause.map_or(0, |cause| cause.status()).into()),
        signal = signals.interruption() => Ok(End::Killed(signal.as_raw()).status().into()),
    }
}

fn command(args: &Args, rank: usize, size: usize, folder: &Path) -> Command {
    let (mut command, [rank, size]) =
        (Command::new(&args.command[0]), [rank, size].map(|number| number.to_string()));
    command
        .args(&args.command[1..])
        .envs([("RANK", &rank), ("LOCAL_RANK", &rank)])
        .envs([("WORLD_SIZE", &size), ("LOCAL_WORLD_SIZE", &size)])
        .env("UCXCOMM_FOLDER", folder)
        .env_remove("UCXCOMM_ADDRESS");
    command
}

/// Waits until every rank has ended well, or there is a cause to stop them.
async fn supervise(ranks: &[Rank], signals: &mut Signals) -> Result<Option<Cause>> {
    loop {
        let ends: Vec<_> = ranks.iter().map(Rank::end).collect::<Result<_>>()?;
        let ended = ends.iter().enumerate().filter_map(|(rank, end)| Some((rank, (*end)?)));
        // A rank that was killed had no say in it, while one that exits may only have lost that peer.
        let failed = ended.filter(|&(_, end)| end != End::Exited(0));
        if let Some((rank, end)) = failed.min_by_key(|(_, end)| matches!(end, End::Exited(_))) {
            return Ok(Some(Cause::Failed { rank, pid: ranks[rank].pid(), end }));
        }
        if ends.iter().all(Option::is_some) {
            return Ok(None);
        }
        if let Event::Interrupted(signal) = signals.next().await {
            return Ok(Some(Cause::Interrupted(signal)));
        }
    }
}

/// An interruption cuts this short.
async fn all_ended(ranks: &[Rank], signals: &mut Signals) {
    while ranks.iter().any(|rank| matches!(rank.end(), Ok(None))) {
        if let Event::Interrupted(_) = signals.next().await {
            return;
        }
    }
}

/// Why the ranks are stopped.
enum Cause {
    Failed { rank: usize, pid: u32, end: End },
    Interrupted(Signal),
}

impl Cause {
    /// What the ranks are sent.
    fn signal(&self) -> Signal {
        match self {
            Self::Failed { .. } => Signal::TERM,
            Self::Interrupted(signal) => *signal,
        }
    }

    fn status(&self) -> u8 {
        match self {
            Self::Failed { end, .. } => end.status(),
            Self::Interrupted(signal) => End::Killed(signal.as_raw()).status(),
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Failed { rank, pid, end } => format!("error: rank {rank} (pid {pid}) {end}"),
            Self::Interrupted(_) => "interrupted".into(),
        }
    }
}
