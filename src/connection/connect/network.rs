//! Keeping clear of what UCX's TCP transport does not survive, and explaining what it cannot reach.

use std::collections::BTreeSet;

use rustix::process::{Resource, getrlimit};

use super::Resources;
use crate::ucp::{self, Status};
use crate::{Error, ErrorKind, Result, error};

/// Enough for a few connections that are being made, each with a worker of its own.
const SPARE_DESCRIPTORS: u64 = 48;
/// Shared memory is given up well before connections are, since it takes most of the descriptors.
const SPARE_FOR_SHARED_MEMORY: u64 = 128;

/// UCX closes a worker's data port for good if it once has no descriptor to accept with, so a
/// connection is refused while there are still some left.
pub(crate) fn check_descriptors() -> Result<()> {
    keep_spare(SPARE_DESCRIPTORS, "another connection")
}

pub(super) fn check_descriptors_for_worker() -> Result<()> {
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

impl Resources {
    /// UCX's TCP transport uses one family on each device, IPv4 by default, and then overruns its
    /// own memory when it is given a peer's IPv6 address.
    pub(crate) fn uses_ipv6(&self) -> bool {
        let families = self.setting("TCP_AF_PRIO").or_else(|| self.setting("AF_PRIO"));
        families.is_some_and(|families| families.starts_with("inet6"))
    }

    pub(super) fn unreachable(&self, name: &str, status: Status) -> Error {
        let remedy = match status {
            Status::NOT_CONNECTED => "check that it listens on that address and port".into(),
            _ => format!(
                "check that it listens and has room under its `max_pending_connections` and \
                 `ulimit -n`; {}",
                self.advice()
            ),
        };
        status.explain(ErrorKind::Unreachable, format_args!("cannot connect to {name}"), &remedy)
    }

    pub(super) fn timed_out(&self, name: &str) -> Error {
        error!(
            TimedOut,
            "{name} did not finish the handshake within `connect_timeout`, {:?}; check that it is a \
             running ucx-comm or ucxx program; {}",
            self.config.connect_timeout,
            self.advice()
        )
    }

    fn advice(&self) -> String {
        let version = ucp::load().map(|ucx| ucx.version.to_string()).unwrap_or_default();
        let devices =
            self.setting("NET_DEVICES").map_or_else(every_device, |set| format!("{set:?}"));
        format!(
            "that both sides have the same UCX release ({version} here) and failure detection; and \
             that their UCX_TLS and UCX_NET_DEVICES ({devices} here) allow only devices that reach \
             each other, on any port"
        )
    }

    fn setting(&self, name: &str) -> Option<&str> {
        let found = self.settings.iter().find(|setting| setting.name == name);
        found.map(|setting| setting.value.as_str())
    }
}

/// UCX may choose any of them for data, whichever one the connection was made through.
fn every_device() -> String {
    let devices = if_addrs::get_if_addrs().unwrap_or_default();
    let names: BTreeSet<_> = devices.into_iter().map(|device| device.name).collect();
    format!("unset, so any of {}", Vec::from_iter(names).join(", "))
}
