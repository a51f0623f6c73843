//! Choosing what UCX is to use from the addresses that are in use.
//!
//! Left to itself, UCX opens a port on every interface but bridges, crashes if there are over a
//! hundred, and may send data through one that leads nowhere. It uses one address family on each, and
//! overruns its memory when a peer has the other. So a worker is given one family, the interface that
//! its connections pass through, and the RDMA devices.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::path::Path;

use if_addrs::Interface;

use crate::ucp::settings::{self, Options, Setting};
use crate::{Error, Result, error, ucp};

/// UCX aborts on a longer list.
const MOST_DEVICES: usize = 64;

/// Connections with equal devices can share a worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Devices {
    options: Options,
    /// Where UCX will listen for data: the first address of each interface.
    addresses: Vec<IpAddr>,
}

/// Fails unless this host has one of the devices in `names`. Hosts that differ can share a list.
pub(crate) fn check_interface(names: &str) -> Result<()> {
    let interfaces = Interfaces::list(&[])?.all.into_iter().map(|one| one.name);
    let known: BTreeSet<_> = interfaces.chain(rdma_ports()).collect();
    if names.split(',').any(|name| known.contains(name)) {
        return Ok(());
    }
    let some = Vec::from_iter(known.into_iter().take(8)).join(", ");
    Err(error!(
        InvalidInput,
        "`interface` is {names:?}, and this host has no such device with an address; name one such as {some}"
    ))
}

/// The host's interfaces at one moment, and the user's word on them.
pub(crate) struct Interfaces<'a> {
    all: Vec<Interface>,
    settings: &'a [Setting],
    /// The names in `NET_DEVICES`.
    listed: Vec<&'a str>,
    /// Only those may be used. Otherwise all but those may, and the choice is ours.
    only_listed: bool,
}

impl<'a> Interfaces<'a> {
    pub(crate) fn list(settings: &'a [Setting]) -> Result<Self> {
        let all = if_addrs::get_if_addrs().map_err(|cause| {
            error!(Other from cause, "cannot list the network interfaces: {cause}; check `ulimit -n`")
        })?;
        let setting = settings::users_choice(settings, &["NET_DEVICES"]);
        let text = setting.map(|setting| setting.value.trim()).filter(|text| *text != "all");
        let names = text.into_iter().flat_map(|text| text.trim_start_matches('^').split(','));
        let only_listed = text.is_some_and(|text| !text.starts_with('^'));
        let listed = Vec::from_iter(names);
        if only_listed && listed.len() > MOST_DEVICES {
            return Err(error!(
                InvalidInput,
                "UCX_NET_DEVICES names {} devices, and UCX takes {MOST_DEVICES}; name fewer, or unset it",
                listed.len()
            ));
        }
        Ok(Self { all, settings, listed, only_listed })
    }

    /// Devices with which UCX can start, for when no address is known.
    pub(super) fn any_devices(&self) -> Devices {
        let usable = self.all.iter().filter(|one| self.allows_family(one.ip()));
        let first = self.least_exposed(usable);
        self.devices(first.map(Interface::ip), first.into_iter().collect())
    }

