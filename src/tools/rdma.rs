//! What the binaries need to know of this host's RDMA devices.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::Result;

use crate::connection::instead_of_loopback;
use crate::ucp::rdma::{GETTING_VERBS, Host, LockedMemory, count_ports};
use crate::ucp::settings;

/// An address at which this host's processes can reach each other: loopback, unless UCX's settings leave
/// only RDMA, which has no device there.
pub fn own_address() -> Result<IpAddr> {
    if Host::this().ports().is_empty() {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    let settings = settings::choose(&[], Duration::ZERO, true)?;
    Ok(instead_of_loopback(&settings)?.unwrap_or(Ipv4Addr::LOCALHOST.into()))
}

/// What keeps RDMA from this host's devices, and its remedy. `transports` are those that UCX has found.
pub fn rdma_obstacle(transports: &[String]) -> Option<(String, &'static str)> {
    let host = Host::this();
    let adapter = host.adapters().next()?;
    let by_tcp = "so other hosts are reached by TCP";
    if !host.adapters().any(|adapter| host.can_open(&adapter)) {
        let problem = format!("{adapter} has no device file that can be opened, {by_tcp}");
        return Some((problem, "load `ib_uverbs`, and give a container /dev/infiniband"));
    }
    let Some(port) = host.ports().into_iter().next() else {
        return Some((format!("{adapter} has no active port, {by_tcp}"), "see `rdma link`"));
    };
    match count_ports(transports) {
        0 => Some((format!("UCX cannot use {port}, {by_tcp}"), GETTING_VERBS)),
        ports => {
            let shortage = LockedMemory::shortage_for(ports)?;
            Some((format!("{shortage}, {by_tcp}"), LockedMemory::REMEDY))
        }
    }
}
