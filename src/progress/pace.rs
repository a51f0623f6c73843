//! Sharing a runtime's thread with its other tasks, its timers and its sockets, and its core with
//! other threads.

use std::cell::Cell;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crate::process::yielding;

/// How long a task may keep its thread.
pub(crate) const SLICE: Duration = Duration::from_micros(100);
/// Reading the clock costs as much as a small send, so only every so many operations do.
const OPERATIONS_PER_LOOK: u32 = 16;

/// A task's yield that takes this long has gone to other tasks. It then does not spin for so many waits.
const TASKS_RAN: Duration = Duration::from_micros(15);
const WAITS_WITHOUT_SPINNING: u32 = 32;

/// While it polls in vain, the loop offers its core to other threads this often.
const OFFER_EVERY: Duration = Duration::from_micros(8);
/// After one has taken it, the loop offers it at the start of each wait for this long.
const WANTED: Duration = Duration::from_millis(1);
/// A thread that keeps the core for this long is computing, and not just answering.
const LONG_YIELD: Duration = Duration::from_micros(500);
/// Two such yields within this much polling show that the core is crowded, for as long again. That
/// time doubles while they keep coming, so a thread that runs only now and then costs little.
const CROWDED: Duration = Duration::from_millis(8);
const LONGEST_CROWDED: Duration = Duration::from_millis(128);

thread_local! {
    static OPERATIONS: Cell<u32> = const { Cell::new(0) };
    static SLICE_START: Cell<Option<Instant>> = const { Cell::new(None) };
    /// The task that last had a long operation.
    static LONG_RUNNER: Cell<*const ()> = const { Cell::new(std::ptr::null()) };
    static YIELDED_AT: Cell<Option<Instant>> = const { Cell::new(None) };
    /// The worker of this thread's last wait, and how many more waits are not to spin.
    static LAST_WAIT: Cell<(usize, u32)> = const { Cell::new((0, 0)) };
    /// The running task waits [`for_one_peer`].
    static FOR_ONE_PEER: Cell<bool> = const { Cell::new(false) };
    /// Such a task has spun since a loop last ran on this thread.
    static SPUN_FOR_ONE_PEER: Cell<bool> = const { Cell::new(false) };
    static IN_JOB: Cell<bool> = const { Cell::new(false) };
}

/// Yields if this thread has gone a whole slice without doing so.
#[inline]
pub(crate) fn poll_proceed(cx: &mut Context<'_>) -> Poll<()> {
    let operations = OPERATIONS.get().wrapping_add(1);
    OPERATIONS.set(operations);
    if !operations.is_multiple_of(OPERATIONS_PER_LOOK) {
        return Poll::Ready(());
    }
    look_at_the_clock(cx)
}

fn look_at_the_clock(cx: &mut Context<'_>) -> Poll<()> {
    let now = Instant::now();
    resumed();
    match SLICE_START.get() {
        Some(start) if now - start >= SLICE => {
            yielded();
            // The next operation finds out how long the yield took.
            OPERATIONS.set(OPERATIONS_PER_LOOK - 1);
            YIELDED_AT.set(Some(now));
            poll_again(cx);
            return Poll::Pending;
        }
        Some(_) => {}
        None => SLICE_START.set(Some(now)),
    }
    Poll::Ready(())
}

/// Notes that a task is running again, perhaps after a yield.
#[inline]
pub(super) fn resumed() {
    if YIELDED_AT.take().is_some_and(|then| then.elapsed() >= TASKS_RAN) {
        LAST_WAIT.set((LAST_WAIT.get().0, WAITS_WITHOUT_SPINNING));
    }
}

/// Notes a wait on `worker`, and says whether this thread seems to have nothing else to do: no other
/// tasks, and no other peers to serve.
#[inline]
pub(super) fn has_thread_to_itself(worker: usize) -> bool {
    let (last, abstain) = LAST_WAIT.get();
    let is_alone = last == worker || FOR_ONE_PEER.get();
    let abstain = if is_alone { abstain.saturating_sub(1) } else { abstain.max(2) };
    LAST_WAIT.set((worker, abstain));
    abstain == 0
}

/// Runs `steps`, which wait for one peer at a time, and hold up no other meanwhile. So each wait may
/// spin on its worker, though others are active.
pub(crate) async fn for_one_peer<T>(steps: impl Future<Output = T>) -> T {
    let mut steps = std::pin::pin!(steps);
    std::future::poll_fn(|cx| {
        let outer = FOR_ONE_PEER.replace(true);
        let output = steps.as_mut().poll(cx);
        FOR_ONE_PEER.set(outer);
        output
    })
    .await
}

/// Whether a wait that is about to spin is [`for_one_peer`].
#[inline]
pub(super) fn spins_for_one_peer() -> bool {
    let spins = FOR_ONE_PEER.get();
    SPUN_FOR_ONE_PEER.set(spins);
    spins
}

/// Whether one has spun since this was last asked.
pub(super) fn has_spun_for_one_peer() -> bool {
    SPUN_FOR_ONE_PEER.take()
}

/// [`poll_proceed`], to be awaited.
#[inline]
pub(crate) fn proceed() -> impl Future<Output = ()> {
    std::future::poll_fn(poll_proceed)
}

