//! A child's line to its launcher: one JSON value a line, over the socket that is its stdin.

use std::error::Error;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream as StdUnixStream;
use std::process::ExitCode;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;

/// A child's first argument. The launcher's process id follows.
pub(super) const CHILD_OF: &str = "--child-of";

/// The launcher, as its child sees it.
#[derive(Debug)]
pub struct Parent(Link);

impl Parent {
    /// Ties this process's life to its launcher's, if it has one.
    pub(super) fn attach() -> Result<Option<Self>> {
        let mut arguments = env::args_os().skip(1);
        if arguments.next().is_none_or(|first| first != CHILD_OF) {
            return Ok(None);
        }
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // A launcher that died before that call sent no signal.
        let launcher = arguments.next().and_then(|pid| pid.to_str()?.parse().ok());
        ensure!(launcher == getppid().map(|pid| pid.as_raw_pid()), "the launcher has gone");
        let socket = io::stdin().as_fd().try_clone_to_owned()?;
        Ok(Some(Self(Link::new(socket.into())?)))
    }

    pub(super) async fn serve(
        mut self,
        child: impl AsyncFnOnce(&mut Self) -> Result<()>,
    ) -> Result<ExitCode> {
        let Err(error) = child(&mut self).await else {
            return Ok(ExitCode::SUCCESS);
        };
        let failure =
            Failure { message: super::describe(&error), blames_peer: blames_peer(&error) };
        self.0.send(&Err::<(), _>(failure)).await?;
        Ok(ExitCode::FAILURE)
    }

    /// Receives what the launcher gave to [`Children::send`](super::Children::send). Cancel-safe.
    pub async fn recv<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.0.recv().await?.context("the launcher has gone")
    }

    /// Sends an event to [`Children::next`](super::Children::next).
    pub async fn send(&mut self, event: &impl Serialize) -> Result<()> {
        self.0.send(&Ok::<_, Failure>(event)).await
    }
}

/// A child's last words.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Failure {
    pub(super) message: String,
    /// It only lost a peer, whose own fate is the better explanation.
    pub(super) blames_peer: bool,
}

fn blames_peer(error: &anyhow::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    let kind = |cause: &(dyn Error + 'static)| match cause.downcast_ref::<crate::Error>() {
        Some(error) => Some(io::Error::from(error.clone()).kind()),
        None => cause.downcast_ref().map(io::Error::kind),
    };
    error.chain().filter_map(kind).any(|kind| {
        matches!(kind, BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof)
    })
}

/// Either end of the socket.
#[derive(Debug)]
pub(super) struct Link(Lines<BufReader<UnixStream>>);

impl Link {
    pub(super) fn new(socket: StdUnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self(BufReader::new(UnixStream::from_std(socket)?).lines()))
    }

    pub(super) async fn send(&mut self, value: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(value)?;
        line.push(b'\n');
        Ok(self.0.get_mut().write_all(&line).await?)
    }

    /// `None` once the other process has ended, even in the middle of a line. Cancel-safe.
    pub(super) async fn recv<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let line = match self.0.next_line().await {
            Ok(Some(line)) => line,
            Err(error) if error.kind() != io::ErrorKind::ConnectionReset => {
                return Err(error.into());
            }
            Ok(None) | Err(_) => return Ok(None),
        };
        match serde_json::from_str(&line) {
            Err(error) if error.is_eof() => Ok(None),
            value => Ok(Some(value?)),
        }
    }
}
