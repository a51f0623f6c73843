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

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::fork::{self, ProcessBound};

/// A yield that tokio has not ended after this long is ended by the watcher.
const PATIENCE: Duration = Duration::from_millis(10);
/// For this long afterwards, yields on that thread do without tokio.
const DISTRUST: Duration = Duration::from_secs(1);

/// What the wakers of tokio's tasks have in common.
static TASK_WAKERS: AtomicPtr<RawWakerVTable> = AtomicPtr::new(ptr::null_mut());

thread_local! {
    static YIELDS: ProcessBound<Arc<Yields>> = ProcessBound::default();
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
    } else {
        let leave = |yields: &Arc<Yields>| !was_stranded(yields) && leave_watched(yields, waker);
        if YIELDS.try_with(|yields| yields.own().is_some_and(leave)) != Ok(true) {
            waker.wake_by_ref();
        }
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
fn was_stranded(yields: &Yields) -> bool {
    if yields.stranded.swap(false, Ordering::Relaxed) {
        STRANDED_AT.set(Some(Instant::now()));
    }
    STRANDED_AT.get().is_some_and(|then| then.elapsed() < DISTRUST)
}

/// Says whether `waker` is sure to be woken. While a thread keeps yielding, this allocates nothing.
fn leave_watched(yields: &Arc<Yields>, waker: &Waker) -> bool {
    static WATCHER: LazyLock<ProcessBound<Sender<Watched>>> = LazyLock::new(|| {
        let (sender, threads) = mpsc::channel();
        // If it does not start, sending to it fails.
        let _ = thread::Builder::new().name("ucx-comm-yield".into()).spawn(move || watch(&threads));
        ProcessBound::new(sender)
    });

    let waker = waker.clone();
    {
        let mut state = yields.state.lock();
        state.rounds += u64::from(state.wakers.is_empty());
        state.wakers.push(waker);
    }
    leave_with_tokio(&yields.clone().into());
    let mut state = yields.state.lock();
    if state.wakers.is_empty() || state.is_watched {
        return true;
    }
    let watched = Watched { yields: yields.clone(), rounds: state.rounds };
    state.is_watched = WATCHER.own().is_some_and(|watcher| watcher.send(watched).is_ok());
    state.is_watched
}

fn watch(threads: &Receiver<Watched>) {
    let mut watched = Vec::new();
    while let Ok(first) = threads.recv() {
        watched.push(first);
        while !watched.is_empty() {
            watched.extend(threads.try_iter());
            thread::sleep(PATIENCE);
            watched.retain_mut(Watched::look);
        }
    }
}

/// A thread that has been yielding, and how far it had come at the last look.
struct Watched {
    yields: Arc<Yields>,
    rounds: u64,
}

impl Watched {
    /// Ends the yields that have lasted since the last look. Says whether to go on watching.
    fn look(&mut self) -> bool {
        let mut state = self.yields.state.lock();
        if std::mem::replace(&mut self.rounds, state.rounds) != state.rounds {
            return true;
        }
        state.is_watched = !state.wakers.is_empty();
        if !state.is_watched {
            return false;
        }
        drop(state);
        self.yields.stranded.store(true, Ordering::Relaxed);
        self.yields.wake_by_ref();
        true
    }
}

/// One thread's yields, which are ended by tokio or by the watcher, whichever comes first.
#[derive(Default)]
struct Yields {
    state: Mutex<State>,
    /// It was the watcher.
    stranded: AtomicBool,
}

#[derive(Default)]
struct State {
    wakers: Vec<Waker>,
    /// How often there has been a first of those.
    rounds: u64,
    is_watched: bool,
}

impl Wake for Yields {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let wakers: SmallVec<[Waker; 4]> = self.state.lock().wakers.drain(..).collect();
        // A user's waker must take neither the others nor the watcher with it.
        wakers.into_iter().for_each(|waker| drop(std::panic::catch_unwind(|| waker.wake())));
    }
}
