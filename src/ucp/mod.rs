//! An owner for each UCX handle, and UCX's settings.

#![allow(unsafe_code)]

mod callbacks;
mod capacity;
mod complaints;
mod config_files;
mod context;
mod copied;
mod data_port;
mod endpoints;
mod listeners;
mod memory_hooks;
mod payload;
mod process;
pub(crate) mod queue;
pub(crate) mod rdma;
mod records;
mod registrar;
mod request;
mod requests;
mod rma;
mod scheduler;
pub(crate) mod settings;
mod sockets;
pub(crate) mod sysfs;
mod worker;

pub(crate) use capacity::has_free_descriptors;
pub(crate) use complaints::Complaints;
pub(crate) use context::Context;
pub(crate) use data_port::{DataPort, PortRange};
pub(crate) use endpoints::{Destination, EndpointId, Lane};
pub(crate) use listeners::ConnectionRequest;
pub(crate) use payload::Payload;
pub(crate) use process::{EXIT_WAIT, Freeze, freeze_at_exit, load, quietly};
pub(crate) use registrar::{Lookup, Registrar};
pub(crate) use request::{Completion, Request};
pub(crate) use requests::Exposed;
pub(crate) use rma::RemoteMemory;
pub(crate) use scheduler::preemptions;
pub(crate) use sockets::UcxSocket;
pub(crate) use worker::Worker;

use std::ffi::CStr;
use std::fmt;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use socket2::{SockAddr, SockAddrStorage};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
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
    pub(crate) const NO_DEVICE: Self = Self(sys::UCS_ERR_NO_DEVICE);
    pub(crate) const REJECTED: Self = Self(sys::UCS_ERR_REJECTED);
    pub(crate) const UNSUPPORTED: Self = Self(sys::UCS_ERR_UNSUPPORTED);
    pub(crate) const TOO_SMALL: Self = Self(sys::UCS_ERR_BUFFER_TOO_SMALL);
    pub(crate) const INVALID: Self = Self(sys::UCS_ERR_INVALID_PARAM);

    /// The status that `error` was [made](Self::explain) from.
    pub(crate) fn behind(error: &Error) -> Option<Self> {
        error.ucx_status()?.try_into().ok().map(Self)
    }

    pub(crate) fn code(self) -> i8 {
        self.0
    }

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
        let is_known = (sys::UCS_ERR_CONNECTION_RESET..=sys::UCS_OK).contains(&self.0)
            || self.0 == sys::UCS_ERR_ENDPOINT_TIMEOUT;
        let (Ok(ucx), true) = (load(), is_known) else { return write!(f, "status {}", self.0) };
        // SAFETY: UCX returns a constant C string for a status that it knows. For any other it would
        // write to a buffer that all threads share.
        let text = unsafe { CStr::from_ptr((ucx.api.ucs_status_string)(self.0)) };
        f.write_str(&text.to_string_lossy())
    }
}

/// Before 1.19, UCX can move the memory of only one GPU in a process.
pub(crate) fn serves_one_gpu() -> bool {
    load().is_ok_and(|ucx| (ucx.version.major, ucx.version.minor) < (1, 19))
}

/// Has the current runtime watch a worker's descriptor.
pub(crate) fn watch(descriptor: Arc<OwnedFd>) -> std::io::Result<AsyncFd<Arc<OwnedFd>>> {
    // SAFETY: an `OwnedFd` stays open, and the same, until its last owner drops it.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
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
