use std::{env, io, net::IpAddr, os::unix::process::CommandExt, path::Path, process::Command};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::{Gpu, VISIBLE_DEVICES, network::Adapter};

const NET_DEVICES: &str = "UCX_NET_DEVICES";

/// Plans one worker for each of `gpus`, in order.
///
/// `address` is this host's address on the network that the workers connect over. Its interface
/// stays available to each of them, beside the adapter nearest to its GPU. With a loopback or
/// unspecified address, no network device is chosen.
///
/// # Errors
///
/// Fails if this thread's CPU affinity or the host's interfaces cannot be read.
pub fn plan(gpus: &[Gpu], address: IpAddr) -> io::Result<Vec<WorkerPlan>> {
    let allowed = sched_getaffinity(None)?;
    let interface = if_addrs::get_if_addrs()?
        .into_iter()
        .find(|interface| interface.ip() == address && !interface.is_loopback())
        .map(|interface| interface.name);

    let plans = gpus.iter().enumerate().map(|(position, gpu)| {
        let rotated = gpus[position..].iter().chain(&gpus[..position]);
        WorkerPlan {
            gpu: gpu.clone(),
            visible_devices: rotated.map(Gpu::uuid).collect::<Vec<_>>().join(","),
            cpus: gpu.cpus.iter().copied().filter(|&cpu| allowed.is_set(cpu)).collect(),
            net_devices: interface.as_ref().and_then(|name| net_devices(gpu, name)),
        }
    });
    Ok(plans.collect())
}

fn net_devices(gpu: &Gpu, interface: &String) -> Option<String> {
    let adapter = Adapter::nearest(Path::new("/"), gpu.pci_address.as_ref()?, gpu.index)?;
    let mut names = adapter.into_names();
    if !names.contains(interface) {
        names.push(interface.clone());
    }
    Some(names.join(","))
}

/// Where one worker process should run. Made by [`plan`].
#[derive(Clone, Debug)]
pub struct WorkerPlan {
    gpu: Gpu,
    visible_devices: String,
    cpus: Vec<usize>,
    net_devices: Option<String>,
}

impl WorkerPlan {
    /// Makes `command` start its process according to this plan. This process is not changed.
    ///
    /// A `UCX_NET_DEVICES` that is already set, on `command` or in our environment, is kept. For
    /// tokio's `Command`, pass `command.as_std_mut()`.
    pub fn apply(&self, command: &mut Command) {
        command.env(VISIBLE_DEVICES, &self.visible_devices);

        let chosen = command.get_envs().any(|(name, _)| name == NET_DEVICES)
            || env::var_os(NET_DEVICES).is_some();
        if !chosen && let Some(devices) = &self.net_devices {
            command.env(NET_DEVICES, devices);
        }

        if self.cpus.is_empty() {
            return;
        }
        let mut cpus = CpuSet::new();
        self.cpus.iter().for_each(|&cpu| cpus.set(cpu));
        #[allow(unsafe_code)]
        // SAFETY: between fork and exec, the closure makes one system call. It neither allocates
        // nor takes a lock.
        unsafe {
            command.pre_exec(move || Ok(sched_setaffinity(None, &cpus)?));
        }
    }

    /// The worker's GPU, which it sees as CUDA ordinal 0.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// The worker's `CUDA_VISIBLE_DEVICES`: every planned GPU by UUID, its own first.
    ///
    /// The others stay visible because CUDA IPC cannot reach a hidden GPU.
    pub fn visible_devices(&self) -> &str {
        &self.visible_devices
    }

    /// The CPUs near its GPU that we are allowed to use. If there are none, it is not pinned.
    pub fn cpus(&self) -> &[usize] {
        &self.cpus
    }

    /// The worker's `UCX_NET_DEVICES`, such as `mlx5_2:1,ib2,eth0`, if an adapter was chosen.
    pub fn net_devices(&self) -> Option<&str> {
        self.net_devices.as_deref()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn each_worker_sees_its_own_gpu_first() {
        let gpus = [Gpu::example(0, "GPU-a"), Gpu::example(1, "GPU-b"), Gpu::example(2, "GPU-c")];
        let plans = plan(&gpus, Ipv4Addr::LOCALHOST.into()).unwrap();
        let lists: Vec<_> = plans.iter().map(WorkerPlan::visible_devices).collect();
        assert_eq!(lists, ["GPU-a,GPU-b,GPU-c", "GPU-b,GPU-c,GPU-a", "GPU-c,GPU-a,GPU-b"]);
        assert!(plans.iter().all(|plan| plan.net_devices().is_none()));
    }

    #[test]
    fn the_child_is_placed_and_the_parent_is_not() {
        let before = (sched_getaffinity(None).unwrap(), env::var_os(VISIBLE_DEVICES));
        let allowed = (0..CpuSet::MAX_CPU).find(|&cpu| before.0.is_set(cpu)).unwrap();
        let forbidden = (0..CpuSet::MAX_CPU).find(|&cpu| !before.0.is_set(cpu)).unwrap();
        let gpu = Gpu { cpus: vec![allowed, forbidden], ..Gpu::example(0, "GPU-a") };
        let plan = plan(&[gpu], Ipv4Addr::LOCALHOST.into()).unwrap().remove(0);
        assert_eq!(plan.cpus(), [allowed]);

        let mut command = Command::new("sh");
        command
            .args(["-c", "echo $CUDA_VISIBLE_DEVICES; grep Cpus_allowed_list /proc/self/status"]);
        plan.apply(&mut command);
        let output = String::from_utf8(command.output().unwrap().stdout).unwrap();
        assert_eq!(output, format!("GPU-a\nCpus_allowed_list:\t{allowed}\n"));
        assert_eq!((sched_getaffinity(None).unwrap(), env::var_os(VISIBLE_DEVICES)), before);
    }

    #[test]
    fn the_users_network_devices_win() {
        let plan = plan(&[Gpu::example(0, "GPU-a")], Ipv4Addr::LOCALHOST.into()).unwrap().remove(0);
        let plan = WorkerPlan { net_devices: Some("mlx5_0:1".into()), ..plan };
        let net_devices = |mut command: Command| {
            plan.apply(command.args(["-c", "printf %s $UCX_NET_DEVICES"]));
            String::from_utf8(command.output().unwrap().stdout).unwrap()
        };
        let mut command = Command::new("sh");
        command.env(NET_DEVICES, "eth7");
        assert_eq!(net_devices(command), "eth7");
        let inherited = env::var(NET_DEVICES);
        assert_eq!(net_devices(Command::new("sh")), inherited.as_deref().unwrap_or("mlx5_0:1"));
    }
}
