//! UCP endpoints.

use std::ffi::CStr;
use std::net::SocketAddr;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashSet;
use socket2::SockAddr;
use tokio::sync::SetOnce;
use ucx_sys as sys;

use super::records::Backlog;
use super::request::{Completion, Kind};
use super::sockets::UcxSocket;
use super::{ConnectionRequest, Dispatch, Engine, Request, Status, Worker, callbacks};

/// Names an endpoint of one worker, and is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EndpointId {
    key: usize,
    serial: u64,
}

impl EndpointId {
    pub(super) const NONE: Self = Self { key: usize::MAX, serial: 0 };
}

pub(crate) enum Destination<'a> {
    Listener(SocketAddr),
    ConnectionRequest(ConnectionRequest),
    /// A worker's address, from a trusted peer: UCX parses it without a length.
    Worker(&'a [u8]),
}

/// One transport and device that an endpoint uses.
#[derive(Clone, Debug)]
pub(crate) struct Lane {
    pub(crate) transport: String,
    pub(crate) device: String,
}

/// Owns an endpoint, and closes it when dropped.
pub(crate) struct Endpoint<D: Dispatch> {
    pub(crate) engine: Arc<Engine<D>>,
    pub(crate) id: EndpointId,
    failure: Arc<SetOnce<Status>>,
}

impl<D: Dispatch> Endpoint<D> {
    /// Starts to connect. With `detect`, UCX reports the peer's death.
    pub(crate) fn open(
        engine: &Arc<Engine<D>>,
        to: Destination<'_>,
        detect: bool,
    ) -> Result<Self, Status> {
        let failure = Arc::new(SetOnce::new());
        let id = engine.lock().worker()?.open_endpoint(to, detect, failure.clone())?;
        Ok(Self { engine: engine.clone(), id, failure })
    }

    /// Waits until the endpoint has failed, or the peer has closed it.
    pub(crate) async fn failed(&self) -> Status {
        *self.failure.wait().await
    }

    pub(crate) fn failure(&self) -> Option<Status> {
        self.failure.get().copied()
    }

    /// Posts an operation on this endpoint.
    pub(crate) fn post(
        &self,
        operation: impl FnOnce(&mut Worker, EndpointId) -> Request,
    ) -> Request {
        self.engine.post(|worker| operation(worker, self.id))
    }

    /// Closes at once, dropping whatever has not been sent.
    pub(crate) fn close(&self) -> Request {
        self.post(Worker::close_endpoint)
    }

    pub(crate) fn lanes(&self) -> Result<Vec<Lane>, Status> {
        let mut entries = [sys::ucp_transport_entry_t::default(); 64];
        let transports = sys::ucp_transports_t {
            entries: entries.as_mut_ptr(),
            num_entries: entries.len() as _,
            entry_size: size_of::<sys::ucp_transport_entry_t>(),
        };
        let mut core = self.engine.lock();
        let found = core.worker()?.query(self.id, sys::UCP_EP_ATTR_FIELD_TRANSPORTS, transports)?;
        // SAFETY: the names are C strings in the context, which the locked worker keeps alive.
        let text = |name| unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
        Ok(entries[..found.transports.num_entries as usize]
            .iter()
            .map(|entry| Lane {
                transport: text(entry.transport_name),
                device: text(entry.device_name),
            })
            // The connection manager has no device and carries no data.
            .filter(|lane| !lane.device.is_empty())
            .collect())
    }

    /// The local and the remote address of the socket that made the connection.
    pub(crate) fn addresses(&self) -> Result<(SocketAddr, SocketAddr), Status> {
        let fields = sys::UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | sys::UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
        let found = self.engine.lock().worker()?.query(self.id, fields, Default::default())?;
        super::read_address(found.local_sockaddr)
            .zip(super::read_address(found.remote_sockaddr))
            .ok_or(Status(sys::UCS_ERR_INVALID_ADDR))
    }

    /// Has the peer's endpoint fail as soon as this process dies, and this one within `timeout` of
    /// losing the link to another host. Returns the socket that made the connection.
    pub(crate) fn watch_link(&self, timeout: Duration) -> Option<UcxSocket> {
        let (local, peer) = self.addresses().ok()?;
        let warn = |cause: &std::io::Error| {
            tracing::warn!("a cut link to {peer} may go unnoticed: cannot set keep-alive: {cause}");
        };
        let socket = UcxSocket::at(local, Some(peer)).inspect_err(warn).ok()??;
        socket.keep_from_children();
        if local.ip() != peer.ip()
            && let Err(cause) = socket.keep_alive(timeout)
        {
            warn(&cause);
        }
        Some(socket)
    }
}

impl<D: Dispatch> Drop for Endpoint<D> {
    fn drop(&mut self) {
        if let Ok(worker) = self.engine.lock().worker() {
            // Nobody is left to learn when the peer has stopped copying.
            std::mem::forget(worker.take_exposed(Some(self.id)));
            worker.close_endpoint(self.id);
            worker.abandon(self.id);
        }
    }
}

pub(super) struct OpenEndpoint {
    pub(super) id: EndpointId,
    raw: sys::ucp_ep_h,
    failure: Arc<SetOnce<Status>>,
    backlog: Backlog,
}

