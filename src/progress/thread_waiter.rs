//! Blocking a thread until a session changes, while that thread progresses the worker.

use std::hint::spin_loop;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::engine::Engine;
use super::pace::{self, Competition};
use super::spin::{Awaited, SpinPolicy};

/// The loop wakes a sleeping thread. In case the loop cannot run, the thread also looks for itself
/// after a quarter of the time for which nothing has happened, within these bounds.
const SHORTEST_SLEEP: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// One thread's waits on one worker, one after another.
pub(crate) struct ThreadWaiter {
    engine: Arc<Engine>,
    policy: SpinPolicy,
    competition: Competition,
    alarm: Arc<Alarm>,
    waker: Waker,
}

impl ThreadWaiter {
    pub(crate) fn new(engine: Arc<Engine>) -> Self {
        let alarm = Arc::new(Alarm::default());
        Self {
            policy: SpinPolicy::new(engine.spin(), Instant::now()),
            competition: Competition::default(),
            waker: alarm.clone().into(),
            alarm,
            engine,
        }
    }

    /// Progresses the worker until `check` gives a value, for as long as polling pays. Follow it with
    /// [`block_on`](Self::block_on) if it gives none.
    ///
    /// A task that polls keeps the worker's lock nearly all the time. This takes it for one turn at a
    /// time, since another thread usually sends what the peer is to answer.
    pub(crate) fn spin<T>(
        &mut self,
        deadline: Option<Instant>,
        mut check: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        loop {
            self.engine.turn_for_thread();
            let (value, now) = (check(), Instant::now());
            if value.is_some() {
                self.policy.busy(now);
                return value;
            }
            let polls = deadline.is_none_or(|deadline| now < deadline)
                && self.policy.idle(now, Awaited::Message)
                && self.competition.allows_polling(now, self.policy.waited(now));
            if !polls {
                return None;
            }
            (0..4).for_each(|_| spin_loop());
        }
    }

    /// Calls `poll` until it is ready, and sleeps in between. `None` if the deadline passes first.
    pub(crate) fn block_on<T>(
        &mut self,
        deadline: Option<Instant>,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Option<T> {
        let (mut cx, mut last_event) = (Context::from_waker(&self.waker), None);
        loop {
            // There is no executor to yield to.
            pace::yielded();
            if let Poll::Ready(value) = poll(&mut cx) {
                self.policy.busy(Instant::now());
                return Some(value);
            }
            let (busy, now) = (self.engine.turn_for_thread(), Instant::now());
            let left = deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(now));
            let last_event = last_event.get_or_insert(now);
            if left.is_zero() {
                // That turn may have brought the answer.
                let Poll::Ready(value) = poll(&mut cx) else { return None };
                return Some(value);
            } else if busy {
                *last_event = now;
            } else {
                let sleep = ((now - *last_event) / 4).clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
                self.alarm.wait(sleep.min(left));
            }
        }
    }
}

/// Not the thread's own `park`, which would use up an `unpark` that was meant for the caller.
#[derive(Default)]
struct Alarm {
    rung: Mutex<bool>,
    ringing: Condvar,
}

impl Alarm {
    fn wait(&self, limit: Duration) {
        let mut rung = self.rung.lock();
        if !*rung {
            self.ringing.wait_for(&mut rung, limit);
        }
        *rung = false;
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        *self.rung.lock() = true;
        self.ringing.notify_one();
    }
}
