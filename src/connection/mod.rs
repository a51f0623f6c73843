//! A connection: its handshake, queues, transfers and close, in the Rust dialect and the Python one.
//!
//! The state that changes is a [`Session`], which lives under its worker's lock. [`Connection`] holds
//! the rest, and is how tasks and jobs reach the session.

#[path = "native/decode.rs"]
mod arrival;
#[path = "native/channels.rs"]
mod channels;
mod delivery;
#[path = "../transfer/direct.rs"]
mod direct;
#[path = "connect/handshake.rs"]
mod handshake;
mod inbox;
#[path = "connect/network.rs"]
mod network;
#[path = "native/outbox.rs"]
mod outbox;
mod outgoing;
mod python;
#[path = "native/recv.rs"]
mod recv;
mod resources;
#[path = "../transfer/plan.rs"]
mod route;
#[path = "native/send.rs"]
mod send;
#[path = "native/session.rs"]
mod session;
#[path = "../progress/sessions.rs"]
mod sessions;
mod stats;
mod supervisor;
#[path = "../transfer/chunks.rs"]
mod transfer;
#[path = "../progress/wait.rs"]
mod wait;

pub use route::{Transport, Transports};
pub use stats::{EndpointStats, Traffic};

pub(crate) use delivery::{Taken, Target};
pub(crate) use handshake::establish;
pub(crate) use network::check_descriptors;
pub(crate) use python::Framing;
pub(crate) use resources::{Config, Resources};
pub(crate) use send::Write;
pub(crate) use sessions::Sessions;
pub(crate) use wait::WaitKey;

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use self::route::Route;
use self::session::{Io, Session};
use self::wait::WaitFor;
use crate::memory::Ledger;
use crate::protocol::limits::Limits;
use crate::ucp::{self, EndpointId, Status};
use crate::{Error, ErrorKind, Result, error};

type Engine = ucp::Engine<Sessions>;

/// The most turns spent on what a dead peer left behind. A shared-memory queue needs far fewer.
const LAST_TURNS: usize = 4096;

pub(crate) struct Connection {
    pub(crate) resources: Arc<Resources>,
    /// The worker that carries the data, and the endpoint on it.
    engine: Arc<Engine>,
    endpoint: EndpointId,
    id: u32,
    /// The session's key on its worker.
    key: usize,
    pub(crate) peer: Peer,
    pub(crate) route: Route,
    pub(crate) local_addr: SocketAddr,
    pub(crate) peer_addr: SocketAddr,
    ledger: Option<Arc<Ledger>>,
    transfers: AtomicU32,
}

#[derive(Clone, Copy)]
pub(crate) enum Peer {
    Rust {
        id: u32,
        /// The newest wire version that both speak.
        version: u16,
        limits: Limits,
    },
    /// The tags from the two greetings.
    Python { ours: u64, theirs: u64 },
}

impl Connection {
    pub(crate) fn stats(&self) -> EndpointStats {
        let loans_outstanding =
            self.ledger.as_ref().map_or(0, |ledger| ledger.outstanding() as u64);
        EndpointStats { loans_outstanding, ..self.with(|session, _| session.stats) }
    }

    pub(crate) async fn close(&self) -> Result<()> {
        self.with(Session::close);
        // A success waits for the teardown, so that the process can exit at once.
        self.wait(WaitFor::State, |session, _, _| match &session.failure {
            Some(_) if session.delivered => session.torn_down.then_some(Ok(())),
            failure => failure.clone().map(Err),
        })
        .await
    }

    pub(crate) fn abort(&self) {
        self.fail(error!(Aborted, "the connection to {} was aborted on this side", self.peer_addr));
    }

    pub(crate) async fn closed(&self) -> Error {
        self.wait(WaitFor::State, |session, _, _| session.failure.clone()).await
    }

    /// Ends the connection, and returns its first reason for ending.
    fn fail(&self, error: Error) -> Error {
        self.with(|session, io| session.fail(error, io.later))
    }

    /// Like `fail`, once the records that the peer sent before it went have been taken in.
    fn lose(&self, status: Status) -> Error {
        for _ in 0..LAST_TURNS {
            if !self.engine.lock().turn() {
                break;
            }
        }
        let peer = self.peer_addr;
        self.with(|session, io| {
            // Python has no goodbye: its close and its death look the same.
            let python_closed = session.python.is_some() && status == Status::RESET;
            if python_closed || session.is_settled() {
                return session.finish(io.later);
            }
            let what = format_args!(
                "the connection to {peer} was lost: it died, aborted or became unreachable"
            );
            session.fail(status.explain(ErrorKind::ConnectionLost, what, ""), io.later)
        })
    }

    fn with<T>(&self, action: impl FnOnce(&mut Session, &mut Io<'_>) -> T) -> T {
        Sessions::with(&mut self.engine.lock(), self.key, action)
    }

    #[inline]
    fn is_python(&self) -> bool {
        matches!(self.peer, Peer::Python { .. })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        Sessions::remove(&mut self.engine.lock(), self.id);
    }
}

/// The application's share in a connection. Dropping it starts a graceful close.
pub(crate) struct Handle(Arc<Connection>);

impl Deref for Handle {
    type Target = Arc<Connection>;

    fn deref(&self) -> &Arc<Connection> {
        &self.0
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.with(Session::close);
    }
}

pub(crate) fn shutdown() -> Error {
    error!(
        Shutdown,
        "the context's driver has stopped; keep the tokio runtime that built the context running, \
         with its I/O and time drivers enabled, or build it with `dedicated_thread(true)`"
    )
}
