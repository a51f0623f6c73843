//! What must not happen under a worker's lock: waking a task, and dropping what a user owns.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;

use smallvec::SmallVec;

/// What is put off until the lock is released.
#[derive(Default)]
pub(crate) struct Deferred {
    wakers: Vec<Waker>,
    /// To be dropped unwoken. A waker may own its task, and so anything that the task holds.
    spent: Vec<Waker>,
    garbage: Vec<Box<dyn Send>>,
}

impl Deferred {
    pub(crate) fn wake(&mut self, waker: &Waker) {
        self.wakers.push(waker.clone());
    }

    pub(super) fn discard_waker(&mut self, waker: Waker) {
        self.spent.push(waker);
    }

    pub(crate) fn discard(&mut self, value: impl Send + 'static) {
        self.garbage.push(Box::new(value));
    }

    #[inline]
    pub(super) fn wakes_a_task(&self) -> bool {
        !self.wakers.is_empty()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.spent.is_empty() && self.garbage.is_empty()
    }

    /// Returns the work, to be done once the lock is released.
    pub(super) fn take(&mut self) -> impl FnOnce() + use<> {
        // Drained, so that the list keeps its room and a wake-up allocates nothing.
        let wakers: SmallVec<[Waker; 4]> = self.wakers.drain(..).collect();
        let spent: SmallVec<[Waker; 2]> = self.spent.drain(..).collect();
        let garbage = std::mem::take(&mut self.garbage);
        move || {
            wakers.into_iter().for_each(|waker| contain(|| waker.wake()));
            spent.into_iter().for_each(|waker| contain(|| drop(waker)));
            garbage.into_iter().for_each(|value| contain(|| drop(value)));
        }
    }
}

/// Runs a user's waker or destructor. Its panic would unwind through whichever unrelated operation
/// has just released the lock, so it goes no further than the panic hook.
pub(super) fn contain(action: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(action));
}
