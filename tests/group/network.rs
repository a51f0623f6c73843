//! Where the tests' ranks listen, and their contexts' settings.

use std::env;
use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};
use ucx_comm::{Context, ContextBuilder, Transport};

use crate::support::Link;

/// Holds the address of an RDMA device, to have [`Network::Remote`] use that and not TCP.
const RDMA_IP: &str = "TEST_GROUP_RDMA_IP";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Network {
    SharedMemory,
    /// As between hosts.
    Remote,
}

impl Network {
    pub const ALL: [Self; 2] = [Self::SharedMemory, Self::Remote];

    pub fn ip(self) -> IpAddr {
        self.rdma_ip().unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    pub fn builder(self) -> ContextBuilder {
        match (self, self.rdma_ip()) {
            (Self::SharedMemory, _) => Link::SharedMemory.builder(),
            (Self::Remote, None) => Link::Tcp.builder(),
            (Self::Remote, Some(_)) => Context::builder().shared_memory(false),
        }
    }

    pub fn context(self) -> Context {
        self.builder().build().unwrap()
    }

    /// What its links report for host data.
    pub fn transport(self) -> Transport {
        match (self, self.rdma_ip()) {
            (Self::SharedMemory, _) => Transport::SharedMemory,
            (Self::Remote, None) => Transport::Tcp,
            (Self::Remote, Some(_)) => Transport::Rdma,
        }
    }

    fn rdma_ip(self) -> Option<IpAddr> {
        let ip = env::var(RDMA_IP).ok().filter(|_| self == Self::Remote)?;
        Some(ip.parse().expect(RDMA_IP))
    }
}
