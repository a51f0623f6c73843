//! The task of one shuffle, which sends what has been inserted and grants the other ranks room.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt};
use tokio::sync::mpsc::UnboundedReceiver;

use super::exchange::{Exchange, Item};
use crate::group::link::Link;
use crate::group::mesh::Mesh;
use crate::group::wire::{Control, Destination};
use crate::progress::shutdown;
use crate::{Error, Message, Result, error};

/// How many sends to one rank overlap.
const UNDER_WAY: usize = 4;
/// A request is for one message, or at most this part of the smallest room, so that senders share it.
const REQUESTS_PER_ROOM: u32 = 16;
const MESSAGES_PER_LOOK: usize = 1024;

/// Keeps a shuffle among those to which the mesh delivers.
pub(super) struct Driver {
    mesh: Arc<Mesh>,
    exchange: Arc<Exchange>,
    is_done: bool,
}

impl Driver {
    pub(super) fn new(mesh: Arc<Mesh>, exchange: Arc<Exchange>) -> Self {
        mesh.add_shuffle(exchange.clone());
        Self { mesh, exchange, is_done: false }
    }

    /// `room` is that of the rank with the smallest budget.
    pub(super) async fn run(mut self, queues: Vec<(usize, UnboundedReceiver<Item>)>, room: u32) {
        let (mesh, exchange) = (&*self.mesh, &*self.exchange);
        let sends = FuturesUnordered::new();
        for (rank, queue) in queues {
            sends.push(send_all(mesh, exchange, rank, queue, room / REQUESTS_PER_ROOM));
        }
        let send = async { sends.try_collect().await.map(|()| exchange.note_sent()) };
        let grant = async {
            while let Some(rank) = exchange.next_grant().await {
                mesh.linked(rank).await?.tell(&Control::Grant { shuffle: exchange.id() });
            }
            Ok(())
        };
        tokio::select! {
            biased;
            _ = exchange.failed() => {}
            outcome = futures::future::try_join(send, grant) => match (outcome, mesh.error()) {
                (Ok(_), _) => {}
                (Err(_), Some(error)) => exchange.fail(error),
                (Err(error), None) => abort(mesh, exchange, &error.to_string(), Some(error)),
            },
            error = mesh.failed() => exchange.fail(error),
        }
        self.is_done = true;
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.mesh.remove_shuffle(self.exchange.id());
        if !self.is_done {
            self.exchange.fail(shutdown());
        }
    }
}

async fn send_all(
    mesh: &Mesh,
    exchange: &Exchange,
    rank: usize,
    queue: UnboundedReceiver<Item>,
    batch: u32,
) -> Result<()> {
    let link = mesh.linked(rank).await?;
    match send_when_granted(link, exchange, queue, batch).await {
        Err(error) if link.hear_out(&error).await => {
            mesh.lose(rank, error);
            Err(mesh.failed().await)
        }
        sent => sent,
    }
}

async fn send_when_granted(
    link: &Link,
    exchange: &Exchange,
    mut queue: UnboundedReceiver<Item>,
    batch: u32,
) -> Result<()> {
    let (mut waiting, mut fresh, mut is_open) = (VecDeque::new(), Vec::new(), true);
    // How many of the waiting messages have room, and how many each request after those is for.
    let (mut granted, mut requests) = (0, VecDeque::new());
    let mut sends = FuturesUnordered::new();
    while is_open || !waiting.is_empty() || !sends.is_empty() {
        tokio::select! {
            biased;
            Some(sent) = sends.next() => sent?,
            () = exchange.granted(link.rank()), if !requests.is_empty() => {
                granted += requests.pop_front().unwrap_or(0);
            }
            count = queue.recv_many(&mut fresh, MESSAGES_PER_LOOK), if is_open => {
                is_open = count > 0;
                for (count, units) in batches(&fresh, batch) {
                    link.tell(&Control::Request { shuffle: exchange.id(), units });
                    requests.push_back(count);
                }
                waiting.extend(fresh.drain(..));
            }
        }
        let count = granted.min(UNDER_WAY - sends.len());
        granted -= count;
        waiting.drain(..count).for_each(|item| sends.push(send(link, exchange, item)));
    }
    // The queue also ends with a writer that is dropped, but that has failed the shuffle first.
    if exchange.has_failed() {
        return Err(exchange.failed().await);
    }
    let end = Destination { shuffle: exchange.id(), partition: None };
    link.shuffles().send_message(end.wrap(Message::from_raw_header(""))).await
}

/// Cuts `items` into runs of one, or of at most `most` units. Gives each one's length and units.
fn batches(items: &[Item], most: u32) -> Vec<(usize, u32)> {
    let mut batches: Vec<(usize, u32)> = Vec::new();
    for item in items {
        match batches.last_mut() {
            Some((count, units)) if units.saturating_add(item.units) <= most => {
                (*count, *units) = (*count + 1, *units + item.units);
            }
            _ => batches.push((1, item.units)),
        }
    }
    batches
}

async fn send(link: &Link, exchange: &Exchange, item: Item) -> Result<()> {
    let destination = Destination { shuffle: exchange.id(), partition: Some(item.partition) };
    link.shuffles().send_message(destination.wrap(item.message)).await?;
    exchange.release(item.units, true);
    Ok(())
}

/// Fails the shuffle on every rank. This one gets `error`, if there is one.
pub(super) fn abort(mesh: &Mesh, exchange: &Exchange, reason: &str, error: Option<Error>) {
    if !exchange.has_failed() {
        mesh.tell_all(&Control::Abort { shuffle: exchange.id(), reason: reason.to_owned() });
        exchange.fail(error.unwrap_or_else(|| cut_short(mesh.roster().rank(), reason)));
    }
}

/// Waits until the shuffle will send no more.
pub(in crate::group) async fn flush(mesh: &Mesh, exchange: &Exchange) {
    if !exchange.is_finishing() {
        abort(mesh, exchange, "it closed the group before its writer's `finish`", None);
    }
    let _ = exchange.sent().await;
}

pub(in crate::group) fn cut_short(rank: usize, reason: &str) -> Error {
    error!(Reset, "rank {rank} cut the shuffle short: {reason}")
}
