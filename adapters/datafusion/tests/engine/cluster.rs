//! Worker processes, and a session that uses them.

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_distributed::{DistributedExt, SessionStateBuilderExt, WorkerResolver};
use ucx_comm_datafusion::UcxResolver;
use url::Url;

use crate::pool::Pool;
use crate::worker::{self, Kind, Status};

pub struct Process {
    child: Child,
    link: BufReader<UnixStream>,
    address: String,
}

impl Process {
    pub fn start(kind: Kind) -> Self {
        // No outgoing connection takes a port of this address, so a replacement finds it free.
        Self::start_at(kind, "127.0.0.2:0")
    }

    fn start_at(kind: Kind, address: &str) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        // The first test that it runs turns it into a worker.
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--test-threads=1", "--nocapture"]).env("RUST_BACKTRACE", "0");
        command.env(worker::VARIABLE, serde_json::to_string(&(kind, address)).unwrap());
        if kind == Kind::NoUcx {
            command.env("LIBUCX_DIR", env!("CARGO_MANIFEST_DIR"));
        }
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn().unwrap();
        drop(command);
        let mut process = Self { child, link: BufReader::new(ours), address: String::new() };
        process.address = process.line();
        process
    }

    pub fn url(&self) -> Url {
        format!("http://{}", self.address).parse().unwrap()
    }

    pub fn status(&mut self) -> Status {
        self.tell("status")
    }

    pub fn tell(&mut self, line: &str) -> Status {
        writeln!(self.link.get_ref(), "{line}").unwrap();
        serde_json::from_str(&self.line()).unwrap()
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Starts another at the same URL.
    pub fn replace(&mut self, kind: Kind) {
        self.kill();
        *self = Self::start_at(kind, &self.address);
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.link.read_line(&mut line).unwrap(), 0, "a worker has ended");
        line.trim().into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

pub struct Cluster {
    pub workers: Vec<Process>,
    pub pool: Arc<Pool>,
    pub session: SessionContext,
}

impl Cluster {
    /// Every worker gets a task for each leaf of a plan, so `range(n)` has `n` rows for each.
    pub fn start(kinds: &[Kind]) -> Self {
        let workers = Vec::from_iter(kinds.iter().copied().map(Process::start));
        let (ucx, pool) = (UcxResolver::new(), Pool::new(usize::MAX));
        let mut config = SessionConfig::new().with_target_partitions(2);
        let optimizer = &mut config.options_mut().optimizer;
        optimizer.hash_join_single_partition_threshold = 0;
        optimizer.hash_join_single_partition_threshold_rows = 0;
        let builder = SessionStateBuilder::new()
            .with_default_features()
            .with_config(config)
            .with_runtime_env(pool.runtime())
            .with_distributed_worker_resolver(Urls(workers.iter().map(Process::url).collect()))
            .with_distributed_planner()
            .with_distributed_desired_task_count_handler(kinds.len())
            .with_distributed_channel_resolver(ucx);
        let session = SessionContext::new_with_state(worker::with_functions(builder).build());
        Self { workers, pool, session }
    }

    pub fn statuses(&mut self) -> Vec<Status> {
        self.workers.iter_mut().map(Process::status).collect()
    }

    /// Waits until no worker serves a stream, holds memory or computes.
    pub async fn until_idle(&mut self) {
        let mut before = Vec::new();
        loop {
            let statuses = self.statuses();
            let batches = Vec::from_iter(statuses.iter().map(|status| status.batches));
            let is_empty = |status: &Status| status.producers == 0 && status.reserved == 0;
            if statuses.iter().all(is_empty) && batches == before {
                return;
            }
            eprintln!("not idle yet: {statuses:?}");
            before = batches;
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
}

struct Urls(Vec<Url>);

impl WorkerResolver for Urls {
    fn get_urls(&self) -> Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}
