//! Sleeping tasks, in the order in which they came.

use std::collections::VecDeque;
use std::task::Waker;

use smallvec::SmallVec;

use super::deferred::Deferred;

/// A task's place in a [`WaitQueue`], once it has had to sleep.
#[derive(Debug, Default)]
pub(crate) struct WaitKey(Option<u64>);

impl WaitKey {
    #[inline]
    pub(super) fn is_queued(&self) -> bool {
        self.0.is_some()
    }

    /// Greater for a task that came later. `None` for one that has not had to sleep.
    pub(crate) fn number(&self) -> Option<u64> {
        self.0
    }

    /// `number` is greater than all earlier ones.
    pub(super) fn set(&mut self, number: u64) {
        self.0 = Some(number);
    }
}

/// The most tasks in one run.
const RUN: usize = 512;

/// It is kept in runs, so that a task leaves the middle of a long queue without moving all the others.
/// No run is empty, unless it is the only one.
#[derive(Default)]
pub(crate) struct WaitQueue {
    runs: SmallVec<[VecDeque<(u64, Waker)>; 1]>,
    len: usize,
}

impl WaitQueue {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn wake(&self, mut position: usize, later: &mut Deferred) {
        if position >= self.len {
            return;
        }
        for run in &self.runs {
            match run.get(position) {
                Some((_, waker)) => return later.wake(waker),
                None => position -= run.len(),
            }
        }
    }

    /// Wakes the task whose key has this number.
    pub(crate) fn wake_number(&self, number: u64, later: &mut Deferred) {
        if let Some((run, index)) = self.find(number) {
            later.wake(&self.runs[run][index].1);
        }
    }

    #[inline(always)]
    pub(crate) fn wake_all(&self, later: &mut Deferred) {
        if self.len > 0 {
            self.runs.iter().flatten().for_each(|(_, waker)| later.wake(waker));
        }
    }

    /// How many are ahead of `key`. A newcomer is behind them all.
    #[inline]
    pub(crate) fn position(&self, key: &WaitKey) -> usize {
        let Some((run, index)) = key.0.and_then(|number| self.find(number)) else {
            return self.len;
        };
        index + self.runs[..run].iter().map(VecDeque::len).sum::<usize>()
    }

    pub(super) fn sleep(&mut self, key: &WaitKey, waker: &Waker, later: &mut Deferred) {
        let Some(number) = key.0 else { return };
        if let Some((run, index)) = self.find(number) {
            let (_, old) = &mut self.runs[run][index];
            if !old.will_wake(waker) {
                later.discard_waker(std::mem::replace(old, waker.clone()));
            }
            return;
        }
        self.len += 1;
        match self.runs.last_mut() {
            Some(run) if run.len() < RUN => run.push_back((number, waker.clone())),
            _ => self.runs.push([(number, waker.clone())].into()),
        }
    }

    pub(super) fn remove(&mut self, key: &WaitKey, later: &mut Deferred) {
        let Some((run, index)) = key.0.and_then(|number| self.find(number)) else { return };
        self.runs[run].remove(index).into_iter().for_each(|(_, waker)| later.discard_waker(waker));
        self.len -= 1;
        if self.runs[run].is_empty() && self.runs.len() > 1 {
            self.runs.remove(run);
        }
    }

    /// The run of the task whose key has this number, and its index there.
    fn find(&self, number: u64) -> Option<(usize, usize)> {
        let run = self.runs.partition_point(|run| run.back().is_some_and(|last| last.0 < number));
        let index = self.runs.get(run)?.binary_search_by_key(&number, |task| task.0).ok()?;
        Some((run, index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_hold_across_runs_as_tasks_leave() {
        let (mut queue, mut later) = (WaitQueue::default(), Deferred::default());
        let mut keys: Vec<_> = (0..4 * RUN as u64).map(|number| WaitKey(Some(number))).collect();
        keys.iter().for_each(|key| queue.sleep(key, Waker::noop(), &mut later));
        let mut random = fastrand::Rng::with_seed(1);
        while !keys.is_empty() {
            let position = random.usize(..keys.len());
            assert_eq!(queue.position(&keys[position]), position);
            queue.remove(&keys.remove(position), &mut later);
            assert_eq!(queue.position(&WaitKey::default()), keys.len());
        }
    }
}
