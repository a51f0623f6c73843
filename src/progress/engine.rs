//! A worker under its lock, progressed by whoever is waiting on it.
//!
//! No waker and no user's destructor runs under the lock: they are put off in [`Deferred`] until the
//! [`Guard`] is dropped. Operations of several steps are futures that the engine owns, [`Job`]s, so
//! they finish whatever becomes of the task that started them.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use async_task::{FallibleTask, Runnable};
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::driver::{self, Mode};
use super::process::{self, Freeze};
use super::request::Completion;
use super::{Request, Status, Worker};
use crate::{Result, error, pace};

/// After this many spins in a row were wasted, 2 to this power waits go by between spins.
const MOST_MISSES: u32 = 6;

/// The state that shares a worker's lock, and takes its records.
pub(crate) trait Dispatch: Default + Send + 'static {
    fn record(&mut self, record: &[u8], later: &mut Deferred);
    /// Runs after each turn in which something happened.
    fn after_progress(&mut self, worker: &mut Worker, later: &mut Deferred);
    /// Whether a task is asleep until something arrives.
    fn is_awaited(&self) -> bool;
    /// The worker has gone.
    fn stopped(&mut self, later: &mut Deferred);
}

pub(crate) struct Engine<D> {
    core: Mutex<Core<D>>,
    /// Wakes the driver.
    pub(super) kick: Notify,
    pub(super) spin: Duration,
    runtime: Handle,
}

pub(crate) struct Core<D> {
    pub(crate) worker: Option<Worker>,
    pub(crate) state: D,
    pub(crate) later: Deferred,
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

/// What is put off until the lock is released.
#[derive(Default)]
pub(crate) struct Deferred {
    wakers: Vec<Waker>,
    garbage: Vec<Box<dyn Send>>,
}

impl Deferred {
    pub(crate) fn wake(&mut self, waker: &Waker) {
        self.wakers.push(waker.clone());
    }

    pub(crate) fn discard(&mut self, value: impl Send + 'static) {
        self.garbage.push(Box::new(value));
    }

