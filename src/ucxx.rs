//! The calls that only a Python peer understands.

use std::fmt;
use std::sync::Arc;

use futures::TryFutureExt;

use crate::connection::{Framing, PythonPeer};
use crate::memory::AnyBuffer;
use crate::{BufferError, Frame, IntoFrame, Message, RecvBuffer, Result, SendBuffer, Tag};

/// The counterparts of `ucxx.Endpoint`'s methods, from [`Endpoint::ucxx`](crate::Endpoint::ucxx).
///
/// Each takes a [`Tag`], or `None` where Python gives no `tag=`. Nothing on the wire says which call
/// sent a message, so each receive must match its send. Python has no flow control: small messages
/// that you do not receive pile up inside UCX.
///
/// # Errors and cancel safety
///
/// As for [`Endpoint`](crate::Endpoint): receives are cancel-safe if the same call is made again, and
/// a cancelled send arrives whole or not at all.
#[derive(Clone)]
pub struct Ucxx {
    peer: Arc<PythonPeer>,
}

impl Ucxx {
    pub(crate) fn new(peer: Arc<PythonPeer>) -> Self {
        Self { peer }
    }

    /// Sends to Python's `recv`, and gives the buffer back. If cancelled, it arrives whole or not at
    /// all.
    pub fn send<B: SendBuffer>(
        &self,
        tag: impl Into<Option<Tag>>,
        buffer: B,
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send {
        self.peer.send_buffer(number(tag), buffer)
    }

    /// Receives from Python's `send`, into host memory. Cancel-safe.
    pub fn recv(&self, tag: impl Into<Option<Tag>>) -> impl Future<Output = Result<Frame>> + Send {
        self.peer.recv_frame(number(tag), Framing::Plain)
    }

    /// Receives from Python's `send` into `buffer`, and also returns the size. Cancelling loses the
    /// buffer, never the payload.
    pub fn recv_into<B: RecvBuffer>(
        &self,
        tag: impl Into<Option<Tag>>,
        buffer: B,
    ) -> impl Future<Output = Result<(B, usize), BufferError<B>>> + Send {
        self.peer.recv_into(number(tag), buffer)
    }

    /// Sends to Python's `recv_obj`. If cancelled, it arrives whole or not at all.
    pub fn send_obj(
        &self,
        tag: impl Into<Option<Tag>>,
        object: impl IntoFrame,
    ) -> impl Future<Output = Result<()>> + Send {
        self.peer.send(number(tag), Framing::Object, vec![object.into_frame().into()])
    }

    /// Receives from Python's `send_obj`, into host memory. Cancel-safe.
    pub fn recv_obj(
        &self,
        tag: impl Into<Option<Tag>>,
    ) -> impl Future<Output = Result<Frame>> + Send {
        self.peer.recv_frame(number(tag), Framing::Object)
    }

    /// Sends to Python's `recv_multi`. If cancelled, it arrives whole or not at all.
    pub fn send_multi(
        &self,
        tag: impl Into<Option<Tag>>,
        frames: impl IntoIterator<Item: IntoFrame>,
    ) -> impl Future<Output = Result<()>> + Send {
        let frames = frames.into_iter().map(|frame| AnyBuffer::from(frame.into_frame())).collect();
        self.peer.send(number(tag), Framing::Multi, frames)
    }

    /// Receives from Python's `send_multi`, each frame in its own kind of memory. Cancel-safe.
    pub fn recv_multi(
        &self,
        tag: impl Into<Option<Tag>>,
    ) -> impl Future<Output = Result<Vec<Frame>>> + Send {
        self.peer.recv_frames(number(tag), Framing::Multi).map_ok(Message::into_frames)
    }
}

fn number(tag: impl Into<Option<Tag>>) -> Option<u64> {
    tag.into().map(|tag| tag.0)
}

impl fmt::Debug for Ucxx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ucxx").field(&self.peer.route().peer_addr).finish()
    }
}
