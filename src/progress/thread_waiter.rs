//! Blocking a thread until a session changes, while that thread progresses the worker.

use std::hint::spin_loop;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::engine::Engine;
use super::pace::{self, Competition};
use super::spin::{Awaited, SpinPolicy};

/// The loop wakes a sleeping thread. In case the loop cannot run, the thread looks for itself this often.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// While it is alone, it looks after a quarter of the time for which nothing has happened, or this.
const SHORTEST_SLEEP: Duration = Duration::from_micros(100);

/// One thread's waits on one worker, one after another.
pub(crate) struct ThreadWaiter {
    engine: Arc<Engine>,
    policy: SpinPolicy,
    competition: Competition,
    /// It has found work that was left undone while it slept, and has not been woken since.
    is_alone: bool,
    alarm: Arc<Alarm>,
    waker: Waker,
}

impl ThreadWaiter {
    pub(crate) fn new(engine: Arc<Engine>) -> Self {
        let alarm = Arc::new(Alarm::default());
        Self {
            policy: SpinPolicy::new(engine.spin(), Instant::now()),
            competition: Competition::default(),
            is_alone: false,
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
        let mut slept_through = false;
        loop {
            // There is no executor to yield to.
            pace::yielded();
            let answer = poll(&mut cx);
            let (busy, now) = (answer.is_ready() || self.engine.turn_for_thread(), Instant::now());
            self.is_alone |= std::mem::take(&mut slept_through) && busy;
            if let Poll::Ready(value) = answer {
                self.policy.busy(now);
                return Some(value);
            }
            let left = deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(now));
            if left.is_zero() {
                // That turn may have brought the answer.
                let Poll::Ready(value) = poll(&mut cx) else { return None };
                return Some(value);
            }
            if busy {
                last_event = Some(now);
                continue;
            }
            let quiet = now - *last_event.get_or_insert(now);
            let sleep = if self.is_alone { quiet / 4 } else { LONGEST_SLEEP };
            match self.alarm.wait(sleep.clamp(SHORTEST_SLEEP, LONGEST_SLEEP).min(left)) {
                Sleep::Skipped => {}
                Sleep::Woken => self.is_alone = false,
                Sleep::Whole => slept_through = true,
            }
        }
    }
}

enum Sleep {
    /// The alarm had rung already, perhaps in this thread's own turn.
    Skipped,
    Woken,
    Whole,
}

/// Not the thread's own `park`, which would use up an `unpark` that was meant for the caller.
#[derive(Default)]
struct Alarm {
    rung: Mutex<bool>,
    ringing: Condvar,
}

impl Alarm {
    fn wait(&self, limit: Duration) -> Sleep {
        let mut rung = self.rung.lock();
        if std::mem::take(&mut *rung) {
            return Sleep::Skipped;
        }
        self.ringing.wait_for(&mut rung, limit);
        if std::mem::take(&mut *rung) { Sleep::Woken } else { Sleep::Whole }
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
