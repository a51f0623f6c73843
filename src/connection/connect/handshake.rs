//! From a UCP endpoint to a connection: the greeting, which tells the kind of peer, and the hello.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::diagnosis::Diagnosis;
use super::shared_memory::{self, Shared};
use super::stream::Stream;
use super::{agreement, probe, socket};
use crate::connection::any::Connection;
use crate::connection::census::Busy;
use crate::connection::descriptors::Reservation;
use crate::connection::devices::Interfaces;
use crate::connection::link::Link;
use crate::connection::native::{self, GrantLink, NativePeer, Terms};
use crate::connection::network::Assignment;
use crate::connection::python::{self, PythonPeer};
use crate::connection::resources::Resources;
use crate::connection::teardown::Endpoints;
use crate::connection::workers::{Ahead, LocalWorker};
use crate::memory::Device;
use crate::process::fork;
use crate::progress::Endpoint;
use crate::protocol::hello::{self, Hello};
use crate::same_host::Borrower;
use crate::transfer::plan::Capabilities;
use crate::transfer::{Rdma, Route, Transport, Transports};
use crate::ucp::{self, Lane, UcxSocket};
use crate::{Error, Result, error};

/// The hello's property that says whether RDMA reaches a side's GPU memory.
const GPU_DIRECT: &str = "gpu_direct";
/// Over TCP, the peer's driver answers a flush. A peer that has finished first may be blocking that.
const LAST_FLUSH: Duration = Duration::from_secs(1);

/// An endpoint that has just been opened, and what goes with it.
pub(super) struct Start {
    pub(super) control: Endpoint,
    pub(super) worker: Assignment,
    /// The socket that made it, if that has been adopted already.
    pub(super) socket: Option<UcxSocket>,
    pub(super) diagnosis: Diagnosis,
    pub(super) reservation: Reservation,
    pub(super) busy: Busy,
}

/// The worker for a connection between `local` and `peer`, which is reached from `source`.
pub(super) async fn assign(
    resources: &Resources,
    local: IpAddr,
    source: IpAddr,
    peer: SocketAddr,
) -> Result<Assignment> {
    let devices = Interfaces::list(resources.settings())?.devices_for(local, source)?;
    let likely_to_move = local == peer.ip() && resources.local_workers().is_some();
    resources.network().assign(devices, !likely_to_move).await
}

/// Finishes connecting, or accepting, within the context's time-out. This runs on its runtime.
pub(super) async fn establish(resources: Arc<Resources>, start: Start) -> Result<Connection> {
    let Start { control, worker, socket, diagnosis, reservation, busy } = start;
    let deadline = Instant::now().checked_add(resources.config().connect_timeout);
    let id = next_connection_id()?;
    let handshake = Handshake { resources, control, worker, diagnosis, deadline, id, busy };
    let connection = handshake.run(socket, reservation).await?;
    let Route { peer_addr: peer, transports, rdma, .. } = connection.route();
    if let Some(rdma) = rdma {
        rdma.register_lasting().await;
    }
    tracing::debug!(%peer, %transports, "connected");
    Ok(connection)
}

struct Handshake {
    resources: Arc<Resources>,
    control: Endpoint,
    worker: Assignment,
    diagnosis: Diagnosis,
    deadline: Option<Instant>,
    id: u32,
    busy: Busy,
}

/// The peer's tag, and what UCX said of the endpoint before the greeting. It may add lanes later.
struct Greeted {
    tag: u64,
    local_addr: SocketAddr,
    peer_addr: SocketAddr,
    lanes: Vec<Lane>,
    socket: Option<UcxSocket>,
}

impl Handshake {
    /// This is the one place that asks which kind of peer it is.
    async fn run(self, socket: Option<UcxSocket>, reservation: Reservation) -> Result<Connection> {
        let is_local = !self.diagnosis.is_remote();
        let ahead = is_local.then(|| shared_memory::prepare(&self.resources)).flatten();
        let greeted = self.in_time(self.unless_blocked(self.greet(socket))).await;
        drop(reservation);
        let mut greeted = match greeted {
            Ok(greeted) => greeted,
            Err(error) => return Err(self.diagnosis.before_greeting(error).await),
        };
        if !hello::is_rust(greeted.tag) {
            return Ok(self.with_python(greeted));
        }
        greeted.socket = None;
        let (peer, link, local) = self.in_time(self.with_rust(greeted, ahead)).await?;
        let worker = self.worker.settle(local.is_none());
        let endpoints = Endpoints::new(self.control, local, worker, self.busy);
        let grants = GrantLink::new(link.clone());
        let supervisor = native::supervise(link.clone(), grants.clone(), endpoints);
        self.resources.runtime().spawn(fork::task(supervisor));
        Ok(Connection::Native(Arc::new(NativePeer::new(link, grants, peer.limits))))
    }

