//! A worker's listeners.

use std::io;
use std::net::SocketAddr;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Weak};

use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;
use socket2::SockAddr;
use tokio::sync::SetOnce;
use ucx_sys as sys;

use super::Status;
use super::callbacks::{self, Notes, Token};
use super::sockets::UcxSocket;

/// The right to accept or reject one connection request, for as long as its listener lives.
pub(crate) struct ConnectionRequest {
    listener: usize,
    /// No other request of the worker has it.
    serial: u64,
    client: SocketAddr,
    client_id: u64,
}

impl ConnectionRequest {
    pub(crate) fn client(&self) -> SocketAddr {
        self.client
    }

    pub(crate) fn client_id(&self) -> u64 {
        self.client_id
    }
}

struct OpenListener {
    raw: sys::ucp_listener_h,
    _token: Token,
    waiting: FxHashMap<u64, sys::ucp_conn_request_h>,
    /// The clients that have become endpoints, on any worker, each with its endpoint's failure.
    accepted: Vec<(SocketAddr, Weak<SetOnce<Status>>)>,
    requests: async_channel::Sender<ConnectionRequest>,
    address: SocketAddr,
    /// The inodes of the connections that an earlier listener left on the port.
    inherited: Vec<u64>,
    /// Its owner has gone, but it could not be closed.
    dropped: bool,
}

/// It lives only within its worker.
pub(super) struct Listeners {
    worker: sys::ucp_worker_h,
    api: &'static sys::Api,
    notes: NonNull<Notes>,
    open: Slab<OpenListener>,
    requests_noted: u64,
}

impl Listeners {
    /// # Safety
    ///
    /// The worker and its notes are live whenever a method is called, and calls are serialized.
    pub(super) unsafe fn new(
        api: &'static sys::Api,
        worker: sys::ucp_worker_h,
        notes: NonNull<Notes>,
    ) -> Self {
        Self { worker, api, notes, open: Slab::new(), requests_noted: 0 }
    }

    pub(super) fn open(
        &mut self,
        address: SocketAddr,
        requests: async_channel::Sender<ConnectionRequest>,
    ) -> Result<(usize, SocketAddr), Status> {
        let (key, socket) = (self.open.vacant_key(), SockAddr::from(address));
        let token = Token::new(self.notes, key);
        let inherited = UcxSocket::accepted_at(address, |_| true)
            .and_then(|sockets| sockets.map(|socket| socket?.inode()).collect())
            .map_err(|_| Status(sys::UCS_ERR_IO_ERROR))?;
        let params = sys::ucp_listener_params_t {
            field_mask: (sys::UCP_LISTENER_PARAM_FIELD_SOCK_ADDR
                | sys::UCP_LISTENER_PARAM_FIELD_CONN_HANDLER)
                .into(),
            sockaddr: super::lend_address(&socket),
            conn_handler: sys::ucp_listener_conn_handler_t {
                cb: Some(callbacks::connection_requested),
                arg: token.as_ptr(),
            },
            ..Default::default()
        };
        let mut raw = null_mut();
        let mut bound = sys::ucp_listener_attr_t {
            field_mask: sys::UCP_LISTENER_ATTR_FIELD_SOCKADDR.into(),
            ..Default::default()
        };
        // SAFETY: the address lives through the call, and the token as long as the listener. A
        // failed query leaves the address empty. The caller reports a failure, so UCX need not.
        super::process::quietly(|| unsafe {
            Status::check((self.api.ucp_listener_create)(self.worker, &params, &mut raw))?;
            (self.api.ucp_listener_query)(raw, &mut bound);
            Ok(())
        })?;
        let address = super::read_address(bound.sockaddr).unwrap_or(address);
        self.open.insert(OpenListener {
            raw,
            _token: token,
            waiting: FxHashMap::default(),
            accepted: Vec::new(),
            requests,
            address,
            inherited,
            dropped: false,
        });
        Ok((key, address))
    }

