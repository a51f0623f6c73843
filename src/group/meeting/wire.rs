//! What ranks say to rank 0 while the group forms, and its answers.

use std::io;

use bytes::{Buf, BufMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::group::roster::Member;

const MAGIC: [u8; 8] = *b"UCXGROUP";
/// The limits on what rank 0 reads, and on what the others do.
pub(super) const LONGEST_REPORT: u32 = 64 << 10;
pub(super) const LONGEST_ANSWER: u32 = 256 << 20;

/// Rank 0 speaks first, so that nothing is ever written to another program. Every version starts so.
#[derive(Clone, Copy)]
pub(super) struct Greeting {
    pub(super) version: u16,
    pub(super) group: u64,
    /// Rank 0 listens on all its host's addresses.
    pub(super) is_everywhere: bool,
}

impl Greeting {
    pub(super) async fn write(self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let mut bytes = MAGIC.to_vec();
        bytes.put_u16_le(self.version);
        bytes.put_u64_le(self.group);
        bytes.put_u8(self.is_everywhere.into());
        stream.write_all(&bytes).await
    }

    /// `None` if it is something else.
    pub(super) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Self>> {
        let mut bytes = [0; 19];
        stream.read_exact(&mut bytes).await?;
        Ok(bytes.strip_prefix(&MAGIC).map(|mut rest| Self {
            version: rest.get_u16_le(),
            group: rest.get_u64_le(),
            is_everywhere: rest.get_u8() != 0,
        }))
    }
}

/// A rank's first words.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Join {
    pub(super) version: u16,
    pub(super) job: String,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// For people to read.
    pub(super) process: String,
    pub(super) member: Member,
}

/// Its next, and last.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Report {
    /// It has waited long enough, and wants to know for whom.
    Leaving,
    /// It has a link to its parent.
    Linked,
    Failed(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Answer {
    Refused(String),
    Missing(Vec<usize>),
    Members(Vec<Member>),
    Formed,
    Failed(String),
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![0; 4];
    rmp_serde::encode::write_named(&mut bytes, value).expect("these types always encode");
    let len = (bytes.len() - 4) as u32;
    bytes[..4].copy_from_slice(&len.to_le_bytes());
    bytes
}

pub(super) async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    longest: u32,
) -> io::Result<T> {
    let len = stream.read_u32_le().await?;
    if len > longest {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it sent too long a message"));
    }
    let mut bytes = Vec::new();
    stream.take(len.into()).read_to_end(&mut bytes).await?;
    let mut decoder = rmp_serde::Deserializer::from_read_ref(&bytes);
    decoder.set_max_depth(16);
    T::deserialize(&mut decoder).map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))
}
