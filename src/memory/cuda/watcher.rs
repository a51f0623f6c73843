//! A thread that holds things until CUDA events fire.
//!
//! CUDA's own notice, a host function, would stall the user's stream until it had run.

use std::sync::LazyLock;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use super::Event;
use crate::memory::Keep;

const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// Drops `keep` once `event` has fired or failed.
pub(super) fn watch(event: Event, keep: Keep) {
    static WATCHER: LazyLock<Sender<(Event, Keep)>> = LazyLock::new(|| {
        let (sender, receiver) = channel();
        let thread = std::thread::Builder::new().name("ucx-comm-cuda".into());
        if let Err(cause) = thread.spawn(move || run(&receiver)) {
            tracing::error!("cannot start the thread that watches CUDA events: {cause}");
        }
        sender
    });
    if let Err(unwatched) = WATCHER.send((event, keep)) {
        // The GPU may still use the memory, so it must never be freed.
        std::mem::forget(unwatched);
    }
}

fn run(arrivals: &Receiver<(Event, Keep)>) {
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
        for done in watched.extract_if(.., |(event, _)| !matches!(event.has_fired(), Ok(false))) {
            // A user's destructor may run here, and its panic must not free the rest early.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(done)));
        }
    }
}
