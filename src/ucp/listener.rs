//! UCP listeners.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::ptr::null_mut;
use std::sync::Arc;

use socket2::SockAddr;
use ucx_sys as sys;

use super::callbacks::{self, Token};
use super::request::Completion;
use super::sockets::UcxSocket;
use super::{Dispatch, Engine, Status, Worker};

/// The right to accept or reject one connection request, for as long as its listener lives.
pub(crate) struct ConnectionRequest {
    listener: usize,
    /// Tells its listener from a later one with the same key.
    serial: u64,
}

/// Owns a listener, and frees its port when dropped.
pub(crate) struct Listener<D: Dispatch> {
    engine: Arc<Engine<D>>,
    key: usize,
    pub(crate) address: SocketAddr,
    pub(crate) requests: async_channel::Receiver<ConnectionRequest>,
}

impl<D: Dispatch> Listener<D> {
    pub(crate) fn bind(engine: &Arc<Engine<D>>, address: SocketAddr) -> Result<Self, Status> {
        let (sender, requests) = async_channel::unbounded();
        let (key, address) = engine.lock().worker()?.listen(address, sender)?;
        if let Ok(Some(socket)) = UcxSocket::at(address, None) {
            socket.keep_from_children();
        }
        Ok(Self { engine: engine.clone(), key, address, requests })
    }
}

impl<D: Dispatch> Drop for Listener<D> {
    fn drop(&mut self) {
        if let Ok(worker) = self.engine.lock().worker() {
            worker.close_listener(self.key);
        }
    }
}

pub(super) struct OpenListener {
    raw: sys::ucp_listener_h,
    serial: u64,
    _token: Token,
    waiting: VecDeque<sys::ucp_conn_request_h>,
    requests: async_channel::Sender<ConnectionRequest>,
    address: SocketAddr,
    /// The inodes of the connections that an earlier listener left on the port.
    inherited: Vec<u64>,
    /// Its owner has gone, but it could not be closed.
    dropped: bool,
}

impl Worker {
    fn listen(
        &mut self,
        address: SocketAddr,
        requests: async_channel::Sender<ConnectionRequest>,
    ) -> Result<(usize, SocketAddr), Status> {
        let (key, socket) = (self.listeners.vacant_key(), SockAddr::from(address));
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
            Status::check((self.api.ucp_listener_create)(self.raw, &params, &mut raw))?;
            (self.api.ucp_listener_query)(raw, &mut bound);
            Ok(())
        })?;
        let address = super::read_address(bound.sockaddr).unwrap_or(address);
        self.handles_made += 1;
        self.listeners.insert(OpenListener {
            raw,
            serial: self.handles_made,
            _token: token,
            waiting: VecDeque::new(),
            requests,
            address,
            inherited,
            dropped: false,
        });
        Ok((key, address))
    }

    pub(super) fn note_request(&mut self, key: usize, request: sys::ucp_conn_request_h) {
        let listener = &mut self.listeners[key];
        listener.waiting.push_back(request);
        let pending = ConnectionRequest { listener: key, serial: listener.serial };
        match listener.dropped {
            true => self.reject(pending),
            false => self
                .completions
                .push(Completion::ConnectionRequest(listener.requests.clone(), pending)),
        }
    }

    pub(super) fn take_request(
        &mut self,
        pending: ConnectionRequest,
    ) -> Option<(sys::ucp_listener_h, sys::ucp_conn_request_h)> {
        let listener = self
            .listeners
            .get_mut(pending.listener)
            .filter(|listener| listener.serial == pending.serial)?;
        Some((listener.raw, listener.waiting.pop_front()?))
    }

    pub(crate) fn reject(&mut self, pending: ConnectionRequest) {
        if let Some((listener, request)) = self.take_request(pending) {
            self.posted = true;
            // SAFETY: the listener is live, and the request is used once.
            unsafe { (self.api.ucp_listener_reject)(listener, request) };
        }
    }

    pub(super) fn close_listener(&mut self, key: usize) {
        self.settle();
        while !self.listeners[key].waiting.is_empty() {
            self.reject(ConnectionRequest { listener: key, serial: self.listeners[key].serial });
        }
        if let Err(cause) = self.cut_off_clients(key) {
            // It stays, and refuses every request, until the worker tries again as it ends.
            let address = self.listeners[key].address;
            tracing::warn!("cannot free the port of {address}: {cause}; raise `ulimit -n`");
            self.listeners[key].dropped = true;
            return;
        }
        let listener = self.listeners.remove(key);
        // SAFETY: no socket can bring UCX another request. It waits for its thread to finish with one
        // that it is reading, and rejects those that we have not seen. The token is dropped after it.
        super::process::quietly(|| unsafe { (self.api.ucp_listener_destroy)(listener.raw) });
        self.completions.push(Completion::Request(Some(Arc::new(listener.requests)), None, Ok(0)));
    }

    /// Stops accepting, and ends the sockets that UCX has accepted and that are not yet endpoints.
    /// UCX keeps those when their listener is destroyed, and calls through it when a request comes.
    fn cut_off_clients(&mut self, key: usize) -> io::Result<()> {
        let listening = UcxSocket::at(self.listeners[key].address, None)?;
        if let Some(socket) = listening.and_then(|socket| socket.original()) {
            // SAFETY: the descriptor is the live listener's. This waits for an accept that UCX's
            // thread is making, and destroying the listener only complains that the handler has gone.
            unsafe { (self.api.ucs_async_remove_handler)(socket, 1) };
        }
        let connected = self.peer_addresses();
        let OpenListener { address, inherited, .. } = &self.listeners[key];
        for socket in UcxSocket::accepted_at(*address, |peer| !connected.contains(&peer))? {
            let socket = socket?;
            if !inherited.contains(&socket.inode()?) {
                socket.cut_off();
            }
        }
        Ok(())
    }
}
