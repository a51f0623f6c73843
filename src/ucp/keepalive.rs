//! Noticing a cut link.
//!
//! TCP probes only idle sockets, and UCX's own probes keep its data sockets from being idle. The
//! socket that made the connection always is, but UCX neither probes it nor says which it is. The
//! peer's kernel answers these probes, so a peer that is merely busy or stopped stays connected.

use std::io;
use std::net::SocketAddr;
use std::os::fd::FromRawFd;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};

const PROBES: u32 = 3;

/// Turns on keep-alive for this process's socket from `local` to `peer`, if there is one: the RDMA
/// connection manager uses none.
pub(super) fn enable(local: SocketAddr, peer: SocketAddr, timeout: Duration) -> io::Result<()> {
    let descriptors = std::fs::read_dir("/proc/self/fd")?;
    let newest_first: Vec<i32> =
        descriptors.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    let found =
        newest_first.into_iter().rev().filter(|&raw| peer_of(raw) == Some(peer)).find_map(|raw| {
            // SAFETY: duplicating touches no memory, and the duplicate is ours. It pins the socket
            // while its addresses are checked, in case the descriptor has been reused meanwhile.
            let socket = unsafe {
                let duplicate = libc::fcntl(raw, libc::F_DUPFD_CLOEXEC, 0);
                (duplicate >= 0).then(|| Socket::from_raw_fd(duplicate))
            }?;
            let ends =
                (socket.local_addr().ok()?.as_socket()?, socket.peer_addr().ok()?.as_socket()?);
            (ends == (local, peer)).then_some(socket)
        });
    let Some(socket) = found else { return Ok(()) };
    // One step of silence, one for each probe, and one to spare.
    let step = (timeout / (PROBES + 2)).clamp(Duration::from_secs(1), Duration::from_secs(32767));
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(step).with_interval(step).with_retries(PROBES),
    )
}

/// Asks before duplicating, since closing a duplicate of some other file would drop its locks.
fn peer_of(descriptor: i32) -> Option<SocketAddr> {
    let mut len = size_of::<libc::sockaddr_storage>() as libc::socklen_t;
    // SAFETY: the address is plain data of that size, and any number may be asked about.
    unsafe {
        let mut address: libc::sockaddr_storage = std::mem::zeroed();
        (libc::getpeername(descriptor, (&raw mut address).cast(), &mut len) == 0).then_some(address)
    }
    .and_then(super::read_address)
}
