//! The port on which a worker's TCP transport accepts the connections that carry data.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, RawFd};

use rustix::event::{EventfdFlags, eventfd};
use socket2::{Domain, Socket, Type};
use ucx_sys as sys;

use super::settings::{self, Setting};
use super::sockets::{self, UcxSocket};

/// How many of the kernel's free ports are tried. Another process may take one before UCX does.
const ATTEMPTS: usize = 8;
/// A range with this many free ports has plenty, however long it is.
const PLENTY: usize = 64;

/// The ports that the user allows. UCX would pick among them at random, for ever if none is free, so
/// it is given one that is.
pub(crate) struct PortRange(Option<RangeInclusive<u16>>);

impl PortRange {
    /// UCX has accepted the syntax by now.
    pub(crate) fn new(settings: &[Setting]) -> Self {
        let setting = settings::users_choice(settings, &["TCP_PORT_RANGE", "PORT_RANGE"]);
        let text = setting.map_or("0", |setting| &setting.value);
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let port = |text: &str| text.trim().parse::<u32>().map_or(0, |port| port.min(65535) as u16);
        Self((port(last) != 0).then(|| port(first).max(1)..=port(last)))
    }

    pub(crate) fn bounds(&self) -> Option<&RangeInclusive<u16>> {
        self.0.as_ref()
    }

    /// The ports that are free on all of `addresses`.
    pub(crate) fn free(&self, addresses: &[IpAddr]) -> impl Iterator<Item = u16> {
        let kernels = if self.0.is_some() { 0 } else { ATTEMPTS };
        let ports = self.0.clone().into_iter().flatten().chain(std::iter::repeat_n(0, kernels));
        ports.filter_map(|port| {
            addresses.iter().try_fold(port, |port, &ip| match try_bind((ip, port).into()) {
                Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => None,
                // UCX meets any other failure too, and says what it is.
                outcome => Some(outcome.unwrap_or(port)),
            })
        })
    }

    /// Whether a worker that is only for speed may take a port. Half are left for other processes.
    pub(crate) fn has_spare(&self, addresses: &[IpAddr]) -> bool {
        let kept = self.bounds().map(|ports| PLENTY.min(ports.len().div_ceil(2)));
        kept.is_none_or(|kept| self.free(addresses).nth(kept).is_some())
    }
}

/// Binds as UCX does, without `SO_REUSEADDR`.
fn try_bind(address: SocketAddr) -> io::Result<u16> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.bind(&address.into())?;
    Ok(socket.local_addr()?.as_socket().unwrap_or(address).port())
}

/// UCX's listening socket on one device.
#[derive(Clone, Copy)]
pub(crate) struct DataPort {
    address: SocketAddr,
    descriptor: RawFd,
}

impl DataPort {
    /// This looks through all of the process's descriptors.
    pub(crate) fn find(address: SocketAddr) -> Option<Self> {
        let socket = UcxSocket::listening_at(address).ok()??;
        socket.keep_from_children();
        Some(Self { address, descriptor: socket.original()? })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// UCX closes the socket when an `accept` fails, as it does if no descriptor is free.
    pub(crate) fn is_open(&self) -> bool {
        sockets::ends(self.descriptor) == Some((self.address, None))
    }

    /// UCX keeps its handler for the socket that it closed, and so cannot watch a later one with that
    /// number. Removes the handler, and returns true, unless the number is in use.
    pub(super) fn remove_handler(&self, api: &sys::Api) -> bool {
        let holder = eventfd(0, EventfdFlags::CLOEXEC).and_then(|any| match any.as_raw_fd() {
            number if number == self.descriptor => Ok(any),
            _ => rustix::io::fcntl_dupfd_cloexec(any, self.descriptor),
        });
        let is_held = holder.as_ref().is_ok_and(|holder| holder.as_raw_fd() == self.descriptor);
        if is_held {
            // SAFETY: while we hold the number, a handler for it can only be the stale one. Only
            // the port's own worker calls this, so what the handler points at is live.
            let remove = || unsafe { (api.ucs_async_remove_handler)(self.descriptor, 1) };
            super::process::quietly(remove);
        }
        is_held
    }
}
