//! One host's workers: where they run, starting them, and noticing when one dies.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Range;

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use ucx_comm::gpus::{self, Gpu};
use ucx_comm::tools::{Children, format_bytes};

use crate::args::{Args, MAX_WORKERS, Memory};
use crate::orders::{Crew, Job, Order, Setup, WorkerOptions};
use crate::workload::ROW_BYTES;

pub struct Node {
    children: Children,
    workers: usize,
}

impl Node {
    /// Starts the workers with these `ranks`, out of `workers` on all hosts.
    pub async fn start(
        plan: &NodePlan,
        job: Job,
        ranks: Range<usize>,
        workers: usize,
        address: IpAddr,
    ) -> Result<Self> {
        plan.check_memory(job)?;
        let placements = gpus::plan(&plan.gpus, address)?;
        let mut children = Children::default();
        for (rank, &dev) in ranks.zip(plan.devs.iter().cycle()) {
            let child = children.spawn(format!("worker {rank}"), |command| {
                if let Some(placement) = placements.get(dev) {
                    placement.apply(command);
                }
            })?;
            let setup = Setup { job, rank, workers, address, options: plan.options };
            children.send(child, &setup).await?;
        }
        Ok(Self { children, workers: plan.workers })
    }

    /// Waits for a worker to fail while it has no orders.
    pub async fn failure(&mut self) -> Error {
        let event = self.children.next::<IgnoredAny>().await;
        event.err().unwrap_or_else(|| anyhow!("a worker acted without orders"))
    }

    /// Lets the workers exit, and waits until they have.
    pub async fn dismiss(mut self) -> Result<()> {
        self.tell(None).await?;
        self.children.wait().await
    }

    async fn tell(&mut self, order: Option<&Order>) -> Result<()> {
        for child in 0..self.workers {
            self.children.send(child, &order).await?;
        }
        Ok(())
    }
}

impl Crew for Node {
    async fn ask<A: DeserializeOwned>(&mut self, order: &Order) -> Result<Vec<A>> {
        self.tell(Some(order)).await?;
        let mut answers = BTreeMap::new();
        while answers.len() < self.workers {
            let (child, answer) = self.children.next().await?.context("the workers left early")?;
            answers.insert(child, answer);
        }
        Ok(answers.into_values().collect())
    }
}

/// The flags that concern this host, checked against its hardware.
pub struct NodePlan {
    pub workers: usize,
    options: WorkerOptions,
    devs: Vec<usize>,
    chunks_per_dev: usize,
    /// The visible GPUs, which `devs` index. Empty for a run on the host.
    gpus: Vec<Gpu>,
}

impl NodePlan {
    pub fn new(args: &Args) -> Result<Self> {
        let workers = args.devs.len() * args.chunks_per_dev;
        ensure!(
            workers <= MAX_WORKERS,
            "--devs and --chunks-per-dev make {workers} workers; the most is {MAX_WORKERS}"
        );

        let wanted = cfg!(feature = "cuda") && args.object_type != Some(Memory::Host);
        let gpus = if wanted { gpus::visible()? } else { Vec::new() };
        let found = if gpus.is_empty() { Memory::Host } else { Memory::Cuda };
        let object_type = args.object_type.unwrap_or(found);
        if object_type == Memory::Cuda {
            ensure!(wanted, "this build has no `cuda` feature; rebuild with it, or use -o host");
            ensure!(
                found == Memory::Cuda,
                "-o cuda found no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES, or use -o host"
            );
            let last = gpus.len() - 1;
            let highest = args.devs.iter().max().unwrap_or(&0);
            ensure!(*highest <= last, "--devs names GPU {highest}, but the last visible is {last}");
        }
        ensure!(
            !args.cuda_profile || object_type == Memory::Cuda,
            "--cuda-profile has nothing to profile on the host; use -o cuda"
        );

        let options = WorkerOptions {
            object_type,
            initial_pool_size: args.rmm_init_pool_size,
            loans: !args.no_loans,
            cuda_profile: args.cuda_profile,
        };
        let (devs, chunks_per_dev) = (args.devs.clone(), args.chunks_per_dev);
        Ok(Self { workers, options, devs, chunks_per_dev, gpus })
    }

    pub fn summary(&self) -> NodeSummary {
        let gpus = self.devs.iter().filter_map(|&dev| self.gpus.get(dev));
        NodeSummary {
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            workers: self.workers,
            devs: self.devs.clone(),
            chunks_per_dev: self.chunks_per_dev,
            gpus: gpus.map(|gpu| gpu.name().to_owned()).collect(),
            options: self.options,
        }
    }

    /// Refuses a job that cannot fit, before the kernel has to kill something to say so.
    fn check_memory(&self, job: Job) -> Result<()> {
        // The tables, their partitions and the join's pieces; a GPU's tables only pass through.
        let copies = if self.options.object_type == Memory::Host { 3 } else { 1 };
        let needed = (self.workers * job.chunk_size * 2 * ROW_BYTES * copies) as f64;
        let system = rustix::system::sysinfo();
        let total = system.totalram as f64 * f64::from(system.mem_unit);
        ensure!(
            needed <= total,
            "the workers need over {} of memory and this host has {}; use a smaller --chunk-size",
            format_bytes(needed),
            format_bytes(total),
        );
        Ok(())
    }
}

/// A node, as the report describes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeSummary {
    pub host: String,
    pub workers: usize,
    pub devs: Vec<usize>,
    pub chunks_per_dev: usize,
    pub gpus: Vec<String>,
    #[serde(flatten)]
    pub options: WorkerOptions,
}