    #[inline]
    pub(super) fn wakes_a_task(&self) -> bool {
        !self.wakers.is_empty()
    }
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

impl<D: Dispatch> Engine<D> {
    /// `burst` is the number of idle turns between looks at the clock and at other threads.
    ///
    /// Returns the engine, and its driver's task on `runtime`.
    pub(crate) fn start(
        mut worker: Worker,
        runtime: &Handle,
        spin: Duration,
        burst: u32,
    ) -> Result<(Arc<Self>, tokio::task::JoinHandle<()>)> {
        let descriptor = worker.descriptor().map_err(|cause| {
            error!(Other, "cannot wait on a UCX worker: {cause}; check the limit on open files")
        })?;
        let core = Mutex::new(Core {
            worker: Some(worker),
            state: D::default(),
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
        process::freeze_at_exit(Arc::<Self>::downgrade(&engine));
        let driver = runtime.spawn(driver::drive(engine.clone(), descriptor));
        Ok((engine, driver))
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, D> {
        crate::memory::bind_thread();
        Guard { engine: self, core: ManuallyDrop::new(self.core.lock()) }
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
        mut check: impl FnMut(&mut Core<D>, Option<&Waker>) -> Option<T>,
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
        mut core: Guard<'a, D>,
        mode: WaitMode,
        phase: &mut Phase,
    ) -> Guard<'a, D> {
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
    pub(super) fn run_jobs<'a>(&'a self, core: Guard<'a, D>) -> Guard<'a, D> {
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
        Job(Some(task.fallible()))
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
        let task = job.0.as_mut().expect("only `drop` takes the task");
        pace::took_a_while(cx.waker());
        if !task.is_finished() {
            let _ = self.poll_until(cx, WaitMode::Spin, |_, _| task.is_finished().then_some(()));
        }
        Pin::new(task).poll(cx)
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
        core.state.stopped(&mut core.later);
        let (worker, jobs) = (core.worker.take(), std::mem::take(&mut core.jobs));
        drop(guard);
        drop(worker);
        jobs.into_iter().for_each(Runnable::schedule);
    }
}

impl<D: Dispatch> Freeze for Engine<D> {
    fn freeze(&self) {
        if let Some(mut core) = self.core.try_lock_for(process::EXIT_WAIT) {
            std::mem::forget(core.worker.take());
        }
    }
}

impl<D: Dispatch> Core<D> {
    pub(crate) fn worker(&mut self) -> Result<&mut Worker, Status> {
        self.worker.as_mut().ok_or(Status::CANCELED)
    }

    /// Progresses the worker once, and says if anything happened.
    #[inline]
    pub(crate) fn turn(&mut self) -> bool {
        let Self { worker: Some(worker), state, later, .. } = self else { return false };
        let busy = worker.progress(&mut |record| state.record(record, later));
        if busy {
            state.after_progress(worker, later);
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
        self.state.is_awaited()
            || !self.jobs.is_empty()
            || self.worker.as_ref().is_some_and(Worker::has_requests)
    }

    #[inline]
    fn has_completions(&self) -> bool {
        self.worker.as_ref().is_some_and(|worker| !worker.completions.is_empty())
    }

    /// Whether the driver must be woken for what was done under the lock.
    #[inline(always)]
    fn calls_driver(&mut self) -> bool {
        if let Some(worker) = &mut self.worker {
            worker.settle();
            self.active |= worker.posted | std::mem::take(&mut worker.sent);
            self.changed |= std::mem::take(&mut worker.posted);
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
pub(crate) struct Guard<'a, D: Dispatch> {
    engine: &'a Engine<D>,
    core: ManuallyDrop<MutexGuard<'a, Core<D>>>,
}

impl<D: Dispatch> Deref for Guard<'_, D> {
    type Target = Core<D>;

    fn deref(&self) -> &Core<D> {
        &self.core
    }
}

impl<D: Dispatch> DerefMut for Guard<'_, D> {
    fn deref_mut(&mut self) -> &mut Core<D> {
        &mut self.core
    }
}

impl<D: Dispatch> Drop for Guard<'_, D> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut core = unsafe { ManuallyDrop::take(&mut self.core) };
        let kick = core.calls_driver();
        if kick
            | core.has_completions()
            | core.later.wakes_a_task()
            | !core.later.garbage.is_empty()
        {
            self.engine.unlock_and_run(core, kick);
        }
    }
}

impl<D> Engine<D> {
    #[inline(never)]
    fn unlock_and_run(&self, mut core: MutexGuard<'_, Core<D>>, kick: bool) {
        // Drained, so that the lists keep their room and a wake-up allocates nothing.
        let wakers: SmallVec<[Waker; 4]> = core.later.wakers.drain(..).collect();
        let garbage = std::mem::take(&mut core.later.garbage);
        let completions: SmallVec<[Completion; 2]> =
            core.worker.iter_mut().flat_map(|worker| worker.completions.drain(..)).collect();
        drop(core);
        if kick {
            self.kick.notify_one();
        }
        completions.into_iter().for_each(|completion| contain(|| completion.run()));
        wakers.into_iter().for_each(|waker| contain(|| waker.wake()));
        garbage.into_iter().for_each(|value| contain(|| drop(value)));
    }
}

/// Runs a user's waker or destructor. Its panic would unwind through whichever unrelated operation
/// has just released the lock, so it goes no further than the panic hook.
fn contain(action: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(action));
}

/// Observes a future that an engine owns. Dropping this leaves it running.
pub(crate) struct Job<T>(Option<FallibleTask<T>>);

impl<T> Future for Job<T> {
    type Output = Option<T>;

    /// For other jobs, which must not progress the worker themselves.
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        Pin::new(self.0.as_mut().expect("only `drop` takes the task")).poll(cx)
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        if let Some(task) = self.0.take() {
            task.detach();
        }
    }
}
