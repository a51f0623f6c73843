//! The application's share in a connection to a Rust peer.

use std::sync::Arc;

use futures::stream::unfold;
use tokio::runtime::Handle;

use super::grants::GrantLink;
use super::recv::Receiver;
use super::send::Sender;
use super::session::Session;
use super::waiting::WaitFor;
use crate::connection::link::{AnyLink, Link};
use crate::connection::peer::{Payloads, Peer};
use crate::connection::taken::Taken;
use crate::memory::{Frame, Message, RecvBuffer, SendBuffer};
use crate::progress::ThreadWaiter;
use crate::protocol::FrameInfo;
use crate::protocol::limits::Limits;
use crate::protocol::record::LONGEST_REASON;
use crate::transfer::{Carrier, Route};
use crate::{BufferError, Error, Result};

pub(crate) struct NativePeer {
    link: Arc<Link<Session>>,
    sender: Sender,
    receiver: Receiver,
    grants: Arc<GrantLink>,
}

impl NativePeer {
    pub(crate) fn new(
        link: Arc<Link<Session>>,
        grants: Arc<GrantLink>,
        their_limits: Limits,
    ) -> Self {
        let sender = Sender::new(link.clone(), their_limits);
        Self { sender, receiver: Receiver::new(link.clone()), link, grants }
    }

    #[inline]
    pub(crate) fn sender(&self) -> &Sender {
        &self.sender
    }

    #[inline]
    pub(crate) fn receiver(&self) -> &Receiver {
        &self.receiver
    }

    pub(crate) fn grants(&self) -> &Arc<GrantLink> {
        &self.grants
    }

    pub(crate) fn route(&self) -> &Route {
        self.link.route()
    }

    pub(crate) fn runtime(&self) -> &Handle {
        self.link.resources().runtime()
    }

    pub(crate) fn thread_waiter(&self) -> ThreadWaiter {
        ThreadWaiter::new(self.link.session().engine().clone())
    }

    pub(crate) async fn accept_channel(&self) -> Result<(u32, Message)> {
        self.link
            .session()
            .wait(WaitFor::Accept, |session, _, _| session.queues().accept_channel())
            .await
    }

    pub(crate) fn read_in_place(&self, id: u32) {
        self.link.session().with(|session, _| session.read_in_place(id));
    }

    pub(crate) fn finish_channel(&self, id: u32) {
        self.link.session().with(|session, io| session.queues().end_sending(id, None, io.later));
    }

    pub(crate) fn reset_channel(&self, id: u32, reason: &str) {
        let reason = Some(&reason[..reason.floor_char_boundary(LONGEST_REASON)]);
        self.link.session().with(|session, io| {
            session.queues().end_sending(id, reason, io.later);
            session.queues().stop_reading(id, reason, io.later);
        });
    }

    /// Whether new channels are strict.
    pub(crate) fn has_strict_channels(&self) -> bool {
        self.link.resources().config().strict_channels
    }

    /// A direction that is still open ends, with a reset if there is a `reason`.
    pub(crate) fn drop_channel_half(&self, id: u32, reading: bool, reason: Option<&str>) {
        self.link.session().with(|session, io| {
            if reading {
                session.queues().stop_reading(id, reason, io.later);
            } else {
                session.queues().end_sending(id, reason, io.later);
            }
            session.queues().drop_channel_half(id, io.later);
        });
    }

    /// Waits until nothing more can be sent on the channel, and says why.
    pub(crate) async fn channel_stopped(&self, id: u32) -> Error {
        let session = self.link.session();
        session
            .wait(WaitFor::Stopped(id), |session, _, _| session.queues().channel_refusal(id))
            .await
    }
}

impl Peer for NativePeer {
    type Session = Session;

    fn link(&self) -> &Arc<Link<Session>> {
        &self.link
    }

    #[inline]
    fn send_tag<B: SendBuffer>(
        &self,
        tag: u64,
        buffer: B,
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send {
        self.sender.send_tag(tag, buffer)
    }

    fn recv_tag(&self, tag: u64) -> impl Future<Output = Result<Frame>> + Send {
        self.receiver.recv_tag(tag)
    }

    #[inline]
    fn recv_tag_into<B: RecvBuffer>(
        &self,
        tag: u64,
        buffer: B,
    ) -> impl Future<Output = Result<(B, usize), BufferError<B>>> + Send {
        self.receiver.recv_tag_into(tag, buffer)
    }

    fn payloads(&self, tag: u64) -> Payloads {
        Box::pin(unfold(self.receiver.clone(), move |receiver| async move {
            Some((receiver.take_tag(tag).await, receiver))
        }))
    }

    fn probe(&self, tag: u64) -> impl Future<Output = Result<FrameInfo>> + Send {
        self.link
            .session()
            .wait(WaitFor::Probe(tag), move |session, _, _| session.queues().probe(tag).transpose())
    }

    fn try_probe(&self, tag: u64) -> Result<Option<FrameInfo>> {
        self.link.engine().glance();
        self.link.session().with(|session, _| session.queues().probe(tag))
    }

    fn send_message(&self, message: Message) -> impl Future<Output = Result<()>> + Send {
        self.sender.send_message(0, message)
    }

    fn message_ready(&self) -> impl Future<Output = ()> + Send {
        self.link.session().wait(WaitFor::AnyMessage, |session, _, _| {
            (session.queues().has_message() || session.life().end().is_some()).then_some(())
        })
    }

    async fn recv_message(&self) -> Result<Message> {
        Ok(self.receiver.recv_message(0).await?.expect("channel 0 is never finished"))
    }

    async fn recv_header(&self) -> Result<Taken> {
        Ok(self.receiver.recv_header(0).await?.expect("channel 0 is never finished"))
    }
}

impl Drop for NativePeer {
    fn drop(&mut self) {
        self.link.session().with(|session, _| session.life().cancel_all());
        self.link.start_closing();
    }
}
