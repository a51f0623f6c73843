//! The side that sends first, holds the clock and checks the echo.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ucx_comm::Frame;
use ucx_comm::tools::{Parent, Pattern};

use crate::job::{Event, Job, Timing};
use crate::memory::{Memory, Payload};
use crate::peer::Peer;

/// A run shorter than this shows no progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

/// Times every size. An echo that differs from what was sent is an error.
pub async fn run<M: Memory>(
    job: &Job,
    peer: &Peer<'_>,
    memory: &M,
    parent: &mut Parent,
) -> Result<()> {
    let mut client = Client {
        job,
        peer,
        memory,
        parent,
        n_bytes: 0,
        edition: 0,
        outgoing: Vec::new(),
        echo: None,
        rounds_done: 0,
        progress_due: job.show_progress.then(|| Instant::now() + PROGRESS_INTERVAL),
    };
    for &n_bytes in &job.workload.sizes {
        let timing = client.measure(n_bytes).await?;
        client.parent.send(&Event::Timed(timing)).await?;
    }
    Ok(())
}

struct Client<'a, M: Memory> {
    job: &'a Job,
    peer: &'a Peer<'a>,
    memory: &'a M,
    parent: &'a mut Parent,
    n_bytes: usize,
    /// Counts the rewritings of `outgoing`, each of which has its own pattern.
    edition: u64,
    outgoing: Vec<Frame>,
    echo: Option<Payload<M::Buffer>>,
    rounds_done: u64,
    progress_due: Option<Instant>,
}

impl<M: Memory> Client<'_, M> {
    async fn measure(&mut self, n_bytes: usize) -> Result<Timing> {
        let schedule = self.job.workload.schedule(self.peer.kind());
        let mut round_trips_ns = Vec::with_capacity(schedule.timed as usize);
        (self.n_bytes, self.echo) = (n_bytes, None);

        self.rewrite()?;
        if schedule.check_before {
            self.exchange().await?;
            self.check()?;
        }
        // Nothing may pause from here to the last timed round, or the peer would go to sleep.
        for _ in 0..schedule.warm_up {
            self.round().await?;
        }
        self.profile(true)?;
        let lent_before = self.peer.lent_bytes();
        for _ in 0..schedule.timed {
            round_trips_ns.push(self.round().await?.as_nanos() as u64);
        }
        let lent_bytes = self.peer.lent_bytes() - lent_before;
        self.profile(false)?;
        self.check()?;
        if schedule.check_after {
            self.rewrite()?;
            self.exchange().await?;
            self.check()?;
        }
        Ok(Timing { n_bytes, round_trips_ns, lent_bytes })
    }

    async fn round(&mut self) -> Result<Duration> {
        let touch = self.job.workload.touch;
        let start = Instant::now();
        if touch {
            self.rewrite()?;
        }
        self.exchange().await?;
        if touch {
            self.check()?;
        }
        let end = Instant::now();

        self.rounds_done += 1;
        if self.progress_due.is_some_and(|due| due <= end) {
            self.progress_due = Some(end + PROGRESS_INTERVAL);
            self.show_progress().await?;
        }
        Ok(end - start)
    }

    fn rewrite(&mut self) -> Result<()> {
        self.edition += 1;
        self.outgoing.clear();
        for index in 0..self.job.workload.n_buffers {
            let pattern = Pattern::new(self.edition, index);
            self.outgoing.push(self.memory.frame(self.n_bytes, |bytes| pattern.fill(bytes))?);
        }
        Ok(())
    }

    async fn exchange(&mut self) -> Result<()> {
        let last = self.echo.take().and_then(Payload::into_buffer);
        self.peer.send_frames(&self.outgoing).await?;
        self.echo = Some(self.peer.recv(self.memory, self.n_bytes, last).await?);
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let echo = self.echo.as_ref().expect("a check follows an exchange");
        echo.read(self.memory, |index, bytes| {
            Pattern::new(self.edition, index)
                .check(bytes)
                .with_context(|| format!("verification failed in buffer {index} of the echo"))
        })
    }

    fn profile(&self, on: bool) -> Result<()> {
        if self.job.cuda_profile { self.memory.profile(on) } else { Ok(()) }
    }

    async fn show_progress(&mut self) -> Result<()> {
        let schedule = self.job.workload.schedule(self.peer.kind());
        let total = (schedule.warm_up + schedule.timed) * self.job.workload.sizes.len() as u64;
        let (n_bytes, done) = (self.n_bytes, self.rounds_done);
        self.parent.send(&Event::Progress { n_bytes, done, total }).await
    }
}
