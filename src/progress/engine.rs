//! A worker under its lock, progressed by whoever is waiting on it.
//!
//! No waker and no user's destructor runs under the lock: they are put off in [`Deferred`] until the
//! [`Guard`] is dropped. Operations of several steps are futures that the engine owns, [`Job`]s, so
//! they finish whatever becomes of the task that started them.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use async_task::Runnable;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::deferred::{Deferred, contain};
use super::driver::{self, Mode};
use super::job::Job;
use super::pace;
use super::poller::Poller;
use super::sessions::Sessions;
use crate::ucp::{self, Completion, Freeze, Request, Status, Worker};
use crate::{Result, error};

/// After this many spins in a row were wasted, 2 to this power waits go by between spins.
const MOST_MISSES: u32 = 6;

pub(crate) struct Engine {
    core: Mutex<Core>,
    /// Wakes the driver.
    pub(super) kick: Notify,
    pub(super) spin: Duration,
    runtime: Handle,
}

pub(crate) struct Core {
    pub(super) worker: Option<Worker>,
    pub(super) sessions: Sessions,
    pub(super) later: Deferred,
    pub(super) jobs: VecDeque<Runnable>,
    pub(super) driver: Mode,
    /// A task is progressing the worker, and will call the driver when it stops.
    pub(super) spinning: bool,
    /// A task has progressed the worker since the driver last looked.
    pub(super) spun: bool,
    /// Something has happened since the driver last looked.
    pub(super) active: bool,
    /// Something has happened that a sleeping driver may need to know.
    changed: bool,
    /// How many idle turns take about a microsecond.
    burst: u32,
    misses: u32,
    skips: u32,
}

/// How a wait begins.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WaitMode {
    /// Progress the worker for the spin time: the answer is likely to come sooner than a wake-up.
    Spin,
    /// Take one turn, because the answer may depend on another task of this thread.
    Glance,
    /// Leave it to the driver.
    Sleep,
}

/// How far a wait has come within one poll.
enum Phase {
    Fresh,
    Turning {
        spins: bool,
        /// Something happened at the last look.
        busy: bool,
        /// When the spin began, and when something last happened.
        clock: Option<(Instant, Instant)>,
    },
    Asleep,
}

