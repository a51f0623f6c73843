//! Sharing a runtime's thread with its other tasks, its timers and its sockets, and its core with
//! other threads.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

/// How long a task may keep its thread.
pub(crate) const SLICE: Duration = Duration::from_micros(100);
/// Reading the clock costs as much as a small send, so only every so many operations do.
const OPERATIONS_PER_LOOK: u32 = 16;

/// A yield of the core that takes this long has gone to other work.
const LONG_YIELD: Duration = Duration::from_micros(500);
/// Two such yields within this time show that the core is crowded, for as long again.
const CROWDED: Duration = Duration::from_millis(100);

thread_local! {
    static OPERATIONS: Cell<u32> = const { Cell::new(0) };
    static SLICE_START: Cell<Option<Instant>> = const { Cell::new(None) };
    /// The task that last had a long operation.
    static LONG_RUNNER: Cell<*const ()> = const { Cell::new(std::ptr::null()) };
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
    match SLICE_START.get() {
        Some(start) if start.elapsed() >= SLICE => {
            yielded();
            poll_again(cx);
            return Poll::Pending;
        }
        Some(_) => {}
        None => SLICE_START.set(Some(Instant::now())),
    }
    Poll::Ready(())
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

/// Notes that the running task is about to give up the thread.
pub(crate) fn yielded() {
    SLICE_START.set(None);
}

/// Has the caller polled again soon: a job at the worker's next turn, and a task once tokio has
/// looked at its timers and sockets, which a plain wake would put off for dozens of polls.
pub(crate) fn poll_again(cx: &mut Context<'_>) {
    if IN_JOB.get() {
        cx.waker().wake_by_ref();
    } else {
        let _ = pin!(tokio::task::yield_now()).poll(cx);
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

/// Whether other work competes for the core. The kernel then runs a thread that it wakes far sooner
/// than one that has yielded, so polling is slower than sleeping.
#[derive(Default)]
pub(crate) struct Crowding {
    last_long_yield: Option<Instant>,
    until: Option<Instant>,
}

impl Crowding {
    pub(crate) fn is_on(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }

    /// Lets other threads run, since the peer may be waiting for this very core.
    pub(crate) fn yield_core(&mut self, now: Instant) {
        std::thread::yield_now();
        let back = Instant::now();
        if back - now >= LONG_YIELD
            && self.last_long_yield.replace(back).is_some_and(|last| now - last < CROWDED)
        {
            self.until = Some(back + CROWDED);
        }
    }
}
