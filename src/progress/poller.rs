//! A context's progress loops. It has one for each thread of its runtime, and so usually one.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::driver;
use super::engine::Driver;

/// How many workers are destroyed at one time. Each takes a thread, and UCX's global locks.
const STOPPING: usize = 4;

pub(crate) struct Poller {
    runtime: Handle,
    spin: Duration,
    /// Each is started when it is first given a worker.
    drivers: Box<[OnceLock<Driver>]>,
    workers: AtomicUsize,
    stopping: Arc<Semaphore>,
}

impl Poller {
    pub(crate) fn start(runtime: &Handle, spin: Duration) -> Arc<Self> {
        let drivers = (0..runtime.metrics().num_workers()).map(|_| OnceLock::new()).collect();
        let (workers, stopping) = (AtomicUsize::new(0), Arc::new(Semaphore::new(STOPPING)));
        Arc::new(Self { runtime: runtime.clone(), spin, drivers, workers, stopping })
    }

    pub(super) fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Has a permit for each worker that may be destroyed now.
    pub(super) fn stopping(&self) -> Arc<Semaphore> {
        self.stopping.clone()
    }

    /// The loop for a new worker. With one loop for all, a runtime's threads would take turns.
    pub(super) fn assign(&self) -> Driver {
        let next = self.workers.fetch_add(1, Ordering::Relaxed) % self.drivers.len();
        self.drivers[next].get_or_init(|| driver::start(&self.runtime, self.spin)).clone()
    }
}
