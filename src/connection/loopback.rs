//! Where processes of one host listen for each other.

use std::net::IpAddr;

use super::devices::Interfaces;
use crate::ucp::rdma::Host;
use crate::ucp::settings::{self, Setting};
use crate::{Result, error};

/// An RDMA port's address, if `settings` leave only RDMA, which has no device on loopback.
pub(crate) fn instead_of_loopback(settings: &[Setting]) -> Result<Option<IpAddr>> {
    let host = Host::this();
    let mut ports = host.ports();
    if ports.is_empty() {
        return Ok(None);
    }
    let interfaces = Interfaces::list(settings)?;
    ports.retain(|port| interfaces.allows(port));
    if ports.is_empty() || settings::allows_tcp(settings) && interfaces.allows("lo") {
        return Ok(None);
    }
    let mut names = ports.iter().flat_map(|port| host.interfaces(port));
    names.find_map(|name| interfaces.address_of(&name)).map(Some).ok_or_else(|| {
        let ports = ports.join(", ");
        error!(
            InvalidAddress,
            "the RDMA ports {ports} have no IP address; give them one, or allow `tcp` on `lo`"
        )
    })
}
