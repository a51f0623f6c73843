//! Sleeping tasks, in the order in which they came.

use std::collections::VecDeque;
use std::task::Waker;

use super::deferred::Deferred;

/// A task's place in a [`WaitQueue`], once it has had to sleep.
#[derive(Debug, Default)]
pub(crate) struct WaitKey(Option<u64>);

impl WaitKey {
    #[inline]
    pub(super) fn is_queued(&self) -> bool {
        self.0.is_some()
    }

    /// `number` is greater than all earlier ones.
    pub(super) fn set(&mut self, number: u64) {
        self.0 = Some(number);
    }
}

#[derive(Default)]
pub(crate) struct WaitQueue(VecDeque<(u64, Waker)>);

impl WaitQueue {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub(crate) fn wake(&self, position: usize, later: &mut Deferred) {
        if let Some((_, waker)) = self.0.get(position) {
            later.wake(waker);
        }
    }

    #[inline(always)]
    pub(crate) fn wake_all(&self, later: &mut Deferred) {
        if !self.0.is_empty() {
            self.0.iter().for_each(|(_, waker)| later.wake(waker));
        }
    }

    /// How many are ahead of `key`. A newcomer is behind them all.
    #[inline]
    pub(crate) fn position(&self, key: &WaitKey) -> usize {
        key.0.map_or(self.len(), |number| self.0.partition_point(|(other, _)| *other < number))
    }

    pub(super) fn sleep(&mut self, key: &WaitKey, waker: &Waker, later: &mut Deferred) {
        let Some(number) = key.0 else { return };
        let position = self.position(key);
        match self.0.get_mut(position) {
            None => self.0.push_back((number, waker.clone())),
            Some((_, old)) if old.will_wake(waker) => {}
            Some((_, old)) => later.discard(std::mem::replace(old, waker.clone())),
        }
    }

    pub(super) fn remove(&mut self, key: &WaitKey) {
        self.0.remove(self.position(key));
    }
}
