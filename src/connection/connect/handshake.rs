//! From a UCP endpoint to a connection: the greeting, which tells the kind of peer, and the hello.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio::time::{Instant, timeout_at};

use super::shared_memory::{self, Shared};
use super::stream::Stream;
use super::{agreement, network, socket};
use crate::connection::any::Connection;
use crate::connection::census::Busy;
use crate::connection::descriptors::Reservation;
use crate::connection::link::Link;
use crate::connection::native::{self, NativePeer, Terms};
use crate::connection::python::{self, PythonPeer};
use crate::connection::resources::Resources;
use crate::connection::teardown::Endpoints;
use crate::connection::workers::LocalWorker;
use crate::progress::Endpoint;
use crate::protocol::hello::{self, Hello};
use crate::transfer::plan::Capabilities;
use crate::transfer::{Route, Transports};
use crate::ucp::{self, Destination, Lane, UcxSocket};
use crate::{Result, error};

/// Connects, or accepts, within the context's time-out. This runs on the context's runtime.
pub(super) async fn establish(
    resources: Arc<Resources>,
    to: Destination<'static>,
    reservation: Reservation,
) -> Result<Connection> {
    let (listened, name) = match &to {
        Destination::Listener(address) => (false, address.to_string()),
        _ => (true, "a client".into()),
    };
    let config = resources.config();
    let control = Endpoint::open(resources.engine(), to, config.detect_failure)
        .map_err(|status| network::unreachable(&resources, &name, status))?;
    let (id, busy) = (next_connection_id()?, resources.census().busy());
    let handshake = Handshake { resources: resources.clone(), control, listened, name, id, busy };
    let connection =
        handshake.run(Instant::now().checked_add(config.connect_timeout), reservation).await?;
    let Route { peer_addr: peer, transports, .. } = connection.route();
    tracing::debug!(%peer, %transports, "connected");
    Ok(connection)
}

struct Handshake {
    resources: Arc<Resources>,
    control: Endpoint,
    listened: bool,
    name: String,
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
    async fn run(self, deadline: Option<Instant>, reservation: Reservation) -> Result<Connection> {
        let mut greeted = self.in_time(deadline, self.greet()).await?;
        drop(reservation);
        if !hello::is_rust(greeted.tag) {
            return Ok(self.with_python(greeted));
        }
        greeted.socket = None;
        let (peer, link, local) = self.in_time(deadline, self.with_rust(greeted)).await?;
        let endpoints = Endpoints::new(self.control, local, self.busy);
        self.resources.runtime().spawn(native::supervise(link.clone(), endpoints));
        Ok(Connection::Native(Arc::new(NativePeer::new(link, peer.limits))))
    }

    async fn in_time<T>(
        &self,
        deadline: Option<Instant>,
        steps: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let Some(deadline) = deadline else { return steps.await };
        let finished = timeout_at(deadline, steps).await;
        finished.map_err(|_| network::timed_out(&self.resources, &self.name))?
    }

    /// Once it has our greeting, a Python peer may answer, send and leave before this task next runs.
    /// UCX then drops an answer that no receive awaits, and says nothing more of the endpoint. So the
    /// receive and the questions come before the greeting.
    async fn greet(&self) -> Result<Greeted> {
        let (stream, mut greeting) = (self.stream(), hello::greeting(hello::rust_tag(self.id)));
        let tag = async { hello::read_greeting(&stream.read(hello::GREETING_LEN).await?) };
        if self.listened {
            let asked = self.ask().await?;
            greeting.resize(hello::GREETING_LEN + hello::GREETING_PADDING, 0);
            let (tag, ()) = tokio::try_join!(biased; tag, stream.write(greeting))?;
            return Ok(Greeted { tag, ..asked });
        }
        let (tag, asked) = (tag.await?, self.ask().await?);
        stream.write(greeting).await?;
        if hello::is_rust(tag) {
            stream.read(hello::GREETING_PADDING).await?;
        }
        Ok(Greeted { tag, ..asked })
    }

    async fn ask(&self) -> Result<Greeted> {
        let unreachable = |status| self.stream().unreachable(status);
        let (local_addr, peer_addr) = self.control.addresses().map_err(unreachable)?;
        let lanes = self.control.lanes().map_err(unreachable)?;
        let socket = socket::adopt(&self.resources, local_addr, peer_addr).await;
        Ok(Greeted { tag: 0, local_addr, peer_addr, lanes, socket })
    }

