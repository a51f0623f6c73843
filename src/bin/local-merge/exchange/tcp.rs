//! The baseline: parts over a tokio `TcpStream`, to and from pooled buffers.
//!
//! On the wire a part is three little-endian 64-bit words (its left rows, its length in bytes,
//! whether it belongs on the GPU) and then its rows.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use anyhow::{Context as _, Result, bail, ensure};
use bytes::Buf;
use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::try_join;
use ucx_comm::{Context, Frame, Group, MemoryKind, Message};

use super::Received;
#[cfg(feature = "cuda")]
use super::staging::Staging;
use crate::engine::Part;

/// A socket to every other worker.
pub struct Sockets {
    rank: usize,
    /// By the peer's rank.
    links: BTreeMap<usize, TcpLink>,
}

impl Sockets {
    /// Calls the workers of lower rank, and is called by the others.
    pub async fn connect(group: &Group, ip: IpAddr) -> Result<Self> {
        let (rank, listener) = (group.rank(), TcpListener::bind((ip, 0)).await?);
        let addresses = group.all_gather(Message::new(&listener.local_addr()?)?).await?;
        let calls = addresses[..rank].iter().enumerate().map(async |(peer, address)| {
            let stream = TcpStream::connect(address.header::<SocketAddr>()?).await;
            let mut stream = stream.with_context(|| format!("cannot reach worker {peer}"))?;
            stream.write_u64_le(rank as u64).await?;
            anyhow::Ok((peer, TcpLink::new(stream, group.context())?))
        });
        let callers = (rank + 1..group.size()).map(async |_| {
            let (mut stream, _) = listener.accept().await?;
            Ok((stream.read_u64_le().await? as usize, TcpLink::new(stream, group.context())?))
        });
        let (called, callers) = try_join!(try_join_all(calls), try_join_all(callers))?;

        let links: BTreeMap<_, _> = called.into_iter().chain(callers).collect();
        let peers = (0..group.size()).filter(|&peer| peer != rank);
        ensure!(links.keys().copied().eq(peers), "a stranger connected in place of a worker");
        Ok(Self { rank, links })
    }

    pub fn peers(&self) -> usize {
        self.links.len()
    }

    pub(super) async fn swap(&mut self, mut parts: Vec<Part>) -> Result<Vec<Received>> {
        let own = (self.rank, parts.remove(self.rank), Instant::now());
        let swaps = self.links.iter_mut().zip(parts).map(async |((&from, link), part)| {
            let (part, arrived) =
                link.swap(part).await.with_context(|| format!("worker {from}"))?;
            anyhow::Ok((from, part, arrived))
        });
        Ok(try_join_all(swaps).await?.into_iter().chain([own]).collect())
    }
}

struct TcpLink {
    sender: Sender,
    receiver: Receiver,
}

impl TcpLink {
    fn new(stream: TcpStream, context: &Context) -> Result<Self> {
        stream.set_nodelay(true)?;
        let (reader, writer) = stream.into_split();
        let sender = Sender {
            writer,
            #[cfg(feature = "cuda")]
            staging: Staging::default(),
        };
        let receiver = Receiver {
            reader,
            context: context.clone(),
            #[cfg(feature = "cuda")]
            staging: Staging::default(),
        };
        Ok(Self { sender, receiver })
    }

    /// Sends one part while receiving another, and says when that arrived.
    async fn swap(&mut self, part: Part) -> Result<(Part, Instant)> {
        let recv = async { Ok((self.receiver.recv().await?, Instant::now())) };
        Ok(try_join!(self.sender.send(part), recv)?.1)
    }
}

struct Sender {
    writer: OwnedWriteHalf,
    #[cfg(feature = "cuda")]
    staging: Staging,
}

impl Sender {
    async fn send(&mut self, part: Part) -> Result<()> {
        let on_gpu = part.rows.kind() == MemoryKind::Device && !part.rows.is_empty();
        let header = [part.left_rows as u64, part.rows.len() as u64, on_gpu.into()];
        let header = header.map(u64::to_le_bytes);
        let rows: &[u8] = match &part.rows {
            rows if rows.is_empty() => &[],
            Frame::Host(bytes) => bytes,
            #[cfg(feature = "cuda")]
            Frame::Device(frame) => self.staging.download(frame)?,
            _ => bail!("cannot send this kind of memory over TCP"),
        };
        Ok(self.writer.write_all_buf(&mut Buf::chain(header.as_flattened(), rows)).await?)
    }
}

struct Receiver {
    reader: OwnedReadHalf,
    context: Context,
    #[cfg(feature = "cuda")]
    staging: Staging,
}

impl Receiver {
    async fn recv(&mut self) -> Result<Part> {
        let mut header = [[0; 8]; 3];
        self.reader.read_exact(header.as_flattened_mut()).await?;
        let [left_rows, len, on_gpu] = header.map(|word| u64::from_le_bytes(word) as usize);
        let rows = match on_gpu {
            _ if len == 0 => return Ok(Part::empty()),
            0 => {
                let mut buffer = self.context.host_pool().alloc(len)?;
                self.reader.read_exact(&mut buffer).await?;
                Frame::Host(buffer.freeze())
            }
            #[cfg(feature = "cuda")]
            1 => {
                let pool = self.context.device_pool()?;
                Frame::Device(self.staging.upload(&mut self.reader, len, pool).await?)
            }
            _ => bail!("received a kind of memory that this build lacks"),
        };
        Part::received(left_rows, rows)
    }
}
