//! The context: UCX, the pools, and the way to listen and connect.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Once};

use tokio::runtime::{self, Handle};
use tokio::task::coop::unconstrained;

use crate::connection::{Config, Resources, dial, resolve};
use crate::memory::{Lease, Location};
use crate::process::fork::{self, ProcessBound};
use crate::progress::shutdown;
use crate::ucp::rdma;
use crate::{
    Access, BufferError, ContextBuilder, DevicePool, Endpoint, EndpointStats, Foreign, Grant,
    HostPool, Listener, RecvBuffer, Result, Scope, SendBuffer, Setting, StagingStats, ToAddress,
    error, ucp,
};

/// UCX, set up for this process. Most programs need one; clones name the same.
///
/// Its driver, a task that keeps UCX progressing, runs on the tokio runtime that is current when the
/// context is built, which needs its I/O and time drivers (`enable_all`). With no runtime, it gets a
/// thread. Either way, the futures of this crate can be awaited on any executor.
///
/// The driver needs its runtime to run. So to block a thread of that very runtime on a future of this
/// crate, use `block_in_place` or a [`dedicated_thread`](ContextBuilder::dedicated_thread).
///
/// Listeners and connections keep it running after the last clone has been dropped.
///
/// # Forking
///
/// In a child that is forked while a context exists, every handle is inert: calls fail with
/// [`Shutdown`](crate::ErrorKind::Shutdown), counters read zero, and dropping it or exiting leaves the
/// parent alone. The child cannot build a context either, until it calls `exec`. Its copy of a lent
/// frame, or of a buffer from the shared pool, shows the parent's memory, and so is worth reading only
/// while the parent keeps its own unchanged.
#[derive(Clone)]
pub struct Context {
    resources: Arc<Resources>,
    info: Arc<UcxInfo>,
}

impl Context {
    /// A context with the default options.
    ///
    /// # Errors
    ///
    /// As for [`ContextBuilder::build`].
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Options for a context.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    /// Listens on `address`, or on the first of several that can be bound. Port 0 picks a free one.
    /// Any IPv4 loopback address, such as Debian's 127.0.1.1, stands for 127.0.0.1, in
    /// [`connect`](Self::connect) too.
    ///
    /// # Errors
    ///
    /// [`AddressInUse`](crate::ErrorKind::AddressInUse), or
    /// [`InvalidAddress`](crate::ErrorKind::InvalidAddress) if it does not resolve or is not ours.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: nothing is left listening.
    pub async fn listen(&self, address: impl ToAddress) -> Result<Listener> {
        fork::check()?;
        without_budget(self.bind(address)).await
    }

    async fn bind(&self, address: impl ToAddress) -> Result<Listener> {
        let (first, others) = resolve(&self.resources, address.for_tokio()).await?;
        let mut outcome = Listener::bind(&self.resources, first).await;
        for address in others {
            let Err(error) = outcome else { break };
            outcome = Listener::bind(&self.resources, address).await.or(Err(error));
        }
        outcome
    }

    /// Connects to a listener, Rust's or Python's, trying in turn each address that `address`
    /// resolves to. Parse a `ucx://` address as an [`Address`](crate::Address).
    ///
    /// # Errors
    ///
    /// [`InvalidAddress`](crate::ErrorKind::InvalidAddress),
    /// [`Unreachable`](crate::ErrorKind::Unreachable), [`TimedOut`](crate::ErrorKind::TimedOut), or
    /// [`Protocol`](crate::ErrorKind::Protocol) if the peer's version does not match.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the attempt is abandoned. The listener may see a connection that is then lost.
    pub async fn connect(&self, address: impl ToAddress) -> Result<Endpoint> {
        fork::check()?;
        without_budget(dial(&self.resources, address.for_tokio())).await.map(Endpoint::new)
    }

    /// The pool in which host frames land, unless they came in their message's record.
    pub fn host_pool(&self) -> &HostPool {
        self.resources.host_pool()
    }

    /// A pool whose buffers, once frozen, are lent to a Rust peer on this host, not copied: its
    /// `Bytes` is the same memory. That goes for tags and frames of 64 KiB or more, whole or sliced.
    ///
    /// A peer that is lent a buffer can read the whole slab around it. Memory returns to the pool
    /// when the last holder, in any process, has dropped it or died.
    pub fn shared_pool(&self) -> &HostPool {
        self.resources.lender().pool()
    }

