//! The inserting end of a shuffle.

use std::fmt;
use std::sync::Arc;

use tokio::sync::mpsc::UnboundedSender;

use super::budget::{self, UNIT};
use super::driver::abort;
use super::exchange::{Exchange, Item};
use crate::group::Group;
use crate::process::fork::{self, ProcessBound};
use crate::progress::pace;
use crate::{Message, Result, error};

/// Takes this rank's messages for a [shuffle](Group::shuffle). Any number of tasks can share one.
///
/// **Dropping it before [`finish`](Self::finish) fails the shuffle on every rank**, so that no reader
/// takes a part for the whole.
pub struct ShuffleWriter {
    group: Group,
    exchange: ProcessBound<Arc<Exchange>>,
    /// To the shuffle's task, for each rank but this one.
    queues: ProcessBound<Vec<Option<UnboundedSender<Item>>>>,
    /// The units of the largest message that fits every rank's budget.
    largest: u32,
}

impl ShuffleWriter {
    pub(super) fn new(
        group: Group,
        exchange: Arc<Exchange>,
        queues: Vec<Option<UnboundedSender<Item>>>,
        largest: u32,
    ) -> Self {
        let (exchange, queues) = (ProcessBound::new(exchange), ProcessBound::new(queues));
        Self { group, exchange, queues, largest }
    }

    /// Queues `message` for rank `partition % size`, and waits while that would pass the budget. It is
    /// sent in the background; one for this rank is handed to the reader as it is.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such partition, or
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) if the message does not fit half of some
    /// rank's budget; the shuffle goes on after both. Otherwise, the reason why it has failed.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: a message whose call has not returned is not inserted.
    pub async fn insert(&self, partition: usize, message: Message) -> Result<()> {
        fork::check()?;
        let Some(owner) = self.exchange.owner(partition) else {
            let count = self.exchange.partitions();
            return Err(error!(
                InvalidInput,
                "there is no partition {partition}: the shuffle has {count}"
            ));
        };
        let units = budget::units(&message);
        if units > self.largest {
            return Err(error!(
                LimitExceeded,
                "the message takes {} bytes, and half of the shuffle's smallest budget is {}; split \
                 it, or raise the budget",
                units as usize * UNIT,
                self.largest as usize * UNIT
            ));
        }
        // The shuffle's task may need this thread.
        pace::copied(units as usize * UNIT);
        pace::proceed().await;
        self.exchange.reserve(units).await?;
        let item = Item { partition, message, units, is_ours: true };
        match &self.queues[owner] {
            None => self.exchange.deliver(item),
            Some(queue) if queue.send(item).is_ok() => {}
            Some(_) => return Err(self.exchange.failed().await),
        }
        Ok(())
    }

    /// Says that this rank has no more, and waits until all has been sent. That takes the other ranks'
    /// readers, so run it beside this rank's, and not before it.
    ///
    /// # Errors
    ///
    /// The reason why the shuffle has failed.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the sending goes on in the background, and [`Group::close`] waits for it.
    pub async fn finish(mut self) -> Result<()> {
        fork::check()?;
        if self.exchange.has_failed() {
            return Err(self.exchange.failed().await);
        }
        self.exchange.note_finishing();
        self.queues.clear();
        self.exchange.sent().await
    }

    /// Fails the shuffle on every rank, unless this has finished.
    pub(super) fn abort(&self, reason: &str) {
        if let Some(exchange) = self.exchange.own().filter(|exchange| !exchange.is_finishing()) {
            abort(self.group.mesh(), exchange, reason, None);
        }
    }
}

impl Drop for ShuffleWriter {
    fn drop(&mut self) {
        self.abort("its writer was dropped before `finish`");
    }
}

impl fmt::Debug for ShuffleWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ShuffleWriter").field(&self.exchange.id()).finish()
    }
}
