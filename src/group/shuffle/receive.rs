//! The task that takes one rank's messages for all shuffles.

use std::sync::Arc;

use super::driver::abort;
use crate::group::mesh::Mesh;
use crate::group::set::is_final;
use crate::group::wire::Destination;
use crate::{ChannelReceiver, Error, Message};

/// How the link ends is for the reader of its control channel to report.
pub(in crate::group) async fn receive(mesh: Arc<Mesh>, rank: usize, mut channel: ChannelReceiver) {
    loop {
        match channel.recv_message().await {
            Ok(Some(message)) => deliver(&mesh, rank, message),
            Err(error) if !is_final(&error) => decline(&mesh, &mut channel, error).await,
            Ok(None) | Err(_) => return,
        }
    }
}

fn deliver(mesh: &Mesh, rank: usize, message: Message) {
    let Some((Destination { shuffle, partition }, message)) = Destination::unwrap(message) else {
        return mesh.reject(rank, "a shuffle's message that makes no sense");
    };
    // A shuffle that is unknown has failed here.
    let Some(exchange) = mesh.shuffle(shuffle) else { return };
    match partition {
        Some(partition) if exchange.arrive(rank, partition, message) => {}
        Some(_) => mesh.reject(rank, "a message that its shuffle had not allowed"),
        None => exchange.end(rank),
    }
}

/// A message that finds no memory fails its own shuffle, and makes way for those of the others.
async fn decline(mesh: &Mesh, channel: &mut ChannelReceiver, error: Error) {
    if let Ok(Some(incoming)) = channel.recv_header().await
        && let Some(destination) = Destination::read(incoming.raw_header())
        && let Some(exchange) = mesh.shuffle(destination.shuffle)
    {
        abort(mesh, &exchange, &error.to_string(), Some(error));
    }
}
