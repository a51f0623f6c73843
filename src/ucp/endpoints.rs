//! A worker's endpoints.

use std::ffi::CStr;
use std::net::SocketAddr;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use slab::Slab;
use socket2::SockAddr;
use tokio::sync::SetOnce;
use ucx_sys as sys;

use super::Status;
use super::callbacks::{self, Notes};
use super::listeners::{ConnectionRequest, Listeners};
use super::request::Completion;

/// Names an endpoint of one worker, and is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct EndpointId {
    key: usize,
    serial: u64,
}

impl EndpointId {
    pub(super) const NONE: Self = Self { key: usize::MAX, serial: 0 };
    /// For a request that is about all endpoints, and so is abandoned with none.
    pub(super) const ALL: Self = Self { key: usize::MAX, serial: 1 };
}

pub(crate) enum Destination<'a> {
    Listener(SocketAddr),
    /// A worker's address, from a trusted peer: UCX parses it without a length.
    Worker(&'a [u8]),
}

/// One transport and device that an endpoint uses.
#[derive(Clone, Debug)]
pub(crate) struct Lane {
    pub(crate) transport: String,
    pub(crate) device: String,
}

/// A reference to one shows that UCX's handle is live.
pub(super) struct OpenEndpoint {
    id: EndpointId,
    raw: sys::ucp_ep_h,
    failure: Arc<SetOnce<Status>>,
}

impl OpenEndpoint {
    #[inline]
    pub(super) fn id(&self) -> EndpointId {
        self.id
    }

    #[inline]
    pub(super) fn raw(&self) -> sys::ucp_ep_h {
        self.raw
    }

    /// Tells the endpoint's owner, once it is run, that the endpoint has failed.
    pub(super) fn failure(&self, status: Status) -> Completion {
        Completion::Failure(self.failure.clone(), status)
    }
}

/// It lives only within its worker.
pub(super) struct Endpoints {
    worker: sys::ucp_worker_h,
    api: &'static sys::Api,
    notes: NonNull<Notes>,
    open: Slab<OpenEndpoint>,
    made: u64,
}

impl Endpoints {
    /// # Safety
    ///
    /// The worker and its notes are live whenever a method is called, and calls are serialized.
    pub(super) unsafe fn new(
        api: &'static sys::Api,
        worker: sys::ucp_worker_h,
        notes: NonNull<Notes>,
    ) -> Self {
        Self { worker, api, notes, open: Slab::new(), made: 0 }
    }

    pub(super) fn open(
        &mut self,
        to: Destination<'_>,
        detect: bool,
        failure: Arc<SetOnce<Status>>,
    ) -> Result<EndpointId, Status> {
        let (mut fields, mut params) =
            (sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, with_mode(detect));
        let socket;
        match to {
            Destination::Listener(address) => {
                socket = SockAddr::from(address);
                fields |= sys::UCP_EP_PARAM_FIELD_SOCK_ADDR | sys::UCP_EP_PARAM_FIELD_FLAGS;
                params.sockaddr = super::lend_address(&socket);
                params.flags = sys::UCP_EP_PARAMS_FLAGS_CLIENT_SERVER
                    | sys::UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID;
            }
            Destination::Worker(address) => {
                fields |= sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
                params.address = address.as_ptr().cast();
            }
        }
        // SAFETY: what the parameters point at lives through the call.
        unsafe { self.create(fields, params, failure) }
    }

    /// With `detect`, a client that does not detect failure is refused. Without, it has its way.
    pub(super) fn accept(
        &mut self,
        listeners: &mut Listeners,
        request: &ConnectionRequest,
        detect: bool,
        failure: Arc<SetOnce<Status>>,
    ) -> Result<EndpointId, Status> {
        let conn_request = listeners.hand_over(request, &failure).ok_or(Status::CANCELED)?;
        let mode = if detect { sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE } else { 0 };
        let params = sys::ucp_ep_params_t { conn_request, ..with_mode(detect) };
        // SAFETY: the request is used once, and its listener lives while `listeners` is borrowed.
        unsafe { self.create(sys::UCP_EP_PARAM_FIELD_CONN_REQUEST | mode, params, failure) }
    }

    /// # Safety
    ///
    /// The `fields` of `params` are valid.
    unsafe fn create(
        &mut self,
        fields: sys::ucp_ep_params_field,
        mut params: sys::ucp_ep_params_t,
        failure: Arc<SetOnce<Status>>,
    ) -> Result<EndpointId, Status> {
        // Needed in either mode: UCX aborts on an error that nobody handles.
        params.err_handler =
            sys::ucp_err_handler_t { cb: Some(callbacks::failed), arg: self.notes.as_ptr().cast() };
        params.field_mask = (fields | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER).into();
        let mut raw = null_mut();
        // SAFETY: the caller's promise, and the notes outlive the worker.
        Status::check(unsafe { (self.api.ucp_ep_create)(self.worker, &params, &mut raw) })?;
        self.made += 1;
        let id = EndpointId { key: self.open.vacant_key(), serial: self.made };
        self.open.insert(OpenEndpoint { id, raw, failure });
        Ok(id)
    }

    #[inline]
    pub(super) fn get(&self, id: EndpointId) -> Option<&OpenEndpoint> {
        self.open.get(id.key).filter(|open| open.id == id)
    }

    pub(super) fn remove(&mut self, id: EndpointId) -> Option<OpenEndpoint> {
        self.get(id)?;
        Some(self.open.remove(id.key))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &OpenEndpoint> {
        self.open.iter().map(|(_, open)| open)
    }

    pub(super) fn lanes(&self, id: EndpointId) -> Result<Vec<Lane>, Status> {
        let mut entries = [sys::ucp_transport_entry_t::default(); 64];
        let transports = sys::ucp_transports_t {
            entries: entries.as_mut_ptr(),
            num_entries: entries.len() as _,
            entry_size: size_of::<sys::ucp_transport_entry_t>(),
        };
        let found = self.query(id, sys::UCP_EP_ATTR_FIELD_TRANSPORTS, transports)?;
        // SAFETY: the names are C strings in the context, which the worker keeps alive.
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
    pub(super) fn addresses(&self, id: EndpointId) -> Result<(SocketAddr, SocketAddr), Status> {
        let fields = sys::UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | sys::UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
        // UCX complains of a socket that is not connected.
        let found = super::process::quietly(|| self.query(id, fields, Default::default()))?;
        super::read_address(found.local_sockaddr)
            .zip(super::read_address(found.remote_sockaddr))
            .ok_or(Status(sys::UCS_ERR_INVALID_ADDR))
    }

    fn query(
        &self,
        id: EndpointId,
        fields: sys::ucp_ep_attr_field,
        transports: sys::ucp_transports_t,
    ) -> Result<sys::ucp_ep_attr_t, Status> {
        let endpoint = self.get(id).filter(|open| !open.failure.initialized());
        let endpoint = endpoint.ok_or(Status::RESET)?;
        let mut attributes =
            sys::ucp_ep_attr_t { field_mask: fields.into(), transports, ..Default::default() };
        // SAFETY: the endpoint is open, and `transports` describes the caller's array.
        Status::check(unsafe { (self.api.ucp_ep_query)(endpoint.raw, &mut attributes) })?;
        Ok(attributes)
    }
}

fn with_mode(detect: bool) -> sys::ucp_ep_params_t {
    let err_mode =
        if detect { sys::UCP_ERR_HANDLING_MODE_PEER } else { sys::UCP_ERR_HANDLING_MODE_NONE };
    sys::ucp_ep_params_t { err_mode, ..Default::default() }
}
