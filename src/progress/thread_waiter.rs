//! Blocking a thread until a session changes, while that thread progresses the worker.
//!
//! The loop wakes a thread that sleeps, which makes two wake-ups where a socket takes one. So a thread
//! that does little but wait becomes its worker's keeper: it sleeps on the worker's descriptor, and
//! the loop stands by. The loop takes over once a look finds that the keeper has not been at work.

use std::hint::spin_loop;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::alarm::{Alarm, Sleep};
use super::core::Arming;
use super::engine::Engine;
use super::pace::{self, Competition};
use super::spin::{Awaited, SpinPolicy};

/// The loop wakes a sleeping thread. In case the loop cannot run, the thread looks for itself this often.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// While it is alone, it looks after a quarter of the time for which nothing has happened, or this.
const SHORTEST_SLEEP: Duration = Duration::from_micros(100);
/// A thread is the keeper after so many brisk waits in a row: each soon after the last, and short.
const BRISK_WAITS: u32 = 8;
const SOON: Duration = Duration::from_micros(200);
const SHORT: Duration = Duration::from_millis(2);

/// One thread's waits on one worker, one after another.
pub(crate) struct ThreadWaiter {
    engine: Arc<Engine>,
    policy: SpinPolicy,
    competition: Competition,
    /// It has found work that was left undone while it slept, and has not been woken since.
    is_alone: bool,
    brisk_waits: u32,
    /// When its last wait for something to arrive ended.
    returned: Instant,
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
            brisk_waits: 0,
            returned: Instant::now(),
            waker: alarm.clone().into(),
            alarm,
            engine,
        }
    }

    /// Waits for something to arrive, which `check` looks for cheaply, and `poll` for certain. `None` if
    /// the deadline passes first.
    pub(crate) fn receive<S, T>(
        &mut self,
        deadline: Option<Instant>,
        source: &mut S,
        check: impl Fn(&mut S) -> Option<T>,
        poll: impl Fn(&mut S, &mut Context<'_>) -> Poll<T>,
    ) -> Option<T> {
        let start = Instant::now();
        let earlier = if start - self.returned < SOON { self.brisk_waits } else { 0 };
        let keeps = earlier >= BRISK_WAITS && self.engine.lock().start_keeping();
        let mut value = self.spin(deadline, || check(source));
        if keeps {
            value = value.or_else(|| self.keep(deadline, |cx| poll(source, cx)));
            self.engine.lock().stop_keeping(value.is_some());
        }
        let value = value.or_else(|| self.block_on(deadline, |cx| poll(source, cx)));
        self.returned = Instant::now();
        let is_brisk = value.is_some() && self.returned - start < SHORT;
        self.brisk_waits = if is_brisk { earlier.saturating_add(1) } else { 0 };
        value
    }

    /// Progresses the worker until `check` gives a value, for as long as polling pays.
    ///
    /// A task that polls keeps the worker's lock nearly all the time. This takes it for one turn at a
    /// time, since another thread usually sends what the peer is to answer.
    fn spin<T>(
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

    /// Calls `poll` until it is ready, and sleeps on the worker's descriptor in between. `None` if the
    /// rest of the wait is better left to the loop.
    fn keep<T>(
        &mut self,
        deadline: Option<Instant>,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Option<T> {
        let (mut cx, descriptor) = (Context::from_waker(&self.waker), self.engine.descriptor()?);
        loop {
            pace::yielded();
            self.alarm.reset();
            let (answer, now) = (poll(&mut cx), Instant::now());
            if let Poll::Ready(value) = answer {
                self.policy.busy(now);
                return Some(value);
            }
            let left =
                deadline.map_or(Some(LONGEST_SLEEP), |end| end.checked_duration_since(now))?;
            let arming = self.engine.lock().arm_for_keeper();
            match arming {
                Arming::Armed if self.alarm.wait_with(&descriptor, left.min(LONGEST_SLEEP)) => {}
                Arming::Busy => {}
                _ => return None,
            }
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
