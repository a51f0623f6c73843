//! What all of a context's connections share.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Once, OnceLock};
use std::time::Duration;

use bytes::Buf;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::Engine;
use crate::memory::{Staging, remote};
use crate::protocol::limits::Limits;
use crate::settings::{self, Scope, Setting};
use crate::ucp::{self, Worker};
use crate::{DevicePool, HostPool, PoolOptions, Result, error};

/// An idle turn makes a system call on the network worker, and only reads memory on the others.
const NETWORK_BURST: u32 = 2;
pub(super) const LOCAL_BURST: u32 = 32;

/// The options of [`ContextBuilder`](crate::ContextBuilder) that connections use.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) connect_timeout: Duration,
    pub(crate) close_timeout: Duration,
    pub(crate) dead_peer_timeout: Duration,
    pub(crate) spin: Duration,
    pub(crate) detect_failure: bool,
    pub(crate) shared_memory: bool,
    pub(crate) shared_memory_peers: usize,
    pub(crate) packing: bool,
    pub(crate) device: usize,
    pub(crate) host_pool: PoolOptions,
    pub(crate) shared_pool: PoolOptions,
    pub(crate) device_pool: Option<PoolOptions>,
    pub(crate) max_lent: usize,
    pub(crate) header_depth: usize,
    pub(crate) pending_connections: usize,
    pub(crate) limits: Limits,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(30),
            close_timeout: Duration::from_secs(30),
            dead_peer_timeout: Duration::from_secs(20),
            spin: Duration::from_micros(20),
            detect_failure: true,
            shared_memory: true,
            shared_memory_peers: 16,
            packing: true,
            device: 0,
            host_pool: PoolOptions::new(),
            shared_pool: PoolOptions::new(),
            device_pool: None,
            max_lent: 4 << 30,
            header_depth: crate::message::DEFAULT_DEPTH,
            pending_connections: 1024,
            limits: Limits::default(),
        }
    }
}

pub(crate) struct Resources {
    pub(crate) config: Config,
    pub(crate) runtime: Handle,
    pub(crate) settings: Vec<Setting>,
    /// The context without shared memory, and its one worker, on which every connection starts.
    pub(crate) network: Arc<ucp::Context>,
    pub(crate) engine: Arc<Engine>,
    /// The first context that was made for a same-host peer, kept for later ones.
    local: Mutex<Option<Arc<ucp::Context>>>,
    pub(super) local_slots: Arc<Semaphore>,
    /// See [`Hello::host`](crate::protocol::hello::Hello::host).
    pub(super) host: u64,
    /// See [`Hello::guard_page`](crate::protocol::hello::Hello::guard_page).
    pub(super) guard_page: u64,
    pub(crate) host_pool: HostPool,
    pub(crate) shared_pool: HostPool,
    device_pool: OnceLock<DevicePool>,
    pub(super) staging: Staging,
    pub(super) warned_of_tcp: Once,
    pub(super) warned_of_staging: Once,
}

impl Resources {
    /// Also returns the task that drives the network worker. It ends after these are dropped.
    pub(crate) fn new(
        config: Config,
        mut settings: Vec<Setting>,
        runtime: Handle,
    ) -> Result<(Arc<Self>, tokio::task::JoinHandle<()>)> {
        let host_pool = HostPool::new(config.host_pool.clone())?;
        let shared_pool = HostPool::shareable(&config.shared_pool)?;
        let device_pool = match &config.device_pool {
            Some(options) => DevicePool::new(config.device, options.clone())?.into(),
            None => OnceLock::new(),
        };
        let network = ucp::Context::new(settings::to_apply(&settings, Scope::Network))?;
        let shares = config.shared_memory
            && settings::add_shared_memory(&mut settings, network.supports_cuda());
        let (engine, driver) =
            Engine::start(Worker::new(network.clone())?, &runtime, config.spin, NETWORK_BURST)?;
        let resources = Self {
            local: Mutex::default(),
            local_slots: Arc::new(Semaphore::new(
                config.shared_memory_peers.min(Semaphore::MAX_PERMITS),
            )),
            host: shares.then(|| host_id(&settings).ok()).flatten().unwrap_or(0),
            guard_page: match shares && settings::allows_direct_copies(&settings) {
                true => remote::guard_page() as u64,
                false => 0,
            },
            staging: Staging::default(),
            warned_of_tcp: Once::new(),
            warned_of_staging: Once::new(),
            config,
            runtime,
            settings,
            network,
            engine,
            host_pool,
            shared_pool,
            device_pool,
        };
        Ok((Arc::new(resources), driver))
    }

    /// This takes milliseconds.
    ///
    /// No two workers share a context at one time. UCX puts off the end of an aborted request until
    /// every request of the context has let go of those pages, and then uses the first one's worker,
    /// whether or not that has been destroyed.
    pub(super) fn local_worker(&self) -> Result<Worker> {
        let idle = self.local.lock().as_ref().filter(|kept| Arc::strong_count(kept) == 1).cloned();
        if let Some(context) = idle {
            return Worker::new(context);
        }
        let context = ucp::Context::new(settings::to_apply(&self.settings, Scope::SharedMemory))?;
        self.local.lock().get_or_insert_with(|| context.clone());
        Worker::new(context)
    }

    /// The first call starts the GPU's context, which can take a second.
    pub(crate) fn device_pool(&self) -> Result<&DevicePool> {
        if let Some(pool) = self.device_pool.get() {
            return Ok(pool);
        }
        let pool = DevicePool::new(self.config.device, PoolOptions::new())?;
        Ok(self.device_pool.get_or_init(|| pool))
    }

    pub(super) fn has_device_pool(&self) -> bool {
        self.device_pool.get().is_some()
    }

    /// Makes the device pool off the runtime.
    pub(super) async fn open_device_pool(self: &Arc<Self>) -> Result<()> {
        let resources = self.clone();
        let opening = self.runtime.spawn_blocking(move || resources.device_pool().map(drop));
        opening.await.map_err(|_| super::shutdown())?
    }

    /// Whether device frames can land on a GPU here.
    pub(super) fn has_cuda(&self) -> bool {
        cfg!(feature = "cuda") && self.network.supports_cuda()
    }

    pub(crate) fn check_cuda(&self) -> Result<()> {
        if self.has_cuda() {
            return Ok(());
        }
        Err(error!(
            Unsupported,
            "the loaded UCX cannot move device memory: it has no CUDA module, sees no GPU, or UCX_TLS \
             lacks cuda_copy; add `cuda_copy,cuda_ipc` to UCX_TLS, install a UCX built with CUDA \
             (`pip install libucx-cu12`), or use a host buffer"
        ))
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        self.engine.stop();
    }
}

/// An id that no other connection of this process has had, so that nothing stale can match it.
pub(super) fn next_connection_id() -> Result<u32> {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |id| id.checked_add(1))
        .map_err(|_| error!(LimitExceeded, "this process has made 2^32 connections; restart it"))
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
