//! The other side: Rust's tags and messages, or the calls that Python's benchmark makes.

use anyhow::{Error, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use ucx_comm::{Endpoint, ErrorKind, Frame, Message, PeerKind, RecvBuffer, SendBuffer, Tag, Ucxx};

use crate::memory::{Memory, Payload};
use crate::workload::{Object, Workload};

const TAG: Tag = Tag(0);
/// msgpack's nil.
const NO_HEADER: &[u8] = &[0xc0];

#[derive(Debug)]
pub struct Peer<'a> {
    endpoint: Endpoint,
    python: Option<Ucxx>,
    workload: &'a Workload,
}

/// What carried the run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Connection {
    pub peer: String,
    /// The path that the buffers took.
    pub transports: String,
    pub lanes: Vec<String>,
}

impl<'a> Peer<'a> {
    /// Compares workloads with a Rust peer. Python has no way to.
    pub async fn greet(endpoint: Endpoint, workload: &'a Workload) -> Result<Self> {
        if endpoint.peer_kind() != PeerKind::Rust {
            ensure!(workload.sizes.len() == 1, "the peer is Python, which has no --sweep");
            return Ok(Self { python: Some(endpoint.ucxx()?), endpoint, workload });
        }
        endpoint.send_message(Message::new(workload)?).await?;
        let theirs: Workload = endpoint.recv_message().await?.header()?;
        if theirs != *workload {
            // Closing delivers our flags, so that the peer can say the same.
            let _ = endpoint.close().await;
            bail!("give both sides the same flags: this has `{workload}`, the other `{theirs}`");
        }
        Ok(Self { endpoint, python: None, workload })
    }

    pub async fn send_frames(&self, frames: &[Frame]) -> Result<()> {
        match (frames, &self.python) {
            ([frame], _) => drop(self.send(frame.clone()).await?),
            (_, Some(python)) => python.send_multi(None, frames.to_vec()).await?,
            (_, None) => {
                let message = Message::from_raw_header(NO_HEADER).with_frames(frames.to_vec());
                self.endpoint.send_message(message).await?;
            }
        }
        Ok(())
    }

    pub async fn send<B: SendBuffer>(&self, buffer: B) -> Result<B, ucx_comm::Error> {
        Ok(match &self.python {
            Some(python) => python.send(None, buffer).await?,
            None => self.endpoint.send(TAG, buffer).await?,
        })
    }

    /// Receives one transfer, into the buffer of the `last` if the flags say to reuse it.
    pub async fn recv<M: Memory>(
        &self,
        memory: &M,
        n_bytes: usize,
        last: Option<M::Buffer>,
    ) -> Result<Payload<M::Buffer>> {
        let Workload { n_buffers, object_type, reuse_alloc, .. } = *self.workload;
        let frames = match &self.python {
            Some(python) if n_buffers > 1 => python.recv_multi(None).await?,
            None if n_buffers > 1 => self.endpoint.recv_message().await?.into_frames(),
            // A buffer of our own would turn the loan into a copy.
            None if object_type == Object::Shared => vec![self.endpoint.recv(TAG).await?],
            _ => {
                let last = last.filter(|_| reuse_alloc);
                let buffer = last.map_or_else(|| memory.alloc(n_bytes), Ok)?;
                let (buffer, len) = self.recv_into(buffer).await?;
                ensure!(len == n_bytes, "received {len} bytes instead of {n_bytes}");
                return Ok(Payload::Buffer(buffer));
            }
        };
        let count = frames.len();
        ensure!(count == n_buffers, "received {count} buffers instead of {n_buffers}");
        if let Some(len) = frames.iter().map(Frame::len).find(|&len| len != n_bytes) {
            bail!("received {len} bytes instead of {n_bytes}");
        }
        Ok(Payload::Frames(frames))
    }

    async fn recv_into<B: RecvBuffer>(&self, buffer: B) -> Result<(B, usize), ucx_comm::Error> {
        Ok(match &self.python {
            Some(python) => python.recv_into(None, buffer).await?,
            None => self.endpoint.recv_into(TAG, buffer).await?,
        })
    }

    pub async fn close(self) -> Result<()> {
        match self.endpoint.close().await {
            // Python's benchmark leaves without a goodbye once it has what it came for.
            Err(error) if self.python.is_some() && error.kind() == ErrorKind::ConnectionLost => {
                Ok(())
            }
            result => Ok(result?),
        }
    }

    /// Adds the likeliest remedy to a failure with a peer whose flags could not be compared.
    pub fn explain(&self, error: Error) -> Error {
        match self.python {
            Some(_) => error.context("failed with a Python peer, which needs the same flags"),
            None => error,
        }
    }

    pub fn connection(&self, object: Object) -> Connection {
        let transports = self.endpoint.transports();
        let path = transports.device().filter(|_| object.is_device()).unwrap_or(transports.host());
        Connection {
            peer: if self.python.is_some() { "Python" } else { "Rust" }.into(),
            transports: path.to_string(),
            lanes: transports.lanes().to_vec(),
        }
    }

    pub fn kind(&self) -> PeerKind {
        self.endpoint.peer_kind()
    }

    pub fn lent_bytes(&self) -> u64 {
        self.endpoint.stats().lent_bytes
    }
}
