//! The life of channels. Each side ends its sending once and stops its reading once, and a channel
//! is retired when all four have happened.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::inbox::Inbox;
use super::session::{Flow, Session};
use super::wait::{WaitFor, WaitQueue};
use super::{Connection, Peer};
use crate::protocol::record::{LONGEST_REASON, Record, TAGS};
use crate::protocol::{Malformed, credit};
use crate::ucp::Deferred;
use crate::{Error, Message, Result, error};

/// How one of a channel's four ends came about: `None` in the ordinary way, or by a reset.
type Ending = Option<Error>;

#[derive(Default)]
pub(super) struct Channel {
    pub(super) flow: Flow,
    pub(super) inbox: Inbox,
    pub(super) watchers: WaitQueue,
    we_ended: Option<Ending>,
    we_stopped: Option<Ending>,
    they_ended: Option<Ending>,
    they_stopped: Option<Ending>,
    retired: bool,
    /// How many of its two halves the application has dropped.
    halves_dropped: u8,
}

pub(super) struct Channels {
    /// Channel 0 always exists. The connecting side's are odd, and the listening side's even.
    by_id: FxHashMap<u32, Box<Channel>>,
    next_id: u32,
    /// How many more each side may open.
    we_may_open: usize,
    they_may_open: usize,
    unaccepted: VecDeque<(u32, Message)>,
    pub(super) acceptors: WaitQueue,
}

impl Connection {
    pub(crate) fn open_channel(&self, header: &[u8]) -> Result<u32> {
        self.rust_limits("a channel")?.check(header.len(), 0, 0)?;
        self.with(|session, io| {
            session.check_open()?;
            let worker = io.worker.as_mut().ok_or_else(super::shutdown)?;
            let channel = session.channels.open()?;
            // A new flow is always admitted.
            session.admit(channel, credit::charge(header.len(), 0, false), 0)?;
            session.outbox.send(worker, |out| {
                Record::Open { channel, header }.encode(out);
                0
            });
            Ok(channel)
        })
    }

    pub(crate) async fn accept_channel(&self) -> Result<(u32, Message)> {
        self.rust_limits("a channel")?;
        self.wait(WaitFor::Accept, |session, _, _| match session.channels.unaccepted.pop_front() {
            Some((id, header)) => {
                session.credit(id, credit::charge(header.raw_header().len(), 0, false));
                Some(Ok((id, header)))
            }
            None => session.end().map(Err),
        })
        .await
    }

    pub(crate) fn finish_channel(&self, id: u32) {
        self.with(|session, io| session.end_sending(id, None, io.later));
    }

    pub(crate) fn reset_channel(&self, id: u32, reason: &str) {
        let reason = Some(&reason[..reason.floor_char_boundary(LONGEST_REASON)]);
        self.with(|session, io| {
            session.end_sending(id, reason, io.later);
            session.stop_reading(id, reason, io.later);
        });
    }

    pub(crate) fn drop_channel_half(&self, id: u32, reading: bool) {
        self.with(|session, io| {
            if reading {
                session.stop_reading(id, None, io.later);
            } else {
                session.end_sending(id, None, io.later);
            }
            let _ = session.channels.update(id, io.later, |channel| channel.halves_dropped += 1);
        });
    }

    /// Waits until nothing more can be sent on the channel, and says why.
    pub(crate) async fn channel_stopped(&self, id: u32) -> Error {
        self.wait(WaitFor::Stopped(id), |session, _, _| {
            let reason = session.channels.get(id).and_then(|channel| channel.refusal());
            reason.or_else(|| session.check_open().err())
        })
        .await
    }

    #[inline]
    pub(super) fn rust_limits(&self, what: &str) -> Result<&crate::protocol::limits::Limits> {
        match &self.peer {
            Peer::Rust { limits, .. } => Ok(limits),
            Peer::Python { .. } => Err(error!(
                Unsupported,
                "{what} needs a Rust peer, and {} is a Python one; use tags or messages",
                self.peer_addr
            )),
        }
    }
}

impl Session {
    fn end_sending(&mut self, id: u32, reason: Option<&str>, later: &mut Deferred) {
        if self.channels.get(id).is_some_and(|channel| channel.we_ended.is_none()) {
            let _ = self
                .channels
                .update(id, later, |channel| channel.we_ended = Some(reason.map(Error::reset)));
            self.tell(Record::End { channel: id, reason });
        }
    }

    fn stop_reading(&mut self, id: u32, reason: Option<&str>, later: &mut Deferred) {
        let Some(channel) = self.channels.get(id).filter(|channel| channel.we_stopped.is_none())
        else {
            return;
        };
        let unread = std::mem::take(&mut channel.inbox.deliveries);
        let _ = self
            .channels
            .update(id, later, |channel| channel.we_stopped = Some(reason.map(Error::reset)));
        self.tell(Record::Stop { channel: id, reason });
        unread.into_iter().for_each(|delivery| self.drop_unread(id, delivery, later));
    }

    fn tell(&mut self, record: Record<'_>) {
        if self.failure.is_none() && !self.sent_settled {
            self.outbox.queue(record);
        }
    }
}

