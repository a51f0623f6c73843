//! Saying why a connection was not made.
//!
//! UCX makes two TCP connections. The client makes the first, to the listener. The second carries the
//! data, and the side with the lower address makes it, to a port of the other's worker.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::agreement;
use super::tcp_table::{self, State};
use crate::connection::devices::Interfaces;
use crate::connection::resources::Resources;
use crate::progress::spawn_blocking;
use crate::protocol::hello::ClientId;
use crate::ucp::{self, Complaints, Status, UcxSocket};
use crate::{Error, ErrorKind, error};

/// How long the second connection may take: long enough for its first two packets to be lost.
const CLIENTS_WAIT: Duration = Duration::from_secs(6);
/// A listener waits longer, so that its hang-up does not take the evidence from the client.
const LISTENERS_WAIT: Duration = Duration::from_secs(9);
/// How long a plain connection to an address that has just answered may take.
const PROBE_WAIT: Duration = Duration::from_secs(1);

const OPEN_PORTS: &str = "if a firewall is the cause, set UCX_TCP_PORT_RANGE (`port_range`) on both \
    hosts and open that range in both directions; if NAT is, use addresses that are not translated, \
    as with Docker's `--network=host`";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Client,
    /// With what the client has said of itself, if anything.
    Listener(Option<ClientId>),
}

/// What is known of one attempt to connect or accept.
pub(super) struct Diagnosis {
    resources: Arc<Resources>,
    local: IpAddr,
    peer: SocketAddr,
    side: Side,
    complaints: Complaints,
}

impl Diagnosis {
    pub(super) fn new(
        resources: &Arc<Resources>,
        local: IpAddr,
        peer: SocketAddr,
        side: Side,
    ) -> Self {
        Self { resources: resources.clone(), local, peer, side, complaints: Complaints::from_now() }
    }

    pub(super) fn peer(&self) -> SocketAddr {
        self.peer
    }

    pub(super) fn listened(&self) -> bool {
        self.side != Side::Client
    }

    /// UCX has refused, just now and on this thread, to make an endpoint.
    pub(super) fn refused(&self, status: Status, complaints: Complaints) -> Error {
        self.explain(status, &self.early_cause(status), complaints.on_this_thread())
    }

    /// The endpoint has failed.
    pub(super) fn failed(&self, status: Status) -> Error {
        self.explain(status, "it hung up in the handshake; see its log", None)
    }

    /// Looks further into an `error` that came before anything had got through.
    pub(super) async fn before_greeting(&self, error: Error) -> Error {
        let Some(status) = Status::behind(&error) else { return error };
        let about = |words: &str| self.complaints.mentioning(words);
        let logged = about(&format!("{}:", self.peer.ip())).or_else(|| about(" transport to "));
        // UCX has this one status for a refusal of either connection.
        if status == Status::NOT_CONNECTED && !self.listened() && !self.is_listening().await {
            return self.explain(
                status,
                "nothing listens there; check the address and the port",
                None,
            );
        }
        self.explain(status, &self.early_cause(status), logged)
    }

    /// A listener takes no notice of a client that leaves without a word.
    async fn is_listening(&self) -> bool {
        matches!(timeout(PROBE_WAIT, TcpStream::connect(self.peer)).await, Ok(Ok(_)))
    }

    fn explain(&self, status: Status, cause: &str, logged: Option<String>) -> Error {
        if let Side::Listener(Some(ClientId { ucx: (major, minor), .. })) = self.side
            && (major, minor) != self.resources.network().client_id().ucx
        {
            return agreement::other_release(self.peer, (major.into(), minor.into()));
        }
        let logged = logged.map_or(String::new(), |text| format!("; UCX logged: {text}"));
        let verb = if self.listened() { "accept" } else { "connect to" };
        let what = format_args!("cannot {verb} {}", self.peer);
        status.explain(ErrorKind::Unreachable, what, &format!("{cause}{logged}"))
    }

