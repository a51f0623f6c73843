//! One of the four processes. It offers a partition to each of the others and fetches its own.
//!
//! It prints its address, and reads everyone's. Then it answers each command with one line.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use arrow_array::RecordBatch;
use futures::stream::{BoxStream, TryStreamExt};
use tokio::io::{self, AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;

use crate::{WORKERS, table};

/// A worker's batches, by the rank that they are for.
pub type Partitions = Arc<HashMap<usize, Vec<RecordBatch>>>;
pub type Batches = BoxStream<'static, Result<RecordBatch>>;

/// A way to move batches between workers.
pub trait Exchange: Sized {
    type Peer: Clone;

    /// Starts to offer `partitions` in the background.
    async fn serve(partitions: Partitions) -> Result<(Self, SocketAddr)>;

    async fn connect(&self, address: SocketAddr) -> Result<Self::Peer>;

    fn fetch(
        peer: Self::Peer,
        partition: usize,
    ) -> impl Future<Output = Result<Batches>> + Send + 'static;
}

pub async fn run<E: Exchange>(rank: usize, batches: usize) -> Result<()> {
    let others = (0..WORKERS).filter(|&other| other != rank);
    let partitions = others.map(|to| (to, table::partition(rank, to, batches))).collect();
    let (exchange, address) = E::serve(Arc::new(partitions)).await?;
    println!("{address}");

    let mut commands = BufReader::new(io::stdin()).lines();
    let addresses = commands.next_line().await?.context("the coordinator sent no addresses")?;
    let mut peers = Vec::new();
    for (from, address) in addresses.split(' ').enumerate().filter(|&(from, _)| from != rank) {
        peers.push((from, exchange.connect(address.parse()?).await?));
    }
    println!("connected");

    while let Some(command) = commands.next_line().await? {
        let mut fetches = JoinSet::new();
        for (from, peer) in peers.iter().cloned() {
            let fetch = E::fetch(peer, rank);
            match command.as_str() {
                "check" => fetches.spawn(async move {
                    check(fetch.await?, table::partition(from, rank, batches)).await
                }),
                "count" => fetches.spawn(async move { count_rows(fetch.await?).await }),
                _ => bail!("unknown command {command:?}"),
            };
        }
        println!("{}", fetches.join_all().await.into_iter().sum::<Result<usize>>()?);
    }
    Ok(())
}

/// Compares every value, and returns the number of rows.
async fn check(batches: Batches, expected: Vec<RecordBatch>) -> Result<usize> {
    let received: Vec<_> = batches.try_collect().await?;
    ensure!(received == expected, "the batches that arrived are not those that were sent");
    Ok(received.iter().map(RecordBatch::num_rows).sum())
}

/// Drops each batch once it has been validated and counted, as a streaming operator would.
async fn count_rows(batches: Batches) -> Result<usize> {
    batches.try_fold(0, async |rows, batch| Ok(rows + batch.num_rows())).await
}