impl Channels {
    pub(super) fn new(listened: bool, our_limit: usize, their_limit: usize) -> Self {
        Self {
            by_id: [(0, Box::default())].into_iter().collect(),
            next_id: if listened { 2 } else { 1 },
            we_may_open: their_limit,
            they_may_open: our_limit,
            unaccepted: VecDeque::new(),
            acceptors: WaitQueue::default(),
        }
    }

    #[inline]
    pub(super) fn get(&mut self, id: u32) -> Option<&mut Channel> {
        self.by_id.get_mut(&id).map(Box::as_mut)
    }

    fn open(&mut self) -> Result<u32> {
        let id = self.next_id;
        if self.we_may_open == 0 || id >= TAGS - 2 {
            return Err(error!(
                LimitExceeded,
                "the peer allows no more open channels; drop some on both sides, or raise its `max_channels`"
            ));
        }
        self.we_may_open -= 1;
        self.next_id += 2;
        self.by_id.insert(id, Box::default());
        Ok(id)
    }

    #[inline]
    pub(super) fn open_for_sending(&mut self, id: u32) -> Result<&mut Channel> {
        let finished = || error!(Closed, "the channel has been finished; open another");
        let channel = self.get(id).ok_or_else(finished)?;
        match channel.refusal() {
            Some(refusal) => Err(refusal),
            None if channel.we_ended.is_some() => Err(finished()),
            None => Ok(channel),
        }
    }

    #[inline]
    pub(super) fn open_for_reading(&mut self, id: u32) -> Option<&mut Inbox> {
        self.get(id)
            .filter(|channel| channel.we_stopped.is_none())
            .map(|channel| &mut channel.inbox)
    }

    /// How the channel's messages ended, if they have.
    pub(super) fn ending(&mut self, id: u32) -> Option<Result<()>> {
        let Some(channel) = self.get(id) else { return Some(Ok(())) };
        let ending = channel.we_stopped.clone().or_else(|| channel.they_ended.clone())?;
        Some(ending.map_or(Ok(()), Err))
    }

    pub(super) fn check_arrival(&mut self, id: u32) -> Result<(), Malformed> {
        let open = self.get(id).is_some_and(|channel| channel.they_ended.is_none());
        if open { Ok(()) } else { Err(Malformed("a message came on a channel that is not open")) }
    }

    pub(super) fn opened_by_peer(
        &mut self,
        id: u32,
        header: Message,
        later: &mut Deferred,
    ) -> Result<(), Malformed> {
        if self.is_ours(id) || id == TAGS || self.by_id.contains_key(&id) || self.they_may_open == 0
        {
            return Err(Malformed("it opened a channel that it may not"));
        }
        self.they_may_open -= 1;
        self.by_id.insert(id, Box::default());
        self.unaccepted.push_back((id, header));
        self.acceptors.wake_all(later);
        Ok(())
    }

    pub(super) fn ended_by_peer(
        &mut self,
        id: u32,
        reason: Option<&str>,
        later: &mut Deferred,
    ) -> Result<(), Malformed> {
        self.update(id, later, |channel| channel.they_ended = Some(reason.map(Error::reset)))
    }

    pub(super) fn stopped_by_peer(
        &mut self,
        id: u32,
        reason: Option<&str>,
        later: &mut Deferred,
    ) -> Result<(), Malformed> {
        self.update(id, later, |channel| channel.they_stopped = Some(reason.map(Error::reset)))
    }

    fn update(
        &mut self,
        id: u32,
        later: &mut Deferred,
        change: impl FnOnce(&mut Channel),
    ) -> Result<(), Malformed> {
        let allowance =
            if self.is_ours(id) { &mut self.we_may_open } else { &mut self.they_may_open };
        let channel = self
            .by_id
            .get_mut(&id)
            .filter(|_| id != 0)
            .ok_or(Malformed("it ended an unknown channel"))?;
        change(channel);
        channel.wake_all(later);
        let ends =
            [&channel.we_ended, &channel.we_stopped, &channel.they_ended, &channel.they_stopped];
        if ends.iter().all(|end| end.is_some()) {
            *allowance += usize::from(!std::mem::replace(&mut channel.retired, true));
            if channel.halves_dropped == 2 {
                later.discard(self.by_id.remove(&id));
            }
        }
        Ok(())
    }

    fn is_ours(&self, id: u32) -> bool {
        id % 2 == self.next_id % 2
    }

    pub(super) fn wake_all(&self, later: &mut Deferred) {
        self.by_id.values().for_each(|channel| channel.wake_all(later));
        self.acceptors.wake_all(later);
    }
}

impl Channel {
    /// Why sending is of no use, if the peer has stopped reading or this side has reset.
    #[inline]
    fn refusal(&self) -> Option<Error> {
        match (&self.we_ended, &self.they_stopped) {
            (Some(Some(reset)), _) | (_, Some(Some(reset))) => Some(reset.clone()),
            (_, Some(None)) => {
                Some(error!(Stopped, "the peer has dropped its reading end of the channel"))
            }
            _ => None,
        }
    }

    fn wake_all(&self, later: &mut Deferred) {
        for line in [&self.inbox.receivers, &self.flow.senders, &self.watchers] {
            line.wake_all(later);
        }
    }
}
