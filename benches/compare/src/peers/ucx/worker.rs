//! One UCX context and worker, with their endpoints, which last until the process ends.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{CStr, c_void};
use std::net::Ipv4Addr;
use std::{ptr, slice};

use anyhow::{Result, bail};
use ucx_sys::*;

const TAG: ucp_tag_t = 1;

pub struct Worker {
    api: &'static Api,
    worker: ucp_worker_h,
    /// In the order in which they were made.
    endpoints: Vec<ucp_ep_h>,
    events: &'static Events,
    requests: Vec<ucs_status_ptr_t>,
    on_sent: ucp_request_param_t,
    on_received: ucp_request_param_t,
}

/// What the callbacks write. They run on this thread, inside calls to UCX.
#[derive(Default)]
struct Events {
    completed: Cell<usize>,
    failure: Cell<ucs_status_t>,
    caller: Cell<ucp_conn_request_h>,
}

impl Worker {
    pub fn new(gpu: bool) -> Result<Self> {
        let api = &ucx_sys::load()?.api;
        let events: &Events = Box::leak(Box::default());
        // Unless told that memory is the host's, UCX may ask CUDA each time, for microseconds.
        let hint = if gpu { 0 } else { UCP_OP_ATTR_FIELD_MEMORY_TYPE };
        let callback = |cb| ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | hint,
            memory_type: UCS_MEMORY_TYPE_HOST,
            cb,
            user_data: events.as_arg(),
            ..Default::default()
        };
        let mut this = Self {
            api,
            worker: ptr::null_mut(),
            endpoints: Vec::new(),
            events,
            requests: Vec::new(),
            on_sent: callback(ucp_request_param_t__bindgen_ty_1 { send: Some(sent) }),
            on_received: callback(ucp_request_param_t__bindgen_ty_1 { recv: Some(received) }),
        };
        // The features that an async wrapper asks for, since they decide which transports qualify.
        let features = UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES.into(),
            features: features.into(),
            ..Default::default()
        };
        let mode = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let (mut context, major, minor) = (ptr::null_mut(), UCP_API_MAJOR, UCP_API_MINOR);
        // SAFETY: each mask names the fields that are set, and a null configuration is the default.
        unsafe {
            let status = (api.ucp_init_version)(major, minor, &params, ptr::null(), &mut context);
            this.check(status)?;
            let status = (api.ucp_worker_create)(context, &mode, &mut this.worker);
            this.check(status)?;
        }
        Ok(this)
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        let field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS.into();
        let mut attr = ucp_worker_attr_t { field_mask, ..Default::default() };
        // SAFETY: on success the address has the stated length, until it is released.
        unsafe {
            self.check((self.api.ucp_worker_query)(self.worker, &mut attr))?;
            let address = slice::from_raw_parts(attr.address.cast(), attr.address_length).to_vec();
            (self.api.ucp_worker_release_address)(self.worker, attr.address);
            Ok(address)
        }
    }

    /// # Safety
    ///
    /// `address` must come from [`Self::address`], since UCX parses it unchecked.
    pub unsafe fn connect_to_worker(&mut self, address: &[u8]) -> Result<()> {
        let params = ucp_ep_params_t { address: address.as_ptr().cast(), ..Default::default() };
        self.create_endpoint(UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, params, true)
    }

    /// Listens on loopback, and gives the port.
    pub fn listen(&self) -> Result<u16> {
        let any_port = loopback(0);
        let fields = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
        let params = ucp_listener_params_t {
            field_mask: fields.into(),
            sockaddr: socket_address(&any_port),
            conn_handler: ucp_listener_conn_handler { cb: Some(called), arg: self.events.as_arg() },
            ..Default::default()
        };
        let field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR.into();
        let mut attr = ucp_listener_attr_t { field_mask, ..Default::default() };
        let mut listener = ptr::null_mut();
        // SAFETY: each mask names the fields that are set, and the bound address is IPv4 too.
        unsafe {
            self.check((self.api.ucp_listener_create)(self.worker, &params, &mut listener))?;
            self.check((self.api.ucp_listener_query)(listener, &mut attr))?;
            Ok(u16::from_be((*(&raw const attr.sockaddr).cast::<libc::sockaddr_in>()).sin_port))
        }
    }

    pub fn accept(&mut self, detection: bool) -> Result<()> {
        while self.events.caller.get().is_null() {
            self.progress();
        }
        let params =
            ucp_ep_params_t { conn_request: self.events.caller.get(), ..Default::default() };
        self.create_endpoint(UCP_EP_PARAM_FIELD_CONN_REQUEST, params, detection)
    }

    pub fn connect(&mut self, port: u16, detection: bool) -> Result<()> {
        let address = loopback(port);
        let params = ucp_ep_params_t {
            flags: UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
            sockaddr: socket_address(&address),
            ..Default::default()
        };
        let fields = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR;
        self.create_endpoint(fields, params, detection)
    }

    fn create_endpoint(
        &mut self,
        fields: ucp_ep_params_field,
        mut params: ucp_ep_params_t,
        detection: bool,
    ) -> Result<()> {
        let errors = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.field_mask = (fields | errors).into();
        params.err_mode =
            if detection { UCP_ERR_HANDLING_MODE_PEER } else { UCP_ERR_HANDLING_MODE_NONE };
        params.err_handler = ucp_err_handler { cb: Some(failed), arg: self.events.as_arg() };
        let mut endpoint = ptr::null_mut();
        // SAFETY: the mask names the fields that are set, whose pointers outlive the call.
        let status = unsafe { (self.api.ucp_ep_create)(self.worker, &params, &mut endpoint) };
        self.check(status)?;
        self.endpoints.push(endpoint);
        Ok(())
    }

    /// Swaps an empty message with each peer, which completes the connections.
    pub fn greet(&mut self) -> Result<()> {
        for endpoint in 0..self.endpoints.len() {
            // SAFETY: an empty message touches no memory.
            unsafe {
                self.recv(0, 0);
                self.send_to(endpoint, TAG, 0, 0);
            }
        }
        self.wait()
    }

    /// # Safety
    ///
    /// The `len` bytes at `address` must stay readable until [`Self::wait`] has succeeded.
    #[inline]
    pub unsafe fn send(&mut self, address: u64, len: usize) {
        // SAFETY: the caller vouches for the buffer.
        unsafe { self.send_to(0, TAG, address, len) }
    }

    /// # Safety
    ///
    /// As for [`Self::send`].
    #[inline]
    pub unsafe fn send_to(&mut self, endpoint: usize, tag: ucp_tag_t, address: u64, len: usize) {
        let (send, endpoint) = (self.api.ucp_tag_send_nbx, self.endpoints[endpoint]);
        // SAFETY: the caller vouches for the buffer, and the callback's argument is never freed.
        self.track(unsafe { send(endpoint, address as _, len, tag, &self.on_sent) });
    }

    /// # Safety
    ///
    /// The `len` bytes at `address` must stay writable until [`Self::wait`] has succeeded.
    #[inline]
    pub unsafe fn recv(&mut self, address: u64, len: usize) {
        // SAFETY: the caller vouches for the buffer.
        unsafe { self.recv_tagged(TAG, address, len) }
    }

    /// # Safety
    ///
    /// As for [`Self::recv`].
    #[inline]
    pub unsafe fn recv_tagged(&mut self, tag: ucp_tag_t, address: u64, len: usize) {
        let recv = self.api.ucp_tag_recv_nbx;
        // SAFETY: the caller vouches for the buffer, and the callback's argument is never freed.
        self.track(unsafe { recv(self.worker, address as _, len, tag, !0, &self.on_received) });
    }

    #[inline]
    fn track(&mut self, request: ucs_status_ptr_t) {
        match request as isize {
            0 => {}
            status if (UCS_ERR_LAST as isize..0).contains(&status) => self.events.fail(status as _),
            _ => self.requests.push(request),
        }
    }

    /// Polls until everything posted has completed.
    #[inline]
    pub fn wait(&mut self) -> Result<()> {
        let events = self.events;
        while events.completed.get() < self.requests.len() && events.failure.get() == UCS_OK {
            self.progress();
        }
        self.check(events.failure.get())?;
        events.completed.set(0);
        for request in self.requests.drain(..) {
            // SAFETY: the request has completed, and is freed once.
            unsafe { (self.api.ucp_request_free)(request) };
        }
        Ok(())
    }

    #[inline]
    pub fn progress(&self) {
        // SAFETY: the worker is alive, and only this thread uses it.
        unsafe { (self.api.ucp_worker_progress)(self.worker) };
    }

    /// The names of the transports that the first endpoint may use.
    pub fn lanes(&self) -> Result<String> {
        let mut entries = [ucp_transport_entry_t::default(); 16];
        let mut attr = ucp_ep_attr_t {
            field_mask: UCP_EP_ATTR_FIELD_TRANSPORTS.into(),
            transports: ucp_transports_t {
                entries: entries.as_mut_ptr(),
                num_entries: entries.len() as _,
                entry_size: size_of::<ucp_transport_entry_t>(),
            },
            ..Default::default()
        };
        // SAFETY: the array has the stated size.
        self.check(unsafe { (self.api.ucp_ep_query)(self.endpoints[0], &mut attr) })?;
        let names: BTreeSet<_> = entries[..attr.transports.num_entries as usize]
            .iter()
            // SAFETY: UCX filled in these entries with C strings that its context owns.
            .map(|entry| unsafe { CStr::from_ptr(entry.transport_name) }.to_string_lossy())
            .collect();
        Ok(Vec::from_iter(names).join(", "))
    }

    #[inline]
    fn check(&self, status: ucs_status_t) -> Result<()> {
        if status != UCS_OK {
            // SAFETY: every status has a C string, which outlives this use.
            let text = unsafe { CStr::from_ptr((self.api.ucs_status_string)(status)) };
            bail!("UCX failed: {}", text.to_string_lossy());
        }
        Ok(())
    }
}

