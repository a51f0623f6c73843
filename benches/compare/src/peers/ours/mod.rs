//! `ucx-comm`, with default settings, through its public API.

mod device;
pub mod group;
mod host;
mod latency;
pub mod mesh;
mod one_sided;
mod piles;
pub mod store;

use std::fs::File;
use std::net::SocketAddr;

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};
use ucx_comm::{Context, Endpoint, Error, Frame, Listener, Message, RecvBuffer, SendBuffer, Tag};

use super::paced::Pipe;
use crate::cuda::Gpu;
use crate::job::{Memory, Work};
use crate::member::Member;

const TAG: Tag = Tag(1);

pub async fn serve(mut member: Member) -> Result<()> {
    let gpu = member.role.gpu.then(Gpu::open).transpose()?;
    let context = Context::new()?;
    if gpu.is_some() {
        context.device_pool()?;
    }
    let (door, connections) = if member.role.leads {
        let listener = context.listen("127.0.0.1:0").await?;
        member.swap_addresses(listener.local_addr().to_string()).await?;
        (Door::Listener(listener), member.role.followers)
    } else {
        (Door::Address(String::from_utf8(member.swap_addresses([]).await?)?.parse()?), 1)
    };
    let endpoints = door.open(&context, connections).await?;
    let mut side = Side { member, context, door, endpoint: endpoints[0].clone(), endpoints };

    let (mut idle, mut cache) = (Vec::new(), None);
    while let Some(work) = side.member.next_work().await? {
        if work.pattern.is_one_sided() {
            let cache = match &cache {
                Some(cache) => cache,
                None => cache.insert(one_sided::Registered::new(&side, gpu.as_ref())?),
            };
            cache.run(&mut side, &work).await?;
            continue;
        }
        idle.extend(side.door.open(&side.context, work.idle_connections).await?);
        let files = (0..work.idle_files).map(|_| File::open("/dev/null"));
        let _files: Vec<_> = files.collect::<Result<_, _>>().context("raise `ulimit -Hn`")?;
        let lent = side.endpoint.stats().lent_bytes;
        match &gpu {
            Some(gpu) => device::run(&mut side, &work, gpu).await?,
            None => host::run(&mut side, &work).await?,
        }
        let transports = side.endpoint.transports();
        let transport = if gpu.is_some() { transports.device() } else { Some(transports.host()) };
        // What the library lends of any other memory it has copied first, so a rate still applies.
        let shareable = matches!(work.memory, Memory::Shared | Memory::SharedDevice);
        let path = match shareable && side.endpoint.stats().lent_bytes > lent {
            true => Some("lent".into()),
            false => transport.map(|transport| transport.to_string()),
        };
        side.member.outcome.path = side.member.outcome.path.take().or(path);
    }
    Ok(())
}

/// How this side gets a connection.
enum Door {
    Listener(Listener),
    Address(SocketAddr),
}

impl Door {
    async fn open(&self, context: &Context, count: usize) -> Result<Vec<Endpoint>> {
        let mut endpoints = Vec::new();
        for _ in 0..count {
            endpoints.push(match self {
                Self::Listener(listener) => listener.accept().await?,
                Self::Address(address) => context.connect(*address).await?,
            });
        }
        Ok(endpoints)
    }
}

/// A connected member, with the loops that are the same for host and device memory.
struct Side {
    member: Member,
    context: Context,
    door: Door,
    /// The first of `endpoints`, which is the only one for most work.
    endpoint: Endpoint,
    endpoints: Vec<Endpoint>,
}

impl Side {
    /// Gives back the buffer that was received into.
    async fn echo<S: SendBuffer, R: RecvBuffer>(&mut self, mut from: S, mut into: R) -> Result<R> {
        while self.member.again().await? {
            for sending in self.legs() {
                if sending {
                    from = self.endpoint.send(TAG, from).await.map_err(Error::from)?;
                } else {
                    (into, _) = self.endpoint.recv_into(TAG, into).await.map_err(Error::from)?;
                }
            }
        }
        Ok(into)
    }

    /// Builds and decodes every message anew. Gives the last frames received.
    async fn echo_messages(&mut self, work: &Work, frames: Vec<Frame>) -> Result<Vec<Frame>> {
        #[derive(Serialize, Deserialize)]
        struct Header<'a> {
            op: &'a str,
            sequence: u64,
        }

        let (mut sequence, mut last) = (0, None);
        while self.member.again().await? {
            sequence += 1;
            for sending in self.legs() {
                if sending {
                    let message = Message::new(&Header { op: "put", sequence })?;
                    self.endpoint.send_message(message.with_frames(frames.iter().cloned())).await?;
                } else {
                    drop(last.take());
                    let message = last.insert(self.endpoint.recv_message().await?);
                    ensure!(message.header::<Header>()?.sequence == sequence, "a message was lost");
                }
            }
        }
        let received = last.map(Message::into_frames).unwrap_or_default();
        let sizes = work.pieces().into_iter().map(|piece| piece.source.len());
        ensure!(received.iter().map(Frame::len).eq(sizes), "the frames have the wrong sizes");
        Ok(received)
    }

    /// Whether this side sends, in each half of a round trip.
    fn legs(&self) -> [bool; 2] {
        [self.member.role.leads, !self.member.role.leads]
    }
}

impl Pipe for &Endpoint {
    async fn give(&mut self, from: Vec<u8>) -> Result<Vec<u8>> {
        Ok(self.send(TAG, from).await?)
    }

    async fn take(&mut self, into: Vec<u8>) -> Result<Vec<u8>> {
        Ok(self.recv_into(TAG, into).await?.0)
    }
}
