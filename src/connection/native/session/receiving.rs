//! What a receive finds, and the credit that it returns.

use bytes::Bytes;

use super::{Session, flow_of};
use crate::connection::delivery::{Body, Charge, Delivery};
use crate::connection::inbox::{Inbox, Source};
use crate::memory::Frame;
use crate::protocol::FrameInfo;
use crate::{Error, Result};

/// A longer copy would keep the worker from other threads.
const COPIED_UNDER_LOCK: usize = 8 << 10;

impl Session {
    /// The delivery for the receiver that has `ahead` others before it, or `None` at the end of a
    /// channel. The outer `None` means that the receiver must wait.
    #[inline]
    pub(crate) fn next(
        &mut self,
        source: Source,
        ahead: usize,
    ) -> Option<Result<Option<Delivery>>> {
        if let Some(mut delivery) = self.inbox(source).and_then(|inbox| inbox.take(ahead)) {
            self.taken(source, std::mem::replace(&mut delivery.charge, Charge::NONE));
            return Some(Ok(Some(delivery)));
        }
        if let Source::Channel(id) = source
            && let Some(ending) = self.channels.ending(id)
        {
            return Some(ending.map(|()| None));
        }
        self.nothing_for(source)
    }

    #[inline(always)]
    fn nothing_for<T>(&mut self, source: Source) -> Option<Result<T>> {
        self.awaited = Some(source);
        self.end().map(Err)
    }

    /// Like [`next`](Self::next), but copies a small payload straight to `into`, and gives its length.
    #[inline(always)]
    pub(crate) fn next_into(
        &mut self,
        tag: u64,
        ahead: usize,
        into: &mut [u8],
        other: &mut Option<Box<Delivery>>,
    ) -> Option<Result<usize>> {
        let source = Source::Tag(tag);
        let Some(inbox) = self.tags.get(tag) else { return self.nothing_for(source) };
        let Some(&Delivery { charge, ref body, .. }) = inbox.peek(ahead) else {
            return self.nothing_for(source);
        };
        let short = |bytes: &&[u8]| bytes.len() <= COPIED_UNDER_LOCK.min(into.len());
        let Some(bytes) = body.bytes().filter(short) else {
            return self.next(source, ahead).map(|next| {
                *other = next?.map(Box::new);
                Ok(0)
            });
        };
        let len = bytes.len();
        into[..len].copy_from_slice(bytes);
        inbox.remove(ahead);
        self.taken(source, charge);
        Some(Ok(len))
    }

    /// The next message's only frame, if that is what it is. A byte stream has one reader.
    pub(crate) fn next_piece(&mut self, channel: u32) -> Option<Bytes> {
        let (Body::Message(message) | Body::Transient(message, _)) =
            &self.channels.inbox(channel)?.peek(0)?.body
        else {
            return None;
        };
        let [Frame::Host(piece)] = message.frames() else { return None };
        let piece = piece.clone();
        self.next(Source::Channel(channel), 0).map(|_| piece)
    }

    pub(crate) fn probe(&mut self, tag: u64) -> Result<Option<FrameInfo>> {
        match self.tags.get(tag).and_then(|inbox| inbox.peek(0)) {
            Some(delivery) => Ok(Some(delivery.body.info())),
            None => self.end().map_or(Ok(None), Err),
        }
    }

    /// Why nothing more will arrive, if so.
    #[inline]
    pub(super) fn end(&self) -> Option<Error> {
        match self.close.may_receive() {
            true => self.ending.reason().cloned(),
            false => Some(self.closed_error()),
        }
    }

    #[inline(always)]
    fn taken(&mut self, source: Source, charge: Charge) {
        if let Source::Tag(tag) = source {
            self.tags.tidy(tag);
        }
        self.credit(flow_of(source), charge);
    }

    #[inline(always)]
    pub(super) fn credit(&mut self, flow: u32, Charge { credit, eager }: Charge) {
        if credit > 0 && self.close.may_receive() {
            self.flows.read(flow, credit).into_iter().for_each(|due| self.outbox.queue(due));
            if eager > 0 {
                self.flows.eager_read(eager).into_iter().for_each(|due| self.outbox.queue(due));
            }
        }
    }

    #[inline]
    pub(super) fn inbox(&mut self, source: Source) -> Option<&mut Inbox> {
        match source {
            Source::Tag(tag) => self.tags.get(tag),
            Source::Channel(id) => self.channels.inbox(id),
        }
    }
}
