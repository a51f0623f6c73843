//! Starts the workers and gives them commands.

use std::process::Stdio;

use anyhow::{Context as _, Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::WORKERS;

pub struct Cluster {
    workers: Vec<Worker>,
}

impl Cluster {
    /// Returns once every worker is connected to every other.
    pub async fn start(exchange: &str, batches: usize) -> Result<Self> {
        let workers = (0..WORKERS).map(|rank| Worker::spawn(exchange, rank, batches));
        let mut cluster = Self { workers: workers.collect::<Result<_>>()? };
        let addresses = cluster.replies().await?;
        cluster.ask(&addresses.join(" ")).await?;
        Ok(cluster)
    }

    /// Runs one shuffle, `check` or `count`, and returns how many rows moved.
    pub async fn shuffle(&mut self, command: &str) -> Result<usize> {
        self.ask(command).await?.iter().map(|rows| Ok(rows.parse::<usize>()?)).sum()
    }

    /// Closes each worker's standard input, which tells it to exit, and waits until it has.
    pub async fn stop(self) -> Result<()> {
        for Worker { mut child, commands, .. } in self.workers {
            drop(commands);
            let status = child.wait().await?;
            ensure!(status.success(), "a worker failed: {status}");
        }
        Ok(())
    }

    async fn ask(&mut self, command: &str) -> Result<Vec<String>> {
        for worker in &mut self.workers {
            worker.commands.write_all(format!("{command}\n").as_bytes()).await?;
        }
        self.replies().await
    }

    async fn replies(&mut self) -> Result<Vec<String>> {
        let mut replies = Vec::new();
        for worker in &mut self.workers {
            replies.push(worker.replies.next_line().await?.context("a worker exited early")?);
        }
        Ok(replies)
    }
}

struct Worker {
    child: Child,
    commands: ChildStdin,
    replies: Lines<BufReader<ChildStdout>>,
}

impl Worker {
    fn spawn(exchange: &str, rank: usize, batches: usize) -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .args(["--worker", exchange, &rank.to_string(), &batches.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let commands = child.stdin.take().expect("stdin is piped");
        let replies = BufReader::new(child.stdout.take().expect("stdout is piped")).lines();
        Ok(Self { child, commands, replies })
    }
}