    /// Queues a request that a callback has noted. Returns the right to it, and who is to have that.
    pub(super) fn note_request(
        &mut self,
        key: usize,
        raw: sys::ucp_conn_request_h,
    ) -> Option<(async_channel::Sender<ConnectionRequest>, ConnectionRequest)> {
        let mut attributes = sys::ucp_conn_request_attr_t {
            field_mask: (sys::UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR
                | sys::UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID)
                .into(),
            ..Default::default()
        };
        // SAFETY: the request is live. A failed query leaves the address empty. UCX trusts the client's
        // bytes here, as it does when a request is accepted.
        unsafe { (self.api.ucp_conn_request_query)(raw, &mut attributes) };
        let listener = &mut self.open[key];
        let Some(client) =
            super::read_address(attributes.client_address).filter(|_| !listener.dropped)
        else {
            // SAFETY: the listener is live, and the request is used once.
            unsafe { (self.api.ucp_listener_reject)(listener.raw, raw) };
            return None;
        };
        self.requests_noted += 1;
        listener.waiting.insert(self.requests_noted, raw);
        let (serial, client_id) = (self.requests_noted, attributes.client_id);
        let request = ConnectionRequest { listener: key, serial, client, client_id };
        Some((listener.requests.clone(), request))
    }

    /// UCX's handle, which must be used once, before the listener is closed. The client's socket is
    /// left alone from now until `failure` is set or dropped.
    pub(super) fn hand_over(
        &mut self,
        request: &ConnectionRequest,
        failure: &Arc<SetOnce<Status>>,
    ) -> Option<sys::ucp_conn_request_h> {
        let OpenListener { waiting, accepted, .. } = self.open.get_mut(request.listener)?;
        let raw = waiting.remove(&request.serial)?;
        if accepted.len() == accepted.capacity() {
            accepted.retain(|(_, failure)| is_live(failure));
            accepted.reserve(accepted.len());
        }
        accepted.push((request.client, Arc::downgrade(failure)));
        Some(raw)
    }

    /// Returns false if the request had been answered already.
    pub(super) fn reject(&mut self, request: &ConnectionRequest) -> bool {
        let Some(listener) = self.open.get_mut(request.listener) else { return false };
        let Some(raw) = listener.waiting.remove(&request.serial) else { return false };
        // SAFETY: the listener is live, and the request is used once.
        unsafe { (self.api.ucp_listener_reject)(listener.raw, raw) };
        true
    }

    pub(super) fn keys(&self) -> Vec<usize> {
        self.open.iter().map(|(key, _)| key).collect()
    }

    /// Frees the port, and leaves alone the connections that were accepted. The worker has no noted
    /// request that it has not passed on. Returns the sender, whose drop wakes a task.
    pub(super) fn close(&mut self, key: usize) -> Option<async_channel::Sender<ConnectionRequest>> {
        for raw in std::mem::take(&mut self.open[key].waiting).into_values() {
            // SAFETY: the listener is live, and the request is used once.
            unsafe { (self.api.ucp_listener_reject)(self.open[key].raw, raw) };
        }
        if let Err(cause) = self.cut_off_clients(&self.open[key]) {
            // It stays, and refuses every request, until the worker tries again as it ends.
            let address = self.open[key].address;
            tracing::warn!("cannot free the port of {address}: {cause}; raise `ulimit -n`");
            self.open[key].dropped = true;
            return None;
        }
        let listener = self.open.remove(key);
        // SAFETY: no socket can bring UCX another request. It waits for its thread to finish with one
        // that it is reading, and rejects those that we have not seen. The token is dropped after it.
        super::process::quietly(|| unsafe { (self.api.ucp_listener_destroy)(listener.raw) });
        Some(listener.requests)
    }

    /// Stops accepting, and ends the sockets that UCX has accepted and that are not yet endpoints.
    /// UCX keeps those when their listener is destroyed, and calls through it when a request comes.
    fn cut_off_clients(&self, listener: &OpenListener) -> io::Result<()> {
        let connected: FxHashSet<_> = listener
            .accepted
            .iter()
            .filter(|(_, failure)| is_live(failure))
            .map(|(client, _)| client)
            .collect();
        let listening = UcxSocket::listening_at(listener.address)?;
        if let Some(socket) = listening.and_then(|socket| socket.original()) {
            // SAFETY: the descriptor is the live listener's. This waits for an accept that UCX's
            // thread is making, and destroying the listener only complains that the handler has gone.
            unsafe { (self.api.ucs_async_remove_handler)(socket, 1) };
        }
        for socket in UcxSocket::accepted_at(listener.address, |peer| !connected.contains(&peer))? {
            let socket = socket?;
            if !listener.inherited.contains(&socket.inode()?) {
                socket.cut_off();
            }
        }
        Ok(())
    }

    /// Keeps the tokens for good, since UCX cannot be stopped.
    pub(super) fn leak(&mut self) {
        std::mem::forget(std::mem::take(&mut self.open));
    }
}

fn is_live(failure: &Weak<SetOnce<Status>>) -> bool {
    failure.upgrade().is_some_and(|failure| !failure.initialized())
}
