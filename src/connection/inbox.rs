//! What has arrived and not been received, and who waits for it.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::delivery::Delivery;
use super::wait::WaitQueue;
use crate::ucp::Deferred;

/// How many empty inboxes are kept for reuse, and the most room that each may have.
const SPARES: usize = 8;
const SPARE_ROOM: usize = 64;

/// The nth receiver in line has a right to the nth delivery. So receives match in the order in which
/// they began, and one that is forgotten holds up only its own delivery.
#[derive(Default)]
pub(super) struct Inbox {
    pub(super) deliveries: VecDeque<Delivery>,
    pub(super) receivers: WaitQueue,
}

impl Inbox {
    #[inline]
    pub(super) fn push(&mut self, delivery: Delivery, later: &mut Deferred) {
        self.deliveries.push_back(delivery);
        self.wake_last(later);
    }

    /// Returns a delivery to its place, ahead of all that arrived after it.
    pub(super) fn put_back(&mut self, delivery: Delivery, later: &mut Deferred) {
        let position = self.deliveries.partition_point(|other| other.order < delivery.order);
        self.deliveries.insert(position, delivery);
        self.wake_last(later);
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
        let idle = |inbox: &mut Inbox| inbox.deliveries.is_empty() && inbox.receivers.len() == 0;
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
