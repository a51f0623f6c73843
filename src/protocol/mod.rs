//! The wire formats, as `docs/protocol.md` describes them: bytes in, values out, and no I/O.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "public only to this repository's fuzz targets and benchmarks")]

mod allocation;
pub mod credit;
pub mod descriptor;
pub mod direct;
mod frame;
pub mod hello;
pub mod limits;
mod loan;
pub mod one_sided;
pub mod python;
pub mod record;
pub mod ticket;

pub use allocation::Allocation;
pub use direct::MapEntry;
pub use frame::{FrameInfo, MemoryKind};
pub use loan::{FileId, LoanId};

/// What is wrong with a peer's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

impl From<bytes::TryGetError> for Malformed {
    fn from(_: bytes::TryGetError) -> Self {
        Self("a record is cut short")
    }
}

impl From<Malformed> for crate::Error {
    fn from(cause: Malformed) -> Self {
        crate::error!(Protocol, "the peer broke the protocol: {cause}; check what program it runs")
    }
}

/// Splits `len` bytes off the front.
fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8], Malformed> {
    bytes.split_off(..len).ok_or(Malformed("a record is cut short"))
}

fn size(wire: u64) -> usize {
    usize::try_from(wire).unwrap_or(usize::MAX)
}
