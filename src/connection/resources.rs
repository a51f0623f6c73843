//! What all of a context's connections share.

use std::sync::{Arc, Once, OnceLock};

use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::census::Census;
use super::config::Config;
use super::lookups::Lookups;
use super::network::NetworkWorkers;
use super::workers::LocalWorkers;
use crate::memory::{DevicePool, HostPool, PoolOptions, Staging};
use crate::one_sided::Grants;
use crate::process::fork::{self, ProcessBound};
use crate::progress::{Poller, spawn_blocking};
use crate::same_host::Lender;
use crate::transfer::Route;
use crate::ucp::settings::{self, Setting};
use crate::{Result, error, ucp};

pub(crate) struct Resources {
    config: Config,
    runtime: Handle,
    settings: Vec<Setting>,
    network: ProcessBound<Arc<NetworkWorkers>>,
    /// `None` if this context shares memory with no peer.
    local: Option<ProcessBound<Arc<LocalWorkers>>>,
    host_pool: HostPool,
    lender: Lender,
    device_pool: OnceLock<DevicePool>,
    /// For frames that are placed on other GPUs.
    other_device_pools: Mutex<Vec<DevicePool>>,
    grants: Arc<Grants>,
    census: Census,
    lookups: Lookups,
    staging: Arc<Staging>,
    warned_of_staging: Once,
}

impl Resources {
    /// Also returns a future that ends once these are dropped, and their workers destroyed.
    pub(crate) fn new(
        config: Config,
        mut settings: Vec<Setting>,
        runtime: Handle,
    ) -> Result<(Arc<Self>, impl Future<Output = ()>)> {
        let host_pool = HostPool::new(config.host_pool.clone())?;
        let lender = Lender::new(&config.shared_pool)?;
        let device_pool = match &config.device_pool {
            Some(options) => DevicePool::new(config.device, options.clone())?.into(),
            None => OnceLock::new(),
        };
        let poller = Poller::start(&runtime, config.spin);
        let (network, stopped) =
            NetworkWorkers::new(&mut settings, config.dead_peer_timeout, &runtime, &poller)?;
        let shares = config.shared_memory
            && settings::add_shared_memory(&mut settings, network.supports_cuda());
        let resources = Self {
            local: shares
                .then(|| LocalWorkers::new(&config, &settings, &runtime, &poller).ok())
                .flatten()
                .map(ProcessBound::new),
            staging: Arc::new(Staging::new(config.max_staging)),
            warned_of_staging: Once::new(),
            config,
            runtime,
            settings,
            network: ProcessBound::new(network),
            host_pool,
            lender,
            device_pool,
            other_device_pools: Mutex::default(),
            grants: Grants::new(),
            census: Census::default(),
            lookups: Lookups::default(),
        };
        Ok((Arc::new(resources), stopped))
    }

    #[inline]
    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.runtime
    }

    pub(crate) fn settings(&self) -> &[Setting] {
        &self.settings
    }

    pub(crate) fn network(&self) -> &Arc<NetworkWorkers> {
        &self.network
    }

    pub(super) fn local_workers(&self) -> Option<&Arc<LocalWorkers>> {
        self.local.as_deref()
    }

    /// The same for contexts that can share memory, and `None` for one that shares none.
    pub(crate) fn host(&self) -> Option<u64> {
        Some(self.local_workers()?.host().hash(&self.settings))
    }

    pub(super) fn lookups(&self) -> &Lookups {
        &self.lookups
    }

    pub(crate) fn host_pool(&self) -> &HostPool {
        &self.host_pool
    }

    pub(crate) fn lender(&self) -> &Lender {
        &self.lender
    }

    pub(crate) fn staging(&self) -> &Arc<Staging> {
        &self.staging
    }

    /// The first call starts the GPU's context, which can take a second.
    pub(crate) fn device_pool(&self) -> Result<&DevicePool> {
        fork::check()?;
        if let Some(pool) = self.device_pool.get() {
            return Ok(pool);
        }
        let pool = DevicePool::new(self.config.device, PoolOptions::new())?;
        Ok(self.device_pool.get_or_init(|| pool))
    }

    pub(crate) fn shared_device_pool(&self) -> Result<&DevicePool> {
        fork::check()?;
        self.lender.open_device_pool(self.config.device, &self.config.shared_device_pool)
    }

    pub(crate) fn grants(&self) -> &Arc<Grants> {
        &self.grants
    }

    /// The pool on a GPU, if it has been opened.
    pub(super) fn pool_on(&self, gpu: usize) -> Option<DevicePool> {
        if gpu == self.config.device {
            return self.device_pool.get().cloned();
        }
        self.other_device_pools.lock().iter().find(|pool| pool.ordinal() == gpu).cloned()
    }

    /// Opens the pool on a GPU, off the runtime.
    pub(super) async fn open_pool_on(self: &Arc<Self>, gpu: usize) -> Result<()> {
        let resources = self.clone();
        let opening = spawn_blocking(&self.runtime, move || {
            if gpu == resources.config.device {
                return resources.device_pool().map(drop);
            }
            let pool =
                DevicePool::new(gpu, resources.config.device_pool.clone().unwrap_or_default())?;
            let mut pools = resources.other_device_pools.lock();
            if pools.iter().all(|other| other.ordinal() != gpu) {
                pools.push(pool);
            }
            Ok(())
        });
        opening.await?
    }

    pub(crate) fn census(&self) -> &Census {
        &self.census
    }

    /// Whether device frames can land on a GPU here.
    pub(super) fn has_cuda(&self) -> bool {
        cfg!(feature = "cuda") && self.network.supports_cuda()
    }

    /// Whether this host's RDMA devices can reach its GPUs' memory.
    pub(super) fn has_gpu_direct(&self) -> bool {
        let is_allowed = settings::users_choice(&self.settings, &["IB_GPU_DIRECT_RDMA"])
            .is_none_or(|setting| !setting.value.trim().starts_with(['n', 'N', '0']));
        self.has_cuda() && is_allowed && ucp::rdma::Host::this().has_gpu_direct()
    }

    pub(crate) fn check_cuda(&self) -> Result<()> {
        if self.has_cuda() {
            return Ok(());
        }
        let module = ucp::load()?.path.with_file_name("ucx/libuct_cuda.so.0");
        let cause = if !cfg!(feature = "cuda") {
            "this build of ucx-comm lacks the `cuda` feature; turn that on"
        } else if !settings::allows_device_copies(&self.settings) {
            "UCX_TLS lacks cuda_copy; add `cuda_copy,cuda_ipc` to it"
        } else if settings::users_choice(&self.settings, &["MODULES"]).is_some() {
            "UCX_MODULES is set, and may leave out `cuda`; unset it"
        } else if !module.exists() {
            "it has no CUDA module; install a UCX built with CUDA (`pip install libucx-cu12`)"
        } else {
            "it sees no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        };
        Err(error!(
            Unsupported,
            "the loaded UCX cannot move device memory: {cause}, or use a host buffer"
        ))
    }

    pub(super) fn warn_of_staging(&self, route: &Route) {
        self.warned_of_staging.call_once(|| {
            tracing::warn!(
                "device data for {} goes through host memory and {}, far slower than by CUDA IPC or \
                 GPUDirect; check that both sides' UCX has CUDA, that UCX_TLS allows cuda_ipc, that \
                 on one host each process may open the other's GPU, and for RDMA that both hosts have \
                 loaded nvidia_peermem",
                route.peer_addr,
                route.transports.host()
            );
        });
    }
}
