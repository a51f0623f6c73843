//! What names a grant to its peers.

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use super::{MemoryKind, size};
use crate::{Error, Result, error};

const FORMAT: u8 = 1;
const FIELDS_LEN: usize = 27;

/// What peers may do with exposed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// Get from it.
    Read = 1,
    /// Put to it.
    Write = 2,
    /// Both.
    ReadWrite = 3,
}

impl Access {
    pub(crate) fn allows(self, wanted: Self) -> bool {
        self as u8 & wanted as u8 == wanted as u8
    }
}

/// Names one grant among those of all contexts, past and present.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GrantId {
    /// Its context's random number.
    pub owner: u64,
    pub serial: u64,
}

/// Lets a peer [`get`](crate::Endpoint::get) from a [`Grant`](crate::Grant) or
/// [`put`](crate::Endpoint::put) to it.
///
/// It can travel by any means, through serde or as 31 [bytes](Self::to_bytes), and serves any number
/// of peers, on any connection to the context that made it. It holds no address and no key, and is no
/// secret: whoever can connect to the owner is trusted.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "Vec<u8>", try_from = "Vec<u8>")]
pub struct Ticket {
    id: GrantId,
    len: usize,
    access: Access,
    kind: MemoryKind,
}

impl Ticket {
    pub(crate) fn new(id: GrantId, len: usize, access: Access, kind: MemoryKind) -> Self {
        Self { id, len, access, kind }
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, in this release or an earlier one.
    ///
    /// # Errors
    ///
    /// [`InvalidTicket`](crate::ErrorKind::InvalidTicket) if the bytes are damaged.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let damaged = || {
            error!(
                InvalidTicket,
                "these {} bytes are not a ticket, or a damaged one; pass it on whole and unchanged",
                bytes.len()
            )
        };
        let (mut fields, check) = bytes.split_last_chunk().ok_or_else(damaged)?;
        if fields.is_empty() || *check != checksum(fields) {
            return Err(damaged());
        }
        if fields.get_u8() != FORMAT || bytes.len() != FIELDS_LEN + check.len() {
            return Err(error!(InvalidTicket, "the ticket is from a later ucx-comm; upgrade this"));
        }
        let access = match fields.get_u8() {
            1 => Access::Read,
            2 => Access::Write,
            3 => Access::ReadWrite,
            _ => return Err(damaged()),
        };
        let kind = match fields.get_u8() {
            0 => MemoryKind::Host,
            1 => MemoryKind::Device,
            _ => return Err(damaged()),
        };
        let id = GrantId { owner: fields.get_u64_le(), serial: fields.get_u64_le() };
        Ok(Self { id, len: size(fields.get_u64_le()), access, kind })
    }

    /// The ticket, with a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = vec![FORMAT, self.access as u8, (self.kind == MemoryKind::Device).into()];
        for word in [self.id.owner, self.id.serial, self.len as u64] {
            out.put_u64_le(word);
        }
        out.extend(checksum(&out));
        out
    }

    /// How many bytes the grant covers. Offsets into it run from zero to this.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the grant covers no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What it allows.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Where the owner holds the bytes.
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    pub(crate) fn id(&self) -> GrantId {
        self.id
    }
}

impl From<Ticket> for Vec<u8> {
    fn from(ticket: Ticket) -> Self {
        ticket.to_bytes()
    }
}

impl TryFrom<Vec<u8>> for Ticket {
    type Error = Error;

    fn try_from(bytes: Vec<u8>) -> Result<Self> {
        Self::from_bytes(&bytes)
    }
}

fn checksum(fields: &[u8]) -> [u8; 4] {
    let [a, b, c, d, ..] = sha1_smol::Sha1::from(fields).digest().bytes();
    [a, b, c, d]
}