    /// The pool in which device frames land. The first call starts the GPU's primary context, which
    /// can take a second; until this or a device buffer is used, no CUDA context is made.
    ///
    /// # Errors
    ///
    /// [`Cuda`](crate::ErrorKind::Cuda) if there is no GPU.
    pub fn device_pool(&self) -> Result<&DevicePool> {
        self.resources.device_pool()
    }

    /// A pool whose buffers, once frozen, are lent to a Rust peer on this host, not copied: its
    /// [`DeviceFrame`](crate::DeviceFrame) is a view of the same GPU memory. That goes for a tag, or for a
    /// message all of whose device frames are from this pool, if the receiver leaves them to land where
    /// they do by default. The send still waits for its receive, and for the work queued on the frames.
    ///
    /// Memory returns to the pool when the last holder, in any process, has dropped it or died. A view stays
    /// valid and unchanged after its lender has exited or been killed. The borrower maps the whole slab
    /// around it, and CUDA cannot make that read-only.
    ///
    /// # Errors
    ///
    /// As for [`device_pool`](Self::device_pool).
    pub fn shared_device_pool(&self) -> Result<&DevicePool> {
        self.resources.shared_device_pool()
    }

    /// Lets peers [`get`](Endpoint::get) from `buffer`, [`put`](Endpoint::put) to it, or both, until the
    /// grant is [revoked](Grant::revoke). Nothing is copied or sent.
    ///
    /// To expose part of a large cache, pass a [`Slice`](crate::Slice) or [`Pages`](crate::Pages) of a
    /// [registered](Foreign::register) [`Foreign`]. Peers then see only those bytes, end to end, with offsets
    /// from zero. Device memory is reached only after the work that is now queued on its stream.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with the buffer, if pages that can be written
    /// overlap.
    pub fn expose<B: RecvBuffer>(
        &self,
        mut buffer: B,
        access: Access,
    ) -> Result<Grant<B>, BufferError<B>> {
        let location =
            if access == Access::Read { Ok(buffer.location()) } else { buffer.location_mut() };
        self.grant(buffer, location, access)
    }

    /// Like [`expose`](Self::expose) with [`Access::Read`], for a buffer that may be immutable, such as
    /// `Bytes` or a [`Frame`](crate::Frame).
    ///
    /// # Errors
    ///
    /// Only in a forked child.
    pub fn expose_read_only<B: SendBuffer>(
        &self,
        mut buffer: B,
    ) -> Result<Grant<B>, BufferError<B>> {
        let location = Ok(buffer.location());
        self.grant(buffer, location, Access::Read)
    }

    fn grant<B: SendBuffer>(
        &self,
        buffer: B,
        location: Result<Location>,
        access: Access,
    ) -> Result<Grant<B>, BufferError<B>> {
        let (lease, memory) = Lease::start(buffer, fork::check().and(location))?;
        Ok(Grant::new(
            self.resources.grants().expose(memory, access, self.runtime().clone()),
            lease,
        ))
    }

    /// The counters of all the connections that this context has had, added up.
    pub fn stats(&self) -> EndpointStats {
        self.resources.census().stats()
    }

    /// The staging memory of all its connections, which no pool's figures include.
    pub fn staging_stats(&self) -> StagingStats {
        self.resources.staging().stats()
    }

    /// Waits until every connection has ended and let go of UCX, so that the process can exit.
    ///
    /// It closes nothing, and does not wait for listeners. Drop your endpoints first, and then await
    /// this to let their closes finish in the background.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: it only observes.
    pub async fn wait_idle(&self) {
        self.resources.census().idle().await;
    }

    /// Which UCX is in use, and with what settings.
    pub fn ucx(&self) -> &UcxInfo {
        &self.info
    }

    pub(crate) fn runtime(&self) -> &Handle {
        self.resources.runtime()
    }

    pub(crate) fn settings(&self) -> &[Setting] {
        self.resources.settings()
    }

    /// See [`Resources::host`].
    pub(crate) fn host(&self) -> Option<u64> {
        self.resources.host()
    }

