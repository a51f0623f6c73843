//! One rank's part in one collective.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::{Either, select};
use tokio::sync::MutexGuard;

use crate::group::connect;
use crate::group::link::Link;
use crate::group::mesh::Mesh;
use crate::group::roster::Roster;
use crate::group::wire::{Call, Cause, Failure};
use crate::process::fork;
use crate::{Context, Error, Incoming, Message, Result};

/// The other ranks count on it, so dropping it before it has run fails the group.
pub(in crate::group) struct Round<'a> {
    mesh: &'a Arc<Mesh>,
    call: Call,
    is_over: AtomicBool,
    _turn: MutexGuard<'a, ()>,
}

impl<'a> Round<'a> {
    pub(in crate::group) fn new(mesh: &'a Arc<Mesh>, call: Call, turn: MutexGuard<'a, ()>) -> Self {
        Self { mesh, call, is_over: AtomicBool::new(false), _turn: turn }
    }

    /// Runs the collective's steps, unless the group fails first. If they fail, so does the group.
    pub(in crate::group) async fn run<T>(
        &self,
        steps: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let outcome = match select(pin!(steps), pin!(self.mesh.failed())).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right((error, _)) => Err(error),
        };
        self.is_over.store(true, Ordering::Relaxed);
        if let Err(error) = &outcome {
            self.give_up(&error.to_string());
        }
        outcome
    }

    pub(in crate::group) fn number(&self) -> u64 {
        self.call.number
    }

    pub(super) fn roster(&self) -> &Roster {
        self.mesh.roster()
    }

    pub(super) fn context(&self) -> &Context {
        self.mesh.context()
    }

    /// Makes a message ready to send, to any number of ranks.
    pub(super) fn wrap(&self, message: Message) -> Wrapped {
        Wrapped(self.call.wrap(message))
    }

    pub(super) async fn send(&self, to: usize, Wrapped(message): Wrapped) -> Result<()> {
        let link = self.link(to).await?;
        match link.collectives().send_message(message).await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.explain(link, error).await),
        }
    }

    pub(super) async fn recv(&self, from: usize) -> Result<Message> {
        let link = self.link(from).await?;
        let received = link.collectives_receiver().await.recv_message().await;
        self.check(link, received).await
    }

    /// Like [`recv`](Self::recv), but `place` chooses where the frames land.
    pub(super) async fn recv_placed(
        &self,
        from: usize,
        place: impl FnOnce(&mut Incoming),
    ) -> Result<Message> {
        let link = self.link(from).await?;
        let received = async {
            let incoming = link.collectives_receiver().await.recv_header().await?;
            let Some(mut incoming) = incoming else { return Ok(None) };
            place(&mut incoming);
            incoming.accept().await.map(Some)
        };
        self.check(link, received.await).await
    }

    /// Both ranks know that they need the link, so only the lower dials.
    async fn link(&self, rank: usize) -> Result<&'a Link> {
        let linked = match self.mesh.link(rank) {
            Some(link) => return Ok(link),
            None if self.roster().rank() < rank => Box::pin(connect::link(self.mesh, rank)).await,
            None => Box::pin(self.mesh.linked(rank)).await,
        };
        linked.map_err(|error| self.mesh.error().unwrap_or(error))
    }

    async fn check(&self, link: &Link, received: Result<Option<Message>>) -> Result<Message> {
        let rank = link.rank();
        match received.map(|message| message.and_then(Call::unwrap)) {
            Ok(Some((call, message))) if call == self.call => return Ok(message),
            Ok(Some((theirs, _))) => {
                let text = format!(
                    "rank {rank} called {theirs} where rank {} called {}; call the same collectives \
                     in the same order on every rank",
                    self.roster().rank(),
                    self.call
                );
                self.mesh.fail(Failure { rank, cause: Cause::OutOfStep, text });
            }
            Ok(None) => self.mesh.reject(rank, "a collective's message that makes no sense"),
            Err(error) => return Err(self.explain(link, error).await),
        }
        Err(Box::pin(self.mesh.failed()).await)
    }

    /// Boxed, to keep the futures of the usual case small.
    fn explain(&self, link: &Link, error: Error) -> impl Future<Output = Error> {
        Box::pin(async move {
            if !link.hear_out(&error).await {
                return error;
            }
            self.mesh.lose(link.rank(), error);
            self.mesh.failed().await
        })
    }

    fn give_up(&self, reason: &str) {
        if fork::check().is_ok() && self.mesh.error().is_none() {
            let rank = self.roster().rank();
            let text = format!("rank {rank} gave up {}: {reason}", self.call);
            self.mesh.fail(Failure { rank, cause: Cause::GaveUp, text });
        }
    }
}

impl Drop for Round<'_> {
    fn drop(&mut self) {
        if !*self.is_over.get_mut() {
            self.give_up("it was cancelled; let every collective run to its end");
        }
    }
}

/// A message with its collective's prefix.
#[derive(Clone)]
pub(super) struct Wrapped(Message);
