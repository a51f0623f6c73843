//! An owner for each UCX handle, and the driver that keeps a worker progressing.

#![allow(unsafe_code)]

mod callbacks;
mod context;
#[path = "../progress/driver.rs"]
mod driver;
mod endpoint;
#[path = "../progress/engine.rs"]
mod engine;
#[path = "../progress/hang_up.rs"]
mod hang_up;
mod listener;
mod payload;
mod process;
mod records;
mod request;
mod sockets;
mod worker;

pub(crate) use context::Context;
pub(crate) use endpoint::{Destination, Endpoint, EndpointId, Lane};
pub(crate) use engine::{Core, Deferred, Dispatch, Engine, Job, WaitMode};
pub(crate) use hang_up::HeldHangUp;
pub(crate) use listener::{ConnectionRequest, Listener};
pub(crate) use payload::Payload;
pub(crate) use process::load;
pub(crate) use request::{Exposed, Request};
pub(crate) use sockets::UcxSocket;
pub(crate) use worker::Worker;

use std::ffi::CStr;
use std::fmt;
use std::net::SocketAddr;

use socket2::{SockAddr, SockAddrStorage};
use ucx_sys as sys;

use crate::{Error, ErrorKind};

/// A failure that UCX reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status(sys::ucs_status_t);

impl Status {
    pub(crate) const CANCELED: Self = Self(sys::UCS_ERR_CANCELED);
    pub(crate) const TRUNCATED: Self = Self(sys::UCS_ERR_MESSAGE_TRUNCATED);
    pub(crate) const RESET: Self = Self(sys::UCS_ERR_CONNECTION_RESET);
    pub(crate) const BUSY: Self = Self(sys::UCS_ERR_BUSY);
    pub(crate) const NOT_CONNECTED: Self = Self(sys::UCS_ERR_NOT_CONNECTED);

    fn check(status: sys::ucs_status_t) -> Result<(), Self> {
        if status == sys::UCS_OK { Ok(()) } else { Err(Self(status)) }
    }

    /// An error that says `what` failed, and then `remedy`.
    pub(crate) fn explain(self, kind: ErrorKind, what: impl fmt::Display, remedy: &str) -> Error {
        let separator = if remedy.is_empty() { "" } else { "; " };
        Error::from_ucx(kind, self.0.into(), format!("{what} (UCX: {self}){separator}{remedy}"))
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Ok(ucx) = load() else { return write!(f, "status {}", self.0) };
        // SAFETY: UCX returns a static C string for any status.
        let text = unsafe { CStr::from_ptr((ucx.api.ucs_status_string)(self.0)) };
        f.write_str(&text.to_string_lossy())
    }
}

fn lend_address(address: &SockAddr) -> sys::ucs_sock_addr_t {
    sys::ucs_sock_addr_t { addr: address.as_ptr().cast(), addrlen: address.len() }
}

fn read_address(raw: libc::sockaddr_storage) -> Option<SocketAddr> {
    let mut storage = SockAddrStorage::zeroed();
    let len = storage.size_of();
    // SAFETY: the storage has this very type, and `as_socket` goes by the family alone.
    unsafe {
        *storage.view_as::<libc::sockaddr_storage>() = raw;
        SockAddr::new(storage, len).as_socket()
    }
}
