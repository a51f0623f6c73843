//! Starts copies of this binary, listens to them, and leaves none behind.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Error, Result, anyhow, bail};
use futures::future::select_all;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::time::timeout;

use super::parent::{CHILD_OF, Failure, Link};

/// How long a child's complaint about a lost peer waits for that peer's own account.
const INQUEST: Duration = Duration::from_secs(1);

/// A launcher's child processes, numbered from 0 in the order of their spawning.
///
/// Dropping this kills and reaps them. If the launcher is killed first, the kernel kills them.
#[derive(Debug, Default)]
pub struct Children(Vec<Child>);

impl Children {
    /// Starts a copy of this binary, which errors will call `name`, and returns its number.
    ///
    /// `prepare` may set its environment and placement, but not its arguments or stdin. Whatever
    /// it prints goes to stderr, so that stdout holds only the report. Call this on the main
    /// thread: the kernel ties a child to the thread that started it.
    pub fn spawn(
        &mut self,
        name: impl Into<String>,
        prepare: impl FnOnce(&mut Command),
    ) -> Result<usize> {
        let name = name.into();
        let start = || -> io::Result<_> {
            let (ours, theirs) = UnixStream::pair()?;
            let link = Link::new(ours)?;
            let mut command = Command::new(env::current_exe()?);
            command.arg(CHILD_OF).arg(process::id().to_string());
            command.stdin(OwnedFd::from(theirs)).stdout(io::stderr());
            prepare(&mut command);
            Ok((command.spawn()?, link))
        };
        let (process, link) = start().with_context(|| format!("cannot start {name}"))?;
        self.0.push(Child { name, process, link, running: true });
        Ok(self.0.len() - 1)
    }

    /// Sends a value to one child's [`Parent::recv`](super::Parent::recv).
    pub async fn send(&mut self, child: usize, value: &impl Serialize) -> Result<()> {
        match self.0[child].link.send(value).await {
            // The child has ended, and `next` will say why.
            Err(error) if error.is::<io::Error>() => Ok(()),
            result => result,
        }
    }

    /// The next event from any child, with that child's number, or `None` once all have ended
    /// well.
    ///
    /// # Errors
    ///
    /// A child failed or was killed. The error names it, rather than the peers that it took along.
    pub async fn next<E: DeserializeOwned>(&mut self) -> Result<Option<(usize, E)>> {
        let failure = match self.next_report().await? {
            None => return Ok(None),
            Some((child, Ok(event))) => return Ok(Some((child, event))),
            Some((_, Err(failure))) => failure,
        };
        if failure.blames_peer
            && let Ok(Some(cause)) = timeout(INQUEST, self.root_cause()).await
        {
            return Err(cause);
        }
        bail!(failure.message)
    }

    /// Waits for every child to end well, ignoring further events.
    pub async fn wait(&mut self) -> Result<()> {
        while self.next::<IgnoredAny>().await?.is_some() {}
        Ok(())
    }

    async fn root_cause(&mut self) -> Option<Error> {
        loop {
            match self.next_report::<IgnoredAny>().await.transpose()? {
                Err(death) => return Some(death),
                Ok((_, Err(failure))) if !failure.blames_peer => {
                    return Some(anyhow!(failure.message));
                }
                Ok(_) => {}
            }
        }
    }

    async fn next_report<E: DeserializeOwned>(
        &mut self,
    ) -> Result<Option<(usize, Result<E, Failure>)>> {
        while self.0.iter().any(|child| child.running) {
            let running = self.0.iter_mut().enumerate().filter(|(_, child)| child.running);
            let reports = running
                .map(|(number, child)| Box::pin(async move { (number, child.report().await) }));
            let ((number, report), ..) = select_all(reports).await;
            if let Some(report) = report? {
                return Ok(Some((number, report)));
            }
        }
        Ok(None)
    }
}

impl Drop for Children {
    /// Kills all before reaping any, so that none has time to complain about another.
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.process.kill();
        }
        for child in &mut self.0 {
            let _ = child.process.wait();
        }
    }
}

#[derive(Debug)]
struct Child {
    name: String,
    process: process::Child,
    link: Link,
    running: bool,
}

impl Child {
    /// `None` if it has ended well, and an error if it has ended badly without saying why.
    async fn report<E: DeserializeOwned>(&mut self) -> Result<Option<Result<E, Failure>>> {
        match self.link.recv::<Result<E, Failure>>().await? {
            Some(Ok(event)) => Ok(Some(Ok(event))),
            Some(Err(failure)) => {
                self.running = false;
                let message = format!("{}: {}", self.name, failure.message);
                Ok(Some(Err(Failure { message, ..failure })))
            }
            None => {
                self.running = false;
                // Its stdin has closed, so it is exiting and this wait is short.
                let status = self.process.wait()?;
                if !status.success() {
                    bail!("{} (pid {}) died: {status}", self.name, self.process.id());
                }
                Ok(None)
            }
        }
    }
}
