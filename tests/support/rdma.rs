//! The RDMA device on which `scripts/test-rdma` runs the tests.

use std::net::IpAddr;
use std::path::Path;
use std::{env, fs};

/// The largest packet.
const MTU: u64 = 4096;

#[derive(Clone, Debug)]
pub struct Rdma {
    /// As UCX names it, such as `rxe0:1`.
    pub port: String,
    /// The network interface that goes with it, and its address.
    pub interface: String,
    pub address: IpAddr,
}

impl Rdma {
    /// `None` unless the tests are to run on one.
    pub fn chosen() -> Option<Self> {
        let text = env::var("TEST_RDMA").ok()?;
        let [port, interface, address] = Vec::from_iter(text.split(' ')).try_into().unwrap();
        Some(Self {
            port: port.into(),
            interface: interface.into(),
            address: address.parse().unwrap(),
        })
    }

    pub fn get() -> Self {
        Self::chosen().expect("scripts/test-rdma runs this test")
    }

    /// The packets that the device has sent, by whichever of these counters it has.
    fn packets(&self) -> u64 {
        let (adapter, port) = self.port.split_once(':').unwrap();
        let folder = Path::new("/sys/class/infiniband").join(adapter).join("ports").join(port);
        let counters = [
            "hw_counters/sent_pkts",
            "counters/unicast_xmit_packets",
            "counters/port_xmit_packets",
        ];
        let read = |name| fs::read_to_string(folder.join(name)).ok()?.trim().parse().ok();
        counters.into_iter().find_map(read).expect("the device counts no packets")
    }
}

/// Counts what crosses the chosen device, if there is one.
#[derive(Debug)]
pub struct Packets(Option<(Rdma, u64)>);

impl Packets {
    pub fn from_now() -> Self {
        Self(Rdma::chosen().map(|rdma| (rdma.clone(), rdma.packets())))
    }

    /// Asserts that the device has sent enough to carry `bytes`.
    #[track_caller]
    pub fn assert_carried(&self, bytes: u64) {
        let (rdma, before) = self.0.as_ref().expect("there is an RDMA device");
        let sent = rdma.packets() - before;
        assert!(sent > bytes / MTU, "{sent} packets cannot have carried {bytes} bytes");
    }
}
