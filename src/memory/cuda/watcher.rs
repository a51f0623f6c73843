//! A thread that holds things until CUDA events fire.
//!
//! CUDA's own notice, a host function, would stall the user's stream until it had run.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::Event;
use crate::memory::Keep;
use crate::memory::arena::RETURN_WAIT;

const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// What to drop, and the event to wait for first, if any.
type Watched = (Option<Event>, Keep);

/// Drops `keep` once `event` has fired or failed.
pub(super) fn watch(event: Event, keep: Keep) {
    hand_over((Some(event), keep));
}

/// Blocks until the watcher has dropped all that it holds for events that have fired.
pub(in crate::memory) fn drop_finished() {
    let (sender, dropped) = channel::<()>();
    // It drops things in the order in which they came.
    hand_over((None, Arc::new(sender)));
    let _ = dropped.recv_timeout(RETURN_WAIT);
}

fn hand_over(watched: Watched) {
    static WATCHER: LazyLock<Sender<Watched>> = LazyLock::new(|| {
        let (sender, receiver) = channel();
        let thread = std::thread::Builder::new().name("ucx-comm-cuda".into());
        if let Err(cause) = thread.spawn(move || run(&receiver)) {
            tracing::error!("cannot start the thread that watches CUDA events: {cause}");
        }
        sender
    });
    if let Err(unwatched) = WATCHER.send(watched) {
        // The GPU may still use the memory, so it must never be freed.
        std::mem::forget(unwatched);
    }
}

fn run(arrivals: &Receiver<Watched>) {
    let mut watched = Vec::new();
    let mut pause = SHORTEST_PAUSE;
    loop {
        match arrivals.recv_timeout(if watched.is_empty() { Duration::MAX } else { pause }) {
            Ok(first) => {
                watched.push(first);
                watched.extend(arrivals.try_iter());
                pause = SHORTEST_PAUSE;
            }
            Err(RecvTimeoutError::Timeout) => pause = LONGEST_PAUSE.min(pause + pause / 8),
            Err(RecvTimeoutError::Disconnected) => return,
        }
        super::bind_thread();
        let is_running = |event: &Event| matches!(event.has_fired(), Ok(false));
        for done in watched.extract_if(.., |(event, _)| !event.as_ref().is_some_and(is_running)) {
            // A user's destructor may run here, and its panic must not free the rest early.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(done)));
        }
    }
}
