//! The handshake, which runs on UCX's stream API.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut};

use super::limits::{LARGEST_HEADER, LARGEST_MESSAGE, Limits, MOST_FRAMES};
use super::{FileId, Malformed, python, size, take};
use crate::{Result, error};

/// The wire versions that this release speaks.
pub const OLDEST_VERSION: u16 = 1;
pub const NEWEST_VERSION: u16 = 4;

/// The upper half of the tag that a Rust peer offers. The lower half is its connection id.
pub const MAGIC: u32 = u32::from_be_bytes(*b"ucxc");
pub const GREETING_LEN: usize = 16;
/// A listener follows its greeting with this many zeros. Current peers ignore them, and they make a
/// ucxx before 0.46, which waits for 24 bytes, answer at once and so be recognized.
pub const GREETING_PADDING: usize = 8;
/// Each later step is a `u32` length and at most this many bytes.
pub const LONGEST_STEP: usize = 1 << 16;

/// The tag in a Rust peer's greeting.
pub fn rust_tag(connection: u32) -> u64 {
    u64::from(MAGIC) << 32 | u64::from(connection)
}

pub fn is_rust(tag: u64) -> bool {
    tag >> 32 == u64::from(MAGIC)
}

/// ucxx's greeting: the tag that this side receives on, and its checksum.
pub fn greeting(tag: u64) -> Vec<u8> {
    [tag, python::hash(&[tag])].iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// The tag in a peer's greeting.
pub fn read_greeting(mut bytes: &[u8]) -> Result<u64> {
    match (bytes.try_get_u64_le(), bytes.try_get_u64_le()) {
        (Ok(tag), Ok(checksum)) if checksum == python::hash(&[tag]) => Ok(tag),
        _ => Err(error!(
            Protocol,
            "the peer's handshake does not match: it is probably ucx-py, or ucxx before 0.46, whose \
             handshake has 24 bytes and not 16; upgrade it to ucxx 0.46 or later"
        )),
    }
}

/// What a client says of itself in its connection request, as UCX's client id. The rest of the request
/// is in a form that depends on these, and UCX misreads it if the listener's differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientId {
    /// Its UCX's major and minor version.
    pub ucx: (u8, u8),
    /// `UCX_UNIFIED_MODE`.
    pub unified_mode: bool,
    /// `UCX_CM_USE_ALL_DEVICES`.
    pub all_devices: bool,
}

impl ClientId {
    pub fn encode(self) -> u64 {
        let flags = u8::from(self.unified_mode) | u8::from(self.all_devices) << 1;
        rust_tag(u32::from_le_bytes([flags, self.ucx.1, self.ucx.0, 0]))
    }

    /// `None` for a Python client, or one from before version 3.
    pub fn decode(id: u64) -> Option<Self> {
        let [flags, minor, major, ..] = id.to_le_bytes();
        let (unified_mode, all_devices) = (flags & 1 != 0, flags & 2 != 0);
        is_rust(id).then_some(Self { ucx: (major, minor), unified_mode, all_devices })
    }
}

/// Named numbers. A name has at most 255 bytes, and a peer ignores those that it does not know.
pub type Properties = BTreeMap<String, u64>;

/// What Rust peers tell each other first. Later versions may append fields.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub oldest_version: u16,
    pub newest_version: u16,
    /// Its UCX's major and minor version.
    pub ucx: (u16, u16),
    /// Its UCX can move device memory.
    pub cuda: bool,
    /// Zero if it shares no memory. Before version 3, equal for peers that can.
    pub host: u64,
    pub limits: Limits,
    /// From version 2: the address of its guard page, or zero if it makes no direct copies.
    pub guard_page: u64,
    /// From version 3: where it runs, and its settings on which peers must agree.
    pub properties: Properties,
}

