//! A client on bare UCX, which says whatever a test wants it to.

#![expect(unsafe_code)]

use std::ffi::c_void;
use std::net::SocketAddr;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use socket2::SockAddr;
use ucx_comm::protocol::hello::{self, Hello};
use ucx_comm::protocol::limits::Limits;
use ucx_sys as sys;

/// Blocks in every call, and frees nothing: it lives in a child of its own.
pub struct Mock {
    ucx: &'static sys::Ucx,
    worker: sys::ucp_worker_h,
    endpoint: sys::ucp_ep_h,
}

impl Mock {
    pub fn connect(address: SocketAddr) -> Self {
        extern "C" fn failed(_: *mut c_void, _: sys::ucp_ep_h, _: sys::ucs_status_t) {}

        let ucx = sys::load().unwrap();
        let address = SockAddr::from(address);
        let features = sys::UCP_FEATURE_TAG | sys::UCP_FEATURE_STREAM | sys::UCP_FEATURE_AM;
        let context_params = sys::ucp_params_t {
            field_mask: sys::UCP_PARAM_FIELD_FEATURES.into(),
            features: features.into(),
            ..Default::default()
        };
        let fields = sys::UCP_EP_PARAM_FIELD_SOCK_ADDR
            | sys::UCP_EP_PARAM_FIELD_FLAGS
            | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
            | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER;
        let params = sys::ucp_ep_params_t {
            field_mask: fields.into(),
            sockaddr: sys::ucs_sock_addr_t {
                addr: address.as_ptr().cast(),
                addrlen: address.len(),
            },
            flags: sys::UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: sys::ucp_err_handler_t { cb: Some(failed), arg: null_mut() },
            ..Default::default()
        };
        let (mut context, mut worker, mut endpoint) = (null_mut(), null_mut(), null_mut());
        // SAFETY: the parameters outlive the calls, and each handle is checked before it is used.
        unsafe {
            let (api, sys::Version { major, minor, .. }) = (&ucx.api, ucx.version);
            assert_eq!(
                (api.ucp_init_version)(major, minor, &context_params, null(), &mut context),
                0
            );
            assert_eq!((api.ucp_worker_create)(context, &Default::default(), &mut worker), 0);
            assert_eq!((api.ucp_ep_create)(worker, &params, &mut endpoint), 0);
        }
        Self { ucx, worker, endpoint }
    }

    /// Waits for the listener to speak, and returns its id for the connection.
    pub fn read_greeting(&self) -> u32 {
        let greeting = self.read(hello::GREETING_LEN + hello::GREETING_PADDING);
        hello::read_greeting(&greeting).unwrap() as u32
    }

    /// Answers the greeting, with a hello that has fields which today's peers do not know.
    pub fn offer_versions(&self, oldest_version: u16, newest_version: u16) {
        let ucx = (self.ucx.version.major as u16, self.ucx.version.minor as u16);
        let limits = Limits::default();
        let hello = Hello {
            oldest_version,
            newest_version,
            ucx,
            cuda: false,
            host: 0,
            limits,
            guard_page: 0,
            properties: Default::default(),
        };
        self.write(&hello::greeting(u64::from(hello::MAGIC) << 32 | 1));
        self.exchange(&[hello.encode(), b"from the future".to_vec()].concat());
    }

    /// Sends one step of the handshake, and reads the listener's.
    pub fn exchange(&self, step: &[u8]) {
        self.write(&[&(step.len() as u32).to_le_bytes(), step].concat());
        let len = u32::from_le_bytes(self.read(4).try_into().unwrap());
        if len > 0 {
            self.read(len as usize);
        }
    }

    pub fn send_record(&self, bytes: &[u8]) {
        let (data, len, params) = (bytes.as_ptr().cast(), bytes.len(), params(0));
        // SAFETY: `finish` returns once UCX is done with the bytes.
        self.finish(unsafe {
            (self.ucx.api.ucp_am_send_nbx)(self.endpoint, 1, null(), 0, data, len, &params)
        });
    }

    /// Goes on acknowledging what the listener sends.
    pub fn linger(&self) -> ! {
        loop {
            self.progress();
        }
    }

    fn write(&self, bytes: &[u8]) {
        let (data, len, params) = (bytes.as_ptr().cast(), bytes.len(), params(0));
        // SAFETY: `finish` returns once UCX is done with the bytes.
        self.finish(unsafe {
            (self.ucx.api.ucp_stream_send_nbx)(self.endpoint, data, len, &params)
        });
    }

    fn read(&self, len: usize) -> Vec<u8> {
        let (mut bytes, mut received) = (vec![0; len], 0);
        let mut params = params(sys::UCP_STREAM_RECV_FLAG_WAITALL);
        params.cb.recv_stream = Some(received_all);
        let into = bytes.as_mut_ptr().cast();
        // SAFETY: `finish` returns once UCX is done with the bytes.
        self.finish(unsafe {
            (self.ucx.api.ucp_stream_recv_nbx)(self.endpoint, into, len, &mut received, &params)
        });
        bytes
    }

    fn finish(&self, request: sys::ucs_status_ptr_t) {
        assert!(request.addr().cast_signed() >= 0, "UCX refused the operation");
        while !request.is_null() && !FINISHED.swap(false, Ordering::Relaxed) {
            self.progress();
        }
    }

    fn progress(&self) {
        // SAFETY: the worker is live, and only this thread uses it.
        if unsafe { (self.ucx.api.ucp_worker_progress)(self.worker) } == 0 {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// The one request that can be pending has ended.
static FINISHED: AtomicBool = AtomicBool::new(false);

fn params(flags: u32) -> sys::ucp_request_param_t {
    let op_attr_mask = sys::UCP_OP_ATTR_FIELD_CALLBACK | sys::UCP_OP_ATTR_FIELD_FLAGS;
    let mut params = sys::ucp_request_param_t { op_attr_mask, flags, ..Default::default() };
    params.cb.send = Some(sent);
    params
}

extern "C" fn sent(_: *mut c_void, _: sys::ucs_status_t, _: *mut c_void) {
    FINISHED.store(true, Ordering::Relaxed);
}

extern "C" fn received_all(_: *mut c_void, _: sys::ucs_status_t, _: usize, _: *mut c_void) {
    FINISHED.store(true, Ordering::Relaxed);
}
