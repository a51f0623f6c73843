//! The workers for peers on this host.
//!
//! A sender that is killed in mid-write blocks a shared-memory queue for good, so no two peers share
//! a worker.

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Once};

use bytes::Buf;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;

use super::config::Config;
use super::descriptors;
use crate::progress::{Endpoint, Engine, Poller, shutdown};
use crate::ucp::settings::{self, Scope, Setting};
use crate::ucp::{self, Destination, Worker};
use crate::{ErrorKind, Result, error, same_host};

/// How many idle turns take about a microsecond. They only read memory.
const BURST: u32 = 32;

pub(super) struct LocalWorkers {
    settings: Vec<Setting>,
    runtime: Handle,
    poller: Arc<Poller>,
    /// The first context that was made, kept for later workers.
    context: Mutex<Option<Arc<ucp::Context>>>,
    slots: Arc<Semaphore>,
    host: u64,
    guard_page: u64,
    warned: Once,
}

impl LocalWorkers {
    /// Fails if this host cannot be told from others.
    pub(super) fn new(
        config: &Config,
        settings: &[Setting],
        runtime: &Handle,
        poller: &Arc<Poller>,
    ) -> std::io::Result<Arc<Self>> {
        let direct = settings::allows_direct_copies(settings);
        Ok(Arc::new(Self {
            settings: settings.to_vec(),
            runtime: runtime.clone(),
            poller: poller.clone(),
            context: Mutex::default(),
            slots: Arc::new(Semaphore::new(config.shared_memory_peers.min(Semaphore::MAX_PERMITS))),
            host: host_id(settings)?,
            guard_page: if direct { same_host::guard_page() as u64 } else { 0 },
            warned: Once::new(),
        }))
    }

    /// See [`Hello::host`](crate::protocol::hello::Hello::host).
    pub(super) fn host(&self) -> u64 {
        self.host
    }

    /// See [`Hello::guard_page`](crate::protocol::hello::Hello::guard_page).
    pub(super) fn guard_page(&self) -> u64 {
        self.guard_page
    }

    /// A running worker for one peer, and its address.
    pub(super) async fn start(self: &Arc<Self>) -> Result<(LocalWorker, Vec<u8>)> {
        let slot = self.slots.clone().try_acquire_owned();
        let slot =
            slot.map_err(|_| error!(LimitExceeded, "all workers for such peers are in use"))?;
        descriptors::check_for_worker()?;
        let workers = self.clone();
        let starting = self.runtime.spawn_blocking(move || {
            let mut worker = Worker::new(workers.context()?)?;
            let address = worker.address().map_err(|status| {
                status.explain(ErrorKind::Other, "a worker has no address", "")
            })?;
            let (engine, driver) = Engine::start(worker, &workers.poller, BURST)?;
            Ok((LocalWorker { engine, driver, _slot: slot }, address))
        });
        starting.await.map_err(|_| shutdown())?
    }

    /// No two workers share a context at one time. UCX puts off the end of an aborted request until
    /// every request of the context has let go of those pages, and then uses the first one's worker,
    /// whether or not that has been destroyed.
    fn context(&self) -> Result<Arc<ucp::Context>> {
        let idle =
            self.context.lock().as_ref().filter(|kept| Arc::strong_count(kept) == 1).cloned();
        if let Some(context) = idle {
            return Ok(context);
        }
        let context = ucp::Context::new(settings::to_apply(&self.settings, Scope::SharedMemory))?;
        self.context.lock().get_or_insert_with(|| context.clone());
        Ok(context)
    }

    pub(super) fn warn_of_network(&self, cause: &str) {
        self.warned.call_once(|| {
            tracing::warn!(
                "a peer on this host is reached through the network, far slower than by shared memory: \
                 {cause}; check `max_shared_memory_peers` on both sides, and the limit on open files"
            );
        });
    }
}

pub(super) struct LocalWorker {
    engine: Arc<Engine>,
    driver: JoinHandle<()>,
    _slot: OwnedSemaphorePermit,
}

impl LocalWorker {
    pub(super) fn connect(self, address: &[u8]) -> Result<(Endpoint, Self)> {
        let endpoint = Endpoint::open(&self.engine, Destination::Worker(address), true)
            .map_err(|status| status.explain(ErrorKind::Unreachable, "cannot attach", ""))?;
        Ok((endpoint, self))
    }

    pub(super) async fn destroy(mut self) {
        self.engine.stop();
        let _ = (&mut self.driver).await;
    }
}

impl Drop for LocalWorker {
    fn drop(&mut self) {
        self.engine.stop();
    }
}

/// Shared memory needs one kernel and user, the same namespaces (it wakes a peer through an abstract
/// socket), and the same queue geometry, which UCX assumes without checking.
fn host_id(settings: &[Setting]) -> std::io::Result<u64> {
    let mut hash = sha1_smol::Sha1::from(std::fs::read("/proc/sys/kernel/random/boot_id")?);
    for namespace in ["ipc", "net", "pid"] {
        hash.update(&std::fs::metadata(format!("/proc/self/ns/{namespace}"))?.ino().to_le_bytes());
    }
    hash.update(&rustix::process::geteuid().as_raw().to_le_bytes());
    hash.update(settings::queue_geometry(settings).as_bytes());
    Ok(hash.digest().bytes().as_slice().get_u64() | 1)
}
