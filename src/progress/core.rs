//! All that is under a worker's lock.

use std::collections::VecDeque;

use async_task::Runnable;
use smallvec::SmallVec;

use super::deferred::{Deferred, contain};
use super::sessions::Sessions;
use super::spin::Awaited;
use crate::ucp::{Completion, Status, Worker};

/// The most turns that one visit of the loop spends on a worker that stays busy.
const TURNS_PER_VISIT: u32 = 4;
/// After this many spins in a row were wasted, 2 to this power waits go by between spins.
const MOST_MISSES: u32 = 6;

pub(crate) struct Core {
    worker: Option<Worker>,
    sessions: Sessions,
    later: Deferred,
    jobs: VecDeque<Runnable>,
    watch: Watch,
    /// A task is progressing the worker, and will call the loop when it stops.
    spinning: bool,
    /// A task has progressed the worker since the loop last looked.
    spun: bool,
    /// A thread is in a wait in which it sleeps on the descriptor, and so serves the tasks too.
    has_keeper: bool,
    /// One has been at work since the loop last looked.
    kept: bool,
    /// Something has happened since the loop last looked.
    active: bool,
    /// Something has happened that a sleeping loop may need to know.
    changed: bool,
    /// The descriptor has signalled since the loop last polled. It does so once for each event, and
    /// UCX lets a worker be armed with data waiting in its sockets.
    signalled: bool,
    /// How many idle turns take about a microsecond.
    burst: u32,
    misses: u32,
    skips: u32,
}

/// How the loop watches a worker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Watch {
    Polling,
    /// Tasks are progressing it. It is not armed, so its peers make no system calls.
    Standby,
    Armed,
    /// On a timer, because UCX refuses to be armed.
    Stalled,
}

/// What the loop finds at a worker.
pub(super) enum Visit {
    Stopped,
    LeftToTasks,
    LeftToKeeper,
    Polled { busy: bool, woke_a_task: bool, used_device: bool, awaited: Awaited },
}

pub(super) enum Arming {
    /// The loop can forget it. That is also so of one that has stopped.
    Armed,
    /// Something has happened since the loop's visit.
    Busy,
    Refused,
    Stalled,
}

impl Core {
    pub(super) fn new(worker: Worker, burst: u32) -> Self {
        // The first call brings it to the loop.
        Self { worker: Some(worker), watch: Watch::Armed, changed: true, burst, ..Self::stopped() }
    }

    /// One with no worker, which never calls the loop.
    pub(super) fn stopped() -> Self {
        Self {
            worker: None,
            sessions: Sessions::default(),
            later: Deferred::default(),
            jobs: VecDeque::new(),
            watch: Watch::Polling,
            spinning: false,
            spun: false,
            has_keeper: false,
            kept: false,
            active: false,
            changed: false,
            signalled: false,
            burst: 0,
            misses: 0,
            skips: 0,
        }
    }

    pub(crate) fn worker(&mut self) -> Result<&mut Worker, Status> {
        self.worker.as_mut().ok_or(Status::CANCELED)
    }

    #[inline(always)]
    pub(super) fn parts(&mut self) -> (&mut Sessions, Option<&mut Worker>, &mut Deferred) {
        (&mut self.sessions, self.worker.as_mut(), &mut self.later)
    }

    /// Progresses the worker once, and says if anything happened.
    #[inline(always)]
    pub(crate) fn turn(&mut self) -> bool {
        let Self { worker: Some(worker), sessions, later, .. } = self else { return false };
        let busy = worker.progress(&mut |record| sessions.record(record, later));
        if busy {
            sessions.after_progress(worker, later);
            (self.active, self.changed) = (true, true);
        }
        busy
    }

    /// Takes turns until something happens, for about a microsecond among `sharing` workers, or just
    /// one if a job is due.
    #[inline]
    pub(super) fn burst(&mut self, sharing: usize) -> bool {
        let turns = match sharing {
            _ if !self.jobs.is_empty() => 1,
            1 => self.burst,
            _ => (self.burst / sharing as u32).max(1),
        };
        let busy = (0..turns).any(|_| self.turn());
        if !busy {
            self.sessions.polled_in_vain();
        }
        busy
    }

    /// Whether an idle turn only reads memory. Otherwise it makes a system call.
    pub(super) fn turns_cheaply(&self) -> bool {
        self.burst >= 8
    }

