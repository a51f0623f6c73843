//! The reading end of a shuffle.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::Stream;

use super::exchange::Exchange;
use crate::group::Group;
use crate::process::fork::{self, ProcessBound};
use crate::progress::pace;
use crate::{Message, Result};

/// Gives the messages of this rank's partitions of a [shuffle](Group::shuffle), as they arrive. Those
/// from one rank come in the order in which they were inserted.
///
/// As a [`Stream`] it ends when the shuffle is complete, or after an error. Dropping it discards the
/// rest of this rank's messages, and the other ranks go on. Keeping it unread stops them, and so every
/// rank's [`close`](Group::close).
pub struct ShuffleReader {
    /// Keeps the group's tasks running.
    _group: Group,
    exchange: ProcessBound<Arc<Exchange>>,
    has_failed: bool,
}

impl ShuffleReader {
    pub(super) fn new(group: Group, exchange: Arc<Exchange>) -> Self {
        Self { _group: group, exchange: ProcessBound::new(exchange), has_failed: false }
    }

    /// The next message and its partition, which then counts against the budget no more. `None` means
    /// that every rank has finished, and that all that they inserted for this one has been read.
    ///
    /// # Errors
    ///
    /// [`Reset`](crate::ErrorKind::Reset) if a rank has cut the shuffle short, or the
    /// [group's failure](Group::failed). Every later call gives the same.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the message goes to the next receive.
    pub async fn recv(&mut self) -> Result<Option<(usize, Message)>> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    fn poll_recv(&self, cx: &mut Context<'_>) -> Poll<Result<Option<(usize, Message)>>> {
        fork::check()?;
        // The shuffle's task may need this thread, to grant the room that reading has made.
        ready!(pace::poll_proceed(cx));
        self.exchange.poll_next(cx)
    }
}

impl Stream for ShuffleReader {
    type Item = Result<(usize, Message)>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_failed {
            return Poll::Ready(None);
        }
        let next = ready!(self.poll_recv(cx));
        self.has_failed = next.is_err();
        Poll::Ready(next.transpose())
    }
}

impl Drop for ShuffleReader {
    fn drop(&mut self) {
        self.exchange.own().into_iter().for_each(|exchange| exchange.stop_reading());
    }
}

impl fmt::Debug for ShuffleReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ShuffleReader").field(&self.exchange.id()).finish()
    }
}
