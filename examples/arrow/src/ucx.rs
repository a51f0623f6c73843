//! The exchange over ucx-comm. A fetch is a channel, which carries a schema and then batches.

use std::net::SocketAddr;

use anyhow::{Context as _, Result};
use arrow_schema::{Schema, SchemaRef};
use futures::{StreamExt, TryStreamExt};
use ucx_comm::{Channel, Context, Endpoint, Frame, HostPool, Listener, Message, Transport};

use crate::codec;
use crate::worker::{Batches, Exchange, Partitions};

/// The size from which ucx-comm lends a buffer of the shared pool.
const SMALLEST_LOAN: usize = 64 << 10;

pub struct Ucx {
    context: Context,
}

impl Exchange for Ucx {
    type Peer = Endpoint;

    async fn serve(partitions: Partitions) -> Result<(Self, SocketAddr)> {
        let context = Context::builder().strict_channels(true).build()?;
        let listener = context.listen("127.0.0.1:0").await?;
        let address = listener.local_addr();
        tokio::spawn(accept_peers(context.clone(), listener, partitions));
        Ok((Self { context }, address))
    }

    async fn connect(&self, address: SocketAddr) -> Result<Endpoint> {
        Ok(self.context.connect(address).await?)
    }

    async fn fetch(peer: Endpoint, partition: usize) -> Result<Batches> {
        let mut channel = peer.open_channel_when_ready(&partition).await?;
        let first = channel.recv_message().await?.context("the peer sent no schema")?;
        let schema = SchemaRef::new(first.header::<Schema>()?);
        Ok(channel
            .err_into()
            .map(move |message: Result<_>| codec::decode(message?, schema.clone()))
            .boxed())
    }
}

async fn accept_peers(context: Context, listener: Listener, partitions: Partitions) {
    while let Ok(peer) = listener.accept().await {
        let same_host = peer.transports().host() == Transport::SharedMemory;
        let pool = same_host.then(|| context.shared_pool().clone());
        tokio::spawn(answer_fetches(peer, partitions.clone(), pool));
    }
}

/// Answers one peer until it goes away. A fetch that fails tells the peer why.
async fn answer_fetches(peer: Endpoint, partitions: Partitions, pool: Option<HostPool>) {
    while let Ok(channel) = peer.accept_channel().await {
        match send_partition(&channel, &partitions, pool.as_ref()).await {
            Ok(()) => channel.finish(),
            Err(error) => channel.reset(&error.to_string()),
        }
    }
}

async fn send_partition(
    channel: &Channel,
    partitions: &Partitions,
    pool: Option<&HostPool>,
) -> Result<()> {
    let batches = partitions.get(&channel.header()?).context("no such partition")?;
    channel.send_message(Message::new(&*batches[0].schema())?).await?;
    for batch in batches {
        let mut message = codec::encode(batch)?;
        if let Some(pool) = pool {
            message = lendable(&message, pool)?;
        }
        channel.send_message(message).await?;
    }
    Ok(())
}

/// Copies a message's large frames into the shared pool, where the peer will read them in place.
///
/// That copy costs less than the kernel's between processes. An engine that allocates its
/// columns from the shared pool needs none.
fn lendable(message: &Message, pool: &HostPool) -> Result<Message> {
    let mut lendable = Message::from_raw_header(message.raw_header().clone());
    for frame in message.frames() {
        match frame {
            Frame::Host(bytes) if bytes.len() >= SMALLEST_LOAN => {
                let mut buffer = pool.alloc(bytes.len())?;
                buffer.copy_from_slice(bytes);
                lendable.push_frame(buffer);
            }
            _ => lendable.push_frame(frame.clone()),
        }
    }
    Ok(lendable)
}
