//! The baseline: parts over a tokio `TcpStream`, to and from pooled buffers.
//!
//! On the wire a part is three little-endian 64-bit words (its left rows, its length in bytes,
//! whether it belongs on the GPU) and then its rows.

use std::time::Instant;

use anyhow::{Result, bail};
use bytes::Buf;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::try_join;
use ucx_comm::{Context, Frame, MemoryKind};

#[cfg(feature = "cuda")]
use super::staging::Staging;
use crate::engine::Part;

pub struct TcpLink {
    sender: Sender,
    receiver: Receiver,
}

impl TcpLink {
    pub fn new(stream: TcpStream, context: &Context) -> Result<Box<Self>> {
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
        Ok(Box::new(Self { sender, receiver }))
    }

    pub async fn swap(&mut self, part: Part) -> Result<(Part, Instant)> {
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
