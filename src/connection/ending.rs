//! How a connection has ended, and who waits to learn that.

use std::net::SocketAddr;
use std::time::Duration;

use crate::progress::{Deferred, WaitQueue};
use crate::{Error, Result, error};

/// How long UCX gets to close an endpoint, or a peer to acknowledge our last record.
pub(super) const TEARDOWN_STEP: Duration = Duration::from_secs(1);

pub(crate) struct Ending {
    /// What errors call the peer.
    peer: String,
    /// This side's application has asked for the close.
    requested: bool,
    /// Why the connection ended, even if gracefully.
    reason: Option<Error>,
    /// It ended with all that we sent at the peer.
    delivered: bool,
    torn_down: bool,
    /// The tasks that wait for a step towards the end.
    watchers: WaitQueue,
}

impl Ending {
    pub(super) fn new(peer_addr: SocketAddr) -> Self {
        Self {
            peer: peer_addr.to_string(),
            requested: false,
            reason: None,
            delivered: false,
            torn_down: false,
            watchers: WaitQueue::default(),
        }
    }

    pub(super) fn peer(&self) -> &str {
        &self.peer
    }

    pub(super) fn name_peer(&mut self, name: String) {
        self.peer = name;
    }

    /// Notes that the application wants to close, and says whether that is news.
    pub(super) fn request(&mut self) -> bool {
        !std::mem::replace(&mut self.requested, true)
    }

    pub(super) fn is_requested(&self) -> bool {
        self.requested
    }

    #[inline]
    pub(super) fn reason(&self) -> Option<&Error> {
        self.reason.as_ref()
    }

    /// Returns the first reason that was given.
    pub(super) fn end(&mut self, reason: Error) -> Error {
        self.reason.get_or_insert(reason).clone()
    }

    /// Notes that all that was sent has arrived, unless the connection has already failed.
    pub(super) fn note_delivered(&mut self) {
        self.delivered |= self.reason.is_none();
    }

    pub(super) fn note_torn_down(&mut self, later: &mut Deferred) {
        self.torn_down = true;
        self.notify(later);
    }

    /// What `close` returns. A success waits for the teardown, so that the process can exit at once.
    pub(super) fn outcome(&self) -> Option<Result<()>> {
        match &self.reason {
            Some(_) if self.delivered => self.torn_down.then_some(Ok(())),
            reason => reason.clone().map(Err),
        }
    }

    #[cold]
    pub(super) fn closed_error(&self) -> Error {
        error!(Closed, "the connection to {} has been closed", self.peer)
    }

    pub(super) fn watchers(&mut self) -> &mut WaitQueue {
        &mut self.watchers
    }

    pub(super) fn notify(&self, later: &mut Deferred) {
        self.watchers.wake_all(later);
    }
}
