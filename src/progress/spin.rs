//! Deciding whether polling pays, from how long recent waits have been. It does no I/O, and is told the
//! time.
//!
//! A sleep costs both sides some microseconds, so polling wins only if the wait is about that short, or
//! is short beside the work that it follows. A steady trickle is the worst case: each wait just outlasts
//! the polling, and the core is burnt for nothing.

use std::time::{Duration, Instant};

/// The longest window, in spin times, and that after a GPU transfer, whose steps are that far apart.
const LONGEST: u32 = 25;
const LONGEST_FOR_GPU: u32 = 150;
/// A wait within its window adds 1 to the score, and a longer one takes off `MISS`.
const BEST_SCORE: u32 = 12;
const PAYING_SCORE: u32 = 4;
const MISS: u32 = 3;
/// Two sides that both sleep keep each other's waits long. So now and then one polls through this many
/// waits whatever its score, which lets the other see short ones.
const TRIAL_WAITS: u32 = 4;
const FIRST_TRIAL: Duration = Duration::from_millis(2);
const RAREST_TRIAL: Duration = Duration::from_millis(256);

/// What is awaited, in the order of how long it is worth polling for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Awaited {
    /// No task waits yet, though one on another thread may be about to.
    #[default]
    Nothing,
    Message,
    /// The peer is working on a transfer with us.
    Transfer,
    GpuTransfer,
}

pub(super) struct SpinPolicy {
    spin: Duration,
    score: u32,
    /// When the last wait ended.
    busy_since: Instant,
    wait: Option<Wait>,
    /// How many waits of a trial are left, when the next may begin, and the time between trials.
    trial: u32,
    next_trial: Instant,
    trial_interval: Duration,
}

struct Wait {
    start: Instant,
    /// How long polling is worth it.
    window: Duration,
}

impl SpinPolicy {
    pub(super) fn new(spin: Duration, now: Instant) -> Self {
        Self {
            spin,
            score: PAYING_SCORE,
            busy_since: now,
            wait: None,
            trial: 0,
            next_trial: now,
            trial_interval: FIRST_TRIAL,
        }
    }

    /// Whether recent waits have been short.
    pub(super) fn pays(&self) -> bool {
        self.score >= PAYING_SCORE && !self.spin.is_zero()
    }

    /// Notes that nothing has happened, and says whether to go on polling.
    pub(super) fn idle(&mut self, now: Instant, awaited: Awaited) -> bool {
        let Self { spin, busy_since, trial, .. } = *self;
        let (pays, longest) = (self.pays(), spin.saturating_mul(LONGEST));
        let wait = self.wait.get_or_insert(Wait { start: now, window: spin });
        wait.window = wait.window.max(match awaited {
            Awaited::Nothing => spin,
            // So polling takes at most twice the processor time of the work itself.
            Awaited::Message => (2 * (wait.start - busy_since)).clamp(spin, longest),
            Awaited::Transfer => longest,
            Awaited::GpuTransfer => spin.saturating_mul(LONGEST_FOR_GPU),
        });
        let waited = now - wait.start;
        (pays && waited < wait.window) || (trial > 0 && waited < longest)
    }

    /// How long the present wait has been.
    pub(super) fn waited(&self, now: Instant) -> Duration {
        self.wait.as_ref().map_or(Duration::ZERO, |wait| now - wait.start)
    }

    /// The present wait was none: a task has been polling for itself, and that counts as work.
    pub(super) fn forget_wait(&mut self) {
        self.wait = None;
    }

    /// Notes that something has happened.
    pub(super) fn busy(&mut self, now: Instant) {
        let Some(Wait { start, window }) = self.wait.take() else { return };
        let waited = now - start;
        self.busy_since = now;
        self.trial = self.trial.saturating_sub(1);
        if waited <= window {
            self.score = BEST_SCORE.min(self.score + 1);
            if self.score == BEST_SCORE {
                self.trial_interval = FIRST_TRIAL;
            }
            // A trial goes on for as long as it is working.
            self.trial += u32::from(self.trial > 0 && !self.pays());
            return;
        }
        self.score = self.score.saturating_sub(MISS);
        if !self.pays() && waited < self.spin.saturating_mul(LONGEST) && now >= self.next_trial {
            self.trial = TRIAL_WAITS;
            self.next_trial = now + self.trial_interval;
            self.trial_interval = RAREST_TRIAL.min(2 * self.trial_interval);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPIN: Duration = Duration::from_micros(20);
    const MICROSECOND: Duration = Duration::from_micros(1);

    struct Clock {
        policy: SpinPolicy,
        now: Instant,
    }

    impl Clock {
        fn new(spin: Duration) -> Self {
            let now = Instant::now();
            Self { policy: SpinPolicy::new(spin, now), now }
        }

        /// Works and then waits, both in microseconds. Returns how much of the wait was polled.
        fn round(&mut self, work: u32, wait: u32) -> u32 {
            self.now += work * MICROSECOND;
            let start = self.now;
            let polls = |&at: &u32| self.policy.idle(start + at * MICROSECOND, Awaited::Message);
            let polled = (0..wait).take_while(polls).count() as u32;
            self.now += wait * MICROSECOND;
            self.policy.busy(self.now);
            polled
        }

        /// The share of the waiting that was polled, once the policy has settled.
        fn share_polled(mut self, work: u32, wait: u32) -> f64 {
            (0..5000).for_each(|_| _ = self.round(work, wait));
            let polled: u32 = (0..10_000).map(|_| self.round(work, wait)).sum();
            f64::from(polled) / f64::from(10_000 * wait)
        }
    }

    #[test]
    fn short_waits_are_polled_and_a_trickle_is_slept_through() {
        assert_eq!(Clock::new(SPIN).share_polled(1, 10), 1.0);
        assert_eq!(Clock::new(SPIN).share_polled(100, 150), 1.0);
        assert!(Clock::new(SPIN).share_polled(5, 95) < 0.005);
        assert_eq!(Clock::new(SPIN).share_polled(5, 995), 0.0);
        assert_eq!(Clock::new(Duration::ZERO).share_polled(1, 2), 0.0);
    }

    #[test]
    fn one_long_wait_does_not_end_polling() {
        let mut clock = Clock::new(SPIN);
        (0..20).for_each(|_| _ = clock.round(1, 2));
        clock.round(1, 50_000);
        assert_eq!(clock.round(1, 2), 2);
    }

    #[test]
    fn two_sides_that_are_slow_to_wake_find_their_way_back_to_polling() {
        const WAKE_UP: u32 = 80;
        let mut sides = [(); 2].map(|()| (Clock::new(SPIN), false));
        for (clock, _) in &mut sides {
            (0..100).for_each(|_| _ = clock.round(1, 5000));
        }
        // A wait lasts as long as the other side took to wake, and then as long as this one does.
        for turn in (0..2).cycle().take(100) {
            let theirs = if sides[1 - turn].1 { 2 } else { WAKE_UP };
            let (clock, polled) = &mut sides[turn];
            let start = clock.now;
            *polled =
                (0..theirs).all(|at| clock.policy.idle(start + at * MICROSECOND, Awaited::Message));
            // An answer that comes at once is there before the side has gone to sleep.
            clock.now += (theirs + if *polled || theirs == 2 { 0 } else { WAKE_UP }) * MICROSECOND;
            clock.policy.busy(clock.now);
        }
        assert!(sides.iter().all(|(clock, polled)| *polled && clock.policy.pays()));
    }
}