    /// The devices for a socket whose local address is `local`, and whose peer is reached from
    /// `source`, which is nearly always the same.
    pub(super) fn devices_for(&self, local: IpAddr, source: IpAddr) -> Result<Devices> {
        let family = if local.is_ipv6() { "IPv6" } else { "IPv4" };
        if !self.allows_family(local) {
            return Err(error!(
                Unsupported,
                "{local} is an {family} address, which UCX_TCP_AF_PRIO rules out; unset that"
            ));
        }
        let own = match local.is_unspecified() {
            true => self.least_exposed(self.of_family(local)),
            false => self.holder(local),
        };
        let own = own.ok_or_else(|| match local {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                error!(Unsupported, "UCX cannot use a link-local address such as {ip}; use another")
            }
            _ => error!(
                InvalidAddress,
                "no interface here has the {family} address {local}; see `ip address`"
            ),
        })?;
        // The RDMA connection manager needs only the adapter behind an interface.
        if let Some(cause) = self.exclusion(own).filter(|_| rdma_ports().is_empty()) {
            return Err(cause);
        }
        let mut used = vec![own];
        used.extend(self.holder(source).filter(|other| other.name != own.name));
        if local.is_loopback() && has_loopback_fault() {
            used.extend(self.of_family(local).find(|one| !one.is_loopback() && one.is_oper_up()));
        }
        Ok(self.devices(Some(local), used))
    }

    /// What is likely to make a connection at `local` fail, with its remedy.
    pub(super) fn obstacle(&self, local: IpAddr) -> Option<String> {
        if local.is_loopback() && !settings::allows_tcp(self.settings) {
            return Some(format!(
                "UCX_TLS rules out TCP, and RDMA has no device at {local}; use the adapter's address"
            ));
        }
        let own = self.holder(local)?;
        let device = own.name.split(':').next()?;
        let first = self.of_family(local).find(|one| one.name == device)?.ip();
        if first != local {
            return Some(format!(
                "{local} is a further address of {device}, and UCX accepts data only on the first; use {first}"
            ));
        }
        if let Some(cause) = self.exclusion(own) {
            return Some(cause.to_string());
        }
        let alone = || self.devices_for(local, local).is_ok_and(|used| used.addresses == [local]);
        (local.is_loopback() && has_loopback_fault() && alone()).then(|| {
            "UCX 1.20 cannot connect through `lo` alone; use another release, such as 1.21".into()
        })
    }

    /// Why UCX has found no network transport, with the remedy.
    pub(super) fn explain_no_transport(&self) -> Error {
        let value = |name| settings::users_choice(self.settings, &[name]).map(|set| &set.value);
        if let Some(allowed) = value("TLS").filter(|_| !settings::allows_tcp(self.settings)) {
            return error!(
                UcxUnavailable,
                "UCX_TLS is {allowed:?}, which leaves no network transport on this host, and every \
                 connection starts on one; allow `tcp` in it"
            );
        }
        if !self.all.iter().any(|one| self.allows(&one.name) && self.allows_family(one.ip()))
            && let Some(families) = value("TCP_AF_PRIO").or_else(|| value("AF_PRIO"))
        {
            return error!(
                UcxUnavailable,
                "UCX_TCP_AF_PRIO is {families:?}, and no interface that is allowed has such an address; unset it"
            );
        }
        let mut up: Vec<_> =
            self.all.iter().filter(|one| one.is_oper_up()).map(|one| &*one.name).collect();
        up.sort_unstable();
        up.dedup();
        match (value("NET_DEVICES"), &up[..up.len().min(8)]) {
            (Some(devices), some @ [_, ..]) => error!(
                UcxUnavailable,
                "UCX_NET_DEVICES is {devices:?}, which has no device that UCX can use; unset it, or \
                 name one such as {}",
                some.join(", ")
            ),
            _ => error!(
                UcxUnavailable,
                "UCX finds no running interface for this address; see that it is up, and in /sys/class/net"
            ),
        }
    }

    /// `family` is any address of the family to use.
    fn devices<'s>(&'s self, family: Option<IpAddr>, mut used: Vec<&'s Interface>) -> Devices {
        let mut options = Options::new();
        let mut set = |name: &str, value: &str| options.push((name.into(), value.into()));
        if let Some(family) = family {
            set("TCP_AF_PRIO", family_name(family));
            if self.only_listed {
                used = self.of_family(family).collect();
            }
        }
        used.retain(|one| self.allows(&one.name));
        // Of an interface's addresses, UCX takes the first.
        let mut firsts: Vec<&Interface> = Vec::new();
        for one in used {
            if firsts.iter().all(|first| first.name != one.name) {
                firsts.extend(self.of_family(one.ip()).find(|first| first.name == one.name));
            }
        }
        if !self.only_listed {
            let rdma = rdma_ports().into_iter().filter(|port| self.allows(port));
            let names = firsts.iter().map(|one| one.name.clone()).chain(rdma);
            set("NET_DEVICES", &Vec::from_iter(names).join(","));
        }
        if self.bridge_setting().is_none() && firsts.iter().any(|one| is_bridge(one)) {
            set("TCP_BRIDGE_ENABLE", "y");
        }
        Devices { options, addresses: firsts.into_iter().map(Interface::ip).collect() }
    }

    /// The user's setting that rules `interface` out.
    fn exclusion(&self, interface: &Interface) -> Option<Error> {
        let (name, ip) = (&interface.name, interface.ip());
        if !self.allows(name) {
            let devices = &settings::users_choice(self.settings, &["NET_DEVICES"])?.value;
            return Some(error!(
                InvalidAddress,
                "{ip} is on {name}, which UCX_NET_DEVICES ({devices:?}) leaves out; allow it there, \
                 or use the address of a device that is allowed"
            ));
        }
        (self.bridge_setting() == Some(false) && is_bridge(interface)).then(|| {
            error!(
                InvalidAddress,
                "{ip} is on the bridge {name}, which UCX_TCP_BRIDGE_ENABLE rules out; unset that"
            )
        })
    }

    fn least_exposed<'s>(
        &self,
        among: impl Iterator<Item = &'s Interface>,
    ) -> Option<&'s Interface> {
        among.min_by_key(|one| (!self.allows(&one.name), !one.is_oper_up(), !one.is_loopback()))
    }

    fn holder(&self, ip: IpAddr) -> Option<&Interface> {
        self.all.iter().find(|one| one.ip() == ip)
    }

    fn of_family(&self, like: IpAddr) -> impl Iterator<Item = &Interface> {
        self.all.iter().filter(move |one| one.ip().is_ipv6() == like.is_ipv6())
    }

    /// IPv4 comes first.
    pub(crate) fn address_of(&self, name: &str) -> Option<IpAddr> {
        self.all
            .iter()
            .filter(|one| one.name == name)
            .map(Interface::ip)
            .min_by_key(IpAddr::is_ipv6)
    }

    pub(crate) fn allows(&self, device: &str) -> bool {
        let adapter = device.split(':').next();
        self.listed.iter().any(|&name| name == device || Some(name) == adapter) == self.only_listed
    }

    fn allows_family(&self, like: IpAddr) -> bool {
        settings::users_choice(self.settings, &["TCP_AF_PRIO", "AF_PRIO"]).is_none_or(|setting| {
            setting.value.split(',').any(|name| name.eq_ignore_ascii_case(family_name(like)))
        })
    }

    fn bridge_setting(&self) -> Option<bool> {
        settings::switch(self.settings, &["TCP_BRIDGE_ENABLE", "BRIDGE_ENABLE"])
    }
}

