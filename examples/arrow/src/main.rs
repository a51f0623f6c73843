//! A shuffle of Arrow record batches between four processes, over ucx-comm.
//!
//! `cargo run -p example-arrow` shuffles once and compares every value. With `--release` and
//! `-- --bench`, it times the shuffle against the same one over Arrow Flight.
//!
//! The `ucx` module is the part to copy.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use ucx_comm::Frame;
use ucx_comm_arrow::Encoder;

use crate::cluster::Cluster;

mod cluster;
mod flight;
mod table;
mod ucx;
mod worker;

const WORKERS: usize = 4;

#[tokio::main]
async fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => demonstrate().await,
        ["--bench"] => bench().await,
        ["--worker", "ucx", rank, batches] => {
            worker::run::<ucx::Ucx>(rank.parse()?, batches.parse()?).await
        }
        ["--worker", "flight", rank, batches] => {
            worker::run::<flight::Flight>(rank.parse()?, batches.parse()?).await
        }
        _ => bail!("unexpected arguments {args:?}: pass none, or --bench"),
    }
}

async fn demonstrate() -> Result<()> {
    let mut cluster = Cluster::start("ucx", 2).await?;
    let rows = cluster.shuffle("check").await?;
    println!("{WORKERS} processes exchanged {rows} rows, and every value matched");
    cluster.stop().await
}

/// Prints the median time of a whole shuffle as JSON. Both sides validate every batch on arrival.
async fn bench() -> Result<()> {
    const BATCHES: usize = 12;
    const DURATION: Duration = Duration::from_secs(4);

    let mut ours = Cluster::start("ucx", BATCHES).await?;
    let mut baseline = Cluster::start("flight", BATCHES).await?;
    let rows = ours.shuffle("check").await?;
    baseline.shuffle("check").await?;

    // They take turns, so that a change in the machine's load falls on both.
    let (mut our_times, mut baseline_times) = (Vec::new(), Vec::new());
    let start = Instant::now();
    while start.elapsed() < DURATION {
        our_times.push(time_shuffle(&mut ours, rows).await?);
        baseline_times.push(time_shuffle(&mut baseline, rows).await?);
    }
    ours.stop().await?;
    baseline.stop().await?;

    println!(
        r#"{{"ours_seconds":{},"baseline_seconds":{},"bytes":{}}}"#,
        median(our_times).as_secs_f64(),
        median(baseline_times).as_secs_f64(),
        shuffled_bytes(BATCHES)?,
    );
    Ok(())
}

async fn time_shuffle(cluster: &mut Cluster, expected_rows: usize) -> Result<Duration> {
    let start = Instant::now();
    let rows = cluster.shuffle("count").await?;
    ensure!(rows == expected_rows, "{rows} rows arrived instead of {expected_rows}");
    Ok(start.elapsed())
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// The size of all the Arrow buffers that one shuffle moves.
fn shuffled_bytes(batches: usize) -> Result<usize> {
    let mut bytes = 0;
    for from in 0..WORKERS {
        for to in (0..WORKERS).filter(|&to| to != from) {
            let mut encoder = Encoder::new();
            for batch in table::partition(from, to, batches) {
                bytes += encoder.encode(&batch)?.frames().iter().map(Frame::len).sum::<usize>();
            }
        }
    }
    Ok(bytes)
}
