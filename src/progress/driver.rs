//! The progress loop: one task that polls the workers that are active, and sleeps once for them all.
//!
//! A worker that has gone quiet is armed and forgotten, until its descriptor or a task calls the loop
//! back. So a round costs nothing for idle peers.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::core::{Arming, Visit};
use super::engine::{Call, Driver, Engine, Invitation};
use super::pace::{self, Competition};
use super::spin::{Awaited, SpinPolicy};
use crate::process::{fork, yielding};

/// How often the loop checks that tasks are still progressing a worker themselves.
const STANDBY: Duration = Duration::from_millis(1);
/// While others keep the loop going, a worker is armed once it has been quiet for this long.
const QUIET: Duration = Duration::from_millis(1);
/// UCX is taken to be stalled once it has refused this many times in a row to be armed.
const REFUSALS: u32 = 8;
/// The longest pause while UCX cannot be armed, which it cannot while a peer's queue is full.
const LONGEST_STALL: Duration = Duration::from_millis(100);

/// The loop runs until the last clone of the result has been dropped.
pub(super) fn start(runtime: &Handle, spin: Duration) -> Driver {
    let (caller, calls) = unbounded_channel();
    let invitation = Arc::new(Invitation::default());
    invitation.to_all.store(!spin.is_zero(), Ordering::Relaxed);
    let progress = Loop {
        calls,
        active: Vec::new(),
        policy: SpinPolicy::new(spin, Instant::now()),
        competition: Competition::default(),
        invitation: invitation.clone(),
    };
    runtime.spawn(fork::task(progress.run()));
    Driver::new(caller, invitation, spin)
}

struct Loop {
    calls: UnboundedReceiver<Call>,
    /// The workers that are not armed.
    active: Vec<Active>,
    policy: SpinPolicy,
    competition: Competition,
    invitation: Arc<Invitation>,
}

struct Active {
    engine: Arc<Engine>,
    last_event: Instant,
    /// Set while it is left to tasks, or cannot be armed.
    resting_until: Option<Instant>,
    on_gpu: bool,
    /// How often in a row UCX has refused to be armed.
    refusals: u32,
    /// The descriptor's signals are left to a thread. They must be heard again before it is armed.
    has_muted: bool,
}

/// What one round of the active workers has found.
#[derive(Default)]
struct Round {
    polled: usize,
    busy: bool,
    woke_a_task: bool,
    awaited: Awaited,
}

enum Next {
    /// Let the thread's other tasks run.
    Yield,
    Sleep(Option<Instant>),
}

impl Loop {
    async fn run(mut self) {
        yielding::learn_task_wakers().await;
        loop {
            let next = self.work();
            pace::yielded();
            let call = match next {
                Next::Yield => {
                    tokio::task::yield_now().await;
                    continue;
                }
                Next::Sleep(None) => self.calls.recv().await,
                Next::Sleep(Some(until)) => {
                    let called = tokio::time::timeout_at(until.into(), self.calls.recv()).await;
                    let Ok(call) = called else { continue };
                    call
                }
            };
            let Some(call) = call else { return };
            self.answer(call);
        }
    }

    fn answer(&mut self, call: Call) {
        match call {
            Call::Armed(engine) => self.active.push(Active {
                engine,
                last_event: Instant::now(),
                resting_until: None,
                on_gpu: false,
                refusals: 0,
                has_muted: false,
            }),
            Call::Resting(engine) => {
                let called = self.active.iter_mut().find(|one| Arc::ptr_eq(&one.engine, &engine));
                called.into_iter().for_each(|one| one.resting_until = None);
            }
        }
    }

    /// Works for at most one slice, and decides how to wait.
    fn work(&mut self) -> Next {
        while let Ok(call) = self.calls.try_recv() {
            self.answer(call);
        }
        let start = Instant::now();
        if pace::has_spun_for_one_peer() {
            self.policy.forget_wait();
        }
        let mut now = start;
        let round = loop {
            let round = self.poll_all(now);
            if !round.busy {
                break round;
            }
            self.policy.busy(now);
            now = Instant::now();
            if round.woke_a_task || now - start >= pace::SLICE {
                self.invite(now, round.polled);
                return Next::Yield;
            }
        };
        let polls = round.polled > 0
            && self.policy.idle(now, round.awaited)
            && self.competition.allows_polling(now, self.policy.waited(now));
        self.arm(now, if polls { QUIET } else { Duration::ZERO });
        self.invite(now, round.polled);
        if self.active.iter().any(|one| one.resting_until.is_none()) {
            return Next::Yield;
        }
        Next::Sleep(self.active.iter().filter_map(|one| one.resting_until).min())
    }

    fn poll_all(&mut self, now: Instant) -> Round {
        let (mut round, sharing) = (Round::default(), self.active.len());
        self.active.retain_mut(|one| {
            if one.resting_until.take_if(|until| *until <= now).is_none()
                && one.resting_until.is_some()
            {
                return true;
            }
            match one.engine.visit(sharing) {
                Visit::Stopped => return false,
                Visit::LeftToTasks => one.resting_until = Some(now + STANDBY),
                Visit::LeftToKeeper => {
                    one.engine.mute(true);
                    (one.resting_until, one.has_muted) = (Some(now + STANDBY), true);
                }
                Visit::Polled { busy, woke_a_task, used_device, awaited } => {
                    one.on_gpu |= used_device;
                    if busy {
                        one.last_event = now;
                    }
                    round.polled += 1;
                    round.busy |= busy;
                    round.woke_a_task |= woke_a_task;
                    round.awaited =
                        round.awaited.max(if one.on_gpu { Awaited::GpuTransfer } else { awaited });
                }
            }
            true
        });
        round
    }

    /// Arms the workers that have been `quiet` for so long, and forgets them.
    fn arm(&mut self, now: Instant, quiet: Duration) {
        self.active.retain_mut(|one| {
            let idle = now - one.last_event;
            if one.resting_until.is_some() || idle < quiet || (one.on_gpu && !quiet.is_zero()) {
                return true;
            }
            one.on_gpu = false;
            if std::mem::take(&mut one.has_muted) {
                one.engine.mute(false);
            }
            let may_stall = one.refusals >= REFUSALS && idle > STANDBY;
            match one.engine.arm(may_stall) {
                Arming::Armed => return false,
                Arming::Busy => one.refusals = 0,
                Arming::Refused => one.refusals += 1,
                Arming::Stalled => one.resting_until = Some(now + LONGEST_STALL.min(idle / 8)),
            }
            true
        });
    }

    /// A task that polls one worker keeps the loop from the others, and the core from other threads.
    fn invite(&self, now: Instant, polled: usize) {
        let pays = self.policy.pays() && !self.competition.is_recent(now);
        self.invitation.to_all.store(pays && polled <= 1, Ordering::Relaxed);
        self.invitation.for_one_peer.store(pays, Ordering::Relaxed);
    }
}
