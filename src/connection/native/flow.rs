//! Flow control. A record is charged to its flow, which is a channel or all tags together, and to the
//! connection, until the application has received it.
//!
//! A flow with nothing unread may always send one record. So a record larger than the window still
//! goes, and stalled flows that fill the connection's share cannot stop the others.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::waiting::Stopwatch;
use super::wants::Wanted;
use crate::connection::inbox::Source;
use crate::progress::{Deferred, WaitKey, WaitQueue};
use crate::protocol::Malformed;
use crate::protocol::limits::Limits;
use crate::protocol::record::{Record, TAGS};

/// The accounts of one connection. The records that its methods return are for the caller to send.
pub(super) struct Flows {
    ours: Limits,
    theirs: Limits,
    total: Account,
    /// Eager messages in their records, which have a budget of their own.
    eager: Account,
    tags: Flow,
    channels: FxHashMap<u32, Flow>,
    /// Flows whose senders wait for the connection's credit, which any flow's may make up.
    crowded_out: FxHashSet<u32>,
    wanted: Wanted,
    credit_wait: Stopwatch,
}

#[derive(Default)]
struct Flow {
    account: Account,
    senders: WaitQueue,
    /// We have said that we are blocked, and had no credit since.
    asked: bool,
    /// The peer has said that it is blocked.
    urgent: bool,
}

#[derive(Default)]
struct Account {
    /// Sent, and not credited back.
    sent: usize,
    /// Arrived, and not credited back.
    arrived: usize,
    /// The part of that which the application has received.
    read: usize,
}

/// A macro, so that the other fields can be borrowed beside the flow.
macro_rules! flow {
    ($flows:ident, $id:expr) => {
        if $id == TAGS { Some(&mut $flows.tags) } else { $flows.channels.get_mut(&$id) }
    };
}

impl Flows {
    pub(super) fn new(ours: Limits, theirs: Limits) -> Self {
        let (total, eager, tags, crowded_out, wanted, credit_wait) = Default::default();
        let channels = [(0, Flow::default())].into_iter().collect();
        Self { ours, theirs, total, eager, tags, channels, crowded_out, wanted, credit_wait }
    }

    pub(super) fn open(&mut self, channel: u32) {
        self.channels.insert(channel, Flow::default());
    }

    pub(super) fn remove(&mut self, channel: u32, later: &mut Deferred) {
        later.discard(self.channels.remove(&channel));
    }

