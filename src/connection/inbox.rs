//! What has arrived and not been received, and who waits for it.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::delivery::Delivery;
use super::wait::Line;
use crate::ucp::Later;

/// How many empty inboxes are kept for reuse, and the most room that each may have.
const SPARES: usize = 8;
const SPARE_ROOM: usize = 64;

/// The nth receiver in line has a right to the nth delivery. So receives match in the order in which
/// they began, and one that is forgotten holds up only its own delivery.
#[derive(Default)]
pub(super) struct Inbox {
    pub(super) deliveries: VecDeque<Delivery>,
    pub(super) receivers: Line,
}

impl Inbox {
    #[inline]
    pub(super) fn push(&mut self, delivery: Delivery, later: &mut Later) {
        self.deliveries.push_back(delivery);
        self.wake_last(later);
    }

    /// Returns a delivery to its place, ahead of all that arrived after it.
    pub(super) fn put_back(&mut self, delivery: Delivery, later: &mut Later) {
        let position = self.deliveries.partition_point(|other| other.order < delivery.order);
        self.deliveries.insert(position, delivery);
        self.wake_last(later);
    }

    /// Wakes the last receiver that has a delivery, the only one whose luck can just have changed.
    #[inline]
    pub(super) fn wake_last(&self, later: &mut Later) {
        self.receivers.wake(self.deliveries.len().wrapping_sub(1), later);
    }
}

/// An inbox for each tag in use. Once warm, it allocates nothing.
#[derive(Default)]
pub(super) struct Tags {
    pub(super) inboxes: FxHashMap<u64, Box<Inbox>>,
    #[allow(clippy::vec_box, reason = "the boxes move to and from the map")]
    spare: Vec<Box<Inbox>>,
}

impl Tags {
    #[inline]
    pub(super) fn get(&mut self, tag: u64) -> Option<&mut Inbox> {
        self.inboxes.get_mut(&tag).map(Box::as_mut)
    }

    #[inline]
    pub(super) fn open(&mut self, tag: u64) -> &mut Inbox {
        self.inboxes.entry(tag).or_insert_with(|| self.spare.pop().unwrap_or_default())
    }

    /// Forgets the tag if it is not in use. A few idle ones stay, since they are likely to return.
    #[inline]
    pub(super) fn tidy(&mut self, tag: u64) {
        let crowded = self.inboxes.len() > SPARES;
        let idle = |inbox: &mut Inbox| inbox.deliveries.is_empty() && inbox.receivers.len() == 0;
        if crowded && self.get(tag).is_some_and(idle) {
            let inbox = self.inboxes.remove(&tag);
            let reusable = self.spare.len() < SPARES;
            self.spare.extend(
                inbox.filter(|inbox| reusable && inbox.deliveries.capacity() <= SPARE_ROOM),
            );
        }
    }
}
