//! What this host offers to RDMA: its ports, the memory that may be pinned, and GPUDirect.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use rustix::process::{Resource, getrlimit};

use super::sysfs::{names, read};

/// The remedy for a UCX that was built without verbs, as the wheel is.
pub(crate) const GETTING_VERBS: &str = "on every host, run `micromamba create -p ~/ucx -c conda-forge \
                                 ucx`, which has verbs, and `export LIBUCX_DIR=~/ucx`";

/// A port has up to five transports, and UCX crashes with more than 128 in all.
const MOST_PORTS: usize = 20;
/// What UCX pins for a worker's buffers on each port, with some to spare.
const PINNED_PER_PORT: u64 = 64 << 20;
const CAP_IPC_LOCK: u32 = 14;

/// Whether UCX's `transport`, such as `rc_verbs`, needs an RDMA device.
pub(crate) fn is_transport(transport: &str) -> bool {
    ["rc_", "dc_", "ud_", "gga_", "srd"].iter().any(|start| transport.starts_with(start))
}

/// How many RDMA ports there are among UCX's `resources`, such as `rc_verbs/mlx5_0:1`.
pub(crate) fn count_ports(resources: &[String]) -> usize {
    let resources = resources.iter().filter_map(|resource| resource.split_once('/'));
    let on_rdma = resources.filter(|(transport, _)| is_transport(transport));
    BTreeSet::from_iter(on_rdma.map(|(_, port)| port)).len()
}

/// The host, as the files under a root show it.
pub(crate) struct Host<'a>(pub(crate) &'a Path);

impl Host<'_> {
    pub(crate) fn this() -> Self {
        Self(Path::new("/"))
    }

    /// Those that are active and usable, as UCX names them, such as `mlx5_0:1`.
    pub(crate) fn ports(&self) -> Vec<String> {
        let mut found = Vec::new();
        for adapter in self.adapters().filter(|adapter| self.can_open(adapter)) {
            let ports = self.adapter(&adapter).join("ports");
            let is_active =
                |port: &String| read(&ports.join(port).join("state")).contains("ACTIVE");
            found.extend(names(&ports).filter(is_active).map(|port| format!("{adapter}:{port}")));
        }
        found.sort();
        found.truncate(MOST_PORTS);
        found
    }

    pub(crate) fn adapters(&self) -> impl Iterator<Item = String> {
        names(&self.0.join("sys/class/infiniband"))
    }

    /// A container's `/sys` shows all of its host's adapters, whichever it has been given.
    pub(crate) fn can_open(&self, adapter: &str) -> bool {
        let nodes = self.0.join("sys/class/infiniband_verbs");
        names(&nodes).any(|node| {
            let device = self.0.join("dev/infiniband").join(&node);
            read(&nodes.join(&node).join("ibdev")) == adapter
                && access(device, Access::READ_OK | Access::WRITE_OK).is_ok()
        })
    }

    /// The network interfaces whose addresses lead to `port`.
    pub(crate) fn interfaces(&self, port: &str) -> Vec<String> {
        let (adapter, number) = port.split_once(':').unwrap_or_default();
        let adapter = self.adapter(adapter);
        let roce = read(&adapter.join("ports").join(number).join("gid_attrs/ndevs/0"));
        roce.lines().map(String::from).chain(names(&adapter.join("device/net"))).collect()
    }

    /// Whether adapters can reach GPU memory: through a peer-memory module, or by dma-buf, which takes
    /// NVIDIA's open driver and Linux 5.12.
    pub(crate) fn has_gpu_direct(&self) -> bool {
        let modules = ["nvidia_peermem", "nv_peer_mem", "efa_nv_peermem"];
        let release = read(&self.0.join("proc/sys/kernel/osrelease"));
        let linux = release.split(['.', '-']).take(2).map(|part| part.parse().unwrap_or(0));
        modules.iter().any(|module| self.0.join("sys/module").join(module).exists())
            || self.0.join("sys/kernel/mm/memory_peers/nv_mem").exists()
            || (read(&self.0.join("proc/driver/nvidia/version")).contains("Open Kernel Module")
                && linux.ge([5, 12]))
    }

    fn adapter(&self, name: &str) -> PathBuf {
        self.0.join("sys/class/infiniband").join(name)
    }
}

