//! The processes of one contender: a leader, which keeps the time, and its followers.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow};
use futures::future::{join_all, try_join_all};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::Options;
use crate::job::{Cores, Metric, Outcome, Peer, Shape, Work};
use crate::link::{ABSENT, Lap, Link, Order, Role, Run};
use crate::machine::Machine;

/// How long a member may take to answer, beyond the time that it was asked to run for.
const PATIENCE: Duration = Duration::from_secs(45);

/// How long it should take a member to load its libraries, or to connect.
const START: Duration = Duration::from_secs(10);

/// The same for each member of a team so large that its members wait for one another.
const START_EACH: Duration = Duration::from_millis(400);

/// Iterations are timed in batches this long, so that reading the clock adds under 1%.
const BATCH_SECONDS: f64 = 10e-6;

/// What decides whether a running team can take on some work.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Lineup {
    peer: Peer,
    shape: Shape,
    followers: usize,
    gpu: bool,
    placement: Cores,
    open_files: Option<u64>,
}

impl Lineup {
    pub fn new(peer: Peer, work: &Work) -> Self {
        let followers = if peer == Peer::Copy { 0 } else { work.followers };
        let (shape, gpu) = (work.pattern.shape(), work.memory.is_device());
        Self { peer, shape, followers, gpu, placement: work.cores, open_files: work.open_files }
    }
}

pub struct Team {
    /// The leader is first.
    members: Vec<Process>,
}

impl Team {
    pub async fn start(lineup: Lineup, machine: &Machine, options: &Options) -> Result<Self> {
        let Lineup { peer, shape, followers, gpu, placement, open_files } = lineup;
        let members = (0..=followers).map(|rank| {
            let (leads, cores) = (rank == 0, machine.cores_for(placement, peer, rank));
            let role =
                Role { peer, shape, rank, leads, followers, gpu, placement, cores, open_files };
            Process::spawn(&role, machine, options)
        });
        let mut team = Self { members: members.collect::<Result<_>>()? };
        let expected = START.max(START_EACH * team.members.len() as u32);
        let addresses: Vec<Vec<u8>> = team.answers(expected).await.context("while starting")?;
        for (index, member) in team.members.iter_mut().enumerate() {
            if shape == Shape::Mesh {
                member.send(&addresses).await?;
            } else {
                member.send(&addresses[if index == 0 { followers } else { 0 }]).await?;
            }
        }
        team.answers::<Outcome>(expected).await.context("while connecting")?;
        Ok(team)
    }

    /// Warms up for a quarter of `turn` and measures for the rest, each for one iteration at least.
    pub async fn measure(&mut self, work: Work, turn: Duration) -> Result<Outcome> {
        let order = Order { work, region: work.region(), pieces: work.pieces() };
        self.ask::<Lap>(&order, turn).await?;

        let plan = |seconds: f64, timing: &Timing| {
            let batch = (BATCH_SECONDS / timing.iteration).ceil().min(1000.0);
            let batches = (seconds / (batch * timing.iteration.max(1e-9))).ceil();
            Run { batches: batches as usize, batch: batch as usize }
        };
        let quarter = turn.as_secs_f64() / 4.0;
        let mut timing = self.run(&work, Run { batches: 1, batch: 1 }, turn).await?;
        // A first iteration may be slow for once only, so it counts only if it is very slow.
        let start = Instant::now();
        while start.elapsed() < turn / 4 && timing.elapsed < 4.0 * quarter {
            timing = self.run(&work, plan(quarter / 4.0, &timing), turn).await?;
        }
        timing = self.run(&work, plan(3.0 * quarter, &timing), turn).await?;
        let endings: Vec<Outcome> = self.ask(&None::<Run>, turn).await?;

        let alone = self.members.len() == 1;
        let time = timing.iteration / if alone { 1.0 } else { work.transfers() as f64 };
        let mut outcome = combine(timing.usage.into_iter().chain(endings));
        outcome.bytes = Some(work.bytes());
        outcome.figures.entry(Metric::Time).or_insert(time);
        Ok(outcome)
    }

    /// Lets the members clean up after themselves. Dropping a team kills them.
    pub async fn dismiss(self) {
        let mut children: Vec<_> = self.members.into_iter().map(|member| member.child).collect();
        let _ =
            timeout(Duration::from_secs(4), join_all(children.iter_mut().map(Child::wait))).await;
    }

