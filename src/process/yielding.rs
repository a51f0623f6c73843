//! Yielding, on any executor.
//!
//! A task that wakes itself keeps tokio from its timers and sockets for dozens of polls, so the waker is
//! better left with tokio, which wakes it after looking at those. But tokio does not get the thread
//! back from another executor that runs inside one of its tasks, such as `futures`' `block_on`. That
//! executor's waker cannot be told from a combinator's, so a thread watches the yields of both.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, RawWakerVTable, Wake, Waker};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use futures::task::AtomicWaker;

use super::fork::{self, ProcessBound};

/// A yield that tokio has not ended after this long is ended by the watcher.
const PATIENCE: Duration = Duration::from_millis(10);
/// For this long afterwards, yields on that thread do without tokio.
const DISTRUST: Duration = Duration::from_secs(1);

/// What the wakers of tokio's tasks have in common.
static TASK_WAKERS: AtomicPtr<RawWakerVTable> = AtomicPtr::new(ptr::null_mut());

thread_local! {
    static LAST_YIELD: Cell<Option<Arc<Yield>>> = const { Cell::new(None) };
    static STRANDED_AT: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Lets the thread's other tasks, its timers and its sockets have a turn.
pub(crate) async fn yield_now() {
    let mut waited = false;
    poll_fn(|cx| match std::mem::replace(&mut waited, true) {
        true => Poll::Ready(()),
        false => {
            wake_soon(cx.waker());
            Poll::Pending
        }
    })
    .await;
}

/// Wakes `waker` once the thread's other tasks, its timers and its sockets have had a turn.
pub(crate) fn wake_soon(waker: &Waker) {
    if fork::has_inherited_ucx() {
        waker.wake_by_ref();
    } else if ptr::eq(waker.vtable(), TASK_WAKERS.load(Ordering::Relaxed)) {
        leave_with_tokio(waker);
    } else if was_stranded() || !leave_watched(waker) {
        waker.wake_by_ref();
    }
}

/// To be awaited by a tokio task itself, so that the yields of all such tasks need no watching.
pub(crate) async fn learn_task_wakers() {
    let table = poll_fn(|cx| Poll::Ready(cx.waker().vtable())).await;
    TASK_WAKERS.store(ptr::from_ref(table).cast_mut(), Ordering::Relaxed);
}

/// Outside a runtime this wakes it at once.
fn leave_with_tokio(waker: &Waker) {
    let _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(waker));
}

/// Whether the watcher has lately had to end one of this thread's yields.
fn was_stranded() -> bool {
    let last = LAST_YIELD.try_with(Cell::take).ok().flatten();
    if last.is_some_and(|last| last.stranded.load(Ordering::Relaxed)) {
        STRANDED_AT.set(Some(Instant::now()));
    }
    STRANDED_AT.get().is_some_and(|then| then.elapsed() < DISTRUST)
}

/// Says whether `waker` is sure to be woken.
fn leave_watched(waker: &Waker) -> bool {
    static WATCHER: LazyLock<ProcessBound<Sender<Arc<Yield>>>> = LazyLock::new(|| {
        let (sender, yields) = mpsc::channel();
        // If it does not start, sending to it fails.
        let _ = thread::Builder::new().name("ucx-comm-yield".into()).spawn(move || watch(&yields));
        ProcessBound::new(sender)
    });

    let this = Arc::new(Yield::default());
    this.waker.register(waker);
    leave_with_tokio(&this.clone().into());
    if Arc::strong_count(&this) == 1 {
        // Tokio has not kept it, so it has been woken.
        return true;
    }
    let _ = LAST_YIELD.try_with(|last| last.set(Some(this.clone())));
    WATCHER.own().is_some_and(|watcher| watcher.send(this).is_ok())
}

fn watch(yields: &Receiver<Arc<Yield>>) {
    while let Ok(first) = yields.recv() {
        let batch: Vec<_> = [first].into_iter().chain(yields.try_iter()).collect();
        thread::sleep(PATIENCE);
        for one in batch {
            let Some(waker) = one.waker.take() else { continue };
            one.stranded.store(true, Ordering::Relaxed);
            // A user's waker must not take the watcher with it.
            let _ = std::panic::catch_unwind(|| waker.wake());
        }
    }
}

/// A yield that is ended by tokio or by the watcher, whichever comes first.
#[derive(Default)]
struct Yield {
    waker: AtomicWaker,
    /// It was the watcher.
    stranded: AtomicBool,
}

impl Wake for Yield {
    fn wake(self: Arc<Self>) {
        self.waker.wake();
    }
}
