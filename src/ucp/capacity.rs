//! How much is left of what UCX needs from the kernel, and copes badly without.

use std::ffi::{c_int, c_ulong};
use std::os::fd::RawFd;

/// How many descriptors one system call asks about.
const BATCH: RawFd = 256;
/// `shmctl` commands that the `libc` crate lacks.
const IPC_INFO: c_int = 3;
const SHM_INFO: c_int = 14;

/// Whether `wanted` of the descriptor numbers below `limit` are free.
///
/// It needs no descriptor itself. The kernel hands out low numbers first, so this starts at the top,
/// and its cost does not grow with the number of open files until they near the limit.
pub(crate) fn has_free_descriptors(wanted: usize, limit: u64) -> bool {
    let (mut end, mut free) = (RawFd::try_from(limit).unwrap_or(RawFd::MAX), 0);
    while free < wanted && end > 0 {
        let start = (end - BATCH).max(0);
        let mut batch: Vec<_> =
            (start..end).map(|fd| libc::pollfd { fd, events: 0, revents: 0 }).collect();
        // SAFETY: the length is the vector's. Any number may be asked about, and nothing is consumed.
        unsafe { libc::poll(batch.as_mut_ptr(), batch.len() as _, 0) };
        free += batch.iter().filter(|entry| entry.revents & libc::POLLNVAL != 0).count();
        end = start;
    }
    free >= wanted
}

/// How many System V segments exist on this host, and how many may.
pub(super) fn segments() -> Option<(usize, usize)> {
    // Larger than `struct shm_info` and `struct shminfo`.
    let (mut usage, mut limits) = ([0 as c_ulong; 16], [0 as c_ulong; 16]);
    // SAFETY: each command fills in its structure, for which the array has the room and alignment.
    let failed = unsafe {
        libc::shmctl(0, SHM_INFO, usage.as_mut_ptr().cast()) < 0
            || libc::shmctl(0, IPC_INFO, limits.as_mut_ptr().cast()) < 0
    };
    // `used_ids` is an `int` at the start of the one, and `shmmni` the third word of the other.
    let used = c_int::from_ne_bytes(*usage[0].to_ne_bytes().first_chunk()?);
    (!failed).then_some((used as usize, limits[2] as usize))
}

/// How many bytes are free for POSIX shared memory.
pub(super) fn shared_file_space() -> u64 {
    rustix::fs::statvfs("/dev/shm").map_or(0, |space| space.f_bavail.saturating_mul(space.f_frsize))
}
