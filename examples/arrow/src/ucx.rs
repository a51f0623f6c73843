//! The exchange over ucx-comm. A fetch is a channel, which carries the batches of one partition.

use std::net::SocketAddr;

use anyhow::{Context as _, Result};
use futures::{StreamExt, TryStreamExt};
use ucx_comm::{Context, Endpoint, Listener};
use ucx_comm_arrow::{BatchReceiver, BatchSender, Encoder};

use crate::worker::{Batches, Exchange, Partitions};

pub struct Ucx {
    context: Context,
}

impl Exchange for Ucx {
    type Peer = Endpoint;

    async fn serve(partitions: Partitions) -> Result<(Self, SocketAddr)> {
        let context = Context::new()?;
        let listener = context.listen("127.0.0.1:0").await?;
        let address = listener.local_addr();
        tokio::spawn(accept_peers(context.clone(), listener, partitions));
        Ok((Self { context }, address))
    }

    async fn connect(&self, address: SocketAddr) -> Result<Endpoint> {
        Ok(self.context.connect(address).await?)
    }

    async fn fetch(peer: Endpoint, partition: usize) -> Result<Batches> {
        let (_, channel) = peer.open_channel_when_ready(&partition).await?.split();
        Ok(BatchReceiver::new(channel).into_stream().err_into().boxed())
    }
}

async fn accept_peers(context: Context, listener: Listener, partitions: Partitions) {
    while let Ok(peer) = listener.accept().await {
        tokio::spawn(answer_fetches(context.clone(), peer, partitions.clone()));
    }
}

/// Answers one peer until it goes away. A fetch that fails tells the peer why.
async fn answer_fetches(context: Context, peer: Endpoint, partitions: Partitions) {
    while let Ok(channel) = peer.accept_channel().await {
        let request = channel.header();
        let mut sender =
            BatchSender::with_encoder(channel.split().0, Encoder::for_peer(&context, &peer));
        match send_partition(&mut sender, request, &partitions).await {
            Ok(()) => sender.finish(),
            Err(error) => sender.channel().reset(&error.to_string()),
        }
    }
}

async fn send_partition(
    sender: &mut BatchSender,
    request: ucx_comm::Result<usize>,
    partitions: &Partitions,
) -> Result<()> {
    for batch in partitions.get(&request?).context("no such partition")? {
        sender.send(batch).await?;
    }
    Ok(())
}
