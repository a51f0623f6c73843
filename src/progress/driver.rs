//! The task that progresses a worker when nobody else does, and sleeps when there is nothing to do.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::unix::AsyncFd;

use super::Engine;
use super::pace::{self, Crowding};

/// The driver yields after this many bursts of turns in which nothing happened.
const IDLE_BURSTS: u32 = 2;
/// For how many spin times the driver keeps polling after the last event: with nothing in flight,
/// with a transfer in flight, and after a GPU transfer, whose steps are that far apart.
const LINGER: u32 = 5;
const LINGER_IN_FLIGHT: u32 = 25;
const LINGER_FOR_GPU: u32 = 150;
/// How often a driver on standby checks that tasks are still progressing the worker.
const STANDBY: Duration = Duration::from_millis(1);
/// UCX is taken to be stalled once it has refused this many times in a row to be armed.
const REFUSALS: u32 = 8;
/// The longest pause while UCX cannot be armed, which it cannot while a peer's queue is full.
const LONGEST_STALL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Running,
    /// Tasks are progressing the worker. It is not armed, so its peers make no system calls.
    Standby,
    Armed,
    /// Polling on a timer, because UCX refuses to be armed.
    Stalled,
    Stopping,
}

pub(super) fn drive(engine: Arc<Engine>, descriptor: OwnedFd) -> impl Future<Output = ()> {
    // Made here, so that the worker is shut down even if the task is never polled.
    let (last_event, crowding) = (Instant::now(), Crowding::default());
    let mut driver = Driver { engine, last_event, crowding, on_gpu: false, refusals: 0 };
    async move {
        match crate::ucp::watch(descriptor) {
            Ok(descriptor) => driver.run(&descriptor).await,
            Err(cause) => tracing::error!("cannot wait on a UCX worker: {cause}"),
        }
        let _ = tokio::task::spawn_blocking(move || drop(driver)).await;
    }
}

struct Driver {
    engine: Arc<Engine>,
    last_event: Instant,
    crowding: Crowding,
    on_gpu: bool,
    /// How often in a row UCX has refused to be armed.
    refusals: u32,
}

impl Driver {
    async fn run(&mut self, descriptor: &AsyncFd<OwnedFd>) {
        loop {
            let mode = self.work();
            pace::yielded();
            let kicked = self.engine.kick.notified();
            match mode {
                Mode::Running => tokio::task::yield_now().await,
                Mode::Standby => drop(tokio::time::timeout(STANDBY, kicked).await),
                Mode::Stalled => {
                    let pause = LONGEST_STALL.min(self.last_event.elapsed() / 8);
                    let _ = tokio::time::timeout(pause, kicked).await;
                }
                Mode::Armed => tokio::select! {
                    biased;
                    ready = descriptor.readable() => match ready {
                        Ok(mut ready) => ready.clear_ready(),
                        Err(_) => return,
                    },
                    () = kicked => {}
                },
                Mode::Stopping => return,
            }
        }
    }

    /// Works for at most one slice, and decides how to wait.
    fn work(&mut self) -> Mode {
        let engine = &*self.engine;
        let mut core = engine.lock();
        if core.driver == Mode::Stopping || core.worker.is_none() {
            return Mode::Stopping;
        }
        if core.spinning || (std::mem::take(&mut core.spun) && !core.needs_driver()) {
            core.driver = Mode::Standby;
            return Mode::Standby;
        }
        core.driver = Mode::Running;

        let start = Instant::now();
        let mut idle_bursts = 0;
        while idle_bursts < IDLE_BURSTS {
            let busy = core.burst();
            let woke = core.later.wakes_a_task();
            core = engine.run_jobs(core);
            if woke || core.spinning || (busy && start.elapsed() >= pace::SLICE) {
                self.last_event = Instant::now();
                return Mode::Running;
            }
            idle_bursts += u32::from(!busy);
        }

        let now = Instant::now();
        let active = std::mem::take(&mut core.active) || !core.jobs.is_empty();
        if active {
            self.last_event = now;
        }
        let (idle, stopping) = (now - self.last_event, core.driver == Mode::Stopping);
        let (Ok(worker), false) = (core.worker(), stopping) else { return Mode::Stopping };
        self.on_gpu |= worker.take_used_device();
        let linger = match (self.on_gpu, worker.has_requests()) {
            (true, _) => LINGER_FOR_GPU,
            (false, true) => LINGER_IN_FLIGHT,
            (false, false) => LINGER,
        };
        if active || (idle <= engine.spin.saturating_mul(linger) && !self.crowding.is_on(now)) {
            drop(core);
            if idle > engine.spin {
                self.crowding.yield_core(now);
            }
            return Mode::Running;
        }
        self.on_gpu = false;
        // A refusal is usually a stale signal, which the attempt has cleared.
        self.refusals = if worker.arm() { 0 } else { self.refusals.saturating_add(1) };
        core.driver = match self.refusals {
            0 => Mode::Armed,
            refusals if refusals > REFUSALS && idle > STANDBY => Mode::Stalled,
            _ => Mode::Running,
        };
        core.driver
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.engine.shut_down();
    }
}