    async fn in_time<T>(&self, steps: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(deadline) = self.deadline else { return steps.await };
        if let Ok(outcome) = timeout_at(deadline, steps).await {
            return outcome;
        }
        let timed_out = || self.diagnosis.timed_out(self.control.addresses().is_ok());
        Err(self.blocked().await.unwrap_or_else(timed_out))
    }

    /// Gives up early on `steps` if UCX's connection for data turns out not to get through.
    async fn unless_blocked<T>(&self, steps: impl Future<Output = Result<T>>) -> Result<T> {
        let watch = async {
            let mut suspected = false;
            loop {
                sleep(self.diagnosis.wait() / 2).await;
                // Twice running, since the peer may have answered only a moment ago.
                match self.blocked().await {
                    Some(error) if suspected => return error,
                    found => suspected = found.is_some(),
                }
            }
        };
        tokio::select! {
            biased;
            outcome = steps => outcome,
            error = watch => Err(error),
        }
    }

    async fn blocked(&self) -> Option<Error> {
        let local = self.control.addresses().ok().map(|(local, _)| local);
        self.diagnosis.blocked(local, self.worker.data_port()).await
    }

    /// Once it has our greeting, a Python peer may answer, send and leave before this task next runs.
    /// UCX then drops an answer that no receive awaits, and says nothing more of the endpoint. So the
    /// receive and the questions come before the greeting.
    async fn greet(&self, socket: Option<UcxSocket>) -> Result<Greeted> {
        let (stream, mut greeting) = (self.stream(), hello::greeting(hello::rust_tag(self.id)));
        let tag = async { hello::read_greeting(&stream.read(hello::GREETING_LEN).await?) };
        if self.diagnosis.listened() {
            let asked = self.ask()?;
            greeting.resize(hello::GREETING_LEN + hello::GREETING_PADDING, 0);
            let (tag, ()) = tokio::try_join!(biased; tag, stream.write(greeting))?;
            return Ok(Greeted { tag, socket, ..asked });
        }
        let (tag, asked) = (tag.await?, self.ask()?);
        let socket = socket::adopt(&self.resources, asked.local_addr.port(), asked.peer_addr).await;
        stream.write(greeting).await?;
        if hello::is_rust(tag) {
            stream.read(hello::GREETING_PADDING).await?;
        }
        Ok(Greeted { tag, socket, ..asked })
    }

    fn ask(&self) -> Result<Greeted> {
        let unreachable = |status| self.stream().unreachable(status);
        let (local_addr, peer_addr) = self.control.addresses().map_err(unreachable)?;
        let lanes = self.control.lanes().map_err(unreachable)?;
        Ok(Greeted { tag: 0, local_addr, peer_addr, lanes, socket: None })
    }

    fn with_python(self, greeted: Greeted) -> Connection {
        let (ours, theirs) = (hello::rust_tag(self.id), greeted.tag);
        // If it has left, what it sent is still to be read.
        let lanes = self.control.lanes();
        let route = self.route(&greeted, lanes.as_ref().unwrap_or(&greeted.lanes), None);
        let session = python::Session::new(greeted.peer_addr, ours);
        let link = Link::new(self.resources.clone(), &self.control, route, session);
        let socket = greeted.socket;
        let endpoints = Endpoints::new(self.control, None, self.worker.settle(true), self.busy);
        let supervisor = python::supervise(link.clone(), endpoints, theirs, socket);
        self.resources.runtime().spawn(fork::task(supervisor));
        Connection::Python(Arc::new(PythonPeer::new(link, ours, theirs)))
    }

