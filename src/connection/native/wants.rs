//! Tags in any order. All tags share one window, so unread payloads could fill it and keep back the one
//! that a receive waits for. So a sender that is held back says Blocked, its receiver answers Want for
//! each tag that is awaited, and one payload under each of those goes without credit.
//!
//! The receiver's memory stays bounded, by its window and one payload for each receive that it posts.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use super::lifecycle::Lifecycle;
use crate::connection::inbox::Tags;
use crate::protocol::Malformed;
use crate::protocol::record::{MOST_WANTED, Record};

/// The receiver's part.
#[derive(Default)]
pub(super) struct Wants {
    /// Every awaited tag is asked for, until credit is returned and there have been so many arrivals.
    asking_until: Option<u64>,
    asked: FxHashSet<u64>,
    /// How many more payloads may come without credit.
    allowed: usize,
}

impl Wants {
    /// The peer is blocked, after so many `arrivals`.
    pub(super) fn start(&mut self, tags: &Tags, arrivals: u64, life: &mut Lifecycle) {
        if self.asking_until.is_some() {
            return;
        }
        // As many arrivals pay for this walk before there can be another.
        self.asking_until = Some(arrivals + (tags.len() + self.asked.len()) as u64);
        for tag in self.asked.extract_if(|&tag| !tags.is_awaited(tag)) {
            life.tell(Record::Unwant { tag });
        }
        for (tag, _) in tags.iter().filter(|(_, inbox)| inbox.is_awaited()) {
            self.ask(tag, life);
        }
    }

    /// Credit has been returned, so the peer says again if it is blocked.
    pub(super) fn stop(&mut self, arrivals: u64) {
        self.asking_until.take_if(|until| arrivals >= *until);
    }

    /// A receive or probe has found nothing under `tag`.
    #[inline(always)]
    pub(super) fn missed(&mut self, tag: u64, life: &mut Lifecycle) {
        if self.asking_until.is_some() {
            self.ask(tag, life);
        }
    }

    /// A payload has arrived under `tag`, which may have used what was asked.
    #[inline(always)]
    pub(super) fn arrived(&mut self, tag: u64, tags: &Tags, life: &mut Lifecycle) {
        if !self.asked.is_empty() && self.asked.remove(&tag) {
            match tags.is_awaited(tag) {
                true => self.ask(tag, life),
                false => life.tell(Record::Unwant { tag }),
            }
        }
    }

    /// A task has stopped waiting under `tag`.
    pub(super) fn left(&mut self, tag: u64, tags: &Tags, life: &mut Lifecycle) {
        if self.asked.contains(&tag) && !tags.is_awaited(tag) {
            self.asked.remove(&tag);
            life.tell(Record::Unwant { tag });
        }
    }

    /// Whether a payload that has come without credit was allowed to.
    pub(super) fn allows(&mut self) -> bool {
        self.allowed.checked_sub(1).map(|left| self.allowed = left).is_some()
    }

    #[inline(never)]
    fn ask(&mut self, tag: u64, life: &mut Lifecycle) {
        if self.asked.len() < MOST_WANTED && self.asked.insert(tag) {
            self.allowed += 1;
            life.tell(Record::Want { tag });
        }
    }
}

/// The sender's part.
#[derive(Default)]
pub(super) struct Wanted {
    tags: FxHashSet<u64>,
    /// The sends that wait for credit: each one's tag, and its number in the queue.
    waiting: BTreeSet<(u64, u64)>,
}

impl Wanted {
    pub(super) fn add(&mut self, tag: u64) -> Result<(), Malformed> {
        self.tags.insert(tag);
        if self.tags.len() > MOST_WANTED {
            Err(Malformed("it wants too many tags"))
        } else {
            Ok(())
        }
    }

    /// Says whether the tag was wanted.
    pub(super) fn remove(&mut self, tag: u64) -> bool {
        self.tags.remove(&tag)
    }

    pub(super) fn contains(&self, tag: u64) -> bool {
        self.tags.contains(&tag)
    }

    pub(super) fn joined(&mut self, tag: u64, number: u64) {
        self.waiting.insert((tag, number));
    }

    pub(super) fn left(&mut self, tag: u64, number: u64) {
        self.waiting.remove(&(tag, number));
    }

    /// The number of the oldest send that waits under `tag`.
    pub(super) fn oldest(&self, tag: u64) -> Option<u64> {
        self.waiting.range((tag, 0)..=(tag, u64::MAX)).next().map(|&(_, number)| number)
    }
}
