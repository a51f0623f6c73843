//! What two libraries say to each other about grants, in msgpack. It comes with version 4.

use serde::{Deserialize, Serialize};

use super::ticket::GrantId;
use super::{Allocation, FileId, Malformed};
use crate::{Error, error};

/// The most bytes, and the most ranges, of one [`Request`].
pub const LONGEST_REQUEST: usize = 1 << 20;
pub const MOST_RANGES: usize = 1024;
/// The most requests that a side has made and not seen the end of.
pub const MOST_REQUESTS: usize = 16;
/// The most pages that a grant's list can have. One with more is served.
pub const MOST_PAGES: usize = 1 << 24;
pub const PAGE_ENTRY_LEN: usize = 16;
pub const LONGEST_NOTE: usize = 256;
/// The most notes that a side has sent and had no [`Control::Noted`] for.
pub const MOST_NOTES: usize = 1 << 16;

/// A `number` is one of its sender's transfer numbers, and names the reply and any data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Control {
    /// Asks how to reach a grant's memory. The list of its pages, if it has any, follows the reply.
    Attach {
        number: u32,
        grant: GrantId,
    },
    /// The data follows the reply, unless that refuses.
    Get(Request),
    /// The data follows this, and the reply says whether it is in place.
    Put(Request),
    Reply {
        number: u32,
        reply: Reply,
    },
    Note {
        grant: GrantId,
        bytes: Vec<u8>,
    },
    /// One note has been read or dropped.
    Noted,
    /// The grant will expire sooner than a reply has said.
    Shortened(GrantId),
    /// A grant that the receiver has attached to is being revoked.
    Revoked(GrantId),
    /// On RDMA, the answer to that: the sender's adapter has done with the memory.
    Released(GrantId),
}

/// Asks the owner's library to move some ranges of a grant, each an offset and a length.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub number: u32,
    pub grant: GrantId,
    pub ranges: Vec<(usize, usize)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// To an attach: the peer is to make requests.
    Served,
    Attached(Attachment),
    Refused(Refusal),
}

/// Where a grant's memory is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub readable: bool,
    pub writable: bool,
    /// The owner's buffer, all of which is granted unless it has `pages`.
    pub address: usize,
    pub len: usize,
    pub pages: Option<usize>,
    pub way: Way,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Way {
    Host(GateId),
    Device(GateId, Allocation),
    /// UCX's packed key, and the microseconds for which the grant is sure to live.
    Rdma(Vec<u8>, Option<u64>),
}

/// A gate that is open for as long as its word holds `serial`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GateId {
    pub file: FileId,
    pub index: usize,
    pub serial: u64,
}

/// Why an owner does not allow a transfer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    Unknown,
    Revoked,
    Expired,
    OutOfBounds,
    Denied,
    /// It tried, and failed for this reason.
    Failed(String),
}

impl Control {
    pub fn encode(&self) -> Vec<u8> {
        rmp_serde::to_vec(self).expect("a vector takes any of these types")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
        decoder.set_max_depth(16);
        let control = Self::deserialize(&mut decoder)
            .map_err(|_| Malformed("a record about a grant cannot be read"))?;
        let is_within_limits = match &control {
            Self::Get(request) | Self::Put(request) => {
                request.ranges.len() <= MOST_RANGES && request.total() <= LONGEST_REQUEST
            }
            Self::Note { bytes, .. } => bytes.len() <= LONGEST_NOTE,
            Self::Reply {
                reply: Reply::Attached(Attachment { address, len, pages, .. }), ..
            } => {
                address.checked_add(*len).is_some() && pages.is_none_or(|pages| pages <= MOST_PAGES)
            }
            _ => true,
        };
        if is_within_limits { Ok(control) } else { Err(Malformed("a request is too large")) }
    }
}

impl Request {
    /// The bytes in all its ranges.
    pub fn total(&self) -> usize {
        self.ranges.iter().fold(0, |sum, &(_, len)| sum.saturating_add(len))
    }
}

pub fn encode_pages(pages: &[(usize, usize)]) -> Vec<u8> {
    let mut out = Vec::with_capacity(pages.len() * PAGE_ENTRY_LEN);
    for &(offset, len) in pages {
        out.extend_from_slice(&((len as u128) << 64 | offset as u128).to_le_bytes());
    }
    out
}

/// Each page lies within a buffer of `len` bytes, and their total does not overflow.
pub fn decode_pages(bytes: &[u8], len: usize) -> Result<Vec<(usize, usize)>, Malformed> {
    let entries = bytes.as_chunks::<PAGE_ENTRY_LEN>().0.iter().map(|&entry| {
        let entry = u128::from_le_bytes(entry);
        (super::size(entry as u64), super::size((entry >> 64) as u64))
    });
    let pages = Vec::from_iter(entries);
    let add = |sum: usize, &(offset, size): &(usize, usize)| {
        sum.checked_add(size).filter(|_| offset <= len && size <= len - offset)
    };
    pages.iter().try_fold(0, add).ok_or(Malformed("a grant's pages overrun its buffer"))?;
    Ok(pages)
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Unknown => error!(
                InvalidTicket,
                "this peer did not issue the ticket, or has restarted since; ask it for a new one"
            ),
            Refusal::Revoked => error!(Revoked, "the grant has been revoked; ask for a new ticket"),
            Refusal::Expired => error!(
                Expired,
                "the grant's time to live has passed; make a new one, and renew it in time"
            ),
            Refusal::OutOfBounds => {
                error!(OutOfBounds, "a range lies outside the grant; keep within `Ticket::len`")
            }
            Refusal::Denied => error!(
                AccessDenied,
                "the grant does not allow that; have its owner expose it with another `Access`"
            ),
            Refusal::Failed(cause) => error!(Other, "the grant's owner could not serve: {cause}"),
        }
    }
}
