//! A context's progress loops. It has one for each thread of its runtime, and so usually one.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::runtime::Handle;

use super::driver;
use super::engine::Driver;

pub(crate) struct Poller {
    runtime: Handle,
    spin: Duration,
    /// Each is started when it is first given a worker.
    drivers: Box<[OnceLock<Driver>]>,
    workers: AtomicUsize,
}

impl Poller {
    pub(crate) fn start(runtime: &Handle, spin: Duration) -> Arc<Self> {
        let drivers = (0..runtime.metrics().num_workers()).map(|_| OnceLock::new()).collect();
        Arc::new(Self { runtime: runtime.clone(), spin, drivers, workers: AtomicUsize::new(0) })
    }

    pub(super) fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// The loop for a new worker. With one loop for all, a runtime's threads would take turns.
    pub(super) fn assign(&self) -> Driver {
        let next = self.workers.fetch_add(1, Ordering::Relaxed) % self.drivers.len();
        self.drivers[next].get_or_init(|| driver::start(&self.runtime, self.spin)).clone()
    }
}
