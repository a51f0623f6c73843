//! Network adapters and their distance from a GPU, read from sysfs.

use std::path::{Path, PathBuf};

use crate::ucp::rdma;
use crate::ucp::sysfs::{names, read};

/// A PCI function with at least one port that is up.
#[derive(Debug)]
pub(super) struct Adapter {
    /// Its place in the device tree.
    path: PathBuf,
    /// UCX's names for its RDMA ports, such as `mlx5_0:1`.
    rdma_ports: Vec<String>,
    interfaces: Vec<String>,
}

impl Adapter {
    /// Picks the adapter for the GPU at `pci_address`: RDMA first, then the fewest PCI hops.
    ///
    /// Successive values of `turn` rotate among adapters that are equally good.
    pub(super) fn nearest(root: &Path, pci_address: &str, turn: usize) -> Option<Self> {
        let devices = root.join("sys/bus/pci/devices");
        let gpu = devices.join(pci_address).canonicalize().ok()?;
        let gpu_node = read(&gpu.join("numa_node"));
        let merit = |adapter: &Self| {
            let shared_bridges = gpu.iter().zip(&adapter.path).take_while(|(a, b)| a == b).count();
            let same_node = read(&adapter.path.join("numa_node")) == gpu_node;
            (!adapter.rdma_ports.is_empty(), shared_bridges, same_node)
        };

        let mut adapters: Vec<_> =
            names(&devices).filter_map(|name| Self::read(root, &devices.join(name))).collect();
        let best = adapters.iter().map(merit).max()?;
        adapters.retain(|adapter| merit(adapter) == best);
        Some(adapters.swap_remove(turn % adapters.len()))
    }

    fn read(root: &Path, device: &Path) -> Option<Self> {
        let path = device.canonicalize().ok()?;
        let mut rdma_ports = Vec::new();
        for name in names(&path.join("infiniband")).filter(|name| rdma::Host(root).can_open(name)) {
            let ports = path.join("infiniband").join(&name).join("ports");
            for port in names(&ports) {
                if read(&ports.join(&port).join("state")).ends_with(": ACTIVE") {
                    rdma_ports.push(format!("{name}:{port}"));
                }
            }
        }
        let mut interfaces = Vec::from_iter(names(&path.join("net")));
        interfaces.retain(|name| read(&path.join("net").join(name).join("operstate")) == "up");
        let up = !rdma_ports.is_empty() || !interfaces.is_empty();
        up.then_some(Self { path, rdma_ports, interfaces })
    }

    /// Its names in `UCX_NET_DEVICES`.
    pub(super) fn into_names(self) -> Vec<String> {
        [self.rdma_ports, self.interfaces].concat()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn rdma_wins_then_the_shared_switch_then_the_numa_node() {
        let root = tempfile::tempdir().unwrap();
        let add = |path: &str, node: &str, files: &[(&str, &str)]| {
            let device = root.path().join("sys/devices").join(path);
            for (name, text) in files.iter().chain(&[("numa_node", node)]) {
                fs::create_dir_all(device.join(name).parent().unwrap()).unwrap();
                fs::write(device.join(name), format!("{text}\n")).unwrap();
            }
            let links = root.path().join("sys/bus/pci/devices");
            fs::create_dir_all(&links).unwrap();
            symlink(&device, links.join(device.file_name().unwrap())).unwrap();
        };
        let nearest =
            |turn| Adapter::nearest(root.path(), "gpu", turn).map(|a| a.into_names().join(","));

        assert_eq!(nearest(0), None);
        add("root0/switch/gpu", "0", &[]);
        add("root0/switch/a", "0", &[("net/eth9/operstate", "down")]);
        assert_eq!(nearest(0), None);
        add("root2/b", "1", &[("net/eth0/operstate", "up")]);
        assert_eq!(nearest(0).unwrap(), "eth0");
        add("root1/c", "0", &[("net/eth1/operstate", "up")]);
        assert_eq!(nearest(0).unwrap(), "eth1");
        add("root0/switch/d", "0", &[("net/eth2/operstate", "up")]);
        add("root0/switch/e", "0", &[("net/eth3/operstate", "up")]);
        assert_eq!([0, 1, 2].map(|turn| nearest(turn).unwrap()), ["eth2", "eth3", "eth2"]);
        add("root0/switch/f", "0", &[("infiniband/mlx5_1/ports/1/state", "1: DOWN")]);
        let active = ("infiniband/mlx5_0/ports/1/state", "4: ACTIVE");
        add("root2/g", "1", &[active, ("net/ib0/operstate", "up")]);
        // As in a container that has not been given the adapter.
        assert_eq!(nearest(0).unwrap(), "eth2");
        for (file, text) in
            [("sys/class/infiniband_verbs/uverbs0/ibdev", "mlx5_0"), ("dev/infiniband/uverbs0", "")]
        {
            fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), text).unwrap();
        }
        assert_eq!(nearest(0).unwrap(), "mlx5_0:1,ib0");
    }
}
