//! The line of JSON between the coordinator and each member of a team.
//!
//! | The coordinator sends | The member answers |
//! |---|---|
//! | nothing yet | its address |
//! | the other side's address, or in a mesh everyone's | an empty `Outcome`, once connected |
//! | an [`Order`] | an empty `Lap`, once its buffers are ready |
//! | a [`Run`], any number of times | a [`Lap`] |
//! | `null` | an `Outcome`, once it has checked what it received |
//!
//! The last three repeat until the coordinator hangs up.

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::job::{Cores, Outcome, Peer, Piece, Shape, Work};

/// The exit status of a member whose library is not installed.
pub const ABSENT: i32 = 77;

pub struct Link(BufReader<UnixStream>);

impl Link {
    pub fn new(socket: std::os::unix::net::UnixStream) -> Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self(BufReader::new(UnixStream::from_std(socket)?)))
    }

    pub async fn send(&mut self, value: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(value)?;
        line.push(b'\n');
        Ok(self.0.write_all(&line).await?)
    }

    /// Gives `None` once the other end has hung up.
    pub async fn recv<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut line = String::new();
        match self.0.read_line(&mut line).await? {
            0 => Ok(None),
            _ => Ok(Some(serde_json::from_str(&line)?)),
        }
    }
}

/// What a member is told on its command line.
#[derive(Clone, Serialize, Deserialize)]
pub struct Role {
    pub peer: Peer,
    pub shape: Shape,
    /// The leader has rank 0.
    pub rank: usize,
    pub leads: bool,
    pub followers: usize,
    pub gpu: bool,
    pub placement: Cores,
    pub cores: Vec<usize>,
    pub open_files: Option<u64>,
}

/// The work, with its layout spelled out for members that are not written in Rust.
#[derive(Serialize)]
pub struct Order {
    #[serde(flatten)]
    pub work: Work,
    pub region: usize,
    pub pieces: Vec<Piece>,
}

/// A request for `batches` timings, each of `batch` iterations.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Run {
    pub batches: usize,
    pub batch: usize,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Lap {
    /// Seconds for the whole run.
    pub elapsed: f64,
    /// Seconds for one iteration of the median batch.
    pub median: f64,
    pub usage: Outcome,
}