    async fn with_rust(&self, greeted: Greeted, ahead: Option<Ahead>) -> Result<RustPeer> {
        let (resources, stream) = (&self.resources, self.stream());
        let ours = self.hello()?;
        let peer = self.exchange_hellos(&stream, &ours).await?;
        let Shared { local, ledger, borrower, remote } =
            shared_memory::negotiate(resources, &stream, &ours, &peer, ahead).await?;
        let data = local.as_ref().map_or(&self.control, |(endpoint, _)| endpoint);
        let lanes = data.lanes().map_err(|status| stream.unreachable(status))?;
        if peer.newest_version >= 3
            && let Err(error) =
                agreement::check(&lanes, &ours.properties, &peer.properties, stream.peer())
        {
            return Err(stream.refuse(error).await);
        }
        let mut route = self.route(&greeted, &lanes, Some(&peer));
        (route.their_id, route.ledger) = (greeted.tag as u32, ledger);
        route.link.version = peer.newest_version.min(hello::NEWEST_VERSION);
        route.link.direct = remote.is_some();
        route.peer_process = borrower.as_ref().map(Borrower::process);
        borrower.iter().for_each(|borrower| route.ipc.start(borrower));
        // CUDA refuses to map a process's own memory.
        route.link.maps_device = route.link.version >= 4
            && route.transports.device() == Some(Transport::CudaIpc)
            && route.ledger.is_some()
            && route.peer_process.is_some_and(|process| process != std::process::id());
        if [&ours, &peer].iter().all(|side| side.properties.contains_key(probe::GPU_OPEN)) {
            probe::exchange(&stream, &route).await?;
        }
        let terms = Terms {
            listened: self.diagnosis.listened(),
            their_limits: peer.limits,
            borrower,
            remote,
        };
        let session = native::Session::new(resources.config(), &route, data.id(), terms);
        let link = Link::new(resources.clone(), data, route, session);

        // Records may follow this step, so it comes after the session is there to take them. The
        // flush makes sure that the peer has it, even if this process exits at once.
        stream.exchange(&[]).await?;
        let _ = timeout(LAST_FLUSH, stream.flush()).await;
        Ok((peer, link, local))
    }

    fn hello(&self) -> Result<Hello> {
        let (version, workers) = (ucp::load()?.version, self.resources.local_workers());
        let mut properties = agreement::properties(self.resources.settings());
        properties.extend(workers.into_iter().flat_map(|workers| workers.host().properties()));
        if self.worker.registrar().is_some() {
            properties.insert(GPU_DIRECT.into(), self.resources.has_gpu_direct().into());
        }
        if Device::first().is_some() {
            properties.insert(probe::GPU_OPEN.into(), 1);
        }
        Ok(Hello {
            oldest_version: hello::OLDEST_VERSION,
            newest_version: hello::NEWEST_VERSION,
            ucx: (version.major as u16, version.minor as u16),
            cuda: self.resources.network().supports_cuda(),
            host: workers.map_or(0, |workers| workers.host().hash(self.resources.settings())),
            limits: self.resources.config().limits,
            guard_page: workers.map_or(0, |workers| workers.guard_page()),
            properties,
        })
    }

    async fn exchange_hellos(&self, stream: &Stream<'_>, ours: &Hello) -> Result<Hello> {
        let theirs = stream.exchange(&ours.encode()).await?;
        let agreed = Hello::decode(&theirs).and_then(|theirs| match theirs.ucx == ours.ucx {
            true => Ok(theirs),
            false => Err(agreement::other_release(stream.peer(), theirs.ucx)),
        });
        if agreed.is_err() {
            // So that the peer sees the same cause, and not just a reset.
            stream.flush().await;
        }
        agreed
    }

    /// The route through `lanes`, with nothing on it that needs a Rust peer. A peer that has not said
    /// whether it has CUDA or GPUDirect is taken to have them.
    fn route(&self, greeted: &Greeted, lanes: &[Lane], peer: Option<&Hello>) -> Route {
        let (resources, their_cuda) = (&self.resources, peer.is_none_or(|peer| peer.cuda));
        let detects_failure = resources.config().detect_failure;
        let transports = Transports::new(lanes, detects_failure, resources.has_cuda(), their_cuda);
        let gpu_direct = || {
            peer.is_none_or(|peer| peer.properties.get(GPU_DIRECT) != Some(&0))
                && resources.has_gpu_direct()
        };
        let (transport, reaches_device) =
            (transports.host(), their_cuda && transports.reaches_device(gpu_direct));
        let rdma = self.worker.registrar().filter(|_| transport == Transport::Rdma).map(|own| {
            Rdma::new(own.clone(), resources.runtime().clone(), transports.is_revocable())
        });
        Route {
            local_addr: greeted.local_addr,
            peer_addr: greeted.peer_addr,
            transports,
            link: Capabilities {
                transport,
                version: 0,
                reaches_device,
                direct: false,
                maps_device: false,
            },
            our_id: self.id,
            their_id: 0,
            peer_process: None,
            ledger: None,
            rdma,
            staging: self.resources.staging().clone(),
            ipc: Arc::default(),
            transfers: AtomicU32::new(0),
        }
    }

    fn stream(&self) -> Stream<'_> {
        Stream::new(&self.resources, &self.control, &self.diagnosis)
    }
}

/// The peer's hello, the link to it, and the endpoint for its data if that is not the control one.
type RustPeer = (Hello, Arc<Link<native::Session>>, Option<(Endpoint, LocalWorker)>);

/// An id that no other connection of this process has had, so that nothing stale can match it.
fn next_connection_id() -> Result<u32> {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |id| id.checked_add(1))
        .map_err(|_| error!(LimitExceeded, "this process has made 2^32 connections; restart it"))
}