impl Engine {
    /// `burst` is the number of idle turns between looks at the clock and at other threads.
    ///
    /// Returns the engine, and its driver's task on `runtime`.
    pub(crate) fn start(
        mut worker: Worker,
        poller: &Arc<Poller>,
        burst: u32,
    ) -> Result<(Arc<Self>, tokio::task::JoinHandle<()>)> {
        let (runtime, spin) = (&poller.runtime, poller.spin);
        let descriptor = worker.descriptor().map_err(|cause| {
            error!(Other from cause, "cannot wait on a UCX worker: {cause}; check the limit on open files")
        })?;
        let core = Mutex::new(Core {
            worker: Some(worker),
            sessions: Sessions::default(),
            later: Deferred::default(),
            jobs: VecDeque::new(),
            driver: Mode::Running,
            spinning: false,
            spun: false,
            active: false,
            changed: false,
            burst,
            misses: 0,
            skips: 0,
        });
        let engine = Arc::new(Self { core, kick: Notify::new(), spin, runtime: runtime.clone() });
        ucp::freeze_at_exit(Arc::<Self>::downgrade(&engine));
        let driver = runtime.spawn(driver::drive(engine.clone(), descriptor));
        Ok((engine, driver))
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_> {
        crate::memory::bind_thread();
        Guard { engine: self, core: Some(self.core.lock()) }
    }

    pub(crate) fn post(&self, operation: impl FnOnce(&mut Worker) -> Request) -> Request {
        self.lock().worker().map_or_else(|status| Request::Done(Err(status)), operation)
    }

    /// Progresses the worker once.
    pub(crate) fn glance(&self) {
        let mut core = self.lock();
        core.changed |= core.turn();
    }

    /// Polls `check` until it gives a value. If it is given a waker and gives none, it must see to
    /// it that the waker is woken when it might.
    #[inline(always)]
    pub(crate) fn poll_until<T>(
        &self,
        cx: &mut Context<'_>,
        mode: WaitMode,
        mut check: impl FnMut(&mut Core, Option<&Waker>) -> Option<T>,
    ) -> Poll<T> {
        let mut core = self.lock();
        let mut phase =
            if mode == WaitMode::Sleep || core.spinning { Phase::Asleep } else { Phase::Fresh };
        loop {
            let value = check(&mut core, matches!(phase, Phase::Asleep).then_some(cx.waker()));
            match (value, &phase) {
                (Some(value), Phase::Turning { spins, .. }) => {
                    (core.spinning, core.spun) = (false, true);
                    if *spins {
                        (core.misses, core.skips) = (0, 0);
                    }
                    return Poll::Ready(value);
                }
                (Some(value), _) => return Poll::Ready(value),
                (None, Phase::Asleep) => return Poll::Pending,
                (None, _) => core = self.wait_a_little(core, mode, &mut phase),
            }
        }
    }

    /// Progresses the worker for a waiter, or decides that it had better sleep.
    fn wait_a_little<'a>(
        &'a self,
        mut core: Guard<'a>,
        mode: WaitMode,
        phase: &mut Phase,
    ) -> Guard<'a> {
        let Phase::Turning { spins, busy, clock } = phase else {
            let spins = mode == WaitMode::Spin && core.skips == 0 && !self.spin.is_zero();
            core.skips = core.skips.saturating_sub(1);
            core.spinning = true;
            let busy = if spins { core.burst() } else { core.turn() };
            core.changed |= busy;
            *phase = Phase::Turning { spins, busy, clock: None };
            return core;
        };
        // A task that has just been woken may need this thread.
        let mut stops = !*spins || core.later.wakes_a_task();
        if !stops {
            let now = Instant::now();
            let (start, last_event) = clock.get_or_insert((now, now));
            if *busy {
                *last_event = now;
            }
            let missed = now - *last_event >= self.spin;
            if missed {
                core.skips = (1 << core.misses) - 1;
                core.misses = MOST_MISSES.min(core.misses + 1);
            }
            stops = missed || now - *start >= pace::SLICE.max(self.spin);
        }
        if stops {
            pace::yielded();
            core.changed |= core.driver != Mode::Armed;
            (core.spinning, *phase) = (false, Phase::Asleep);
            return core;
        }
        let had_work = !core.jobs.is_empty() || core.has_completions();
        core = self.run_jobs(core);
        // What is awaited may be a job that has just ended, so a burst would only delay it.
        *busy = had_work | if had_work { core.turn() } else { core.burst() };
        core.changed |= *busy;
        core
    }

    /// Releases the lock, which runs what was put off, and polls the jobs that are due, for at most
    /// about a slice.
    #[inline]
    pub(super) fn run_jobs<'a>(&'a self, core: Guard<'a>) -> Guard<'a> {
        drop(core);
        let mut core = self.lock();
        let start = (core.jobs.len() > 1).then(Instant::now);
        for _ in 0..core.jobs.len() {
            let Some(job) = core.jobs.pop_front() else { break };
            core.active = true;
            drop(core);
            pace::in_job(|| job.run());
            core = self.lock();
            if start.is_some_and(|start| start.elapsed() >= pace::SLICE) {
                break;
            }
        }
        core
    }

    /// Starts `future` on this thread, and has the engine finish it.
    pub(crate) fn spawn<T: Send + 'static>(
        self: &Arc<Self>,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Job<T> {
        let engine = self.clone();
        let builder = async_task::Builder::new().propagate_panic(true);
        let (first, task) = builder.spawn(|()| future, move |job| engine.schedule(job));
        pace::in_job(|| first.run());
        Job::new(task)
    }

    fn schedule(&self, job: Runnable) {
        let mut core = self.lock();
        if core.worker.is_some() {
            core.jobs.push_back(job);
            core.changed = true;
        } else {
            drop(core);
            // Local copies outlive the worker. If the runtime has gone too, this drops the job.
            self.runtime.spawn(async { job.run() });
        }
    }

    /// Waits for `job`, progressing the worker meanwhile. `None` if the runtime shut down first.
    pub(crate) fn poll_job<T>(&self, cx: &mut Context<'_>, job: &mut Job<T>) -> Poll<Option<T>> {
        pace::took_a_while(cx.waker());
        if !job.is_finished() {
            let _ = self.poll_until(cx, WaitMode::Spin, |_, _| job.is_finished().then_some(()));
        }
        Pin::new(job).poll(cx)
    }

    /// Has the driver destroy the worker and end.
    pub(crate) fn stop(&self) {
        self.lock().driver = Mode::Stopping;
        self.kick.notify_one();
    }

    /// Destroys the worker, which takes milliseconds, and fails all that waits on it.
    pub(super) fn shut_down(&self) {
        let mut guard = self.lock();
        let core = &mut *guard;
        core.sessions.stopped(&mut core.later);
        let (worker, jobs) = (core.worker.take(), std::mem::take(&mut core.jobs));
        drop(guard);
        drop(worker);
        jobs.into_iter().for_each(Runnable::schedule);
    }
}