    /// The loop's share of a visit that needs the lock. `None` unless it has to stop there.
    pub(super) fn start_visit(&mut self, sharing: usize) -> Option<Visit> {
        if self.worker.is_none() {
            return Some(Visit::Stopped);
        }
        if self.is_held() {
            self.watch = Watch::Armed;
            return Some(Visit::Stopped);
        }
        if std::mem::take(&mut self.kept) && self.awaited() != Awaited::Transfer {
            (self.watch, self.spun) = (Watch::Standby, false);
            return Some(Visit::LeftToKeeper);
        }
        if self.spinning || (std::mem::take(&mut self.spun) && self.awaited() == Awaited::Nothing) {
            self.watch = Watch::Standby;
            return Some(Visit::LeftToTasks);
        }
        (self.watch, self.signalled) = (Watch::Polling, false);
        if self.burst(sharing) {
            (1..TURNS_PER_VISIT)
                .all(|_| !self.wakes_a_task() && self.jobs.is_empty() && self.turn());
        }
        None
    }

    pub(super) fn end_visit(&mut self, woke_a_task: bool) -> Visit {
        Visit::Polled {
            busy: std::mem::take(&mut self.active) || !self.jobs.is_empty(),
            woke_a_task,
            used_device: self.worker.as_mut().is_some_and(Worker::take_used_device),
            awaited: self.awaited(),
        }
    }

    /// If UCX refuses and it `may_stall`, it is left to a timer.
    pub(super) fn arm(&mut self, may_stall: bool) -> Arming {
        if self.worker.is_none() {
            return Arming::Armed;
        }
        let is_tended = self.spinning || self.kept;
        if self.is_held() || self.active || self.signalled || is_tended || !self.jobs.is_empty() {
            return Arming::Busy;
        }
        let try_arming = |core: &mut Self| core.worker.as_mut().is_some_and(Worker::arm);
        // The first refusal is usually a stale signal, which the attempt has cleared.
        let is_armed = try_arming(self) || (!self.turn() && try_arming(self));
        let (watch, arming) = match is_armed && !self.catch_up_on_rdma() {
            true => (Watch::Armed, Arming::Armed),
            false if self.active => return Arming::Busy,
            false if may_stall => (Watch::Stalled, Arming::Stalled),
            false => return Arming::Refused,
        };
        (self.watch, self.changed) = (watch, false);
        arming
    }

    /// Takes the turn that must follow arming, and says if anything happened. An adapter need not signal
    /// a completion that came between the last turn and the arming, and UCX does not look for one.
    fn catch_up_on_rdma(&mut self) -> bool {
        self.worker.as_ref().is_some_and(Worker::may_use_rdma) && self.turn()
    }

    /// Says whether the calling thread is to be the keeper, until it stops. A network worker has none,
    /// since other connections would depend on it.
    pub(super) fn start_keeping(&mut self) -> bool {
        self.turns_cheaply() && !std::mem::replace(&mut self.has_keeper, true)
    }

    /// Unless the keeper is likely to be `back_soon`, the loop takes over at once.
    pub(super) fn stop_keeping(&mut self, back_soon: bool) {
        (self.has_keeper, self.kept) = (false, back_soon);
        self.changed |= !back_soon;
    }

    /// Arms the worker for its keeper, unless it needs the loop.
    pub(super) fn arm_for_keeper(&mut self) -> Arming {
        if self.spinning || self.awaited() == Awaited::Transfer {
            return Arming::Refused;
        }
        // This may take a signal from a loop that sleeps, which is therefore called.
        self.changed |= matches!(self.watch, Watch::Armed | Watch::Stalled);
        self.kept = true;
        // The first refusal is usually the signal that woke it.
        for _ in 0..2 {
            if self.worker.as_mut().is_some_and(Worker::arm) {
                return Arming::Armed;
            }
            if self.turn() {
                return Arming::Busy;
            }
        }
        Arming::Refused
    }

    /// While the worker is held, the loop forgets it. Letting it go calls the loop.
    pub(crate) fn hold(&mut self, on: bool) {
        self.worker.iter_mut().for_each(|worker| worker.hold(on));
        self.note_signal();
    }

    fn is_held(&self) -> bool {
        self.worker.as_ref().is_some_and(Worker::is_held)
    }

    /// Notes that the worker's descriptor has become readable.
    pub(super) fn note_signal(&mut self) {
        self.signalled = true;
        self.changed |= matches!(self.watch, Watch::Armed | Watch::Stalled);
    }

    /// What would be held up if nobody progressed the worker for a millisecond.
    fn awaited(&self) -> Awaited {
        if !self.jobs.is_empty() || self.worker.as_ref().is_some_and(Worker::has_requests) {
            Awaited::Transfer
        } else if self.sessions.is_awaited() {
            Awaited::Message
        } else {
            Awaited::Nothing
        }
    }

    /// Whether a task is progressing the worker.
    #[inline]
    pub(super) fn is_spinning(&self) -> bool {
        self.spinning
    }

