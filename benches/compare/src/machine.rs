//! The hardware, the UCX in use, and the settings that each peer is given.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};
use ucx_comm::cudarc::driver::result::device;
use ucx_comm::{Context, Scope, SetBy};

use crate::job::{Cores, Peer};

type Settings = BTreeMap<String, String>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Machine {
    pub cpu: String,
    pub cores: Vec<usize>,
    /// The first GPU, if UCX can use it.
    pub gpu: Option<String>,
    pub ucx: String,
    /// What the library sets for peers on the same host.
    pub shared_memory_settings: Settings,
    /// What it sets for all others.
    pub network_settings: Settings,
}

impl Machine {
    /// Asks another process, which keeps UCX and CUDA out of the coordinator.
    pub fn describe(cores: &[usize]) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let output = command.arg("--describe").envs(loopback()).output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", complaint.trim().trim_start_matches("error: "));
        let text = String::from_utf8_lossy(&output.stdout);
        let line = text.lines().find(|line| line.starts_with('{'));
        let mut machine: Self = serde_json::from_str(line.context("--describe printed nothing")?)?;

        let allowed = &machine.cores;
        for (i, core) in cores.iter().enumerate() {
            let usable = allowed.contains(core) && !cores[..i].contains(core);
            ensure!(usable, "--cores cannot use {core}; name each of {allowed:?} at most once");
        }
        if !cores.is_empty() {
            machine.cores = cores.to_vec();
        }
        ensure!(machine.cores.len() >= 2, "two processes poll at once, so give them two cores");
        Ok(machine)
    }

    pub fn inspect() -> Result<Self> {
        let context = Context::new()?;
        let ucx = context.ucx();
        let settings = |scope| {
            let ours = ucx.settings().iter().filter(|setting| setting.set_by == SetBy::Library);
            ours.filter(|setting| setting.scope == Scope::All || setting.scope == scope)
                .map(|setting| (format!("UCX_{}", setting.name), setting.value.clone()))
                .collect()
        };
        let has_gpu = ucx.supports_cuda() && ucx_comm::cuda_device_count().is_ok_and(|n| n > 0);
        let cpuinfo = std::fs::read_to_string("/proc/cpuinfo")?;
        let model = cpuinfo.lines().find_map(|l| l.strip_prefix("model name")?.split_once(": "));
        let allowed = sched_getaffinity(None)?;
        let (major, minor, patch) = ucx.version();
        Ok(Self {
            cpu: model.map_or(std::env::consts::ARCH, |(_, name)| name).to_owned(),
            cores: (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect(),
            gpu: has_gpu.then(|| device::get_name(device::get(0)?)).transpose()?,
            ucx: format!("{major}.{minor}.{patch}"),
            shared_memory_settings: settings(Scope::SharedMemory),
            network_settings: settings(Scope::Network),
        })
    }

    /// The variables that make UCX behave as `peer` says.
    pub fn environment(&self, peer: Peer, gpu: bool) -> Settings {
        let mut settings = match peer {
            Peer::Tuned => self.shared_memory_settings.clone(),
            Peer::TunedTcp | Peer::EagerTcp => self.network_settings.clone(),
            // ucxx has one context, which must both listen on TCP and use shared memory.
            Peer::UcxxTuned => {
                let both = self.network_settings.iter().chain(&self.shared_memory_settings);
                both.filter(|(name, _)| !["UCX_TLS", "UCX_TCP_AF_PRIO"].contains(&name.as_str()))
                    .map(|(name, value)| (name.clone(), value.clone()))
                    .collect()
            }
            _ => Settings::new(),
        };
        if matches!(peer, Peer::OursTcp | Peer::TunedTcp | Peer::EagerTcp | Peer::StockTcp) {
            settings.insert("UCX_TLS".into(), if gpu { "tcp,cuda_copy" } else { "tcp" }.into());
        }
        if peer == Peer::EagerTcp {
            settings.insert("UCX_RNDV_THRESH".into(), "inf".into());
        }
        if peer == Peer::Nixl && gpu {
            settings.insert("UCX_CUDA_IPC_ENABLE_GET_ZCOPY".into(), "on".into());
        }
        settings.extend(loopback());
        settings
    }

    pub fn cores_for(&self, placement: Cores, peer: Peer, member: usize) -> Vec<usize> {
        match placement {
            Cores::Pinned => self.own_cores(peer, member),
            Cores::All => self.cores.clone(),
            Cores::Two => self.cores[..2].to_vec(),
        }
    }

    /// The leader has the first core to itself, and the followers share out the rest.
    fn own_cores(&self, peer: Peer, member: usize) -> Vec<usize> {
        if peer == Peer::OursSpawned {
            return self.cores.iter().copied().skip(member).step_by(2).take(2).collect();
        }
        let index = member.checked_sub(1).map_or(0, |i| 1 + i % (self.cores.len() - 1));
        vec![self.cores[index]]
    }
}

/// Keeps UCX off the machine's other interfaces, unless the user has chosen some.
pub fn loopback() -> Option<(String, String)> {
    const NAME: &str = "UCX_NET_DEVICES";
    std::env::var_os(NAME).is_none().then(|| (NAME.into(), "lo".into()))
}