    pub(crate) fn start(
        config: Config,
        settings: Vec<Setting>,
        dedicated_thread: bool,
    ) -> Result<Self> {
        let ucx = ucp::load()?;
        let resources = match Handle::try_current() {
            Ok(runtime) if !dedicated_thread => Resources::new(config, settings, runtime)?.0,
            _ => Self::start_thread(config, settings)?,
        };
        let info = UcxInfo {
            ucx,
            origin: ucx.origin.to_string(),
            cuda: resources.network().supports_cuda(),
            settings: resources.settings().to_vec(),
        };
        info.warn_of_idle_hardware();
        Ok(Self { resources, info: Arc::new(info) })
    }

    fn start_thread(config: Config, settings: Vec<Setting>) -> Result<Arc<Resources>> {
        let failed = |cause: std::io::Error| error!(Other from cause, "cannot start the context's thread: {cause}");
        let (sender, started) = std::sync::mpsc::channel();
        let run = move || {
            let runtime =
                runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?;
            let (resources, stopped) = Resources::new(config, settings, runtime.handle().clone())?;
            let _ = sender.send(resources);
            runtime.block_on(stopped);
            Ok(())
        };
        let thread =
            std::thread::Builder::new().name("ucx-comm".into()).spawn(run).map_err(failed)?;
        started
            .recv()
            .map_err(|_| thread.join().ok().and_then(Result::err).unwrap_or_else(shutdown))
    }
}

/// Tokio's locks and handles wait for the scheduler once a task has spent its budget, and the scheduler
/// never runs while another executor is inside that task.
fn without_budget<F: Future>(future: F) -> impl Future<Output = F::Output> {
    unconstrained(future)
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(self.info.ucx).finish()
    }
}

impl Foreign {
    /// Registers the memory with UCX once, for as long as it is wrapped, which is worth it for a
    /// long-lived region. RDMA then need not pin it for each transfer, and memory from `cuMemAlloc`
    /// goes by CUDA IPC with no staging copy. A peer keeps such memory mapped, and so allocated,
    /// after you free it. Other device memory is staged all the same.
    ///
    /// Host memory is pinned only once the process has a connection by RDMA. If it is read-only, or
    /// `ulimit -l` has no room for it, it is copied as it is sent; the latter gives a warning.
    ///
    /// # Errors
    ///
    /// If it is device memory that UCX cannot register, or cannot move.
    pub fn register(&self, context: &Context) -> Result<()> {
        fork::check()?;
        self.keep_mapped(|region| {
            context.resources.check_cuda()?;
            Ok(Arc::new(ProcessBound::new(context.resources.network().register(region)?)))
        })
    }
}

/// The UCX that a [`Context`] uses.
#[derive(Debug)]
pub struct UcxInfo {
    ucx: &'static ucx_sys::Ucx,
    origin: String,
    cuda: bool,
    settings: Vec<Setting>,
}

impl UcxInfo {
    /// Its major, minor and patch version.
    pub fn version(&self) -> (u32, u32, u32) {
        (self.ucx.version.major, self.ucx.version.minor, self.ucx.version.patch)
    }

    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        &self.ucx.path
    }

    /// How that file was found, for people to read.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// Whether it can move device memory here.
    pub fn supports_cuda(&self) -> bool {
        self.cuda
    }

    /// The options that differ from its defaults. Those that follow from a connection's addresses,
    /// such as its devices, are left out.
    pub fn settings(&self) -> &[Setting] {
        &self.settings
    }

    fn warn_of_idle_hardware(&self) {
        static WARNED: Once = Once::new();
        if self.settings.iter().any(|setting| setting.name == "TLS" && setting.scope == Scope::All)
        {
            return;
        }
        WARNED.call_once(|| {
            let ucx = self.ucx;
            let hidden = std::env::var_os("CUDA_VISIBLE_DEVICES").is_some();
            if !self.cuda && !hidden && Path::new("/dev/nvidiactl").exists() {
                tracing::warn!(
                    "this machine has a GPU that {ucx:?} cannot use; install a UCX built with CUDA"
                );
            }
            let verbs = self.path().with_file_name("ucx/libuct_ib.so.0");
            if !rdma::Host::this().ports().is_empty() && !verbs.exists() {
                let remedy = rdma::GETTING_VERBS;
                tracing::warn!("this machine has RDMA devices that {ucx:?} cannot use; {remedy}");
            }
        });
    }
}