impl Worker {
    fn open_endpoint(
        &mut self,
        to: Destination<'_>,
        detect: bool,
        failure: Arc<SetOnce<Status>>,
    ) -> Result<EndpointId, Status> {
        let mut fields =
            sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER;
        let mut params = sys::ucp_ep_params_t {
            err_mode: if detect {
                sys::UCP_ERR_HANDLING_MODE_PEER
            } else {
                sys::UCP_ERR_HANDLING_MODE_NONE
            },
            // Needed in either mode: UCX aborts on an error that nobody handles.
            err_handler: sys::ucp_err_handler_t {
                cb: Some(callbacks::failed),
                arg: self.notes.as_ptr().cast(),
            },
            ..Default::default()
        };
        let socket;
        match to {
            Destination::Listener(address) => {
                socket = SockAddr::from(address);
                fields |= sys::UCP_EP_PARAM_FIELD_SOCK_ADDR | sys::UCP_EP_PARAM_FIELD_FLAGS;
                params.sockaddr = super::lend_address(&socket);
                params.flags = sys::UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
            }
            Destination::ConnectionRequest(pending) => {
                fields |= sys::UCP_EP_PARAM_FIELD_CONN_REQUEST;
                params.conn_request = self.take_request(pending).ok_or(Status::CANCELED)?.1;
            }
            Destination::Worker(address) => {
                fields |= sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
                params.address = address.as_ptr().cast();
            }
        }
        params.field_mask = fields.into();
        let mut raw = null_mut();
        self.posted = true;
        // SAFETY: what the parameters point at lives through the call, a connection request is
        // used once and while its listener lives, and the notes outlive the worker.
        Status::check(unsafe { (self.api.ucp_ep_create)(self.raw, &params, &mut raw) })?;
        self.handles_made += 1;
        let id = EndpointId { key: self.endpoints.vacant_key(), serial: self.handles_made };
        self.endpoints.insert(OpenEndpoint { id, raw, failure, backlog: Backlog::default() });
        Ok(id)
    }

    #[inline]
    pub(super) fn endpoint(&self, id: EndpointId) -> Option<sys::ucp_ep_h> {
        self.endpoints.get(id.key).filter(|open| open.id == id).map(|open| open.raw)
    }

    pub(super) fn backlog_of(&mut self, id: EndpointId) -> Option<&mut Backlog> {
        self.endpoints.get_mut(id.key).filter(|open| open.id == id).map(|open| &mut open.backlog)
    }

    pub(crate) fn has_endpoints(&self) -> bool {
        !self.endpoints.is_empty()
    }

    /// The other end of each socket that has made an endpoint which is still connected.
    pub(super) fn peer_addresses(&mut self) -> FxHashSet<SocketAddr> {
        let ids: Vec<_> = self.endpoints.iter().map(|(_, open)| open.id).collect();
        let field = sys::UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
        let peer = |id| self.query(id, field, Default::default()).ok();
        // UCX complains of a socket whose peer has just gone.
        super::process::quietly(|| {
            let found = ids.into_iter().filter_map(peer);
            found.filter_map(|found| super::read_address(found.remote_sockaddr)).collect()
        })
    }

    fn query(
        &mut self,
        id: EndpointId,
        fields: sys::ucp_ep_attr_field,
        transports: sys::ucp_transports_t,
    ) -> Result<sys::ucp_ep_attr_t, Status> {
        let endpoint = self.endpoint(id).filter(|_| !self.endpoints[id.key].failure.initialized());
        let endpoint = endpoint.ok_or(Status::RESET)?;
        let mut attributes =
            sys::ucp_ep_attr_t { field_mask: fields.into(), transports, ..Default::default() };
        // SAFETY: the endpoint is open, and `transports` describes the caller's array.
        Status::check(unsafe { (self.api.ucp_ep_query)(endpoint, &mut attributes) })?;
        Ok(attributes)
    }

    #[cold]
    pub(super) fn note_failure(&mut self, endpoint: sys::ucp_ep_h, status: Status) {
        if let Some((_, open)) = self.endpoints.iter().find(|(_, open)| open.raw == endpoint) {
            self.completions.push(Completion::Failure(open.failure.clone(), status));
        }
    }

    pub(super) fn close_endpoint(&mut self, id: EndpointId) -> Request {
        let Some(endpoint) = self.endpoint(id) else { return Request::Done(Ok(0)) };
        self.cancel_receives(id);
        let open = self.endpoints.remove(id.key);
        self.completions.push(Completion::Failure(open.failure, Status::CANCELED));
        let mut close = |flags| {
            self.post(id, Kind::Close, None, |api, params| {
                params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
                params.flags = flags;
                // SAFETY: the endpoint is open, and nothing names it any more.
                (unsafe { (api.ucp_ep_close_nbx)(endpoint, params) }, 0)
            })
        };
        match close(sys::UCP_EP_CLOSE_FLAG_FORCE) {
            // Without failure detection UCX refuses force, and leaves the endpoint open.
            Request::Done(Err(Status(sys::UCS_ERR_INVALID_PARAM))) => close(0),
            request => request,
        }
    }
}