/// Yields, if it is time to, once `operation` is over.
pub(crate) async fn after<T>(operation: impl Future<Output = T>) -> T {
    let output = operation.await;
    proceed().await;
    output
}

/// Notes a long operation by the task of `waker`, so that the next one reads the clock. If tasks are
/// taking turns at such operations, it yields whatever the time, so that a quick peer's gets no more
/// turns than a slow one's.
pub(crate) fn took_a_while(waker: &Waker) {
    OPERATIONS.set(OPERATIONS_PER_LOOK - 1);
    if LONG_RUNNER.replace(waker.data()) != waker.data() {
        SLICE_START.set(Instant::now().checked_sub(SLICE));
    }
}

/// Counts a copy as the small operations that it takes as long as.
#[inline]
pub(crate) fn copied(len: usize) {
    let done = OPERATIONS.get() % OPERATIONS_PER_LOOK;
    OPERATIONS.set((done as usize + len / 8192).min(OPERATIONS_PER_LOOK as usize - 1) as u32);
}

/// Notes that the running task is about to give up the thread.
pub(crate) fn yielded() {
    SLICE_START.set(None);
}

/// Has the caller polled again soon: a job at the worker's next turn, and a task once its executor
/// has seen to the others.
pub(crate) fn poll_again(cx: &mut Context<'_>) {
    if IN_JOB.get() {
        cx.waker().wake_by_ref();
    } else {
        yielding::wake_soon(cx.waker());
    }
}

/// Lets the worker's other jobs, and the thread's other tasks, have a turn.
pub(crate) async fn next_turn() {
    let mut waited = false;
    std::future::poll_fn(|cx| match std::mem::replace(&mut waited, true) {
        true => Poll::Ready(()),
        false => {
            poll_again(cx);
            Poll::Pending
        }
    })
    .await;
}

/// Runs one poll of a connection's job.
pub(crate) fn in_job<T>(poll: impl FnOnce() -> T) -> T {
    let outer = IN_JOB.replace(true);
    let output = poll();
    IN_JOB.set(outer);
    output
}

/// Whether other threads want the core, found out by offering it to them.
#[derive(Default)]
pub(super) struct Competition {
    last_offer: Option<Instant>,
    last_taken: Option<Instant>,
    /// When polling resumes, or resumed, after the last long yield, and how long that pause was.
    pause: Option<(Instant, Duration)>,
}

impl Competition {
    pub(super) fn is_recent(&self, now: Instant) -> bool {
        self.last_taken.is_some_and(|taken| now < taken + WANTED) || self.is_crowded(now)
    }

    /// The kernel runs a thread that it wakes far sooner than one that has yielded to a computation.
    fn is_crowded(&self, now: Instant) -> bool {
        self.pause.is_some_and(|(until, _)| now < until)
    }

    /// Whether to go on polling in a wait that has lasted for `waited`. A thread that takes the core
    /// may be the peer, so the wait gets one more look after that.
    pub(super) fn allows_polling(&mut self, now: Instant, waited: Duration) -> bool {
        let in_this_wait = |event: Option<Instant>| event.filter(|&at| now - at < waited);
        if self.is_crowded(now) || in_this_wait(self.last_taken).is_some() {
            return false;
        }
        let unoffered = in_this_wait(self.last_offer).map_or(waited, |offer| now - offer);
        if unoffered >= OFFER_EVERY || self.is_recent(now) {
            self.offer(now);
        }
        true
    }

    fn offer(&mut self, now: Instant) {
        // A yield also takes long when a hypervisor runs another machine, and sleeping is no help then.
        let before = crate::ucp::preemptions();
        std::thread::yield_now();
        let back = Instant::now();
        self.last_offer = Some(back);
        if crate::ucp::preemptions() == before {
            return;
        }
        self.last_taken = Some(back);
        if back - now >= LONG_YIELD {
            self.lost_the_core(now, back);
        }
    }

    fn lost_the_core(&mut self, from: Instant, to: Instant) {
        let pause = match self.pause {
            Some((resumed, last)) if from < resumed + CROWDED => {
                (2 * last).clamp(CROWDED, LONGEST_CROWDED)
            }
            _ => Duration::ZERO,
        };
        self.pause = Some((to + pause, pause));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of a second for which the core counts as crowded, if another thread takes it for a
    /// millisecond when it is offered, but at most once in `period` milliseconds.
    fn crowded(period: u32) -> f64 {
        let (mut competition, start) = (Competition::default(), Instant::now());
        let (millisecond, mut due) = (Duration::from_millis(1), 0);
        let is_crowded = |&tick: &u32| {
            let now = start + tick * millisecond;
            if !competition.is_crowded(now) && tick >= due {
                competition.lost_the_core(now, now + millisecond);
                due = tick + period;
            }
            competition.is_crowded(now)
        };
        (0..1000).filter(is_crowded).count() as f64 / 1000.0
    }

    #[test]
    fn only_a_thread_that_keeps_computing_ends_the_polling() {
        assert!(crowded(1) > 0.99);
        assert!(crowded(50) <= 0.02);
    }
}
