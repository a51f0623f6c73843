//! From a UCP endpoint to a connection: the greeting, the hello, and the move to shared memory.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use bytes::Buf;

use super::resources::{LOCAL_BURST, next_connection_id};
use super::route::Route;
use super::session::Session;
use super::supervisor::{Link, Links, Local, LocalWorker, supervise};
use super::{Connection, Engine, Handle, Peer, Resources, Sessions};
use crate::memory::{AnyBuffer, Borrower, Ledger, Region, Remote, Stage};
use crate::protocol::Malformed;
use crate::protocol::hello::{self, Hello, Invitation};
use crate::ucp::{self, Destination, HeldHangUp, Lane, Request, UcxSocket, Worker};
use crate::{ErrorKind, Result, Transport, error};

/// Connects, or accepts, within the context's time-out. This runs on the context's runtime.
pub(crate) async fn establish(
    resources: Arc<Resources>,
    to: Destination<'static>,
) -> Result<Handle> {
    let (listened, name) = match &to {
        Destination::Listener(address) => (false, address.to_string()),
        _ => (true, "a client".into()),
    };
    let config = &resources.config;
    let control = Link::open(&resources.engine, to, config.detect_failure)
        .map_err(|status| resources.unreachable(&name, status))?;
    let handshake = Handshake { resources: &resources, control: &control, listened, name: &name };
    let finished = tokio::time::timeout(config.connect_timeout, handshake.run()).await;
    let (connection, local) = finished.map_err(|_| resources.timed_out(&name))??;
    let socket = control.watch_link(config.dead_peer_timeout);
    let muted = socket.and_then(|socket| hold_back_hang_up(&connection, socket));
    tracing::debug!(peer = %connection.peer_addr, transports = %connection.route.transports, "connected");
    resources.runtime.spawn(supervise(connection.clone(), Links { local, control }, muted));
    Ok(Handle(connection))
}

/// ucxx closes without a flush, so its last messages may still be in the data socket.
fn hold_back_hang_up(connection: &Connection, socket: UcxSocket) -> Option<HeldHangUp<Sessions>> {
    // Without failure detection it does flush, and then waits for an answer to its hang-up.
    let needed = connection.is_python()
        && connection.resources.config.detect_failure
        && connection.route.transports.host() == Transport::Tcp;
    let muted = needed.then(|| HeldHangUp::new(&connection.engine, socket))?;
    let peer = connection.peer_addr;
    muted.inspect_err(|cause| tracing::warn!("{peer}'s close may cut off its data: {cause}")).ok()
}

struct Handshake<'a> {
    resources: &'a Arc<Resources>,
    control: &'a Link,
    listened: bool,
    name: &'a str,
}

/// What UCX says of the control before the greeting. It may add lanes later.
struct Path {
    local_addr: SocketAddr,
    peer_addr: SocketAddr,
    lanes: Vec<Lane>,
}

/// What two processes on one host have agreed to share.
struct Neighbour {
    local: Local,
    ledger: Option<Arc<Ledger>>,
    borrower: Option<Borrower>,
    /// Set if each can reach the other's memory.
    remote: Option<Remote>,
}

