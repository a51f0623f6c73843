//! Addresses as Dask writes them, and a host's default one.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use tokio::net::ToSocketAddrs;

use crate::{Error, Result, error};

/// A host and port, read from `ucx://host:port`, `ucxx://host:port` or `host:port`.
///
/// ```
/// let address: ucx_comm::Address = "ucxx://node7:8786".parse()?;
/// assert_eq!(address.as_str(), "node7:8786");
/// assert_eq!(address.to_string(), "ucx://node7:8786");
/// # Ok::<(), ucx_comm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address(String);

impl Address {
    /// The `host:port`.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = |cause: &str| {
            error!(
                InvalidAddress,
                "{text:?} is not an address: {cause}; write it like ucx://host:8786"
            )
        };
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("ucx", text.trim()));
        if !["ucx", "ucxx"].iter().any(|known| scheme.eq_ignore_ascii_case(known)) {
            return Err(wrong("its scheme is neither ucx nor ucxx"));
        }
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        let (host, port) = rest.rsplit_once(':').ok_or_else(|| wrong("it has no port"))?;
        port.parse::<u16>().map_err(|_| wrong("its port is not a number up to 65535"))?;
        let is_name =
            !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || "-._".contains(c));
        if !is_name && rest.parse::<SocketAddr>().is_err() {
            return Err(wrong(
                "its host is not a name, an IPv4 address, or an IPv6 address in brackets",
            ));
        }
        Ok(Self(rest.into()))
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self(address.to_string())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ucx://{}", self.0)
    }
}

/// What [`connect`](crate::Context::connect) and [`listen`](crate::Context::listen) take: an
/// [`Address`], or anything that tokio does, such as `"host:port"` or a `SocketAddr`. It is sealed.
pub trait ToAddress: sealed::ToAddress {}

impl<T: sealed::ToAddress> ToAddress for T {}

mod sealed {
    pub trait ToAddress {
        type ForTokio: super::ToSocketAddrs;

        fn for_tokio(self) -> Self::ForTokio;
    }
}

impl<T: ToSocketAddrs> sealed::ToAddress for T {
    type ForTokio = T;

    fn for_tokio(self) -> T {
        self
    }
}

impl sealed::ToAddress for Address {
    type ForTokio = String;

    fn for_tokio(self) -> String {
        self.0
    }
}

impl<'a> sealed::ToAddress for &'a Address {
    type ForTokio = &'a str;

    fn for_tokio(self) -> &'a str {
        &self.0
    }
}

/// This host's address by ucx-py's rule: the IPv4 address of the interface in `UCXPY_IFNAME`, or else
/// of the first that has one among `ib*`, `eth*`, `en*` and `docker*`, each sorted by name.
///
/// # Errors
///
/// [`InvalidAddress`](crate::ErrorKind::InvalidAddress) if there is no such interface.
pub fn default_ip() -> Result<IpAddr> {
    let interfaces = if_addrs::get_if_addrs()
        .map_err(|cause| error!(Other from cause, "cannot list the network interfaces: {cause}"))?;
    let mut interfaces = interfaces.iter().filter(|interface| interface.ip().is_ipv4());
    let found = match std::env::var("UCXPY_IFNAME") {
        Ok(name) => interfaces.find(|interface| interface.name == name).ok_or_else(|| {
            error!(InvalidAddress, "UCXPY_IFNAME is {name:?}, but no such interface has an IPv4 address; see `ip address`")
        }),
        Err(_) => {
            let rank = |name: &str| ["ib", "eth", "en", "docker"].iter().position(|kind| name.starts_with(kind));
            let ranked = interfaces.filter(|interface| rank(&interface.name).is_some());
            ranked.min_by_key(|interface| (rank(&interface.name), &interface.name)).ok_or_else(|| {
                error!(InvalidAddress, "no ib*, eth*, en* or docker* interface has an IPv4 address; name one in UCXPY_IFNAME")
            })
        }
    };
    found.map(if_addrs::Interface::ip)
}
