//! Where the tests' ranks listen, and their contexts' settings.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};
use ucx_comm::{Context, ContextBuilder, Transport};

use crate::support::{Link, Rdma};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Network {
    SharedMemory,
    /// As between hosts: TCP, or under `scripts/test-rdma`, RDMA.
    Remote,
}

impl Network {
    pub const ALL: [Self; 2] = [Self::SharedMemory, Self::Remote];

    pub fn ip(self) -> IpAddr {
        if self.link() == Link::Rdma { Rdma::get().address } else { Ipv4Addr::LOCALHOST.into() }
    }

    pub fn builder(self) -> ContextBuilder {
        self.link().builder()
    }

    pub fn context(self) -> Context {
        self.link().context()
    }

    /// What its links report for host data.
    pub fn transport(self) -> Transport {
        self.link().transport()
    }

    fn link(self) -> Link {
        match self {
            Self::SharedMemory => Link::SharedMemory,
            Self::Remote if Rdma::chosen().is_some() => Link::Rdma,
            Self::Remote => Link::Tcp,
        }
    }
}
