//! The workers on which connections start, and stay unless they move to shared memory.
//!
//! They are made as they are needed: one for each choice of [`Devices`], and then more, up to one for
//! each of the runtime's threads, so that busy connections do not share a lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::descriptors;
use super::devices::{Devices, Interfaces};
use super::rdma::Adapters;
use crate::memory::{Keep, Region};
use crate::process::fork;
use crate::progress::{Engine, Poller, spawn_blocking};
use crate::protocol::hello::ClientId;
use crate::ucp::settings::{self, Options, Scope, Setting};
use crate::ucp::{self, Complaints, DataPort, PortRange, Registrar, Status, Worker};
use crate::{Result, error};

/// An idle turn makes a system call on these workers.
const BURST: u32 = 2;
/// The pause before each look at a data port that UCX may have closed.
const REPAIR_INTERVAL: Duration = Duration::from_millis(20);
/// How often it is looked at regardless, since UCX's log may not be ours to hear.
const UNHEARD_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct NetworkWorkers {
    settings: Vec<Setting>,
    runtime: Handle,
    poller: Arc<Poller>,
    client_id: ClientId,
    /// It has no worker. It shows that UCX starts with these settings, and what memory it can move.
    trial: Arc<ucp::Context>,
    adapters: Option<Adapters>,
    workers: Mutex<Vec<Arc<NetworkWorker>>>,
    /// Held while a worker is made.
    starting: tokio::sync::Mutex<()>,
    drivers: mpsc::UnboundedSender<JoinHandle<()>>,
}

impl NetworkWorkers {
    /// Also returns a future that ends once these have been dropped and their workers destroyed.
    pub(super) fn new(
        settings: &mut Vec<Setting>,
        dead_peer: Duration,
        runtime: &Handle,
        poller: &Arc<Poller>,
    ) -> Result<(Arc<Self>, impl Future<Output = ()> + use<>)> {
        let trial = open_trial(settings)?;
        let resources = trial.transports().unwrap_or_default();
        let adapters = Adapters::find(&resources, settings, dead_peer);
        adapters.as_ref().map(Adapters::fallback).transpose()?;
        // Between hosts NVLink takes memory of a kind that we never allocate, so that lane would only
        // keep device data from being staged.
        if resources.iter().any(|resource| resource.starts_with("cuda_ipc/")) {
            settings::tune(settings, "CUDA_IPC_ENABLE_MNNVL", "n", Scope::Network, &[]);
        }
        let version = ucp::load()?.version;
        let client_id = ClientId {
            ucx: (version.major as u8, version.minor as u8),
            unified_mode: settings::switch(settings, &["UNIFIED_MODE"]).unwrap_or(false),
            all_devices: settings::switch(settings, &["CM_USE_ALL_DEVICES"]).unwrap_or(true),
        };
        let (drivers, mut started) = mpsc::unbounded_channel::<JoinHandle<()>>();
        let stopped = async move {
            while let Some(driver) = started.recv().await {
                let _ = driver.await;
            }
        };
        let workers = Self {
            settings: settings.to_vec(),
            runtime: runtime.clone(),
            poller: poller.clone(),
            client_id,
            trial,
            adapters,
            workers: Mutex::default(),
            starting: tokio::sync::Mutex::default(),
            drivers,
        };
        Ok((Arc::new(workers), stopped))
    }

    pub(super) fn client_id(&self) -> ClientId {
        self.client_id
    }

    pub(crate) fn supports_cuda(&self) -> bool {
        self.trial.supports_cuda()
    }

    /// Registers device memory for each worker. A later one registers it at first use, and UCX caches that.
    pub(crate) fn register(&self, region: &Region) -> Result<Keep> {
        let mut contexts: Vec<_> =
            self.workers.lock().iter().map(|one| one.context.clone()).collect();
        if contexts.is_empty() {
            contexts.push(self.trial.clone());
        }
        let registrations = contexts.iter().map(|context| context.register(region));
        Ok(Arc::new(registrations.collect::<Result<Vec<_>>>()?))
    }