impl Events {
    fn as_arg(&'static self) -> *mut c_void {
        ptr::from_ref(self).cast_mut().cast()
    }

    fn fail(&self, status: ucs_status_t) {
        if status != UCS_OK {
            self.failure.set(status);
        }
    }
}

unsafe extern "C" fn sent(_: *mut c_void, status: ucs_status_t, arg: *mut c_void) {
    // SAFETY: the argument came from `Events::as_arg`.
    let events = unsafe { &*arg.cast::<Events>() };
    events.completed.set(events.completed.get() + 1);
    events.fail(status);
}

unsafe extern "C" fn received(
    request: *mut c_void,
    status: ucs_status_t,
    _: *const ucp_tag_recv_info_t,
    arg: *mut c_void,
) {
    // SAFETY: both callbacks take the same argument.
    unsafe { sent(request, status, arg) }
}

unsafe extern "C" fn failed(arg: *mut c_void, _: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: the argument came from `Events::as_arg`.
    unsafe { &*arg.cast::<Events>() }.fail(status);
}

unsafe extern "C" fn called(request: ucp_conn_request_h, arg: *mut c_void) {
    // SAFETY: the argument came from `Events::as_arg`.
    unsafe { &*arg.cast::<Events>() }.caller.set(request);
}

fn loopback(port: u16) -> libc::sockaddr_in {
    libc::sockaddr_in {
        sin_family: libc::AF_INET as _,
        sin_port: port.to_be(),
        sin_addr: libc::in_addr { s_addr: Ipv4Addr::LOCALHOST.to_bits().to_be() },
        sin_zero: [0; 8],
    }
}

fn socket_address(address: &libc::sockaddr_in) -> ucs_sock_addr_t {
    ucs_sock_addr_t { addr: ptr::from_ref(address).cast(), addrlen: size_of_val(address) as _ }
}
