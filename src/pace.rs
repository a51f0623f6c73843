//! Sharing a runtime's thread with its other tasks, its timers and its sockets.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// How long a task may keep its thread.
pub(crate) const SLICE: Duration = Duration::from_micros(100);
/// Reading the clock costs as much as a small send, so only every so many operations do.
const OPERATIONS_PER_LOOK: u32 = 16;

thread_local! {
    static OPERATIONS: Cell<u32> = const { Cell::new(0) };
    static SLICE_START: Cell<Option<Instant>> = const { Cell::new(None) };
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

/// Notes an operation that may have been long, so that the next one reads the clock.
pub(crate) fn took_a_while() {
    OPERATIONS.set(OPERATIONS_PER_LOOK - 1);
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

/// Runs one poll of a connection's job.
pub(crate) fn in_job<T>(poll: impl FnOnce() -> T) -> T {
    let outer = IN_JOB.replace(true);
    let output = poll();
    IN_JOB.set(outer);
    output
}
