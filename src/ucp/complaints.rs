//! UCX's latest errors and warnings. A status says little, and UCX has usually just logged the rest.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::watch;

const KEPT: usize = 32;

static LATEST: Mutex<VecDeque<Complaint>> = Mutex::new(VecDeque::new());
static NEWS: LazyLock<watch::Sender<()>> = LazyLock::new(watch::Sender::default);

struct Complaint {
    at: Instant,
    thread: libc::pid_t,
    text: String,
}

/// What UCX complains of from now on.
#[derive(Clone, Copy)]
pub(crate) struct Complaints(Instant);

impl Complaints {
    pub(crate) fn from_now() -> Self {
        Self(Instant::now())
    }

    /// Changes with each one.
    pub(crate) fn subscribe() -> watch::Receiver<()> {
        NEWS.subscribe()
    }

    /// The first on this thread. The later ones tend to be its consequences.
    pub(crate) fn on_this_thread(self) -> Option<String> {
        self.first(|complaint| complaint.thread == this_thread())
    }

    /// The first, on any thread, that has `words` in it.
    pub(crate) fn mentioning(self, words: &str) -> Option<String> {
        self.first(|complaint| complaint.text.contains(words))
    }

    fn first(self, fits: impl Fn(&Complaint) -> bool) -> Option<String> {
        let latest = LATEST.lock();
        let found = latest.iter().find(|complaint| complaint.at >= self.0 && fits(complaint));
        found.map(|complaint| complaint.text.clone())
    }
}

pub(super) fn note(text: &str) {
    let mut latest = LATEST.lock();
    if latest.len() == KEPT {
        latest.pop_front();
    }
    latest.push_back(Complaint { at: Instant::now(), thread: this_thread(), text: text.into() });
    drop(latest);
    NEWS.send_replace(());
}

/// Unlike `std::thread::current`, this works on UCX's own thread at any time.
fn this_thread() -> libc::pid_t {
    // SAFETY: the call has no arguments, and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as libc::pid_t }
}
