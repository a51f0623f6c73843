//! Waking a thread that blocks.

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::task::Wake;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

/// Not the thread's own `park`, which would use up an `unpark` that was meant for the caller.
#[derive(Default)]
pub(super) struct Alarm {
    state: Mutex<State>,
    ringing: Condvar,
    /// Rung in place of `ringing` while the thread waits for a descriptor too.
    bell: OnceLock<OwnedFd>,
}

#[derive(Default)]
struct State {
    rung: bool,
    uses_bell: bool,
}

pub(super) enum Sleep {
    /// The alarm had rung already, perhaps in this thread's own turn.
    Skipped,
    Woken,
    Whole,
}

impl Alarm {
    pub(super) fn reset(&self) {
        self.state.lock().rung = false;
    }

    pub(super) fn wait(&self, limit: Duration) -> Sleep {
        let mut state = self.state.lock();
        if std::mem::take(&mut state.rung) {
            return Sleep::Skipped;
        }
        self.ringing.wait_for(&mut state, limit);
        if std::mem::take(&mut state.rung) { Sleep::Woken } else { Sleep::Whole }
    }

    /// Waits until it rings or `descriptor` is readable, and says whether either came in time. That
    /// is also false if it cannot wait so.
    pub(super) fn wait_with(&self, descriptor: &OwnedFd, limit: Duration) -> bool {
        let (Some(bell), Ok(limit)) = (self.bell(), Timespec::try_from(limit)) else {
            return false;
        };
        let mut state = self.state.lock();
        if std::mem::take(&mut state.rung) {
            return true;
        }
        state.uses_bell = true;
        drop(state);
        let mut both = [descriptor, bell].map(|one| PollFd::new(one, PollFlags::IN));
        let is_ready = poll(&mut both, Some(&limit)).is_ok_and(|count| count > 0);
        let State { rung, .. } = std::mem::take(&mut *self.state.lock());
        if rung {
            let _ = rustix::io::read(bell, &mut [0; 8]);
        }
        is_ready || rung
    }

    fn bell(&self) -> Option<&OwnedFd> {
        if self.bell.get().is_none() {
            let _ = self.bell.set(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?);
        }
        self.bell.get()
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let is_news = !std::mem::replace(&mut state.rung, true);
        if let Some(bell) = self.bell.get().filter(|_| is_news && state.uses_bell) {
            // Under the lock, so that the thread finds it rung when it comes to silence it.
            let _ = rustix::io::write(bell, &1_u64.to_ne_bytes());
        } else {
            drop(state);
            self.ringing.notify_one();
        }
    }
}