    /// Lets a task progress the worker, and says whether it may keep at it, if it `wants` to.
    #[inline]
    pub(super) fn start_spinning(&mut self, wants: bool) -> bool {
        let spins = wants && self.skips == 0;
        self.skips = self.skips.saturating_sub(1);
        self.spinning = true;
        spins
    }

    /// The task has what it waited for, if it `spun` for that or not.
    #[inline]
    pub(super) fn end_spinning(&mut self, spun: bool) {
        self.spinning = false;
        if spun {
            (self.spun, self.misses) = (true, 0);
        }
    }

    /// The task goes to sleep, perhaps having `missed`: spun for the whole time in vain.
    pub(super) fn give_up_spinning(&mut self, missed: bool) {
        if missed {
            self.skips = (1 << self.misses) - 1;
            self.misses = MOST_MISSES.min(self.misses + 1);
        }
        self.spinning = false;
        self.note_sleeper();
    }

    /// A task is about to sleep until the loop has progressed the worker.
    fn note_sleeper(&mut self) {
        self.changed |= self.watch != Watch::Armed;
    }

    /// Gives the job back if the worker has gone.
    pub(super) fn schedule(&mut self, job: Runnable) -> Result<(), Runnable> {
        if self.worker.is_none() {
            return Err(job);
        }
        self.jobs.push_back(job);
        self.changed = true;
        Ok(())
    }

    #[inline]
    pub(super) fn jobs_due(&self) -> usize {
        self.jobs.len()
    }

    pub(super) fn next_job(&mut self) -> Option<Runnable> {
        self.active |= !self.jobs.is_empty();
        self.jobs.pop_front()
    }

    #[inline]
    pub(super) fn wakes_a_task(&self) -> bool {
        self.later.wakes_a_task()
    }

    #[inline]
    pub(super) fn has_completions(&self) -> bool {
        self.worker.as_ref().is_some_and(Worker::has_completions)
    }

    /// Fails all that waits on the worker, and gives up the worker and its jobs.
    pub(super) fn stop(&mut self) -> (Option<Worker>, VecDeque<Runnable>) {
        self.sessions.stopped(&mut self.later);
        self.changed = true;
        (self.worker.take(), std::mem::take(&mut self.jobs))
    }

    /// Keeps everyone from the worker, which is never destroyed.
    pub(super) fn freeze(&mut self) {
        std::mem::forget(self.worker.take());
    }

    /// Runs before the lock is released. If the loop must be called, says how it was watching.
    #[inline(always)]
    pub(super) fn call_due(&mut self) -> Option<Watch> {
        if let Some(worker) = &mut self.worker {
            worker.handle_events();
            let activity = worker.take_activity();
            self.active |= activity.posted | activity.sent;
            self.changed |= activity.posted;
        }
        if self.spinning || !std::mem::take(&mut self.changed) {
            return None;
        }
        let calls = match self.watch {
            Watch::Armed | Watch::Stalled => true,
            Watch::Standby => self.ends_standby(),
            Watch::Polling => false,
        };
        calls.then(|| std::mem::replace(&mut self.watch, Watch::Polling))
    }

    #[inline]
    fn ends_standby(&mut self) -> bool {
        let ends = match self.awaited() {
            Awaited::Nothing => false,
            Awaited::Message => !self.has_keeper,
            Awaited::Transfer | Awaited::GpuTransfer => true,
        };
        self.kept &= !ends;
        ends
    }

    #[inline(always)]
    pub(super) fn has_deferred(&self) -> bool {
        self.has_completions() | !self.later.is_empty()
    }

    /// Returns the work that must wait until the lock is released.
    pub(super) fn take_deferred(&mut self) -> impl FnOnce() + use<> {
        let deferred = self.later.take();
        let completions: SmallVec<[Completion; 2]> =
            self.worker.iter_mut().flat_map(Worker::take_completions).collect();
        move || {
            completions.into_iter().for_each(|completion| contain(|| completion.run()));
            deferred();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ucp::Context;

    /// On a multi-thread runtime, the signal can come between the loop's last poll and its arming.
    #[test]
    fn a_worker_that_has_signalled_is_polled_again_before_it_is_armed() {
        let options = [("TLS", "tcp"), ("NET_DEVICES", "lo")].map(|(a, b)| (a.into(), b.into()));
        let mut core = Core::new(Worker::new(Context::new(&options.into()).unwrap()).unwrap(), 1);
        let visit = |core: &mut Core| {
            assert!(core.start_visit(1).is_none());
            matches!(core.end_visit(false), Visit::Polled { busy: true, .. })
        };
        assert!((0..100).any(|_| !visit(&mut core)));

        core.note_signal();
        assert!(matches!(core.arm(false), Arming::Busy));
        visit(&mut core);
        assert!(matches!(core.arm(false), Arming::Armed));
    }
}
