//! The life of channels. Each side ends its sending once and stops its reading once, and a channel
//! is retired when all four have happened.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::connection::inbox::Inbox;
use crate::memory::Message;
use crate::progress::{Deferred, WaitQueue};
use crate::protocol::Malformed;
use crate::protocol::record::TAGS;
use crate::{Error, Result, error};

/// One of a channel's four ends.
#[derive(Clone, Copy)]
pub(super) enum End {
    OurSending,
    OurReading,
    TheirSending,
    TheirReading,
}

#[derive(Default)]
struct Channel {
    inbox: Inbox,
    /// The tasks that wait for sending to be of no more use.
    watchers: WaitQueue,
    /// For each [`End`] that has come: the reset, if it was one.
    ends: [Option<Option<Error>>; 4],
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
    /// With their headers. A side numbers its channels in the order in which it opens them.
    unaccepted: BTreeMap<u32, Message>,
    acceptors: WaitQueue,
    openers: WaitQueue,
}

impl Channels {
    pub(super) fn new(listened: bool, our_limit: usize, their_limit: usize) -> Self {
        Self {
            by_id: [(0, Box::default())].into_iter().collect(),
            next_id: if listened { 2 } else { 1 },
            we_may_open: their_limit,
            they_may_open: our_limit,
            unaccepted: BTreeMap::new(),
            openers: WaitQueue::default(),
            acceptors: WaitQueue::default(),
        }
    }

    pub(super) fn open(&mut self) -> Result<u32> {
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
        self.unaccepted.insert(id, header);
        self.acceptors.wake_all(later);
        Ok(())
    }

    /// The oldest channel that the peer has opened and nobody has accepted, and its header.
    pub(super) fn accept(&mut self) -> Option<(u32, Message)> {
        self.unaccepted.pop_first()
    }

    /// Takes the channel's header if nobody has accepted it, and its opener has ended both directions.
    pub(super) fn take_if_abandoned(&mut self, id: u32) -> Option<Message> {
        let is_in_use = self.is_open(id, End::TheirSending) || self.is_open(id, End::TheirReading);
        if is_in_use { None } else { self.unaccepted.remove(&id) }
    }

    /// Whether the peer allows another channel.
    pub(super) fn may_open(&self) -> bool {
        self.we_may_open > 0
    }

    /// The channel that this side opened last, while the peer reads it.
    pub(super) fn latest(&self) -> Option<u32> {
        self.next_id.checked_sub(2).filter(|&id| id > 0 && self.is_open(id, End::TheirReading))
    }

    #[inline]
    pub(super) fn check_sending(&self, id: u32) -> Result<()> {
        let finished = || error!(Closed, "the channel has been finished; open another");
        let channel = self.by_id.get(&id).ok_or_else(finished)?;
        match refusal(channel) {
            Some(refusal) => Err(refusal),
            None if channel.ends[End::OurSending as usize].is_some() => Err(finished()),
            None => Ok(()),
        }
    }

    /// Why sending is of no use, if the peer has stopped reading or this side has reset.
    pub(super) fn refusal(&self, id: u32) -> Option<Error> {
        refusal(self.by_id.get(&id)?)
    }

    /// Whether the channel exists, and that end of it has yet to come.
    #[inline]
    pub(super) fn is_open(&self, id: u32, end: End) -> bool {
        self.by_id.get(&id).is_some_and(|channel| channel.ends[end as usize].is_none())
    }

    #[inline]
    pub(super) fn inbox(&mut self, id: u32) -> Option<&mut Inbox> {
        Some(&mut self.by_id.get_mut(&id)?.inbox)
    }

    /// The inbox, unless this side has stopped reading.
    #[inline]
    pub(super) fn inbox_if_read(&mut self, id: u32) -> Option<&mut Inbox> {
        let channel = self.by_id.get_mut(&id)?;
        channel.ends[End::OurReading as usize].is_none().then_some(&mut channel.inbox)
    }

    /// How the channel's messages ended, if they have.
    pub(super) fn ending(&self, id: u32) -> Option<Result<()>> {
        let Some(Channel { ends, .. }) = self.by_id.get(&id).map(Box::as_ref) else {
            return Some(Ok(()));
        };
        let end = ends[End::OurReading as usize].as_ref();
        let reset = end.or(ends[End::TheirSending as usize].as_ref())?;
        Some(reset.clone().map_or(Ok(()), Err))
    }

    /// Notes an end, which a `reason` makes a reset. Says whether the channel has now gone.
    pub(super) fn end(
        &mut self,
        id: u32,
        end: End,
        reason: Option<&str>,
        later: &mut Deferred,
    ) -> Result<bool, Malformed> {
        let ended = self.update(id, later, |channel| {
            channel.ends[end as usize] = Some(reason.map(Error::reset));
        });
        ended.ok_or(Malformed("it ended an unknown channel"))
    }

    /// Says whether the channel has now gone.
    pub(super) fn drop_half(&mut self, id: u32, later: &mut Deferred) -> bool {
        self.update(id, later, |channel| channel.halves_dropped += 1) == Some(true)
    }

    fn update(
        &mut self,
        id: u32,
        later: &mut Deferred,
        change: impl FnOnce(&mut Channel),
    ) -> Option<bool> {
        let allowance =
            if self.is_ours(id) { &mut self.we_may_open } else { &mut self.they_may_open };
        let channel = self.by_id.get_mut(&id).filter(|_| id != 0)?;
        change(channel);
        wake(channel, later);
        let over = channel.ends.iter().all(Option::is_some);
        *allowance += usize::from(over && !std::mem::replace(&mut channel.retired, true));
        let gone = over && channel.halves_dropped == 2;
        if gone {
            later.discard(self.by_id.remove(&id));
        }
        self.openers.wake(0, later);
        Some(gone)
    }

    fn is_ours(&self, id: u32) -> bool {
        id % 2 == self.next_id % 2
    }

    pub(super) fn acceptors(&mut self) -> &mut WaitQueue {
        &mut self.acceptors
    }

    pub(super) fn openers(&mut self) -> &mut WaitQueue {
        &mut self.openers
    }

    pub(super) fn watchers(&mut self, id: u32) -> Option<&mut WaitQueue> {
        Some(&mut self.by_id.get_mut(&id)?.watchers)
    }

    pub(super) fn wake_all(&self, later: &mut Deferred) {
        self.by_id.values().for_each(|channel| wake(channel, later));
        self.acceptors.wake_all(later);
        self.openers.wake_all(later);
    }
}

#[inline]
fn refusal(Channel { ends, .. }: &Channel) -> Option<Error> {
    match (&ends[End::OurSending as usize], &ends[End::TheirReading as usize]) {
        (Some(Some(reset)), _) | (_, Some(Some(reset))) => Some(reset.clone()),
        (_, Some(None)) => {
            Some(error!(Stopped, "the peer has dropped its reading end of the channel"))
        }
        _ => None,
    }
}

fn wake(channel: &Channel, later: &mut Deferred) {
    channel.inbox.wake_all(later);
    channel.watchers.wake_all(later);
}
