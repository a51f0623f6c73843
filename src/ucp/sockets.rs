//! What UCX leaves unset on the sockets that make connections, without saying which they are.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use socket2::{Socket, TcpKeepalive, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const PROBES: u32 = 3;
/// How far from a likely descriptor number a new socket is looked for.
const NEAR: RawFd = 32;

/// The descriptor of the connected socket that was found last.
static LAST_FOUND: AtomicI32 = AtomicI32::new(0);
/// The connected sockets that the last search saw, so that one search serves a burst of connections.
static SEEN: Mutex<BTreeMap<Ends, RawFd>> = Mutex::new(BTreeMap::new());

/// A connected socket's local port, and its peer's address.
pub(crate) type Ends = (u16, SocketAddr);

/// One of UCX's sockets.
pub(crate) struct UcxSocket {
    original: RawFd,
    duplicate: Socket,
}

impl UcxSocket {
    /// Looks for a new connection's socket where it is likely to be, in constant time: the kernel gives
    /// out the lowest free number.
    pub(crate) fn guess(ends: Ends) -> Option<Self> {
        let next_free = eventfd(0, EventfdFlags::CLOEXEC).ok().map(|probe| probe.as_raw_fd());
        let centres = next_free.into_iter().chain([LAST_FOUND.load(Ordering::Relaxed)]);
        let near =
            centres.flat_map(|at| (0..NEAR).flat_map(move |step| [at - step - 1, at + step]));
        let seen = SEEN.try_lock().and_then(|seen| seen.get(&ends).copied());
        seen.into_iter().chain(near).find_map(|original| Self::connected(original, ends)?.ok())
    }

    /// Looks among all of the process's descriptors, which takes long if there are many. There is no
    /// socket if the RDMA connection manager made the connection.
    pub(crate) fn search(ends: Ends) -> io::Result<Option<Self>> {
        let mut seen = SEEN.lock();
        if let Some(found) = seen.get(&ends).and_then(|&original| Self::connected(original, ends)) {
            return found.map(Some);
        }
        let ends_of = |raw| {
            let peer = address(raw, libc::getpeername)?;
            Some(((address(raw, libc::getsockname)?.port(), peer), raw))
        };
        // Of a socket's descriptors, UCX's own is likely to be the lowest, and so is entered last.
        seen.clear();
        seen.extend(open_descriptors()?.into_iter().rev().filter_map(ends_of));
        seen.get(&ends).and_then(|&original| Self::connected(original, ends)).transpose()
    }

    fn connected(original: RawFd, (port, peer): Ends) -> Option<io::Result<Self>> {
        let found =
            Self::open(original, |ours, theirs| ours.port() == port && theirs == Some(peer))?;
        LAST_FOUND.store(original, Ordering::Relaxed);
        Some(found)
    }

