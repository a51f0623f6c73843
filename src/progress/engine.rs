//! A worker under its lock, progressed by the context's loop, or by a task that waits on it.
//!
//! No waker and no user's destructor runs under the lock: they are put off until the [`Guard`] is
//! dropped. Operations of several steps are futures that the engine owns, [`Job`]s, so they finish
//! whatever becomes of the task that started them.

use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use async_task::Runnable;
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::task::coop::unconstrained;

use super::blocking::spawn_blocking;
use super::core::{Arming, Core, Visit, Watch};
use super::job::Job;
use super::pace;
use super::poller::Poller;
use crate::process::fork::{self, ProcessBound};
use crate::ucp::{self, Freeze, Request, Worker};
use crate::{Result, error};

pub(crate) struct Engine {
    core: ProcessBound<Mutex<Core>>,
    /// What a forked child gets for `core`, which a thread of the parent may have been changing.
    stand_in: Box<Mutex<Core>>,
    this: Weak<Self>,
    driver: ProcessBound<Driver>,
    runtime: Handle,
    stopping: Notify,
    descriptor: Weak<OwnedFd>,
    muted: watch::Sender<bool>,
}

/// The way to an engine's progress loop.
#[derive(Clone)]
pub(super) struct Driver {
    calls: UnboundedSender<Call>,
    invitation: Arc<Invitation>,
    spin: Duration,
}

/// Whether a task that has to wait may poll its worker itself.
#[derive(Default)]
pub(super) struct Invitation {
    pub(super) to_all: AtomicBool,
    /// See [`pace::for_one_peer`].
    pub(super) for_one_peer: AtomicBool,
}

impl Invitation {
    #[inline]
    fn accept(&self) -> bool {
        (self.for_one_peer.load(Ordering::Relaxed) && pace::spins_for_one_peer())
            || self.to_all.load(Ordering::Relaxed)
    }
}

impl Driver {
    pub(super) fn new(
        calls: UnboundedSender<Call>,
        invitation: Arc<Invitation>,
        spin: Duration,
    ) -> Self {
        Self { calls, invitation, spin }
    }
}

/// Asks the loop to poll a worker: one that it has forgotten, or one that it looks at on a timer.
pub(super) enum Call {
    Armed(Arc<Engine>),
    Resting(Arc<Engine>),
}

