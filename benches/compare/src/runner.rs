//! Gives the contenders of a row their turns, in alternation.

use std::collections::HashMap;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, ensure};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::Options;
use crate::job::{Metric, Outcome, Peer, Work};
use crate::machine::{Machine, loopback};
use crate::mpi;
use crate::plan::{Job, Row};
use crate::team::{Absent, Lineup, Team, spawn_bound};

/// A contender has no more turns once it has used this many times its share of the row's time.
const OVERRUN: u32 = 5;

/// What came of one job: an outcome for each turn, or the reason that there are none.
pub type Samples = Result<Vec<Outcome>, Missing>;

#[derive(Clone, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Missing {
    Skipped(String),
    Failed(String),
}

impl From<anyhow::Error> for Missing {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast() {
            Ok(Absent(reason)) => Self::Skipped(reason),
            Err(error) => Self::Failed(format!("{error:#}")),
        }
    }
}

pub struct Runner<'a> {
    machine: &'a Machine,
    options: &'a Options,
    turn: Duration,
    /// Teams sleep between turns, since starting one can take seconds.
    teams: HashMap<Lineup, Result<Team, Missing>>,
}

impl<'a> Runner<'a> {
    pub fn new(machine: &'a Machine, options: &'a Options, turn: Duration) -> Self {
        Self { machine, options, turn, teams: HashMap::new() }
    }

    /// Gives the samples for each of the row's cells.
    pub async fn measure(&mut self, row: &Row) -> Vec<Samples> {
        if let Some(reason) = row.obstacle(self.machine) {
            return vec![Err(Missing::Skipped(reason)); row.cells.len()];
        }
        let mut jobs: Vec<(Job, Samples, Duration)> = Vec::new();
        for cell in &row.cells {
            if jobs.iter().all(|(job, ..)| *job != cell.job) {
                jobs.push((cell.job, Ok(Vec::new()), Duration::ZERO));
            }
        }
        self.start_teams(row).await;

        let turn = self.turn.mul_f64(row.pace);
        let allowance = self.turn * self.options.rounds * OVERRUN;
        let rounds = if row.once { 1 } else { self.options.rounds };
        for _ in 0..rounds {
            for (job, samples, spent) in &mut jobs {
                let Ok(outcomes) = samples else { continue };
                if *spent > allowance || outcomes.len() >= rounds as usize {
                    continue;
                }
                let start = Instant::now();
                match self.take_turn(*job, turn, rounds).await {
                    Ok(more) => outcomes.extend(more),
                    Err(missing) => *samples = Err(missing),
                }
                *spent += start.elapsed();
            }
        }
        let samples = |job| jobs.iter().find(|entry| entry.0 == job).map(|entry| entry.1.clone());
        row.cells.iter().filter_map(|cell| samples(cell.job)).collect()
    }

    /// Dismisses the other teams, whose memory and timers would disturb the rows to come.
    pub async fn keep_teams_for(&mut self, rows: &[Row]) {
        let needed: Vec<_> = rows.iter().flat_map(warm_lineups).collect();
        let unneeded = self.teams.extract_if(|lineup, _| !needed.contains(lineup));
        join_all(unneeded.flat_map(|(_, team)| team).map(Team::dismiss)).await;
    }

    async fn start_teams(&mut self, row: &Row) {
        let mut lineups = Vec::new();
        for lineup in warm_lineups(row) {
            if !self.teams.contains_key(&lineup) && !lineups.contains(&lineup) {
                lineups.push(lineup);
            }
        }
        let teams = join_all(lineups.iter().map(|&lineup| self.start(lineup))).await;
        self.teams.extend(lineups.into_iter().zip(teams));
    }

    /// Open MPI takes all its turns at once, since it is slow to start and never sleeps.
    async fn take_turn(&mut self, job: Job, turn: Duration, rounds: u32) -> Samples {
        match job {
            Job::Warm(peer, work) => Ok(vec![self.reuse_team(peer, work, turn).await?]),
            Job::Fresh(peer, work) => {
                let mut team = self.start(Lineup::new(peer, &work)).await?;
                let outcome = team.measure(work, turn).await?;
                team.dismiss().await;
                Ok(vec![outcome])
            }
            Job::Mpi(work) => Ok(mpi::measure(&work, self.machine, turn, rounds).await?),
            Job::Example(name, arguments) => Ok(vec![self.run_example(name, arguments).await?]),
        }
    }

    /// A team that fails is dropped, and the next turn starts another.
    async fn reuse_team(
        &mut self,
        peer: Peer,
        work: Work,
        turn: Duration,
    ) -> Result<Outcome, Missing> {
        let lineup = Lineup::new(peer, &work);
        if let Some(Err(missing)) = self.teams.get(&lineup) {
            return Err(missing.clone());
        }
        let mut team = match self.teams.remove(&lineup) {
            Some(team) => team?,
            None => self.start(lineup).await?,
        };
        let outcome = team.measure(work, turn).await?;
        self.teams.insert(lineup, Ok(team));
        Ok(outcome)
    }

    async fn start(&self, lineup: Lineup) -> Result<Team, Missing> {
        Ok(Team::start(lineup, self.machine, self.options).await?)
    }

    async fn run_example(&self, name: &str, arguments: &[&str]) -> Result<Outcome> {
        #[derive(Deserialize)]
        struct Printed {
            ours_seconds: f64,
            baseline_seconds: f64,
            bytes: usize,
        }

        let mut command = Command::new(self.options.examples.join(name));
        command
            .arg("--bench")
            .args(arguments)
            .envs(loopback())
            .stdin(Stdio::null())
            .stdout(Stdio::piped());
        let (output, limit) =
            (spawn_bound(&mut command)?.wait_with_output(), Duration::from_secs(180));
        let output = tokio::time::timeout(limit, output).await;
        let output = output.map_err(|_| anyhow!("no answer in {limit:?}"))??;
        ensure!(output.status.success(), "{name} ended with {}", output.status);
        let printed: Printed = serde_json::from_slice(&output.stdout)
            .with_context(|| format!("{name} did not print its figures"))?;
        let figures = [
            (Metric::Time, printed.ours_seconds),
            (Metric::BaselineTime, printed.baseline_seconds),
        ];
        Ok(Outcome { figures: figures.into(), path: None, bytes: Some(printed.bytes) })
    }
}

fn warm_lineups(row: &Row) -> impl Iterator<Item = Lineup> {
    row.cells.iter().filter_map(|cell| match cell.job {
        Job::Warm(peer, work) => Some(Lineup::new(peer, &work)),
        _ => None,
    })
}