/// The limit on the memory that this process may pin, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct LockedMemory(u64);

impl LockedMemory {
    pub(crate) const REMEDY: &str = "raise it with `ulimit -l unlimited`, `LimitMEMLOCK=infinity` for \
                                     a service, or the IPC_LOCK capability for a container";

    /// `None` if there is none, or this thread is exempt.
    pub(crate) fn limit() -> Option<Self> {
        let limit = getrlimit(Resource::Memlock).current?;
        let capabilities = status("CapEff:", 16).unwrap_or(0);
        // In any other user namespace, the capability does not count.
        let is_initial = read(Path::new("/proc/self/uid_map")).ends_with(" 4294967295");
        (capabilities & (1 << CAP_IPC_LOCK) == 0 || !is_initial).then_some(Self(limit))
    }

    /// Says so, if there is no room for the buffers of one more worker with so many `ports`.
    pub(crate) fn shortage_for(ports: usize) -> Option<String> {
        let need = ports as u64 * PINNED_PER_PORT;
        let limit = Self::limit().filter(|limit| !limit.has_room(need))?;
        Some(format!("{limit}, and UCX needs to pin {} KiB more for RDMA", need / 1024))
    }

    pub(crate) fn bytes(self) -> u64 {
        self.0
    }

    pub(crate) fn has_room(self, len: u64) -> bool {
        status("VmPin:", 10).unwrap_or(0) * 1024 + len <= self.0
    }
}

impl fmt::Display for LockedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`ulimit -l` is {} KiB", self.0 / 1024)
    }
}

/// A number from this thread's status.
fn status(field: &str, radix: u32) -> Option<u64> {
    let status = read(Path::new("/proc/thread-self/status"));
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    u64::from_str_radix(value.split_whitespace().next()?, radix).ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn host_with<T>(files: &[(&str, &str)], ask: impl FnOnce(Host<'_>) -> T) -> T {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let file = root.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{text}\n")).unwrap();
        }
        ask(Host(root.path()))
    }

    #[test]
    fn a_port_counts_if_it_is_active_and_its_device_is_there() {
        let files = [
            ("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE"),
            ("sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN"),
            ("sys/class/infiniband/mlx5_1/ports/2/state", "4: ACTIVE"),
            ("sys/class/infiniband_verbs/uverbs0/ibdev", "mlx5_0"),
            ("sys/class/infiniband_verbs/uverbs1/ibdev", "mlx5_1"),
            ("dev/infiniband/uverbs1", ""),
        ];
        assert_eq!(host_with(&files, |host| host.ports()), ["mlx5_1:2"]);
    }

    #[test]
    fn gpu_direct_takes_a_module_or_the_open_driver_on_a_recent_kernel() {
        let driver = |kind| ("proc/driver/nvidia/version", kind);
        let (open, closed) = (
            driver("NVRM version: NVIDIA UNIX Open Kernel Module for x86_64"),
            driver("NVRM version: NVIDIA UNIX x86_64 Kernel Module"),
        );
        let linux = |release| ("proc/sys/kernel/osrelease", release);
        for (files, expected) in [
            (&[closed, linux("6.8.0-45")][..], false),
            (&[closed, ("sys/module/nvidia_peermem/version", "570")], true),
            (&[open, linux("5.4.0-150")], false),
            (&[open, linux("5.12-rc1")], true),
            (&[open, linux("6.1.0")], true),
        ] {
            assert_eq!(host_with(files, |host| host.has_gpu_direct()), expected, "{files:?}");
        }
    }
}