impl Hello {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for half in [self.oldest_version, self.newest_version, self.ucx.0, self.ucx.1] {
            out.put_u16_le(half);
        }
        out.put_u64_le(self.cuda.into());
        out.put_u64_le(self.host);
        let Limits { header_size, frames, message_size, window, unread, channels } = self.limits;
        for limit in [header_size, frames, message_size, window, unread, channels] {
            out.put_u64_le(limit as u64);
        }
        if self.newest_version >= 2 {
            out.put_u64_le(self.guard_page);
        }
        if self.newest_version >= 3 {
            out.put_u16_le(self.properties.len() as u16);
            for (name, &value) in &self.properties {
                out.put_u8(name.len() as u8);
                out.put_slice(name.as_bytes());
                out.put_u64_le(value);
            }
        }
        out
    }

    /// Fails if the peer speaks no version that we do.
    pub fn decode(mut bytes: &[u8]) -> Result<Self> {
        let oldest = bytes.try_get_u16_le().map_err(Malformed::from)?;
        let newest = bytes.try_get_u16_le().map_err(Malformed::from)?;
        if oldest > NEWEST_VERSION || newest < OLDEST_VERSION {
            return Err(error!(
                Protocol,
                "the peer speaks wire versions {oldest} to {newest}, and this ucx-comm speaks \
                 {OLDEST_VERSION} to {NEWEST_VERSION}; upgrade the older side"
            ));
        }
        Ok(Self::decode_rest(oldest, newest, bytes)?)
    }

    fn decode_rest(
        oldest_version: u16,
        newest_version: u16,
        mut bytes: &[u8],
    ) -> Result<Self, Malformed> {
        let ucx = (bytes.try_get_u16_le()?, bytes.try_get_u16_le()?);
        let cuda = bytes.try_get_u64_le()? & 1 != 0;
        let host = bytes.try_get_u64_le()?;
        let mut limit = |most: usize| bytes.try_get_u64_le().map(|limit| size(limit).min(most));
        let limits = Limits {
            header_size: limit(LARGEST_HEADER)?,
            frames: limit(MOST_FRAMES)?,
            message_size: limit(LARGEST_MESSAGE)?,
            window: limit(LARGEST_MESSAGE)?,
            unread: limit(LARGEST_MESSAGE)?,
            channels: limit(LARGEST_MESSAGE)?,
        };
        let guard_page = if newest_version >= 2 { bytes.try_get_u64_le()? } else { 0 };
        let mut properties = Properties::new();
        for _ in 0..if newest_version >= 3 { bytes.try_get_u16_le()? } else { 0 } {
            let len = bytes.try_get_u8()?.into();
            let name = str::from_utf8(take(&mut bytes, len)?);
            let name = name.map_err(|_| Malformed("a property's name is not UTF-8"))?;
            properties.insert(name.to_owned(), bytes.try_get_u64_le()?);
        }
        Ok(Self { oldest_version, newest_version, ucx, cuda, host, limits, guard_page, properties })
    }
}

/// Bits of the one byte that, from version 3, precedes invitations: the kinds of queue on offer.
pub const OFFERS_SYSV: u8 = 1;
pub const OFFERS_POSIX: u8 = 2;

/// An offer to move to shared memory. An empty step in its place declines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Invitation<'a> {
    pub process: u32,
    /// The ledger for the sender's loans.
    pub ledger: Option<FileId>,
    pub worker: &'a [u8],
}

impl<'a> Invitation<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let ledger = self.ledger.unwrap_or(FileId { descriptor: u32::MAX, inode: 0 });
        let mut out = Vec::new();
        out.put_u32_le(self.process);
        out.put_u32_le(ledger.descriptor);
        out.put_u64_le(ledger.inode);
        out.put_slice(self.worker);
        out
    }

    pub fn decode(mut bytes: &'a [u8]) -> Result<Self, Malformed> {
        let process = bytes.try_get_u32_le()?;
        let ledger = FileId { descriptor: bytes.try_get_u32_le()?, inode: bytes.try_get_u64_le()? };
        if bytes.is_empty() {
            return Err(Malformed("an invitation has no address"));
        }
        Ok(Self {
            process,
            ledger: (ledger.descriptor != u32::MAX).then_some(ledger),
            worker: bytes,
        })
    }
}

/// Bits of the one-byte answer to an [`Invitation`].
pub const REACHED_WORKER: u8 = 1;
pub const OPENED_LEDGER: u8 = 2;
pub const REACHED_MEMORY: u8 = 4;