    /// This process's socket that listens at `local`, if there is one.
    pub(crate) fn listening_at(local: SocketAddr) -> io::Result<Option<Self>> {
        for found in Self::matching(|ours, theirs| ours == local && theirs.is_none())? {
            let found = found?;
            if found.duplicate.is_listener()? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// This process's connected sockets that a listener at `listening` could have accepted, and
    /// whose peer is `wanted`.
    pub(super) fn accepted_at(
        listening: SocketAddr,
        wanted: impl Fn(SocketAddr) -> bool,
    ) -> io::Result<impl Iterator<Item = io::Result<Self>>> {
        let found = Self::matching(move |local, peer| {
            (local.port(), local.is_ipv4()) == (listening.port(), listening.is_ipv4())
                && (listening.ip().is_unspecified() || local.ip() == listening.ip())
                && peer.is_some_and(&wanted)
        })?;
        let is_udp =
            |socket: &Self| socket.duplicate.r#type().is_ok_and(|kind| kind != Type::STREAM);
        Ok(found.filter(move |socket| !socket.as_ref().is_ok_and(is_udp)))
    }

    /// This process's sockets, newest first, whose local and peer addresses `fit`.
    fn matching(
        fit: impl Fn(SocketAddr, Option<SocketAddr>) -> bool,
    ) -> io::Result<impl Iterator<Item = io::Result<Self>>> {
        Ok(open_descriptors()?.into_iter().rev().filter_map(move |raw| Self::open(raw, &fit)))
    }

    /// The descriptor `original`, if it is a socket whose local and peer addresses `fit`.
    fn open(
        original: RawFd,
        fit: impl Fn(SocketAddr, Option<SocketAddr>) -> bool,
    ) -> Option<io::Result<Self>> {
        let fits = |raw| ends(raw).is_some_and(|(local, peer)| fit(local, peer));
        // Asked before duplicating, since closing a duplicate of some other file would drop its
        // locks, and again afterwards, in case the descriptor has been reused meanwhile.
        if !fits(original) {
            return None;
        }
        // SAFETY: duplicating touches no memory, and the duplicate is ours.
        let duplicate = unsafe {
            match libc::fcntl(original, libc::F_DUPFD_CLOEXEC, 0) {
                ..0 => Err(io::Error::last_os_error()),
                duplicate => Ok(Socket::from_raw_fd(duplicate)),
            }
        };
        match duplicate {
            Ok(duplicate) => {
                fits(duplicate.as_raw_fd()).then_some(Ok(Self { original, duplicate }))
            }
            Err(cause) => (cause.raw_os_error() != Some(libc::EBADF)).then_some(Err(cause)),
        }
    }

    /// Has the current runtime watch for the socket to become readable.
    pub(crate) fn watch(self) -> io::Result<AsyncFd<Self>> {
        // SAFETY: the descriptor is the duplicate that this owns, and so stays open, and the same.
        Ok(unsafe { AsyncFd::register_with_interest(self, Interest::READABLE) }?)
    }

    pub(crate) fn local_ip(&self) -> Option<IpAddr> {
        Some(ends(self.as_raw_fd())?.0.ip())
    }

    /// Whether the peer has ever sent anything, read or not.
    pub(crate) fn has_received(&self) -> bool {
        /// Where `struct tcp_info` has `tcpi_bytes_received`, in words. The `libc` crate's ends before.
        const BYTES_RECEIVED: usize = 16;
        let mut info = [0u64; BYTES_RECEIVED + 1];
        let (into, mut len) = (info.as_mut_ptr().cast(), size_of_val(&info) as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes, and none on failure.
        unsafe {
            libc::getsockopt(self.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO, into, &mut len)
        };
        info[BYTES_RECEIVED] > 0
    }

    /// Tells the socket from every other that is open.
    pub(super) fn inode(&self) -> io::Result<u64> {
        Ok(rustix::fs::fstat(&self.duplicate)?.st_ino)
    }

    /// Ends the connection, and drops what UCX has not read, so that all it can read is the end.
    pub(super) fn cut_off(&self) {
        let _ = self.duplicate.shutdown(Shutdown::Both);
        // More than UCX takes as a request, so that it cannot be left the tail of one.
        let mut unread = Vec::<u8>::with_capacity(64 << 10);
        while self.duplicate.recv(unread.spare_capacity_mut()).is_ok_and(|len| len > 0) {}
    }

    /// Answers the connection request that UCX has read here, and not answered, with `status`. The
    /// client takes only one answer, so nothing more can be written.
    pub(crate) fn refuse_request(&self, status: i8) {
        // `uct_tcp_sockcm_priv_data_hdr_t`: the length of what follows, the status, and padding.
        let mut header = [0; 2 * size_of::<usize>()];
        header[size_of::<usize>()] = status.cast_unsigned();
        let _ = self.duplicate.send_with_flags(&header, libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
        let _ = self.duplicate.shutdown(Shutdown::Write);
    }

    /// UCX's own descriptor, unless it has closed that since.
    pub(super) fn original(&self) -> Option<RawFd> {
        // The link names the socket's inode, which the duplicate keeps from being reused.
        let socket = |raw| std::fs::read_link(format!("/proc/self/fd/{raw}")).ok();
        (socket(self.original)? == socket(self.as_raw_fd())?).then_some(self.original)
    }

    /// A program that this process starts would otherwise keep the socket open, and so hide this
    /// process's death from its peer, or keep its port.
    pub(crate) fn keep_from_children(&self) {
        // SAFETY: this touches no memory, and the number was UCX's socket a moment ago.
        unsafe { libc::fcntl(self.original, libc::F_SETFD, libc::FD_CLOEXEC) };
    }

    /// Has a cut link noticed within `timeout`.
    ///
    /// TCP probes only idle sockets, and UCX's own probes keep its data sockets from being idle. The
    /// one that made the connection always is. The peer's kernel answers, so a peer that is merely
    /// busy or stopped stays connected.
    pub(crate) fn keep_alive(&self, timeout: Duration) -> io::Result<()> {
        // One step of silence, one for each probe, and one to spare.
        let step =
            (timeout / (PROBES + 2)).clamp(Duration::from_secs(1), Duration::from_secs(32767));
        self.duplicate.set_tcp_keepalive(
            &TcpKeepalive::new().with_time(step).with_interval(step).with_retries(PROBES),
        )
    }
}

impl AsRawFd for UcxSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.duplicate.as_raw_fd()
    }
}

fn open_descriptors() -> io::Result<Vec<RawFd>> {
    let entries = std::fs::read_dir("/proc/self/fd")?;
    Ok(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
}

/// The local address of the socket `raw`, if it is one, and its peer's, if it has one.
pub(super) fn ends(raw: RawFd) -> Option<(SocketAddr, Option<SocketAddr>)> {
    Some((address(raw, libc::getsockname)?, address(raw, libc::getpeername)))
}

type Query = unsafe extern "C" fn(RawFd, *mut libc::sockaddr, *mut libc::socklen_t) -> i32;

/// `query` is `getsockname` or `getpeername`.
fn address(descriptor: RawFd, query: Query) -> Option<SocketAddr> {
    let mut len = size_of::<libc::sockaddr_storage>() as libc::socklen_t;
    // SAFETY: the address is plain data of that size, and any number may be asked about.
    unsafe {
        let mut address: libc::sockaddr_storage = std::mem::zeroed();
        (query(descriptor, (&raw mut address).cast(), &mut len) == 0).then_some(address)
    }
    .and_then(super::read_address)
}