    /// Spends the credit for a record. If there is too little, the peer may have to be told.
    #[inline(always)]
    pub(super) fn spend(&mut self, id: u32, charge: usize) -> Result<(), Option<Record<'static>>> {
        let flow = flow!(self, id).ok_or(None)?;
        let crowded = self.total.sent + charge > self.theirs.unread;
        if flow.account.sent > 0 && (crowded || flow.account.sent + charge > self.theirs.window) {
            self.crowded_out.extend(crowded.then_some(id));
            // The peer holds back less than a quarter of the window, which only these can need.
            let stuck = crowded || charge > self.theirs.window / 2;
            return Err(stuck.then(|| self.say_blocked(id)).flatten());
        }
        flow.account.sent += charge;
        self.total.sent += charge;
        Ok(())
    }

    /// Whether [`spend`](Self::spend) or [`overdraw`](Self::overdraw) would succeed.
    pub(super) fn could_spend(&mut self, to: Source, charge: usize) -> bool {
        let has_room = self.total.sent + charge <= self.theirs.unread;
        let has_credit = flow!(self, to.flow()).is_some_and(|Flow { account, .. }| {
            account.sent == 0 || has_room && account.sent + charge <= self.theirs.window
        });
        has_credit || matches!(to, Source::Tag(tag) if self.wanted.contains(tag))
    }

    /// Spends credit that there is not, if the peer has asked for the tag.
    pub(super) fn overdraw(&mut self, tag: u64, charge: usize) -> bool {
        let is_wanted = self.wanted.remove(tag);
        if is_wanted {
            self.tags.account.sent += charge;
            self.total.sent += charge;
        }
        is_wanted
    }

    pub(super) fn want(&mut self, tag: u64, later: &mut Deferred) -> Result<(), Malformed> {
        self.wanted.add(tag)?;
        self.wake_if_wanted(tag, later);
        Ok(())
    }

    pub(super) fn unwant(&mut self, tag: u64) {
        self.wanted.remove(tag);
    }

    fn wake_if_wanted(&self, tag: u64, later: &mut Deferred) {
        if let Some(number) = self.wanted.oldest(tag).filter(|_| self.wanted.contains(tag)) {
            self.tags.senders.wake_number(number, later);
        }
    }

    /// The record that says that the flow is blocked, unless that has been said since its last credit.
    pub(super) fn say_blocked(&mut self, id: u32) -> Option<Record<'static>> {
        let said = std::mem::replace(&mut flow!(self, id)?.asked, true);
        (!said).then_some(Record::Blocked { flow: id })
    }

    /// Whether a channel can be opened within the connection's credit. So that stalled channels cannot
    /// keep all others from opening, it also can once the peer has read all on the `latest` one.
    pub(super) fn has_room_to_open(&self, latest: u32, charge: usize) -> bool {
        self.total.sent + charge <= self.theirs.unread
            || self.channels.get(&latest).is_none_or(|flow| flow.account.sent == 0)
    }

    /// Takes the credit that the peer has sent, and wakes the senders that it may help.
    pub(super) fn refund(
        &mut self,
        id: u32,
        window: u64,
        connection: u64,
        later: &mut Deferred,
    ) -> Result<(), Malformed> {
        if let Some(flow) = flow!(self, id) {
            subtract(&mut flow.account, window)?;
            flow.asked = false;
        }
        subtract(&mut self.total, connection)?;
        for id in self.crowded_out.drain().chain([id]) {
            flow!(self, id).into_iter().for_each(|flow| flow.senders.wake(0, later));
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn arrived(&mut self, id: u32, charge: usize) -> Result<(), Malformed> {
        let flow = flow!(self, id).ok_or(Malformed("data came on an unknown channel"))?;
        let was_empty = flow.account.arrived == 0;
        flow.account.arrived += charge;
        self.total.arrived += charge;
        let over = flow.account.arrived > self.ours.window || self.total.arrived > self.ours.unread;
        if over && !was_empty { Err(Malformed("it sent more than its credit")) } else { Ok(()) }
    }

    /// Notes that the peer is blocked. Returns the credit to send, as [`read`](Self::read) does.
    pub(super) fn blocked(&mut self, id: u32) -> Option<Record<'static>> {
        flow!(self, id)?.urgent = true;
        self.read(id, 0)
    }

    /// Notes that a record was received, and returns the credit to send, if it is time to.
    #[inline(always)]
    pub(super) fn read(&mut self, id: u32, charge: usize) -> Option<Record<'static>> {
        let Flow { account, urgent, .. } = flow!(self, id)?;
        account.read += charge;
        self.total.read += charge;
        let due = account.read >= (self.ours.window / 4).max(1)
            || self.total.read >= (self.ours.unread / 4).max(1)
            || (*urgent && account.read == account.arrived);
        if !due {
            return None;
        }
        *urgent = false;
        Some(Record::Credit { flow: id, window: pay(account), connection: pay(&mut self.total) })
    }

    /// Takes `len` bytes of the peer's budget for eager messages, if there is room.
    pub(super) fn reserve_eager(&mut self, len: usize) -> bool {
        let fits = self.eager.sent + len <= self.theirs.eager_budget();
        self.eager.sent += if fits { len } else { 0 };
        fits
    }

    /// Gives back what the peer has received, or what was never sent.
    pub(super) fn release_eager(&mut self, len: usize) -> Result<(), Malformed> {
        subtract(&mut self.eager, len as u64)
    }

    pub(super) fn eager_arrived(&mut self, len: usize) -> Result<(), Malformed> {
        self.eager.arrived += len;
        let fits = self.eager.arrived <= self.ours.eager_budget();
        if fits { Ok(()) } else { Err(Malformed("it sent more than its budget")) }
    }

    /// Notes that an eager message was received, and returns the room to send, if it is time to.
    pub(super) fn eager_read(&mut self, len: usize) -> Option<Record<'static>> {
        self.eager.read += len;
        let due = self.eager.read >= self.ours.eager_budget() / 4;
        due.then(|| Record::Room { bytes: pay(&mut self.eager) as u32 })
    }

    /// The tasks that wait to send on a flow.
    #[inline]
    pub(super) fn senders(&mut self, id: u32) -> Option<&mut WaitQueue> {
        Some(&mut flow!(self, id)?.senders)
    }

    /// How many senders are ahead of `key`. The oldest under a tag that the peer has asked for passes
    /// those under other tags.
    pub(super) fn position(&mut self, to: Source, key: &WaitKey) -> usize {
        match to {
            Source::Tag(tag)
                if self.wanted.contains(tag) && self.wanted.oldest(tag) == key.number() =>
            {
                0
            }
            _ => self.senders(to.flow()).map_or(0, |senders| senders.position(key)),
        }
    }

    /// A sender has begun to wait.
    pub(super) fn joined(&mut self, to: Source, key: &WaitKey) {
        self.credit_wait.start();
        if let (Source::Tag(tag), Some(number)) = (to, key.number()) {
            self.wanted.joined(tag, number);
        }
    }

    /// Passes on the turn of a sender that has stopped waiting.
    pub(super) fn left(&mut self, to: Source, key: &WaitKey, later: &mut Deferred) {
        self.credit_wait.stop();
        self.senders(to.flow()).into_iter().for_each(|senders| senders.wake(0, later));
        if let (Source::Tag(tag), Some(number)) = (to, key.number()) {
            self.wanted.left(tag, number);
            self.wake_if_wanted(tag, later);
        }
    }

    pub(super) fn credit_wait(&mut self) -> Duration {
        self.credit_wait.total()
    }

    pub(super) fn wake_all(&self, later: &mut Deferred) {
        self.channels.values().chain([&self.tags]).for_each(|flow| flow.senders.wake_all(later));
    }
}

fn subtract(account: &mut Account, amount: u64) -> Result<(), Malformed> {
    let left = usize::try_from(amount).ok().and_then(|amount| account.sent.checked_sub(amount));
    account.sent = left.ok_or(Malformed("more credit came back than was spent"))?;
    Ok(())
}

fn pay(account: &mut Account) -> u64 {
    account.arrived -= account.read;
    std::mem::take(&mut account.read) as u64
}

#[cfg(test)]
mod tests;