impl Handshake<'_> {
    async fn run(self) -> Result<(Arc<Connection>, Option<Local>)> {
        let id = next_connection_id()?;
        let ours = u64::from(hello::MAGIC) << 32 | u64::from(id);
        let (theirs, Path { local_addr, peer_addr, lanes }) = self.greet(ours).await?;

        let (mut peer, mut their_cuda, mut neighbour) = (Peer::Python { ours, theirs }, true, None);
        if theirs >> 32 == u64::from(hello::MAGIC) {
            let hello = self.hello().await?;
            let version = hello.newest_version.min(hello::NEWEST_VERSION);
            (peer, their_cuda) =
                (Peer::Rust { id: theirs as u32, version, limits: hello.limits }, hello.cuda);
            if hello.host != 0 && hello.host == self.resources.host {
                neighbour = self.share_memory(hello.guard_page).await?;
            }
        }
        let (local, ledger, borrower, remote) = match neighbour {
            Some(Neighbour { local, ledger, borrower, remote }) => {
                (Some(local), ledger, borrower, remote)
            }
            None => (None, None, None, None),
        };
        let link = local.as_ref().map_or(self.control, |local| &local.link);
        let lanes = match (link.lanes(), &peer) {
            (Ok(lanes), _) => lanes,
            // It has left, but what it sent is still to be read.
            (Err(_), Peer::Python { .. }) => lanes,
            (Err(status), _) => return Err(self.resources.unreachable(self.name, status)),
        };
        let mut connection = Connection {
            key: 0,
            resources: self.resources.clone(),
            engine: link.engine.clone(),
            endpoint: link.id,
            route: Route::new(&lanes, self.resources.has_cuda(), their_cuda, remote.is_some()),
            transfers: AtomicU32::new(0),
            id,
            peer,
            local_addr,
            peer_addr,
            ledger,
        };
        let session = Session::new(&connection, self.listened, borrower, remote);
        connection.key = link.engine.lock().state.insert(id, session);
        let connection = Arc::new(connection);

        if !connection.is_python() {
            // Records may follow this step, so it comes after the session is there to take them.
            // The flush makes sure that the peer has it, even if this process exits at once.
            self.exchange(&[]).await?;
            let _ = self.finish(self.control.post(Worker::flush)).await;
        }
        Ok((connection, local))
    }

    /// Returns the peer's tag, and the path to it.
    ///
    /// Once it has our greeting, a Python peer may answer, send and leave before this task next runs.
    /// UCX then drops an answer that no receive awaits, and says nothing more of the endpoint. So the
    /// receive and the questions come before the greeting.
    async fn greet(&self, ours: u64) -> Result<(u64, Path)> {
        let mut greeting = hello::greeting(ours);
        let theirs = async { hello::read_greeting(&self.read(hello::GREETING_LEN).await?) };
        if self.listened {
            let path = self.path()?;
            greeting.resize(hello::GREETING_LEN + hello::GREETING_PADDING, 0);
            let (theirs, ()) = tokio::try_join!(biased; theirs, self.write(greeting))?;
            return Ok((theirs, path));
        }
        let theirs = theirs.await?;
        let path = self.path()?;
        self.write(greeting).await?;
        if theirs >> 32 == u64::from(hello::MAGIC) {
            self.read(hello::GREETING_PADDING).await?;
        }
        Ok((theirs, path))
    }

    fn path(&self) -> Result<Path> {
        let unreachable = |status| self.resources.unreachable(self.name, status);
        let (local_addr, peer_addr) = self.control.addresses().map_err(unreachable)?;
        Ok(Path { local_addr, peer_addr, lanes: self.control.lanes().map_err(unreachable)? })
    }

    async fn hello(&self) -> Result<Hello> {
        let version = ucp::load()?.version;
        let ours = Hello {
            oldest_version: hello::OLDEST_VERSION,
            newest_version: hello::NEWEST_VERSION,
            ucx: (version.major as u16, version.minor as u16),
            cuda: self.resources.network.supports_cuda(),
            host: self.resources.host,
            limits: self.resources.config.limits,
            guard_page: self.resources.guard_page,
        };
        let theirs = self.exchange(&ours.encode()).await?;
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
            let _ = self.finish(self.control.post(Worker::flush)).await;
        }
        agreed
    }

    /// Tries to move to a worker of the connection's own. Both sides learn whether both could.
    async fn share_memory(&self, their_guard_page: u64) -> Result<Option<Neighbour>> {
        let resources = self.resources;
        let worker = self.local_worker().await;
        let ledger = worker.as_ref().ok().and_then(|_| {
            let ledger = resources.shared_pool.open_ledger(resources.config.max_lent);
            ledger
                .inspect_err(|cause| tracing::debug!("cannot lend to {}: {cause}", self.name))
                .ok()
        });
        let invitation = worker.as_ref().map_or(Vec::new(), |(_, address)| {
            Invitation {
                process: std::process::id(),
                ledger: ledger.as_ref().map(|ledger| ledger.id()),
                worker: address,
            }
            .encode()
        });
        let theirs = self.exchange(&invitation).await?;
        let theirs = (!theirs.is_empty()).then(|| Invitation::decode(&theirs)).transpose()?;

        let local = worker.and_then(|(worker, _)| {
            let theirs =
                theirs.ok_or_else(|| error!(LimitExceeded, "the peer has no worker to spare"))?;
            worker
                .connect(theirs.worker)
                .map_err(|status| status.explain(ErrorKind::Unreachable, "cannot attach", ""))
        });
        let borrower = theirs
            .filter(|_| local.is_ok())
            .and_then(|theirs| Borrower::open(theirs.process, theirs.ledger?).ok());
        let remote =
            borrower.as_ref().filter(|_| resources.guard_page != 0 && their_guard_page != 0);
        let remote = remote.and_then(|borrower| {
            Remote::open(borrower, their_guard_page as usize)
                .inspect_err(|cause| {
                    tracing::debug!("no direct copies with {}: {cause}", self.name)
                })
                .ok()
        });
        let answer = (u8::from(local.is_ok()) * hello::REACHED_WORKER)
            | (u8::from(borrower.is_some()) * hello::OPENED_LEDGER)
            | (u8::from(remote.is_some()) * hello::REACHED_MEMORY);
        let theirs = self.exchange(&[answer]).await?.first().copied().unwrap_or(0);

        let cause = match local {
            Ok(local) if theirs & hello::REACHED_WORKER != 0 => {
                let ledger = ledger.filter(|_| theirs & hello::OPENED_LEDGER != 0);
                let remote =
                    remote.filter(|_| ledger.is_some() && theirs & hello::REACHED_MEMORY != 0);
                return Ok(Some(Neighbour { local, ledger, borrower, remote }));
            }
            Ok(_) => "the peer cannot attach".into(),
            Err(error) => error.to_string(),
        };
        resources.warned_of_tcp.call_once(|| {
            tracing::warn!(
                "a peer on this host is reached through the network, far slower than by shared memory: \
                 {cause}; check `max_shared_memory_peers` on both sides, and the limit on open files"
            );
        });
        Ok(None)
    }

    /// A running worker for one same-host peer, and its address.
    async fn local_worker(&self) -> Result<(LocalWorker, Vec<u8>)> {
        let slot = self.resources.local_slots.clone().try_acquire_owned();
        let slot =
            slot.map_err(|_| error!(LimitExceeded, "all workers for such peers are in use"))?;
        super::network::check_descriptors_for_worker()?;
        let resources = self.resources.clone();
        let starting = tokio::task::spawn_blocking(move || {
            let mut worker = resources.local_worker()?;
            let address = worker.address().map_err(|status| {
                status.explain(ErrorKind::Other, "a worker has no address", "")
            })?;
            let (engine, driver) =
                Engine::start(worker, &resources.runtime, resources.config.spin, LOCAL_BURST)?;
            Ok((LocalWorker { engine, driver, _slot: slot }, address))
        });
        starting.await.map_err(|_| super::shutdown())?
    }

    /// Sends one step, and receives the peer's.
    async fn exchange(&self, step: &[u8]) -> Result<Vec<u8>> {
        self.write([&(step.len() as u32).to_le_bytes(), step].concat()).await?;
        match self.read(4).await?.as_slice().get_u32_le() as usize {
            0 => Ok(Vec::new()),
            len if len > hello::LONGEST_STEP => {
                Err(Malformed("a step of the handshake is too long").into())
            }
            len => self.read(len).await,
        }
    }

    async fn write(&self, bytes: Vec<u8>) -> Result<()> {
        let region = Region::from(bytes);
        self.finish(self.control.post(|worker, id| worker.send_stream(id, &region))).await
    }

    async fn read(&self, len: usize) -> Result<Vec<u8>> {
        let region = self.resources.staging.alloc(Stage::Host, len)?;
        self.finish(self.control.post(|worker, id| worker.recv_stream(id, &region))).await?;
        Ok(AnyBuffer::from(region).to_vec().unwrap_or_default())
    }

    /// UCX leaves a stream receive waiting when its endpoint has failed.
    async fn finish(&self, request: Request) -> Result<()> {
        let outcome = tokio::select! {
            biased;
            outcome = request => outcome.map(drop),
            status = self.control.failed() => Err(status),
        };
        outcome.map_err(|status| {
            self.resources.unreachable(self.name, self.control.failure().unwrap_or(status))
        })
    }
}
