//! The header of a batch's message. `WIRE.md` states the format.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use ucx_comm::{Error, ErrorKind, Result};

use crate::schema::Description;

/// The version of the wire format that this release writes and reads.
pub const WIRE_VERSION: u8 = 1;

/// No msgpack value starts with `0xc1`.
const MAGIC: [u8; 2] = [0xc1, b'A'];
/// Deeper than any header goes, which is all that keeps a wrong one off the stack.
const MSGPACK_DEPTH: usize = 8;
/// Buffers that share a frame start at multiples of this.
pub(crate) const ALIGNMENT: usize = 64;

/// Whether a message with this [raw header](ucx_comm::Message::raw_header) holds a batch, of any
/// version. That is never so for one made by [`Message::new`](ucx_comm::Message::new), so a channel
/// can carry messages of your own between the batches.
pub fn is_batch(raw_header: &[u8]) -> bool {
    raw_header.starts_with(&MAGIC)
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    /// Counts the messages since the one that brought the schema.
    pub(crate) sequence: u64,
    pub(crate) schema: Option<Description>,
    /// The lengths, offsets and modes of the arrays, in the order of a walk of the schema.
    pub(crate) numbers: Vec<u32>,
    /// The length of each buffer, if they all share one frame.
    pub(crate) joined: Option<Vec<usize>>,
}

impl Header {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(32 + 8 * self.numbers.len());
        bytes.extend(MAGIC);
        bytes.push(WIRE_VERSION);
        rmp_serde::encode::write(&mut bytes, self).expect("a header is plain data");
        bytes
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        match bytes.strip_prefix(&MAGIC) {
            Some([WIRE_VERSION, rest @ ..]) => {
                let mut decoder = rmp_serde::Deserializer::from_read_ref(rest);
                decoder.set_max_depth(MSGPACK_DEPTH);
                Self::deserialize(&mut decoder)
                    .map_err(|cause| malformed(format_args!("its header does not parse: {cause}")))
            }
            Some([version, ..]) => Err(Error::new(
                ErrorKind::Protocol,
                format!(
                    "a batch is in version {version} of the wire format, and this release reads \
                     version {WIRE_VERSION}; use the same release of ucx-comm-arrow on both sides"
                ),
            )),
            _ => Err(Error::new(
                ErrorKind::Protocol,
                "a message is not a record batch; send batches with a `BatchSender` or an \
                 `Encoder`, and receive other messages with `recv_header`",
            )),
        }
    }
}

/// How a dictionary array gets its values.
pub(crate) mod values {
    use arrow_schema::DataType::{self, *};

    /// They follow, for this array alone.
    pub(crate) const ONCE: u32 = 0;
    /// They follow, and the receiver keeps them.
    pub(crate) const REPLACE: u32 = 1;
    /// They are those that the receiver has kept.
    pub(crate) const KEPT: u32 = 2;
    /// More follow, which the receiver appends to those that it has kept.
    pub(crate) const GROW: u32 = 3;

    /// Whether values of this type can be appended to: those with a buffer and no children.
    pub(crate) fn can_grow(data_type: &DataType) -> bool {
        let bytes = matches!(data_type, Binary | LargeBinary | BinaryView | FixedSizeBinary(1..));
        bytes || data_type.is_string() || data_type.is_primitive() || *data_type == Boolean
    }
}

/// The error for a batch that a peer should not have sent.
pub(crate) fn malformed(cause: impl Display) -> Error {
    Error::new(
        ErrorKind::Protocol,
        format!(
            "a record batch is malformed: {cause}; check that the sender's arrays are valid, and \
             that nothing changes its messages"
        ),
    )
}

/// The error for a batch that the wire format cannot hold.
pub(crate) fn unsendable(cause: impl Display, remedy: &str) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        format!("the record batch cannot be sent: {cause}; {remedy}"),
    )
}