    fn with_python(self, greeted: Greeted) -> Connection {
        let (ours, theirs) = (hello::rust_tag(self.id), greeted.tag);
        // If it has left, what it sent is still to be read.
        let lanes = self.control.lanes();
        let route = self.route(&greeted, lanes.as_ref().unwrap_or(&greeted.lanes), true);
        let session = python::Session::new(greeted.peer_addr, ours);
        let link = Link::new(self.resources.clone(), &self.control, route, session);
        let socket = greeted.socket;
        let endpoints = Endpoints::new(self.control, None, self.busy);
        self.resources.runtime().spawn(python::supervise(link.clone(), endpoints, theirs, socket));
        Connection::Python(Arc::new(PythonPeer::new(link, ours, theirs)))
    }

    async fn with_rust(&self, greeted: Greeted) -> Result<RustPeer> {
        let (resources, stream) = (&self.resources, self.stream());
        let ours = self.hello()?;
        let peer = self.exchange_hellos(&stream, &ours).await?;
        let Shared { local, ledger, borrower, remote } =
            shared_memory::negotiate(resources, &stream, &ours, &peer).await?;
        let data = local.as_ref().map_or(&self.control, |(endpoint, _)| endpoint);
        let lanes = data.lanes().map_err(|status| stream.unreachable(status))?;
        if peer.newest_version >= 3
            && let Err(error) =
                agreement::check_segments(&lanes, &ours.properties, &peer.properties, &self.name)
        {
            stream.flush().await;
            return Err(error);
        }
        let mut route = self.route(&greeted, &lanes, peer.cuda);
        (route.their_id, route.ledger) = (greeted.tag as u32, ledger);
        route.link.version = peer.newest_version.min(hello::NEWEST_VERSION);
        route.link.direct = remote.is_some();
        let terms = Terms { listened: self.listened, their_limits: peer.limits, borrower, remote };
        let session = native::Session::new(resources.config(), &route, data.id(), terms);
        let link = Link::new(resources.clone(), data, route, session);

        // Records may follow this step, so it comes after the session is there to take them. The
        // flush makes sure that the peer has it, even if this process exits at once.
        stream.exchange(&[]).await?;
        stream.flush().await;
        Ok((peer, link, local))
    }

    fn hello(&self) -> Result<Hello> {
        let (version, workers) = (ucp::load()?.version, self.resources.local_workers());
        let mut properties = agreement::properties(self.resources.settings());
        properties.extend(workers.into_iter().flat_map(|workers| workers.host().properties()));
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
        let version = ucp::load()?.version;
        let theirs = stream.exchange(&ours.encode()).await?;
        let agreed = Hello::decode(&theirs).and_then(|theirs| match theirs.ucx == ours.ucx {
            true => Ok(theirs),
            // Such a pair can pass small messages and then hang or abort on a large one.
            false => Err(error!(
                Protocol,
                "{} runs UCX {}.{} and this process runs {version}, but different UCX releases do not \
                 work together; install the same one on both",
                self.name,
                theirs.ucx.0,
                theirs.ucx.1
            )),
        });
        if agreed.is_err() {
            // So that the peer sees the same cause, and not just a reset.
            stream.flush().await;
        }
        agreed
    }

    /// The route through `lanes`, with nothing on it that needs a Rust peer.
    fn route(&self, greeted: &Greeted, lanes: &[Lane], their_cuda: bool) -> Route {
        let transports = Transports::new(lanes, self.resources.has_cuda(), their_cuda);
        let (transport, reaches_device) =
            (transports.host(), transports.reaches_device(their_cuda));
        Route {
            local_addr: greeted.local_addr,
            peer_addr: greeted.peer_addr,
            transports,
            link: Capabilities { transport, version: 0, reaches_device, direct: false },
            our_id: self.id,
            their_id: 0,
            ledger: None,
            staging: self.resources.staging().clone(),
        }
    }

    fn stream(&self) -> Stream<'_> {
        Stream::new(&self.resources, &self.control, &self.name)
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