impl Freeze for Engine {
    fn freeze(&self) {
        if let Some(mut core) = self.core.try_lock_for(ucp::EXIT_WAIT) {
            std::mem::forget(core.worker.take());
        }
    }
}

impl Core {
    pub(crate) fn worker(&mut self) -> Result<&mut Worker, Status> {
        self.worker.as_mut().ok_or(Status::CANCELED)
    }

    /// Progresses the worker once, and says if anything happened.
    #[inline]
    pub(crate) fn turn(&mut self) -> bool {
        let Self { worker: Some(worker), sessions, later, .. } = self else { return false };
        let busy = worker.progress(&mut |record| sessions.record(record, later));
        if busy {
            sessions.after_progress(worker, later);
            self.active = true;
        }
        busy
    }

    /// Takes turns until something happens, for about a microsecond, or just one if a job is due.
    #[inline]
    pub(super) fn burst(&mut self) -> bool {
        (0..if self.jobs.is_empty() { self.burst } else { 1 }).any(|_| self.turn())
    }

    /// Whether something would be held up if nobody progressed the worker for a millisecond.
    pub(super) fn needs_driver(&self) -> bool {
        self.sessions.is_awaited()
            || !self.jobs.is_empty()
            || self.worker.as_ref().is_some_and(Worker::has_requests)
    }

    #[inline]
    fn has_completions(&self) -> bool {
        self.worker.as_ref().is_some_and(Worker::has_completions)
    }

    /// Whether the driver must be woken for what was done under the lock.
    #[inline(always)]
    fn calls_driver(&mut self) -> bool {
        if let Some(worker) = &mut self.worker {
            worker.handle_events();
            let activity = worker.take_activity();
            self.active |= activity.posted | activity.sent;
            self.changed |= activity.posted;
        }
        if self.spinning || !std::mem::take(&mut self.changed) {
            return false;
        }
        let calls = match self.driver {
            Mode::Armed | Mode::Stalled => true,
            Mode::Standby => self.needs_driver(),
            Mode::Running | Mode::Stopping => false,
        };
        if calls {
            self.driver = Mode::Running;
        }
        calls
    }
}

/// The lock on an engine.
pub(crate) struct Guard<'a> {
    engine: &'a Engine,
    /// `None` only while this is dropped.
    core: Option<MutexGuard<'a, Core>>,
}

impl Deref for Guard<'_> {
    type Target = Core;

    #[inline(always)]
    fn deref(&self) -> &Core {
        self.core.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Core {
        self.core.as_mut().expect("the lock is held")
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let Some(mut core) = self.core.take() else { return };
        let kick = core.calls_driver();
        if kick | core.has_completions() | !core.later.is_empty() {
            unlock_and_run(self.engine, core, kick);
        }
    }
}

#[inline(never)]
fn unlock_and_run(engine: &Engine, mut core: MutexGuard<'_, Core>, kick: bool) {
    let deferred = core.later.take();
    let completions: SmallVec<[Completion; 2]> =
        core.worker.iter_mut().flat_map(Worker::take_completions).collect();
    drop(core);
    if kick {
        engine.kick.notify_one();
    }
    completions.into_iter().for_each(|completion| contain(|| completion.run()));
    deferred();
}
