//! Measures `ucx-comm` beside its peers. `docs/performance.md` describes the method.
//!
//! This process only coordinates. Every transfer runs in processes that it starts: copies of this
//! program given `--member`, Python, or `mpirun`.

mod cuda;
mod job;
mod link;
mod machine;
mod member;
mod mpi;
mod payload;
mod peers;
mod plan;
mod report;
mod runner;
mod team;
mod usage;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use clap::Parser;

use crate::machine::Machine;
use crate::plan::Row;
use crate::report::Report;
use crate::runner::Runner;

/// Measures ucx-comm beside its peers, and reports as Markdown, JSON and SVG.
#[derive(Parser)]
struct Options {
    /// Run only the rows whose names start with one of these, such as `host-8b,gpu`
    #[arg(long, value_delimiter = ',', value_name = "PREFIX")]
    only: Vec<String>,
    /// List the rows and exit
    #[arg(long)]
    list: bool,
    /// One short round, without the size sweeps
    #[arg(long, conflicts_with_all = ["rounds", "millis"])]
    quick: bool,
    /// How many times each contender has its turn
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long a turn lasts, in milliseconds
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..=60_000))]
    millis: u32,
    /// The cores to pin to, of which most rows use the first two [default: all that are allowed]
    #[arg(long, value_delimiter = ',', value_name = "CORE")]
    cores: Vec<usize>,
    /// The Python that has ucxx
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    /// The folder that holds example-arrow and example-tonic
    #[arg(long, default_value = "target/release", value_name = "FOLDER")]
    examples: PathBuf,
    /// The folder for compare.md, compare.json and compare.svg
    #[arg(long, default_value = "target/compare", value_name = "FOLDER")]
    out: PathBuf,
    #[arg(long, hide = true)]
    member: Option<String>,
    #[arg(long, hide = true)]
    describe: bool,
}

fn main() -> ExitCode {
    match dispatch(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn dispatch(mut options: Options) -> Result<()> {
    if let Some(role) = &options.member {
        return peers::serve(serde_json::from_str(role)?);
    }
    if options.describe {
        println!("{}", serde_json::to_string(&Machine::inspect()?)?);
        return Ok(());
    }
    if options.quick {
        (options.rounds, options.millis) = (1, 50);
    }
    let rows = select(&options)?;
    if options.list {
        rows.iter().for_each(|row| println!("{:28} {}", row.name, row.title));
        return Ok(());
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run(rows, options))
}

fn select(options: &Options) -> Result<Vec<Row>> {
    let mut rows = plan::rows();
    for prefix in &options.only {
        ensure!(
            rows.iter().any(|row| row.name.starts_with(prefix)),
            "no row's name starts with {prefix:?}; --list shows the names"
        );
    }
    rows.retain(|row| {
        let chosen = options.only.iter().any(|prefix| row.name.starts_with(prefix));
        let named = options.only.contains(&row.name);
        named || (chosen || options.only.is_empty()) && !(options.quick && row.is_sweep())
    });
    Ok(rows)
}

async fn run(rows: Vec<Row>, options: Options) -> Result<()> {
    std::fs::create_dir_all(&options.out)
        .with_context(|| format!("cannot create {:?}; choose another --out", options.out))?;
    let machine = Machine::describe(&options.cores)?;
    let turn = Duration::from_millis(options.millis.into());
    let mut report = Report::new(&machine, options.rounds, turn);
    let mut runner = Runner::new(&machine, &options, turn);
    for (index, row) in rows.iter().enumerate() {
        let start = Instant::now();
        let samples = runner.measure(row).await;
        runner.keep_teams_for(&rows[index + 1..]).await;
        eprintln!("{:28} {:5.1} s", row.name, start.elapsed().as_secs_f64());
        report.add(row, samples);
        report.save(&options.out)?;
    }
    println!("{}", report.markdown());
    eprintln!("Saved in {}", options.out.display());
    Ok(())
}