/// How a wait begins.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WaitMode {
    /// Progress the worker for the spin time, if the answer is likely to come sooner than a wake-up
    /// and nothing else wants the thread.
    Spin,
    /// Take one turn, because the answer may depend on another task of this thread.
    Glance,
    /// Leave it to the loop.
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
    /// `burst` is the number of idle turns that take about a microsecond.
    ///
    /// Returns the engine, and the task that destroys its worker when it is stopped.
    pub(crate) fn start(
        mut worker: Worker,
        poller: &Arc<Poller>,
        burst: u32,
    ) -> Result<(Arc<Self>, JoinHandle<()>)> {
        let descriptor = worker.descriptor().map(Arc::new).map_err(|cause| {
            error!(Other from cause, "cannot wait on a UCX worker: {cause}; check the limit on open files")
        })?;
        let engine = Arc::new_cyclic(|this| Self {
            core: ProcessBound::new(Mutex::new(Core::new(worker, burst))),
            stand_in: Box::new(Mutex::new(Core::stopped())),
            this: this.clone(),
            driver: ProcessBound::new(poller.assign()),
            runtime: poller.runtime().clone(),
            stopping: Notify::new(),
            descriptor: Arc::downgrade(&descriptor),
            muted: watch::Sender::new(false),
        });
        ucp::freeze_at_exit(Arc::<Self>::downgrade(&engine));
        // Made here, so that the worker is shut down even if the task is never polled.
        let (owner, stopping) = (Owner(engine.clone()), poller.stopping());
        let task = engine.runtime.spawn(fork::task(async move {
            owner.0.pass_on_signals(descriptor).await;
            let _turn = stopping.acquire().await;
            let _ = spawn_blocking(&Handle::current(), move || drop(owner)).await;
        }));
        Ok((engine, task))
    }

    /// Calls the loop whenever the worker's descriptor becomes readable and is not muted, until the
    /// engine is stopped.
    async fn pass_on_signals(&self, descriptor: Arc<OwnedFd>) {
        let (mut stopped, mut muted) = (pin!(self.stopping.notified()), self.muted.subscribe());
        loop {
            let is_heard = !*muted.borrow_and_update();
            tokio::select! {
                biased;
                () = &mut stopped => return,
                _ = muted.changed() => {}
                () = self.listen(&descriptor), if is_heard => return,
            }
        }
    }

    /// The runtime watches `descriptor` until this is dropped.
    async fn listen(&self, descriptor: &Arc<OwnedFd>) {
        let descriptor = match ucp::watch(descriptor.clone()) {
            Ok(descriptor) => descriptor,
            Err(cause) => return tracing::error!("cannot wait on a UCX worker: {cause}"),
        };
        loop {
            self.lock().note_signal();
            match descriptor.readable().await {
                Ok(mut ready) => ready.clear_ready(),
                Err(_) => return,
            }
        }
    }

    /// Keeps the descriptor from waking the runtime, or lets it again.
    pub(super) fn mute(&self, on: bool) {
        self.muted.send_if_modified(|muted| std::mem::replace(muted, on) != on);
    }

    /// `None` once the engine has stopped.
    pub(super) fn descriptor(&self) -> Option<Arc<OwnedFd>> {
        self.descriptor.upgrade()
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_> {
        let Some(core) = self.core.own() else {
            return Guard { engine: self, core: Some(self.stand_in.lock()) };
        };
        crate::memory::bind_thread();
        Guard { engine: self, core: Some(core.lock()) }
    }

    /// Whether this is a forked child's copy, which has no worker and no sessions.
    #[inline(always)]
    pub(super) fn is_inherited(&self) -> bool {
        self.core.is_inherited()
    }

    pub(crate) fn post(&self, operation: impl FnOnce(&mut Worker) -> Request) -> Request {
        self.lock().worker().map_or_else(|status| Request::Done(Err(status)), operation)
    }

    /// Progresses the worker once.
    pub(crate) fn glance(&self) {
        self.lock().turn();
    }

    /// Progresses the worker once for a thread that blocks, and says if anything happened. While
    /// that goes on and no task waits, the loop stands by.
    pub(super) fn turn_for_thread(&self) -> bool {
        let mut core = self.lock();
        if core.is_spinning() {
            return false;
        }
        let busy = core.turn() | (core.jobs_due() > 0);
        core.end_spinning(true);
        if core.jobs_due() > 0 {
            self.run_jobs(core);
        }
        busy
    }

    pub(super) fn spin(&self) -> Duration {
        self.driver.spin
    }

    /// Progresses the worker for the loop, which has `sharing` workers in all, and polls its jobs.
    pub(super) fn visit(&self, sharing: usize) -> Visit {
        let mut core = self.lock();
        if let Some(visit) = core.start_visit(sharing) {
            return visit;
        }
        // A job that ends wakes its task without our knowing.
        let woke_a_task = core.has_deferred() || core.jobs_due() > 0;
        if woke_a_task {
            core = self.run_jobs(core);
        }
        core.end_visit(woke_a_task)
    }

    pub(super) fn arm(&self, may_stall: bool) -> Arming {
        self.lock().arm(may_stall)
    }

    /// Polls `check` until it gives a value. If it is given a waker and gives none, it must see to
    /// it that the waker is woken when it might.
    #[inline(always)]
    pub(super) fn poll_until<T>(
        &self,
        cx: &mut Context<'_>,
        mode: WaitMode,
        mut check: impl FnMut(&mut Core, Option<&Waker>) -> Option<T>,
    ) -> Poll<T> {
        let mut core = self.lock();
        let mut phase = if mode == WaitMode::Sleep || core.is_spinning() {
            Phase::Asleep
        } else {
            Phase::Fresh
        };
        loop {
            let value = check(&mut core, matches!(phase, Phase::Asleep).then_some(cx.waker()));
            match (value, &phase) {
                (Some(value), Phase::Turning { spins, .. }) => {
                    core.end_spinning(*spins);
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
            let wants = pace::has_thread_to_itself(std::ptr::from_ref(self).addr())
                && mode == WaitMode::Spin
                && self.driver.invitation.accept();
            let spins = core.start_spinning(wants);
            let busy = if spins { core.burst(1) } else { core.turns_cheaply() && core.turn() };
            *phase = Phase::Turning { spins, busy, clock: None };
            return core;
        };
        // A task that has just been woken may need this thread.
        let (mut stops, mut missed) = (!*spins || core.wakes_a_task(), false);
        if !stops {
            let (now, spin) = (Instant::now(), self.driver.spin);
            let (start, last_event) = clock.get_or_insert((now, now));
            if *busy {
                *last_event = now;
            }
            missed = now - *last_event >= spin;
            stops = missed || now - *start >= pace::SLICE.max(spin);
        }
        if stops {
            pace::yielded();
            core.give_up_spinning(missed);
            *phase = Phase::Asleep;
            return core;
        }
        let had_work = core.jobs_due() > 0 || core.has_completions();
        core = self.run_jobs(core);
        // What is awaited may be a job that has just ended, so a burst would only delay it.
        *busy = had_work | if had_work { core.turn() } else { core.burst(1) };
        core
    }

    /// Releases the lock, which runs what was put off, and polls the jobs that are due, for at most
    /// about a slice.
    #[inline]
    fn run_jobs<'a>(&'a self, core: Guard<'a>) -> Guard<'a> {
        drop(core);
        let mut core = self.lock();
        let start = (core.jobs_due() > 1).then(Instant::now);
        for _ in 0..core.jobs_due() {
            let Some(job) = core.next_job() else { break };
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
        // Any task may run a job, and what is left of that task's budget is no concern of the job's.
        let (first, task) =
            builder.spawn(|()| unconstrained(future), move |job| engine.schedule(job));
        pace::in_job(|| first.run());
        Job::new(task)
    }

    fn schedule(&self, job: Runnable) {
        if self.is_inherited() {
            return std::mem::forget(job);
        }
        let refused = self.lock().schedule(job);
        if let Err(job) = refused {
            // Local copies outlive the worker. If the runtime has gone too, this drops the job.
            self.runtime.spawn(fork::task(async { job.run() }));
        }
    }

    /// Waits for `job`, progressing the worker meanwhile. `None` if the runtime shut down first.
    pub(crate) fn poll_job<T>(&self, cx: &mut Context<'_>, job: &mut Job<T>) -> Poll<Option<T>> {
        if self.is_inherited() {
            return Poll::Ready(None);
        }
        pace::took_a_while(cx.waker());
        if !job.is_finished() {
            let _ = self.poll_until(cx, WaitMode::Spin, |_, _| job.is_finished().then_some(()));
        }
        Pin::new(job).poll(cx)
    }

    /// Whether the runtime has begun to drop its tasks. From just before that, it refuses new ones.
    pub(crate) fn is_shutting_down(&self) -> bool {
        if self.is_inherited() {
            return true;
        }
        let probe = self.runtime.spawn(std::future::pending::<()>());
        let refused = probe.is_finished();
        probe.abort();
        refused
    }

    /// Has the worker destroyed.
    pub(crate) fn stop(&self) {
        if !self.is_inherited() {
            self.stopping.notify_one();
        }
    }

    fn call(&self, watch: Watch) {
        if let Some(this) = self.this.upgrade() {
            let call = if watch == Watch::Armed { Call::Armed(this) } else { Call::Resting(this) };
            let _ = self.driver.calls.send(call);
        }
    }
}

impl Freeze for Engine {
    fn freeze(&self) {
        if let Some(mut core) = self.core.try_lock_for(ucp::EXIT_WAIT) {
            core.freeze();
        }
    }
}

/// Destroys the worker when dropped, which takes milliseconds, and fails all that waits on it.
struct Owner(Arc<Engine>);

impl Drop for Owner {
    fn drop(&mut self) {
        let (worker, jobs) = self.0.lock().stop();
        drop(worker);
        jobs.into_iter().for_each(Runnable::schedule);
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
        let call = core.call_due();
        if call.is_some() | core.has_deferred() {
            unlock_and_run(self.engine, core, call);
        }
    }
}

#[inline(never)]
fn unlock_and_run(engine: &Engine, mut core: MutexGuard<'_, Core>, call: Option<Watch>) {
    let deferred = core.take_deferred();
    drop(core);
    call.into_iter().for_each(|watch| engine.call(watch));
    deferred();
}
