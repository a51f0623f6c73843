//! Runs TPC-H on DataFusion over ucx-comm, over gRPC and on one node, and compares the results.

mod cluster;
mod data;
mod engine;
mod in_process;
mod options;
mod queries;
mod report;
mod worker;

use std::process::ExitCode;

use anyhow::{Context as _, Result};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};

use crate::engine::Engine;
use crate::options::{Mode, Options};
use crate::report::{Report, Row};

/// The allocator of DataFusion's own benchmarks.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let options = Options::parse();
    let level = tracing_subscriber::filter::LevelFilter::WARN;
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level).init();
    let outcome = match options.serve {
        Some(mode) => worker::run(&options, mode).map(|()| true),
        None => benchmark(&options),
    };
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

/// Says whether all results were the same.
fn benchmark(options: &Options) -> Result<bool> {
    let report = worker::runtime(options.cores())?.block_on(measure(options))?;
    if options.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else {
        print!("{report}");
    }
    Ok(report.all_match())
}

async fn measure(options: &Options) -> Result<Report> {
    // First, so that a missing UCX is reported before the tables are made.
    let mut engines = Vec::new();
    for mode in options.modes() {
        let engine = Engine::start(options, mode).await;
        engines.push(engine.with_context(|| format!("cannot start {mode}"))?);
    }
    let tables = data::Tables::generate(options)?;
    for engine in &engines {
        engine.register(&tables).await?;
    }

    let queries = options.queries();
    let progress = progress_bar("queries", queries.len());
    let mut report = Report::new(options);
    for query in queries {
        let mut row = Row::new(query);
        let mut expected = None;
        // Round 0 warms up. The modes take turns, so that a drift in the host's speed hits them alike.
        for round in 0..=options.rounds {
            for engine in &mut engines {
                let mode = engine.mode();
                progress.set_message(format!("{query}, {mode}"));
                let run = engine.run(query, round == 0).await;
                let run = run.with_context(|| format!("{query} failed with {mode}"))?;
                // One node goes first.
                let expected = expected.get_or_insert_with(|| run.rows.clone());
                let difference = report::difference(expected, &run.rows);
                if let Some(difference) = &difference {
                    progress.suspend(|| eprintln!("{query} differs with {mode}: {difference}"));
                }
                row.add(mode, &run, difference.is_none(), round > 0 || options.rounds == 0);
            }
        }
        if progress.is_hidden() {
            eprintln!("{query} done");
        }
        progress.inc(1);
        report.push(row);
    }
    progress.finish_and_clear();
    if let Some(engine) = engines.iter().find(|engine| engine.mode() == Mode::Ucx) {
        report.set_lanes(engine.lanes());
    }
    Ok(report)
}

fn progress_bar(prefix: &'static str, len: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {bar:30} {pos}/{len} {elapsed} {msg}");
    ProgressBar::new(len as u64)
        .with_prefix(prefix)
        .with_style(style.expect("the template is valid"))
}
