//! Keeping some of the process's file descriptors free.

use rustix::process::{Resource, getrlimit};

use crate::{Result, error};

/// Enough for a few connections that are being made, each with a worker of its own.
const SPARE_DESCRIPTORS: u64 = 48;
/// Shared memory is given up well before connections are, since it takes most of the descriptors.
const SPARE_FOR_SHARED_MEMORY: u64 = 128;

/// UCX closes a worker's data port for good if it once has no descriptor to accept with, so a
/// connection is refused while there are still some left.
pub(super) fn check_for_connection() -> Result<()> {
    keep_spare(SPARE_DESCRIPTORS, "another connection")
}

pub(super) fn check_for_worker() -> Result<()> {
    keep_spare(SPARE_FOR_SHARED_MEMORY, "another worker")
}

fn keep_spare(spare: u64, purpose: &str) -> Result<()> {
    let Some(limit) = getrlimit(Resource::Nofile).current else { return Ok(()) };
    let open = std::fs::read_dir("/proc/self/fd").map(|entries| entries.count() as u64);
    match open {
        Ok(open) if open + spare > limit => Err(error!(
            LimitExceeded,
            "this process has {open} open files, too near its limit of {limit} for {purpose}; \
             close some, or raise `ulimit -n`"
        )),
        _ => Ok(()),
    }
}
