//! The ways in which Python sends. Nothing on the wire says which one a message has.

use crate::protocol::{FrameInfo, python};
use crate::{Result, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    Plain,
    Object,
    Multi,
    Dask,
}

impl Framing {
    /// The UCX messages that go before these frames.
    pub(super) fn preludes(self, frames: &[FrameInfo]) -> Vec<Vec<u8>> {
        match self {
            Self::Plain => Vec::new(),
            Self::Object => vec![(frames[0].len() as u64).to_le_bytes().into()],
            Self::Multi => python::multi_headers(frames),
            Self::Dask => {
                vec![python::dask_prelude(Some(frames.len())), python::dask_table(frames)]
            }
        }
    }

    /// Checks that a UCX message of `len` bytes can be the start of one in this framing.
    pub(super) fn check_start(self, len: usize) -> Result<()> {
        let (expected, call) = match self {
            Self::Plain => (len, "send"),
            Self::Object => (size_of::<u64>(), "send_obj"),
            Self::Multi => (python::MULTI_HEADER_LEN, "send_multi"),
            Self::Dask => (python::DASK_PRELUDE_LEN, "Dask's write"),
        };
        if len == expected {
            return Ok(());
        }
        Err(error!(
            Protocol,
            "the Python peer's next {len} bytes are not from `{call}`; they are still queued, so \
             use the receive that matches its send"
        ))
    }

    /// Whether a frame of `len` bytes is a UCX message. Dask leaves out the empty ones.
    pub(super) fn sends(self, len: usize) -> bool {
        self != Self::Dask || len > 0
    }

    /// How many of the frames are the header.
    pub(super) fn header_frames(self) -> usize {
        usize::from(self == Self::Dask)
    }
}