impl Devices {
    pub(super) fn options(&self) -> &Options {
        &self.options
    }

    pub(super) fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }
}

/// `address` in the form that UCX needs: it looks a socket's address up among the interfaces' own,
/// and so knows neither 127.0.1.1 nor an IPv4 address that is written as IPv6.
pub(super) fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(match address.ip().to_canonical() {
        IpAddr::V4(ip) if ip.is_loopback() => Ipv4Addr::LOCALHOST.into(),
        ip => ip,
    });
    address
}

/// The address from which this host reaches `peer`. Nothing is sent.
pub(super) fn source_for(peer: SocketAddr) -> io::Result<IpAddr> {
    let any = if peer.is_ipv6() { IpAddr::from([0; 16]) } else { IpAddr::from([0; 4]) };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

fn family_name(like: IpAddr) -> &'static str {
    if like.is_ipv6() { "inet6" } else { "inet" }
}

fn is_bridge(interface: &Interface) -> bool {
    Path::new("/sys/class/net").join(&interface.name).join("bridge").is_dir()
}

/// UCX 1.20 finds no route through `lo`, but reaches this host through any other interface.
fn has_loopback_fault() -> bool {
    ucp::load().is_ok_and(|ucx| (ucx.version.major, ucx.version.minor) == (1, 20))
}

fn rdma_ports() -> Vec<String> {
    ucp::rdma::Host::this().ports()
}
