//! One process of a team: it follows the coordinator's orders and times its own iterations.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use std::{io, mem};

use anyhow::{Context as _, Result};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::cuda;
use crate::job::{Metric, Outcome, Work};
use crate::link::{Lap, Link, Role, Run};
use crate::usage::{self, Meter, quantile};

pub struct Member {
    pub role: Role,
    /// What the current work reports when it ends.
    pub outcome: Outcome,
    link: Link,
    timer: bool,
    resident: Option<f64>,
    free_on_device: Option<f64>,
    run: Run,
    left_in_batch: usize,
    /// When each batch of this run began, and when the last one ended.
    marks: Vec<Instant>,
    /// Seconds for each operation of this run that was timed by itself.
    timings: Vec<f64>,
    meter: Option<Meter>,
}

impl Member {
    pub fn new(role: Role) -> Result<Self> {
        Ok(Self {
            role,
            outcome: Outcome::default(),
            link: Link::new(io::stdin().as_fd().try_clone_to_owned()?.into())?,
            timer: false,
            resident: None,
            free_on_device: None,
            run: Run::default(),
            left_in_batch: 0,
            marks: Vec::new(),
            timings: Vec::new(),
            meter: None,
        })
    }

    /// A follower gets the leader's address, and the leader the last follower's.
    pub async fn swap_addresses(&mut self, ours: impl AsRef<[u8]>) -> Result<Vec<u8>> {
        self.link.send(&ours.as_ref()).await?;
        self.link.recv().await?.context("the coordinator has gone")
    }

    /// Gives every member's address in a mesh, by rank.
    pub async fn gather_addresses(&mut self, ours: impl AsRef<[u8]>) -> Result<Vec<Vec<u8>>> {
        self.link.send(&ours.as_ref()).await?;
        self.link.recv().await?.context("the coordinator has gone")
    }

    /// Reports the last work and waits for the next.
    ///
    /// Pins the calling thread. Threads that a library started while connecting stay free.
    pub async fn next_work(&mut self) -> Result<Option<Work>> {
        self.link.send(&mem::take(&mut self.outcome)).await?;
        let work: Option<Work> = self.link.recv().await?;
        self.timer = work.is_some_and(|work| work.timer);
        pin(&self.role.cores)?;
        Ok(work)
    }

    /// Whether to do another iteration. The time between two calls is that iteration's.
    #[inline]
    pub async fn again(&mut self) -> Result<bool> {
        if self.advance() { Ok(true) } else { self.next_run().await }
    }

    /// Like [`Self::again`], for a library that has to be polled while this member waits.
    #[inline]
    pub async fn again_polling(&mut self, mut poll: impl FnMut()) -> Result<bool> {
        if self.advance() {
            return Ok(true);
        }
        let mut next = std::pin::pin!(self.next_run());
        loop {
            tokio::select! {
                biased;
                more = &mut next => return more,
                () = tokio::task::yield_now() => poll(),
            }
        }
    }

    /// Whether this iteration is in the first batch of a run.
    pub fn starts_run(&self) -> bool {
        self.marks.len() == 1
    }

    /// Notes the time of the part of this iteration that counts.
    pub fn record(&mut self, time: Duration) {
        self.timings.push(time.as_secs_f64());
    }

    #[inline]
    fn advance(&mut self) -> bool {
        if self.left_in_batch == 0 {
            self.marks.push(Instant::now());
            if self.marks.len() > self.run.batches {
                return false;
            }
            self.left_in_batch = self.run.batch;
        }
        self.left_in_batch -= 1;
        true
    }

    async fn next_run(&mut self) -> Result<bool> {
        let lap = self.lap()?;
        self.link.send(&lap).await?;
        let run: Option<Run> = self.link.recv().await?.context("the coordinator has gone")?;
        self.run = run.unwrap_or_default();
        self.marks = Vec::with_capacity(self.run.batches + 1);
        if run.is_none() {
            self.free_on_device = None;
            let growth = usage::peak_resident() - self.resident.take().unwrap_or_default();
            self.outcome.figures.insert(Metric::Growth, growth.max(0.0));
            if self.role.leads {
                self.outcome.figures.insert(Metric::SenderGrowth, growth.max(0.0));
            }
            return Ok(false);
        }
        // Only now has every member got its buffers.
        if self.role.gpu && self.free_on_device.is_none() {
            self.free_on_device = Some(cuda::free_memory()?);
        }
        self.meter = Some(Meter::start(self.timer));
        Ok(self.advance())
    }

    fn lap(&mut self) -> Result<Lap> {
        let Some(meter) = self.meter.take() else {
            self.resident = Some(usage::resident()?);
            return Ok(Lap::default());
        };
        let mut usage = meter.stop(self.run.batches * self.run.batch);
        if let Some(before) = self.free_on_device {
            usage.figures.insert(Metric::DeviceGrowth, (before - cuda::free_memory()?).max(0.0));
        }
        if !self.timings.is_empty() {
            let ranks = [
                (Metric::Median, 0.5),
                (Metric::Percentile99, 0.99),
                (Metric::Percentile999, 0.999),
            ];
            usage
                .figures
                .extend(ranks.map(|(metric, at)| (metric, quantile(&mut self.timings, at))));
            self.timings.clear();
        }
        let mut times: Vec<_> =
            self.marks.windows(2).map(|m| (m[1] - m[0]).as_secs_f64()).collect();
        let median = quantile(&mut times, 0.5) / self.run.batch as f64;
        Ok(Lap { elapsed: times.iter().sum(), median, usage })
    }
}

pub fn pin(cores: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core));
    sched_setaffinity(None, &set).with_context(|| format!("cannot pin to cores {cores:?}"))
}
