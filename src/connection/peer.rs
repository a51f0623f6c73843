//! The operations that a Rust peer and a Python peer each do in their own way.

use std::sync::Arc;

use futures::stream::BoxStream;

use super::link::{Link, PeerSession};
use super::taken::Taken;
use crate::memory::{Frame, Message, RecvBuffer, SendBuffer};
use crate::protocol::FrameInfo;
use crate::{BufferError, Result};

/// The payloads under one tag, each taken when it is asked for. It never ends, and does not keep the
/// connection open.
pub(crate) type Payloads = BoxStream<'static, Result<Taken>>;

/// The application's share in a connection. Dropping it starts a graceful close.
///
/// The methods do what those of [`Endpoint`](crate::Endpoint) promise.
pub(crate) trait Peer: Send + Sync + 'static {
    type Session: PeerSession;

    fn link(&self) -> &Arc<Link<Self::Session>>;

    fn send_tag<B: SendBuffer>(
        &self,
        tag: u64,
        buffer: B,
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send;

    fn recv_tag(&self, tag: u64) -> impl Future<Output = Result<Frame>> + Send;

    fn recv_tag_into<B: RecvBuffer>(
        &self,
        tag: u64,
        buffer: B,
    ) -> impl Future<Output = Result<(B, usize), BufferError<B>>> + Send;

    fn payloads(&self, tag: u64) -> Payloads;

    fn probe(&self, tag: u64) -> impl Future<Output = Result<FrameInfo>> + Send;

    fn try_probe(&self, tag: u64) -> Result<Option<FrameInfo>>;

    fn send_message(&self, message: Message) -> impl Future<Output = Result<()>> + Send;

    fn message_ready(&self) -> impl Future<Output = ()> + Send;

    fn recv_message(&self) -> impl Future<Output = Result<Message>> + Send;

    fn recv_header(&self) -> impl Future<Output = Result<Taken>> + Send;
}
