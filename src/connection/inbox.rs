//! What has arrived and not been received, and who waits for it.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::delivery::{Body, Charge, Delivery};
use crate::progress::{Deferred, WaitKey, WaitQueue};
use crate::protocol::record::{self, TAGS};

/// A queue of what has arrived. With a Python peer a tag is UCX's, not the user's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Tag(u64),
    Channel(u32),
}

impl Source {
    /// What it is charged to.
    #[inline(always)]
    pub(super) fn flow(self) -> u32 {
        if let Self::Channel(id) = self { id } else { TAGS }
    }

    /// Names the message that follows `earlier` ones on a connection, if it goes here.
    #[inline]
    pub(super) fn mark(self, earlier: u64) -> u32 {
        record::mark(self.flow(), if let Self::Tag(tag) = self { tag } else { 0 }, earlier)
    }
}

/// How many empty inboxes are kept for reuse, and the most room that each may have.
const SPARES: usize = 8;
const SPARE_ROOM: usize = 64;

/// The nth receiver in the queue has a right to the nth delivery. So receives match in the order in which
/// they began, and one that is forgotten holds up only its own delivery.
#[derive(Default)]
pub(super) struct Inbox {
    deliveries: VecDeque<Delivery>,
    receivers: WaitQueue,
    /// The tasks that wait for there to be any delivery.
    probers: WaitQueue,
}

impl Inbox {
    #[inline]
    pub(super) fn push(&mut self, delivery: Delivery, later: &mut Deferred) {
        self.deliveries.push_back(delivery);
        self.wake_for_arrival(later);
    }

    /// Copies a short `payload` into place, which is quicker than moving a delivery that holds it.
    #[inline(always)]
    pub(super) fn push_tiny(
        &mut self,
        order: u64,
        charge: Charge,
        payload: &[u8],
        later: &mut Deferred,
    ) {
        let delivery = self.deliveries.push_back_mut(Delivery::BLANK);
        (delivery.order, delivery.charge) = (order, charge);
        if let Body::Tiny { len, bytes } = &mut delivery.body {
            *len = payload.len();
            bytes[..*len].copy_from_slice(payload);
        }
        self.wake_for_arrival(later);
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.deliveries.len()
    }

    /// The delivery for the receiver that has `ahead` others before it.
    #[inline]
    pub(super) fn peek(&self, ahead: usize) -> Option<&Delivery> {
        self.deliveries.get(ahead)
    }

    /// Removes what [`peek`](Self::peek) shows.
    #[inline]
    pub(super) fn take(&mut self, ahead: usize) -> Option<Delivery> {
        if ahead == 0 { self.deliveries.pop_front() } else { self.deliveries.remove(ahead) }
    }

    /// Drops what [`peek`](Self::peek) shows, which holds nothing of a user's.
    #[inline(always)]
    pub(super) fn remove(&mut self, ahead: usize) {
        match (ahead, self.deliveries.front()) {
            // It owns nothing, and so need not even be moved.
            (0, Some(Delivery { body: Body::Tiny { .. }, .. })) => {
                std::mem::forget(self.deliveries.pop_front())
            }
            _ => drop(self.deliveries.remove(ahead)),
        }
    }

    pub(super) fn take_all(&mut self) -> VecDeque<Delivery> {
        std::mem::take(&mut self.deliveries)
    }

    #[inline]
    pub(super) fn receivers(&mut self) -> &mut WaitQueue {
        &mut self.receivers
    }

    pub(super) fn probers(&mut self) -> &mut WaitQueue {
        &mut self.probers
    }

    #[inline]
    pub(super) fn position(&self, key: &WaitKey) -> usize {
        self.receivers.position(key)
    }

    /// Whether a task waits that has no delivery.
    pub(super) fn is_awaited(&self) -> bool {
        self.receivers.len().max(self.probers.len().min(1)) > self.deliveries.len()
    }

    /// Wakes the first receiver that has no delivery.
    pub(super) fn wake_next(&self, later: &mut Deferred) {
        self.receivers.wake(self.deliveries.len(), later);
    }

    pub(super) fn wake_all(&self, later: &mut Deferred) {
        self.receivers.wake_all(later);
        self.probers.wake_all(later);
    }

    /// Returns a delivery to its place, ahead of all that arrived after it.
    pub(super) fn put_back(&mut self, delivery: Delivery, later: &mut Deferred) {
        let position = self.deliveries.partition_point(|other| other.order < delivery.order);
        self.deliveries.insert(position, delivery);
        self.wake_for_arrival(later);
    }

    #[inline(always)]
    fn wake_for_arrival(&self, later: &mut Deferred) {
        self.wake_last(later);
        if self.deliveries.len() == 1 {
            self.probers.wake_all(later);
        }
    }

    /// Wakes the last receiver that has a delivery, the only one whose luck can just have changed.
    #[inline]
    pub(super) fn wake_last(&self, later: &mut Deferred) {
        self.receivers.wake(self.deliveries.len().wrapping_sub(1), later);
    }
}

/// An inbox for each tag in use. Once warm, it allocates nothing.
#[derive(Default)]
pub(super) struct Tags {
    inboxes: Slab<Inbox>,
    keys: FxHashMap<u64, usize>,
    /// The entry of `keys` that was used last, and is likely to be next.
    latest: Option<(u64, usize)>,
    spare: Vec<Inbox>,
}

impl Tags {
    #[inline(always)]
    pub(super) fn get(&mut self, tag: u64) -> Option<&mut Inbox> {
        let key = self.key(tag)?;
        self.inboxes.get_mut(key)
    }

    #[inline(always)]
    pub(super) fn open(&mut self, tag: u64) -> &mut Inbox {
        let key = self.key(tag).unwrap_or_else(|| self.add(tag));
        &mut self.inboxes[key]
    }

    /// Forgets the tag if it is not in use. A few idle ones stay, since they are likely to return.
    #[inline(always)]
    pub(super) fn tidy(&mut self, tag: u64) {
        if self.inboxes.len() > SPARES {
            self.remove_if_idle(tag);
        }
    }

    pub(super) fn len(&self) -> usize {
        self.inboxes.len()
    }

    pub(super) fn is_awaited(&self, tag: u64) -> bool {
        self.keys.get(&tag).is_some_and(|&key| self.inboxes[key].is_awaited())
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &Inbox)> {
        self.keys.iter().map(|(&tag, &key)| (tag, &self.inboxes[key]))
    }

    #[inline(always)]
    fn key(&mut self, tag: u64) -> Option<usize> {
        match self.latest {
            Some((latest, key)) if latest == tag => Some(key),
            _ => self.look_up(tag),
        }
    }

    #[inline(never)]
    fn look_up(&mut self, tag: u64) -> Option<usize> {
        let key = *self.keys.get(&tag)?;
        self.latest = Some((tag, key));
        Some(key)
    }

    #[inline(never)]
    fn add(&mut self, tag: u64) -> usize {
        let key = self.inboxes.insert(self.spare.pop().unwrap_or_default());
        self.keys.insert(tag, key);
        key
    }

    fn remove_if_idle(&mut self, tag: u64) {
        let idle = |inbox: &mut Inbox| inbox.deliveries.is_empty() && !inbox.is_awaited();
        if self.get(tag).is_some_and(idle)
            && let Some(key) = self.keys.remove(&tag)
        {
            self.latest = None;
            let inbox = self.inboxes.remove(key);
            if self.spare.len() < SPARES && inbox.deliveries.capacity() <= SPARE_ROOM {
                self.spare.push(inbox);
            }
        }
    }
}
