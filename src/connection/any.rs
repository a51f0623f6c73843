//! A connection to either kind of peer.

use std::sync::Arc;

use futures::future::Either;

use super::census::Counted;
use super::discard;
use super::link::AnyLink;
use super::native::NativePeer;
use super::peer::Peer;
use super::python::PythonPeer;
use super::stats::EndpointStats;
use super::taken::Taken;
use crate::memory::{Frame, Message, RecvBuffer, SendBuffer};
use crate::protocol::FrameInfo;
use crate::transfer::{Carrier, Route};
use crate::{BufferError, Error, Result};

/// Dropping the last clone starts a graceful close.
#[derive(Clone)]
pub(crate) enum Connection {
    Native(Arc<NativePeer>),
    Python(Arc<PythonPeer>),
}

/// Evaluates the same expression for either kind of peer.
macro_rules! either {
    ($connection:expr, $peer:ident => $call:expr) => {
        match $connection {
            Connection::Native($peer) => $call,
            Connection::Python($peer) => $call,
        }
    };
}

/// The same for a future, which is made at once. A Python peer's is boxed, to keep the other small.
macro_rules! either_future {
    ($connection:expr, $peer:ident => $call:expr) => {
        match $connection {
            Connection::Native($peer) => Either::Left($call),
            Connection::Python($peer) => Either::Right(Box::pin($call)),
        }
    };
}

impl Connection {
    #[inline]
    pub(crate) fn send_tag<B: SendBuffer>(
        &self,
        tag: u64,
        buffer: B,
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send {
        either_future!(self, peer => peer.send_tag(tag, buffer))
    }

    #[inline]
    pub(crate) fn recv_tag(&self, tag: u64) -> impl Future<Output = Result<Frame>> + Send {
        either_future!(self, peer => peer.recv_tag(tag))
    }

    #[inline]
    pub(crate) fn recv_tag_into<B: RecvBuffer>(
        &self,
        tag: u64,
        buffer: B,
    ) -> impl Future<Output = Result<(B, usize), BufferError<B>>> + Send {
        either_future!(self, peer => peer.recv_tag_into(tag, buffer))
    }

    pub(crate) fn recv_tag_into_until<B: RecvBuffer>(
        &self,
        tag: u64,
        buffer: B,
        stop: impl Future<Output = ()> + Send,
    ) -> impl Future<Output = Result<(B, Option<usize>), BufferError<B>>> + Send {
        let (link, payloads): (Arc<dyn AnyLink>, _) =
            either!(self, peer => (peer.link().clone(), peer.payloads(tag)));
        discard::recv_into_until(link, payloads, buffer, stop)
    }

    pub(crate) fn discard(&self, tag: u64, count: usize) {
        either!(self, peer => discard::discard(&**peer.link(), peer.payloads(tag), count));
    }

    pub(crate) async fn probe(&self, tag: u64) -> Result<FrameInfo> {
        either!(self, peer => peer.probe(tag).await)
    }

    pub(crate) fn try_probe(&self, tag: u64) -> Result<Option<FrameInfo>> {
        either!(self, peer => peer.try_probe(tag))
    }

    #[inline]
    pub(crate) fn send_message(&self, message: Message) -> impl Future<Output = Result<()>> + Send {
        either_future!(self, peer => peer.send_message(message))
    }

    #[inline]
    pub(crate) fn recv_message(&self) -> impl Future<Output = Result<Message>> + Send {
        either_future!(self, peer => peer.recv_message())
    }

    pub(crate) async fn message_ready(&self) {
        either!(self, peer => peer.message_ready().await);
    }

    pub(crate) fn name_peer(&self, name: String) {
        either!(self, peer => peer.link().name_peer(name));
    }

    pub(crate) async fn recv_header(&self) -> Result<Taken> {
        either!(self, peer => peer.recv_header().await)
    }

    pub(crate) async fn close(&self) -> Result<()> {
        either!(self, peer => peer.link().close().await)
    }

    pub(crate) fn abort(&self) {
        either!(self, peer => peer.link().abort());
    }

    pub(crate) async fn closed(&self) -> Error {
        either!(self, peer => peer.link().closed().await)
    }

    pub(crate) fn close_reason(&self) -> Option<Error> {
        either!(self, peer => peer.link().close_reason())
    }

    pub(crate) fn route(&self) -> &Route {
        either!(self, peer => peer.link().route())
    }

    pub(crate) fn stats(&self) -> EndpointStats {
        either!(self, peer => peer.link().stats())
    }
}
