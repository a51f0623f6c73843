//! From findings to problems, each with its remedy.

use std::env;
use std::fmt::Display;

use serde::Serialize;
use ucx_comm::Transport;

use crate::findings::SelfTest;
use crate::probe::Ucx;

#[derive(Debug, Serialize)]
pub struct Problem {
    pub problem: String,
    pub remedy: String,
}

impl Problem {
    fn new(problem: impl Into<String>, remedy: &str) -> Self {
        Self { problem: problem.into(), remedy: remedy.into() }
    }

    /// The library's errors give the cause, a semicolon, and the remedy.
    pub fn from_error(text: &str) -> Self {
        let (problem, remedy) =
            text.split_once("; ").unwrap_or((text, "run again with UCX_LOG_LEVEL=info"));
        Self::new(problem, remedy)
    }

    /// Puts first among the remedies those of `variables` that a `ucx.conf` sets.
    fn suspecting_files(mut self, variables: &[&str], ucx: &Ucx) -> Self {
        for name in variables {
            if let Some(file) = ucx.installation.file_that_sets(name) {
                self.remedy = format!("remove {name} from {file}; failing that, {}", self.remedy);
            }
        }
        self
    }

    /// Puts first among the remedies those of `variables` that the user has set.
    fn suspecting(mut self, variables: &[&str]) -> Self {
        let set: Vec<_> = variables
            .iter()
            .filter_map(|name| Some(format!("{name}={}", env::var_os(name)?.display())))
            .collect();
        if !set.is_empty() {
            self.remedy = format!("unset {}; failing that, {}", set.join(" and "), self.remedy);
        }
        self
    }
}

pub fn no_ucx(error: &anyhow::Error) -> Problem {
    Problem::from_error(&ucx_comm::tools::describe(error))
}

pub fn no_nvml(error: &impl Display) -> Problem {
    Problem::new(format!("the GPUs cannot be listed: {error}"), "make `nvidia-smi` work")
        .suspecting(&["CUDA_VISIBLE_DEVICES"])
}

pub fn no_address(error: &impl Display) -> Problem {
    let remedy =
        "name an interface that has an address in UCXPY_IFNAME, or give explicit addresses";
    Problem::new(format!("this host has no default address: {error}"), remedy)
}

pub fn no_cuda() -> Problem {
    let remedy = "install a UCX built with CUDA, such as `pip install libucx-cu12==1.21.0`";
    Problem::new("there is a GPU, but UCX cannot move device memory", remedy)
        .suspecting(&["UCX_TLS"])
}

pub fn of_host(test: &SelfTest, ucx: Option<&Ucx>) -> Option<Problem> {
    const RULE_OUT_SHARED_MEMORY: [&str; 5] = [
        "UCX_TLS",
        "UCX_SHM_DEVICES",
        "UCX_MM_ERROR_HANDLING",
        "UCX_SYSV_ERROR_HANDLING",
        "UCX_POSIX_ERROR_HANDLING",
    ];
    Some(match test {
        SelfTest::Failed { error } => {
            Problem::from_error(&format!("host data did not get through: {error}"))
        }
        SelfTest::Verified(route) if !route.is(Transport::SharedMemory) => Problem::new(
            format!("host data goes by {} within this host, not shared memory", route.transport),
            "make room in /dev/shm and allow System V shared memory (Docker: --shm-size)",
        )
        .suspecting_files(&RULE_OUT_SHARED_MEMORY, ucx?)
        .suspecting(&RULE_OUT_SHARED_MEMORY),
        _ => return None,
    })
}

pub fn of_device(test: &SelfTest) -> Option<Problem> {
    let problem = match test {
        SelfTest::Failed { error } => Problem::new(
            format!("device data did not get through: {error}"),
            "check with `nvidia-smi` that the GPU has free memory and admits two processes",
        ),
        SelfTest::Verified(route) if !route.is(Transport::CudaIpc) => Problem::new(
            format!("device data goes by {} within this host, not CUDA IPC", route.transport),
            "use a UCX with the cuda_ipc transport, on a GPU and driver that support CUDA IPC",
        ),
        _ => return None,
    };
    Some(problem.suspecting(&["UCX_TLS"]))
}

pub fn of_infiniband(ucx: &Ucx) -> Option<Problem> {
    let (problem, remedy) = ucx_comm::tools::rdma_obstacle(&ucx.inventory.transports)?;
    Some(Problem::new(problem, remedy).suspecting(&["UCX_TLS", "UCX_NET_DEVICES"]))
}

pub fn of_segment_sizes(ucx: &Ucx) -> Option<Problem> {
    let name = ["UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"].into_iter().find(|name| {
        ucx.installation.value_of(name).is_some_and(|size| !size.eq_ignore_ascii_case("64k"))
    })?;
    Some(Problem::new(
        format!("{name} is set: small segments slow TCP, and large ones can crash a Python peer"),
        &format!("unset {name}, or give it the same value on every peer"),
    ))
}