    /// A worker with `devices`. With `busy`, the caller counts as a load on it from the start.
    pub(super) async fn assign(
        self: &Arc<Self>,
        devices: Devices,
        busy: bool,
    ) -> Result<Assignment> {
        let choose = |at_any_load: bool| self.choose(&devices, busy, at_any_load);
        if let Some(assignment) = choose(false) {
            return Ok(assignment);
        }
        let _turn = self.starting.lock().await;
        if let Some(assignment) = choose(false) {
            return Ok(assignment);
        }
        let fallback = choose(true);
        let (workers, wanted, further) = (self.clone(), devices.clone(), fallback.is_some());
        let starting = spawn_blocking(&self.runtime, move || workers.start(wanted, further));
        match starting.await? {
            Ok(worker) => {
                let assignment = Assignment::new(&worker, busy);
                self.workers.lock().push(worker);
                Ok(assignment)
            }
            Err(cause) => {
                let Some(fallback) = fallback else { return Err(cause) };
                tracing::debug!("connections go on sharing the workers that exist: {cause}");
                fallback.worker.is_last.store(true, Ordering::Relaxed);
                Ok(fallback)
            }
        }
    }

    /// The least loaded worker with `devices`, unless it is better to make another.
    fn choose(&self, devices: &Devices, busy: bool, at_any_load: bool) -> Option<Assignment> {
        let workers = self.workers.lock();
        let fitting: Vec<_> =
            workers.iter().filter(|one| one.devices == *devices && one.is_reachable()).collect();
        let best = fitting.iter().min_by_key(|one| one.load())?;
        let enough = fitting.len() >= self.runtime.metrics().num_workers()
            || fitting.iter().any(|one| one.is_last.load(Ordering::Relaxed));
        (at_any_load || enough || best.load() == 0).then(|| Assignment::new(best, busy))
    }

    /// This blocks for milliseconds. A `further` worker takes only what others can spare.
    fn start(&self, devices: Devices, further: bool) -> Result<Arc<NetworkWorker>> {
        let (range, addresses) = (PortRange::new(&self.settings), devices.addresses());
        let need = if further { &descriptors::WORKER } else { &descriptors::FIRST_WORKER };
        let _reservation = need.try_reserve()?;
        self.check_connection_manager()?;
        let (options, has_rdma) = self.options(&devices, further)?;
        let allowed = !further || range.has_spare(addresses);
        for port in range.free(addresses).take_while(|_| allowed) {
            let options = [&options[..], &[("TCP_PORT_RANGE".into(), port.to_string())]].concat();
            let open = if has_rdma { ucp::Context::for_rdma } else { ucp::Context::new };
            // UCX warns of each device that is named but absent, which the trial has told already.
            let context = with_network(ucp::quietly(|| open(&options)), &self.settings)?;
            let mut worker = match Worker::with_client_id(context.clone(), self.client_id.encode())
            {
                Err(error) if Status::behind(&error) == Some(Status::BUSY) => continue,
                outcome => outcome?,
            };
            let ports = addresses.iter().filter_map(|&ip| DataPort::find((ip, port).into()));
            let ports = Vec::from_iter(ports);
            worker.adopt_ports(&ports);
            let (engine, driver) = Engine::start(worker, &self.poller, BURST)?;
            let _ = self.drivers.send(driver);
            let mut watchers = JoinSet::new();
            for &port in &ports {
                watchers.spawn_on(fork::task(watch_port(engine.clone(), port)), &self.runtime);
            }
            let (devices, load, is_last) = (devices.clone(), Arc::default(), false.into());
            return Ok(Arc::new(NetworkWorker {
                devices,
                registrar: has_rdma.then(|| Registrar::new(context.clone())),
                context,
                engine,
                ports,
                load,
                is_last,
                _watchers: watchers,
            }));
        }
        Err(match range.bounds() {
            Some(ports) => error!(
                AddressInUse,
                "no port of UCX_TCP_PORT_RANGE, {}-{}, is free; widen it (`port_range`): each process on a host takes \
                 one, which stays taken for a minute after it exits",
                ports.start(),
                ports.end()
            ),
            None => error!(AddressInUse, "no port is free; widen `net.ipv4.ip_local_port_range`"),
        })
    }

    /// The options of a new worker, and whether they let it use RDMA.
    fn options(&self, devices: &Devices, further: bool) -> Result<(Options, bool)> {
        let mut options = network_options(&self.settings, devices);
        let Some(adapters) = &self.adapters else { return Ok((options, false)) };
        // Sharing a worker that has RDMA is better than having one without.
        if further && self.workers.lock().iter().any(|one| one.registrar.is_some()) {
            adapters.check_room()?;
        }
        let fallback = adapters.fallback()?;
        let has_rdma = fallback.is_none();
        options.extend(fallback.into_iter().flatten());
        Ok((options, has_rdma))
    }

