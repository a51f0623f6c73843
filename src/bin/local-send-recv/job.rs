//! A child process: what it is told, how it sets itself up, and what it answers.

use anyhow::{Context as _, Result};
use rustix::io::Errno;
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::{Deserialize, Serialize};
use ucx_comm::Context;
use ucx_comm::tools::{Installation, Parent};

use crate::memory::Memory;
use crate::peer::{Connection, Peer};
use crate::workload::{Object, Workload};
use crate::{client, server};

#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub role: Role,
    /// Where the server listens.
    pub address: (String, u16),
    pub cpu: Option<usize>,
    pub workload: Workload,
    pub error_handling: bool,
    pub initial_pool_size: Option<usize>,
    pub cuda_profile: bool,
    pub show_progress: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Role {
    Server,
    Client,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Listening { port: u16 },
    Progress { n_bytes: usize, done: u64, total: u64 },
    Timed(Timing),
    Done(Role, Box<Outcome>),
}

/// The timed rounds at one size.
#[derive(Debug, Serialize, Deserialize)]
pub struct Timing {
    pub n_bytes: usize,
    pub round_trips_ns: Vec<u64>,
    /// How much of what the client sent in them was lent rather than copied.
    pub lent_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub ucx: Installation,
    pub connection: Connection,
    pub verified: bool,
}

pub async fn run(parent: &mut Parent) -> Result<()> {
    let job: Job = parent.recv().await?;
    if let Some(cpu) = job.cpu {
        pin(cpu).ok().with_context(|| {
            format!(
                "CPU {cpu} is not available; choose another for the CPU affinity, or -1 for any"
            )
        })?;
    }
    let context = job.context()?;
    match job.workload.object_type {
        Object::Host => job.play(parent, &context, context.host_pool().clone()).await,
        Object::Shared => job.play(parent, &context, context.shared_pool().clone()).await,
        #[cfg(feature = "cuda")]
        Object::Cuda => job.play(parent, &context, crate::device::Slices::new()?).await,
        #[cfg(feature = "cuda")]
        Object::Pool => job.play(parent, &context, crate::device::Pooled::new(&context)?).await,
        #[cfg(not(feature = "cuda"))]
        Object::Cuda | Object::Pool => unreachable!("the launcher refuses these"),
    }
}

fn pin(cpu: usize) -> Result<(), Errno> {
    if cpu >= CpuSet::MAX_CPU {
        return Err(Errno::INVAL);
    }
    let mut cpus = CpuSet::new();
    cpus.set(cpu);
    sched_setaffinity(None, &cpus)
}

impl Job {
    fn context(&self) -> Result<Context> {
        let builder = Context::builder().peer_failure_detection(self.error_handling);
        #[cfg(feature = "cuda")]
        let builder = match self.initial_pool_size {
            Some(size) => builder.device_pool(ucx_comm::PoolOptions::new().initial_size(size)),
            None => builder,
        };
        Ok(builder.build()?)
    }

    async fn play(
        &self,
        parent: &mut Parent,
        context: &Context,
        memory: impl Memory,
    ) -> Result<()> {
        let address = (self.address.0.as_str(), self.address.1);
        let endpoint = match self.role {
            Role::Client => context.connect(address).await?,
            Role::Server => {
                let listener = context.listen(address).await?;
                parent.send(&Event::Listening { port: listener.local_addr().port() }).await?;
                listener.accept().await?
            }
        };
        let peer = Peer::greet(endpoint, &self.workload).await?;
        let connection = peer.connection(self.workload.object_type);
        let verified = match self.role {
            Role::Client => client::run(self, &peer, &memory, parent).await.map(|()| true),
            Role::Server => server::run(&self.workload, &peer, &memory).await,
        };
        let verified = verified.map_err(|error| peer.explain(error))?;
        peer.close().await?;
        let outcome = Outcome { ucx: context.ucx().into(), connection, verified };
        parent.send(&Event::Done(self.role, outcome.into())).await
    }
}
