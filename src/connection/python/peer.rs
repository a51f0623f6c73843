//! The application's share in a connection to a Python peer.

use std::sync::Arc;

use futures::stream::unfold;

use super::announce::announce;
use super::framing::Framing;
use super::session::{Next, Session, WaitFor};
use crate::connection::delivery::{Charge, Delivery};
use crate::connection::inbox::Source;
use crate::connection::link::{AnyLink, Link};
use crate::connection::peer::{Payloads, Peer};
use crate::connection::taken::Taken;
use crate::memory::{AnyBuffer, Frame, IntoFrame, Layout, Lease, Message, RecvBuffer, SendBuffer};
use crate::progress::pace;
use crate::protocol::descriptor::Totals;
use crate::protocol::python::wire_tag;
use crate::protocol::{FrameInfo, MemoryKind};
use crate::transfer::{ByKind, Carrier, Direction, Route, Transfer};
use crate::{BufferError, Result};

/// In its methods, a `tag` is `None` where Python gives no `tag=`.
pub(crate) struct PythonPeer {
    link: Arc<Link<Session>>,
    /// The tags from the two greetings.
    ours: u64,
    theirs: u64,
}

impl PythonPeer {
    pub(crate) fn new(link: Arc<Link<Session>>, ours: u64, theirs: u64) -> Self {
        Self { link, ours, theirs }
    }

    pub(crate) fn route(&self) -> &Route {
        self.link.route()
    }

    pub(crate) fn send_buffer<B: SendBuffer>(
        &self,
        tag: Option<u64>,
        mut buffer: B,
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send {
        // A stream's position is marked now, on the caller's thread.
        let location = buffer.location();
        async move {
            let (lease, from) = Lease::new(buffer, location);
            let sent = self.send(tag, Framing::Plain, vec![from]).await;
            lease.finish(sent).map(|(buffer, ())| buffer)
        }
    }

    pub(crate) fn send(
        &self,
        tag: Option<u64>,
        framing: Framing,
        frames: Vec<AnyBuffer>,
    ) -> impl Future<Output = Result<()>> + Send {
        let tag = wire_tag(self.theirs, tag);
        pace::after(async move {
            let infos: Vec<_> = frames.iter().map(AnyBuffer::info).collect();
            if infos.iter().any(|info| info.kind() == MemoryKind::Device) {
                self.link.check_device_route()?;
            }
            let preludes =
                framing.preludes(&infos).into_iter().map(|part| part.into_frame().into());
            let parts =
                preludes.chain(frames.into_iter().filter(|frame| framing.sends(frame.len())));
            let segments = parts.map(|part| (Layout::whole(part), MemoryKind::Host)).collect();
            let totals = Totals::of(&infos[framing.header_frames()..]);
            let transfer = Transfer::new(
                &*self.link,
                Direction::Send,
                tag,
                segments,
                None,
                ByKind::of(&totals),
            )?;

            let turn = self.link.session().wait(WaitFor::Turn(tag), |session, _, ahead| {
                session.start_sending(tag, framing, &totals, ahead)
            });
            turn.await?;
            self.link.send_bulk(Box::new(transfer)).await
        })
    }

    pub(crate) async fn recv_frame(&self, tag: Option<u64>, framing: Framing) -> Result<Frame> {
        self.next(tag, framing).await?.land_frame().await
    }

    pub(crate) async fn recv_frames(&self, tag: Option<u64>, framing: Framing) -> Result<Message> {
        self.next(tag, framing).await?.land(Vec::new()).await
    }

    pub(crate) fn recv_into<B: RecvBuffer>(
        &self,
        tag: Option<u64>,
        mut buffer: B,
    ) -> impl Future<Output = Result<(B, usize), BufferError<B>>> + Send {
        // A stream's position is marked now, on the caller's thread.
        let location = buffer.location_mut();
        Taken::land_in(&*self.link, self.next(tag, Framing::Plain), buffer, location)
    }

    async fn next(&self, tag: Option<u64>, framing: Framing) -> Result<Taken> {
        take(&self.link, wire_tag(self.ours, tag), framing).await
    }
}

/// Takes the next message under UCX's `tag`.
async fn take(link: &Arc<Link<Session>>, tag: u64, framing: Framing) -> Result<Taken> {
    let next = link
        .session()
        .wait(WaitFor::Message(tag), |session, io, ahead| session.next(io, tag, framing, ahead));
    let delivery = match next.await? {
        Next::PutBack(delivery) => delivery,
        Next::Waiting { order, len } => {
            Delivery { order, charge: Charge::NONE, body: announce(link, tag, framing, len) }
        }
    };
    Ok(Taken::new(link.clone(), Source::Tag(tag), delivery))
}

impl Peer for PythonPeer {
    type Session = Session;

    fn link(&self) -> &Arc<Link<Session>> {
        &self.link
    }

    fn send_tag<B: SendBuffer>(
        &self,
        tag: u64,
        buffer: B,
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send {
        self.send_buffer(Some(tag), buffer)
    }

    fn recv_tag(&self, tag: u64) -> impl Future<Output = Result<Frame>> + Send {
        self.recv_frame(Some(tag), Framing::Plain)
    }

    fn recv_tag_into<B: RecvBuffer>(
        &self,
        tag: u64,
        buffer: B,
    ) -> impl Future<Output = Result<(B, usize), BufferError<B>>> + Send {
        self.recv_into(Some(tag), buffer)
    }

    fn payloads(&self, tag: u64) -> Payloads {
        let tag = wire_tag(self.ours, Some(tag));
        Box::pin(unfold(self.link.clone(), move |link| async move {
            Some((take(&link, tag, Framing::Plain).await, link))
        }))
    }

    fn probe(&self, tag: u64) -> impl Future<Output = Result<FrameInfo>> + Send {
        let (tag, session) = (wire_tag(self.ours, Some(tag)), self.link.session());
        session.wait(WaitFor::Probe, move |session, io, _| session.probe(io, tag).transpose())
    }

    fn try_probe(&self, tag: u64) -> Result<Option<FrameInfo>> {
        self.link.engine().glance();
        self.link.session().with(|session, io| session.probe(io, wire_tag(self.ours, Some(tag))))
    }

    fn send_message(&self, message: Message) -> impl Future<Output = Result<()>> + Send {
        let header = AnyBuffer::from(Frame::Host(message.raw_header().clone()));
        let frames = (0..message.frames().len()).map(|index| message.buffer(index));
        self.send(None, Framing::Dask, [header].into_iter().chain(frames).collect())
    }

    async fn message_ready(&self) {
        let (tag, session) = (wire_tag(self.ours, None), self.link.session());
        let found =
            session.wait(WaitFor::Probe, |session, io, _| session.probe(io, tag).transpose());
        let _ = found.await;
    }

    fn recv_message(&self) -> impl Future<Output = Result<Message>> + Send {
        self.recv_frames(None, Framing::Dask)
    }

    async fn recv_header(&self) -> Result<Taken> {
        let mut taken = self.next(None, Framing::Dask).await?;
        taken.describe().await?;
        Ok(taken)
    }
}

impl Drop for PythonPeer {
    fn drop(&mut self) {
        self.link.start_closing();
    }
}
