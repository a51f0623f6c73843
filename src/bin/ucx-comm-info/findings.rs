//! What was found, and how it prints.

use std::net::IpAddr;

use anyhow::Result;
use serde::Serialize;
use ucx_comm::gpus;
use ucx_comm::tools::{Build, Table, Text, format_bytes};

use crate::diagnosis::{self, Problem};
use crate::probe::{self, Route, Ucx};

#[derive(Debug, Serialize)]
pub struct Findings {
    build: Build,
    ucx: Option<Ucx>,
    gpus: Vec<Gpu>,
    default_address: Option<IpAddr>,
    self_test: SelfTests,
    problems: Vec<Problem>,
}

#[derive(Debug, Serialize)]
struct Gpu {
    index: usize,
    name: String,
    model: String,
    uuid: String,
    memory: Option<u64>,
    cpus: Vec<usize>,
}

#[derive(Debug, Serialize)]
struct SelfTests {
    host: SelfTest,
    device: SelfTest,
}

#[derive(Debug, Serialize)]
#[serde(tag = "result", rename_all = "lowercase")]
pub enum SelfTest {
    Verified(Route),
    Failed { error: String },
    Skipped { reason: &'static str },
}

impl Findings {
    pub async fn gather() -> Self {
        let mut problems = Vec::new();
        let ucx =
            probe::survey().await.map_err(|error| problems.push(diagnosis::no_ucx(&error))).ok();
        let gpus = gpus::visible().map_err(|error| problems.push(diagnosis::no_nvml(&error)));
        let gpus: Vec<_> = gpus.iter().flatten().map(Gpu::from).collect();
        let default_address = ucx_comm::default_ip();
        problems.extend(default_address.as_ref().err().map(diagnosis::no_address));

        let skipped = |reason| SelfTest::Skipped { reason };
        let host = match ucx {
            None => skipped("UCX did not start"),
            Some(_) => probe::self_test(false).await.into(),
        };
        let device = match &ucx {
            None => skipped("UCX did not start"),
            Some(_) if gpus.is_empty() => skipped("no GPU is visible"),
            Some(_) if !cfg!(feature = "cuda") => skipped("this build lacks the `cuda` feature"),
            Some(ucx) if !ucx.installation.supports_cuda => {
                problems.push(diagnosis::no_cuda());
                skipped("this UCX cannot move device memory")
            }
            Some(_) => probe::self_test(true).await.into(),
        };
        problems.extend(diagnosis::of_host(&host, ucx.as_ref()));
        problems.extend(diagnosis::of_device(&device));
        problems.extend(ucx.as_ref().and_then(diagnosis::of_infiniband));
        problems.extend(ucx.as_ref().and_then(diagnosis::of_segment_sizes));

        Self {
            build: Build::CURRENT,
            ucx,
            gpus,
            default_address: default_address.ok(),
            self_test: SelfTests { host, device },
            problems,
        }
    }

    /// Slow counts as working.
    pub fn works(&self) -> bool {
        matches!(self.self_test.host, SelfTest::Verified(_))
            && !matches!(self.self_test.device, SelfTest::Failed { .. })
    }

    pub fn text(&self) -> Text {
        let mut text = Text::new(&format!("ucx-comm {}", self.build));
        if let Some(Ucx { installation, inventory }) = &self.ucx {
            let ucx = Table::new()
                .row("UCX version", &installation.version)
                .row("Loaded from", format_args!("{} ({})", installation.path, installation.origin))
                .row("Transports", inventory.transports.join(", "))
                .row("Memory types", inventory.memory_types.join(", "));
            text = text.block(&ucx).headed_block(
                "Setting",
                "Value, where it is not UCX's default",
                &installation.settings_table(),
            );
        }

        let mut machine: Table = self.gpus.iter().map(Gpu::row).collect();
        if self.gpus.is_empty() {
            machine.push("GPUs", "none visible");
        }
        machine.push(
            "Default address",
            self.default_address.map_or("none".into(), |ip| ip.to_string()),
        );
        let tests = Table::new()
            .row("Host data", self.self_test.host.describe())
            .row("Device data", self.self_test.device.describe());
        text = text.block(&machine).headed_block("Self-test", "Path between two processes", &tests);

        if self.problems.is_empty() {
            return text.block(&Table::new().row("Problems", "none found"));
        }
        self.problems.iter().fold(text, |text, Problem { problem, remedy }| {
            text.block(&Table::new().row("Problem", problem).row("Remedy", remedy))
        })
    }
}

impl SelfTest {
    fn describe(&self) -> String {
        match self {
            Self::Verified(route) => format!("{route}, verified"),
            Self::Failed { .. } => "failed".into(),
            Self::Skipped { reason } => format!("skipped: {reason}"),
        }
    }
}

impl From<Result<Route>> for SelfTest {
    fn from(result: Result<Route>) -> Self {
        result.map_or_else(
            |error| Self::Failed { error: ucx_comm::tools::describe(&error) },
            Self::Verified,
        )
    }
}

impl Gpu {
    fn row(&self) -> (String, String) {
        let mut facts = vec![self.name.clone(), self.uuid.clone()];
        facts.extend(self.memory.map(|bytes| format_bytes(bytes as f64)));
        facts.extend(self.cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("CPUs {first}-{last}"),
            _ => format!("CPU {}", run[0]),
        }));
        (format!("GPU {}", self.index), facts.join(", "))
    }
}

impl From<&gpus::Gpu> for Gpu {
    fn from(gpu: &gpus::Gpu) -> Self {
        Self {
            index: gpu.index(),
            name: gpu.name().into(),
            model: gpu.model().into(),
            uuid: gpu.uuid().into(),
            memory: gpu.memory(),
            cpus: gpu.cpus().into(),
        }
    }
}
