//! What UCX's TCP transport can reach, and explaining what it cannot.

use std::collections::BTreeSet;

use crate::connection::resources::Resources;
use crate::ucp::{self, Status};
use crate::{Error, ErrorKind, error};

/// UCX's TCP transport uses one family on each device, IPv4 by default, and then overruns its
/// own memory when it is given a peer's IPv6 address.
pub(super) fn uses_ipv6(resources: &Resources) -> bool {
    let families = setting(resources, "TCP_AF_PRIO").or_else(|| setting(resources, "AF_PRIO"));
    families.is_some_and(|families| families.starts_with("inet6"))
}

pub(super) fn unreachable(resources: &Resources, name: &str, status: Status) -> Error {
    let remedy = match status {
        Status::NOT_CONNECTED => "check that it listens on that address and port".into(),
        _ => format!(
            "check that it listens and has room under its `max_pending_connections` and \
                 `ulimit -n`; {}",
            advice(resources)
        ),
    };
    status.explain(ErrorKind::Unreachable, format_args!("cannot connect to {name}"), &remedy)
}

pub(super) fn timed_out(resources: &Resources, name: &str) -> Error {
    error!(
        TimedOut,
        "{name} did not finish the handshake within `connect_timeout`, {:?}; check that it is a \
             running ucx-comm or ucxx program; {}",
        resources.config().connect_timeout,
        advice(resources)
    )
}

fn advice(resources: &Resources) -> String {
    let version = ucp::load().map(|ucx| ucx.version.to_string()).unwrap_or_default();
    let devices =
        setting(resources, "NET_DEVICES").map_or_else(every_device, |set| format!("{set:?}"));
    format!(
        "that both sides have the same UCX release ({version} here) and failure detection; and \
             that their UCX_TLS and UCX_NET_DEVICES ({devices} here) allow only devices that reach \
             each other, on any port"
    )
}

fn setting<'a>(resources: &'a Resources, name: &str) -> Option<&'a str> {
    let found = resources.settings().iter().find(|setting| setting.name == name);
    found.map(|setting| setting.value.as_str())
}

/// UCX may choose any of them for data, whichever one the connection was made through.
fn every_device() -> String {
    let devices = if_addrs::get_if_addrs().unwrap_or_default();
    let names: BTreeSet<_> = devices.into_iter().map(|device| device.name).collect();
    format!("unset, so any of {}", Vec::from_iter(names).join(", "))
}
