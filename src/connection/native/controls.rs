//! The peer's records about grants, between their arrival and the job that acts on them.

use std::collections::VecDeque;

use crate::progress::{Deferred, WaitQueue};

#[derive(Default)]
pub(super) struct Controls {
    records: VecDeque<Vec<u8>>,
    /// Whether any has ever come. A connection that has no use for the job never starts it.
    is_used: bool,
    readers: WaitQueue,
}

impl Controls {
    /// Says whether it is the first.
    pub(super) fn push(&mut self, record: &[u8], later: &mut Deferred) -> bool {
        self.records.push_back(record.into());
        self.readers.wake_all(later);
        !std::mem::replace(&mut self.is_used, true)
    }

    pub(super) fn pop(&mut self) -> Option<Vec<u8>> {
        self.records.pop_front()
    }

    pub(super) fn is_used(&self) -> bool {
        self.is_used
    }

    pub(super) fn readers(&mut self) -> &mut WaitQueue {
        &mut self.readers
    }
}