    /// UCX crashes if it is asked to connect and has none.
    fn check_connection_manager(&self) -> Result<()> {
        let works = |name: &str| {
            ["tcp", "*"].contains(&name) || name == "rdmacm" && self.trial.has_rdmacm()
        };
        match settings::users_choice(&self.settings, &["SOCKADDR_TLS_PRIORITY"]) {
            Some(Setting { value, .. }) if !value.split(',').any(works) => Err(error!(
                UcxUnavailable,
                "UCX_SOCKADDR_TLS_PRIORITY is {value:?}, which names no connection manager that UCX \
                 has on this host; add `tcp` to it"
            )),
            _ => Ok(()),
        }
    }
}

fn network_options(settings: &[Setting], devices: &Devices) -> Options {
    [&settings::to_apply(settings, Scope::Network)[..], devices.options()].concat()
}

fn open_trial(settings: &[Setting]) -> Result<Arc<ucp::Context>> {
    let devices = Interfaces::list(settings)?.any_devices();
    let open = || ucp::Context::new(&network_options(settings, &devices));
    // UCX warns of each device that is named but absent, which is news only of the user's names.
    let is_news = devices.options().iter().all(|(name, _)| name != "NET_DEVICES");
    with_network(if is_news { open() } else { ucp::quietly(open) }, settings)
}

/// Explains a context that has no way to leave the host.
fn with_network(
    opened: Result<Arc<ucp::Context>>,
    settings: &[Setting],
) -> Result<Arc<ucp::Context>> {
    match opened {
        Ok(context) if context.has_network() => Ok(context),
        Err(error) if Status::behind(&error) != Some(Status::NO_DEVICE) => Err(error),
        _ => Err(Interfaces::list(settings)?.explain_no_transport()),
    }
}

/// Cleans up if UCX closes `port`, which it does just after it has complained.
async fn watch_port(engine: Arc<Engine>, port: DataPort) {
    let mut complaints = Complaints::subscribe();
    while port.is_open() {
        let _ = timeout(UNHEARD_INTERVAL, complaints.changed()).await;
        sleep(REPAIR_INTERVAL).await;
    }
    let forget = || engine.lock().worker().map(|worker| worker.forget_port(&port));
    let Ok(mut forgotten) = forget() else { return };
    let address = port.address();
    tracing::warn!("UCX closed its port {address} for lack of descriptors; raise `ulimit -n`");
    while !forgotten {
        sleep(REPAIR_INTERVAL).await;
        forgotten = forget().unwrap_or(true);
    }
}

struct NetworkWorker {
    devices: Devices,
    /// No two workers share one, for the reason that those for shared memory do not.
    context: Arc<ucp::Context>,
    /// `None` if it does not use RDMA.
    registrar: Option<Arc<Registrar>>,
    engine: Arc<Engine>,
    ports: Vec<DataPort>,
    /// Each connection whose data goes through this worker has a clone.
    load: Arc<()>,
    /// Making another with these devices has failed.
    is_last: AtomicBool,
    _watchers: JoinSet<()>,
}

impl NetworkWorker {
    /// If not, it keeps its connections and listeners, and another takes its place for new ones.
    fn is_reachable(&self) -> bool {
        self.ports.iter().all(DataPort::is_open)
    }

    fn load(&self) -> usize {
        Arc::strong_count(&self.load) - 1
    }
}

impl Drop for NetworkWorker {
    fn drop(&mut self) {
        self.engine.stop();
    }
}

/// A connection's or a listener's place on a worker.
pub(crate) struct Assignment {
    worker: Arc<NetworkWorker>,
    _load: Option<Arc<()>>,
}

impl Assignment {
    fn new(worker: &Arc<NetworkWorker>, busy: bool) -> Self {
        Self { worker: worker.clone(), _load: busy.then(|| worker.load.clone()) }
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        &self.worker.engine
    }

    pub(super) fn registrar(&self) -> Option<&Arc<Registrar>> {
        self.worker.registrar.as_ref()
    }

    /// Where the worker accepts data over TCP, if it does.
    pub(super) fn data_port(&self) -> Option<u16> {
        self.worker.ports.first().map(|port| port.address().port())
    }

    /// The same place, for a connection whose data is now known to go through the worker, or not to.
    pub(super) fn settle(&self, busy: bool) -> Self {
        Self::new(&self.worker, busy)
    }
}
