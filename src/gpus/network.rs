//! Network adapters and their distance from a GPU, read from sysfs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::ucp::rdma;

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
        let gpu_node = attribute(&gpu, "numa_node");
        let merit = |adapter: &Self| {
            let shared_bridges = gpu.iter().zip(&adapter.path).take_while(|(a, b)| a == b).count();
            let same_node = attribute(&adapter.path, "numa_node") == gpu_node;
            (!adapter.rdma_ports.is_empty(), shared_bridges, same_node)
        };

        let mut adapters: Vec<_> = entries(&devices)
            .iter()
            .filter_map(|name| Self::read(root, &devices.join(name)))
            .collect();
        let best = adapters.iter().map(merit).max()?;
        adapters.retain(|adapter| merit(adapter) == best);
        Some(adapters.swap_remove(turn % adapters.len()))
    }

    fn read(root: &Path, device: &Path) -> Option<Self> {
        let path = device.canonicalize().ok()?;
        let mut rdma_ports = Vec::new();
        let names = entries(&path.join("infiniband"));
        for name in names.into_iter().filter(|name| rdma::Host(root).can_open(name)) {
            let ports = path.join("infiniband").join(&name).join("ports");
            for port in entries(&ports) {
                if attribute(&ports.join(&port), "state").ends_with(": ACTIVE") {
                    rdma_ports.push(format!("{name}:{port}"));
                }
            }
        }
        let mut interfaces = entries(&path.join("net"));
        interfaces.retain(|name| attribute(&path.join("net").join(name), "operstate") == "up");
        let up = !rdma_ports.is_empty() || !interfaces.is_empty();
        up.then_some(Self { path, rdma_ports, interfaces })
    }

    /// Its names in `UCX_NET_DEVICES`.
    pub(super) fn into_names(self) -> Vec<String> {
        [self.rdma_ports, self.interfaces].concat()
    }
}

/// The sorted names in a folder. Most devices lack most folders, so a missing one is empty.
fn entries(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
    names.sort();
    names
}

fn attribute(folder: &Path, name: &str) -> String {
    fs::read_to_string(folder.join(name)).unwrap_or_default().trim().to_owned()
}

#[cfg(test)]
mod tests {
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
