//! What the test between two hosts found, and how it prints.

use std::fmt;

use serde::{Deserialize, Serialize};
use ucx_comm::tools::{Difference, Installation, Table, Text, format_rate};

use crate::diagnosis::Problem;
use crate::probe::Speed;

#[derive(Debug, Serialize, Deserialize)]
pub struct Comparison {
    client: Option<Installation>,
    listener: Option<Installation>,
    differences: Vec<Difference>,
    speed: Option<Speed>,
    failure: Option<Failure>,
    /// Its warnings.
    listener_log: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub step: Step,
    pub error: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    StartingOnTheClient,
    StartingOnTheListener,
    Listening,
    Connecting,
    Transferring,
}

impl Comparison {
    pub fn new(
        client: Option<Installation>,
        listener: Option<Installation>,
        outcome: Result<Speed, Failure>,
        listener_log: Vec<String>,
    ) -> Self {
        let both = client.as_ref().zip(listener.as_ref());
        let differences =
            both.map(|(client, listener)| client.compare(listener)).unwrap_or_default();
        let (speed, failure) = match outcome {
            Ok(speed) => (Some(speed), None),
            Err(failure) => (None, Some(failure)),
        };
        Self { client, listener, differences, speed, failure, listener_log }
    }

    pub fn works(&self) -> bool {
        self.failure.is_none()
    }

    pub fn text(&self) -> Text {
        let version = |side: &Option<Installation>| {
            side.as_ref().map_or("did not start".into(), |ucx| ucx.version.clone())
        };
        let sides = Table::new()
            .row("Client's UCX", version(&self.client))
            .row("Listener's UCX", version(&self.listener));
        let mut differences: Table = self.differences.iter().map(row).collect();
        if self.differences.is_empty() {
            differences.push("Differences", "none");
        }
        let mut outcome = Table::new();
        if let Some(Speed { route, latency_seconds, bytes_per_second }) = &self.speed {
            outcome.push("Path", format_args!("{route}, verified"));
            outcome.push("Latency", format_args!("{:.1} us, one way", latency_seconds * 1e6));
            outcome.push("Bandwidth", format_rate(*bytes_per_second));
        }
        if let Some(Failure { step, error }) = &self.failure {
            let Problem { problem, remedy } = Problem::from_error(error);
            outcome =
                outcome.row("Failed step", step).row("Problem", problem).row("Remedy", remedy);
        }
        self.listener_log.iter().for_each(|line| outcome.push("Listener's log", line));
        Text::new("Test between two hosts")
            .block(&sides)
            .headed_block("Setting", "Values that differ", &differences)
            .block(&outcome)
    }
}

fn row(Difference { name, values }: &Difference) -> (String, String) {
    let [client, listener] = values.each_ref().map(|value| value.as_deref().unwrap_or("unset"));
    (name.clone(), format!("{client} on the client, {listener} on the listener"))
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::StartingOnTheClient => "starting UCX on the client",
            Self::StartingOnTheListener => "starting UCX on the listener",
            Self::Listening => "listening with UCX",
            Self::Connecting => "connecting with UCX, though a plain socket connects",
            Self::Transferring => "moving data",
        })
    }
}