    async fn run(&mut self, work: &Work, run: Run, turn: Duration) -> Result<Timing> {
        let laps: Vec<Lap> = self.ask(&run, turn).await?;
        let (elapsed, iteration) = if work.pattern.is_uneven() {
            let slowest = laps.iter().map(|lap| lap.elapsed).fold(0.0, f64::max);
            (slowest, slowest / (run.batches * run.batch) as f64)
        } else {
            (laps[0].elapsed, laps[0].median)
        };
        Ok(Timing { elapsed, iteration, usage: laps.into_iter().map(|lap| lap.usage).collect() })
    }

    /// The leader hears last, so that it does not time a follower's waking.
    async fn ask<T: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        expected: Duration,
    ) -> Result<Vec<T>> {
        for member in self.members.iter_mut().rev() {
            member.send(request).await?;
        }
        self.answers(expected).await
    }

    async fn answers<T: DeserializeOwned>(&mut self, expected: Duration) -> Result<Vec<T>> {
        let limit = PATIENCE + 2 * expected;
        let answers = try_join_all(self.members.iter_mut().map(Process::recv));
        timeout(limit, answers).await.map_err(|_| anyhow!("no answer in {limit:.0?}"))?
    }
}

/// One run of a whole team.
struct Timing {
    /// Seconds for all of it.
    elapsed: f64,
    /// Seconds for one iteration.
    iteration: f64,
    usage: Vec<Outcome>,
}

fn combine(parts: impl Iterator<Item = Outcome>) -> Outcome {
    let (mut path, mut values) = (None, BTreeMap::<Metric, Vec<f64>>::new());
    for part in parts {
        path = path.or(part.path);
        for (metric, value) in part.figures {
            values.entry(metric).or_default().push(value);
        }
    }
    let figures = values.into_iter().map(|(metric, values)| (metric, metric.combine(&values)));
    Outcome { figures: figures.collect(), path, bytes: None }
}

struct Process {
    child: Child,
    link: Link,
    log: File,
}

impl Process {
    fn spawn(role: &Role, machine: &Machine, options: &Options) -> Result<Self> {
        let (program, arguments): (_, &[&str]) = match role.peer {
            Peer::Ucxx | Peer::UcxxTuned | Peer::Nixl => {
                (options.python.clone(), &["-c", include_str!("peers/member.py")])
            }
            _ => (std::env::current_exe()?, &["--member"]),
        };
        let mut command = Command::new(program);
        let (ours, theirs) = UnixStream::pair()?;
        let log = tempfile::tempfile()?;
        command
            .args(arguments)
            .arg(serde_json::to_string(role)?)
            .envs(machine.environment(role.peer, role.gpu))
            .stdin(OwnedFd::from(theirs))
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?);
        Ok(Self { child: spawn_bound(&mut command)?, link: Link::new(ours)?, log })
    }

    async fn send(&mut self, request: &impl Serialize) -> Result<()> {
        match self.link.send(request).await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.cause_of_exit().await?),
        }
    }

    async fn recv<T: DeserializeOwned>(&mut self) -> Result<T> {
        match self.link.recv().await {
            Ok(Some(answer)) => Ok(answer),
            Err(error) if !error.is::<io::Error>() => Err(error),
            _ => Err(self.cause_of_exit().await?),
        }
    }

    async fn cause_of_exit(&mut self) -> Result<anyhow::Error> {
        let status = self.child.wait().await?;
        let mut log = Vec::new();
        self.log.rewind()?;
        self.log.read_to_end(&mut log)?;
        let log = String::from_utf8_lossy(&log);
        let last = log.lines().next_back().unwrap_or("no message").trim_start_matches("error: ");
        if status.code() == Some(ABSENT) {
            return Ok(Absent(last.into()).into());
        }
        eprint!("{log}");
        Ok(anyhow!("{last} ({status})"))
    }
}

/// Starts a process that cannot outlive this one, since it may be polling without pause.
pub fn spawn_bound(command: &mut Command) -> Result<Child> {
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let program = command.as_std().get_program().to_owned();
    match command.kill_on_drop(true).spawn() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Err(Absent(format!("{} was not found", program.display())).into())
        }
        child => child.with_context(|| format!("cannot start {}", program.display())),
    }
}

/// Why a contender cannot run here. It shows as skipped, where any other error shows as failed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Absent(pub String);