    /// Why a connection ends with `status` before anything has got through.
    fn early_cause(&self, status: Status) -> String {
        let (listened, is_remote) = (self.listened(), self.local != self.peer.ip());
        let cause = match status {
            Status::CANCELED => "the listener or the context has gone",
            Status::RESET if listened => "it hung up in the handshake; see its error",
            Status::UNSUPPORTED if listened => {
                "it has `peer_failure_detection` off, and this side has it on; switch it on there"
            }
            _ if let Some(obstacle) = self.obstacle().or_else(|| self.unusual_setting()) => {
                return obstacle;
            }
            Status::REJECTED => "the listener refused, and its log says why",
            Status::INVALID if listened => {
                "UCX cannot read its request; unset UCX_CM_USE_ALL_DEVICES and UCX_UNIFIED_MODE there"
            }
            _ if is_remote => {
                return format!("UCX cannot make its second connection; {OPEN_PORTS}");
            }
            _ => {
                let version = ucp::load().map(|ucx| ucx.version.to_string()).unwrap_or_default();
                return format!(
                    "the handshake broke off, as it does between UCX releases (this is {version}); \
                     the listener's log has the cause, and names both if they differ"
                );
            }
        };
        cause.into()
    }

    /// Something about this host's addresses that is known to stand in the way.
    fn obstacle(&self) -> Option<String> {
        Interfaces::list(self.resources.settings()).ok()?.obstacle(self.local)
    }

    /// A setting of this side's that the peer must have too, and that cannot be compared with its.
    fn unusual_setting(&self) -> Option<String> {
        let ours = self.resources.network().client_id();
        let setting = match self.side {
            Side::Listener(Some(_)) => return None,
            _ if ours.unified_mode => "UCX_UNIFIED_MODE=y",
            _ if !ours.all_devices => "UCX_CM_USE_ALL_DEVICES=n",
            Side::Client if !self.resources.config().detect_failure => {
                "`peer_failure_detection(false)`"
            }
            _ => return None,
        };
        Some(format!("this side has {setting}, which works only if the peer has it too; remove it"))
    }

    /// How long to wait before asking whether the attempt is [`blocked`](Self::blocked).
    pub(super) fn wait(&self) -> Duration {
        if self.listened() { LISTENERS_WAIT } else { CLIENTS_WAIT }
    }

    /// The error for a stalled handshake, if there is evidence that it is not just slow. `local` is
    /// the first connection's address once that has been made, and `data_port` our worker's.
    pub(super) async fn blocked(
        &self,
        local: Option<SocketAddr>,
        data_port: Option<u16>,
    ) -> Option<Error> {
        let (local, peer, listened) = (local?, self.peer, self.listened());
        let look = move || {
            let first = UcxSocket::search((local.port(), peer)).ok()??;
            (listened || first.has_received()).then(tcp_table::connections)
        };
        let mut sockets = spawn_blocking(self.resources.runtime(), look).await.ok()??;
        sockets.retain(|one| one.peer.ip() == peer.ip() && one.peer != peer);

        let dialling = sockets.iter().find(|one| one.state == State::Connecting);
        let awaited = data_port.filter(|&port| {
            local.ip() > peer.ip() && sockets.iter().all(|one| one.local.port() != port)
        });
        let what = match (dialling, awaited) {
            (Some(socket), _) => format!("this host cannot reach {}", socket.peer),
            (_, Some(port)) => format!("it has not reached {}", SocketAddr::new(local.ip(), port)),
            _ => return None,
        };
        let remedy = self.obstacle().unwrap_or_else(|| OPEN_PORTS.into());
        Some(error!(
            TimedOut,
            "{peer} has answered, but {what}, the port for UCX's second connection; {remedy}"
        ))
    }

    /// `connected` is whether the first connection was made.
    pub(super) fn timed_out(&self, connected: bool) -> Error {
        let (peer, limit) = (self.peer, self.resources.config().connect_timeout);
        let cause = match connected {
            true => {
                "it is stopped or is blocking its runtime, or else is not a ucx-comm or ucxx program"
            }
            false => "nothing answers there, so the host is down or a firewall closes that port",
        };
        error!(
            TimedOut,
            "{peer} did not finish the handshake within `connect_timeout`, {limit:?}: {cause}"
        )
    }
}
