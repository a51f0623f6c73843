//! How far a connection to a Rust peer has come towards its end, and so what may still be sent and
//! received. Bulk data that is under way holds the end back.

use super::close::{Close, Event};
use super::controls::Controls;
use super::outbox::Outbox;
use super::transfers::{Transfers, UnderWay};
use crate::connection::delivery::{PendingBulk, Refusal};
use crate::connection::ending::Ending;
use crate::progress::Deferred;
use crate::protocol::Malformed;
use crate::protocol::record::Record;
use crate::transfer::{ByKind, Direction, Route};
use crate::ucp::EndpointId;
use crate::{Error, Result, error};

pub(super) struct Lifecycle {
    outbox: Outbox,
    close: Close,
    ending: Ending,
    version: u16,
    transfers: Transfers,
    controls: Controls,
    /// For how many more transfers the connection counts as shared between bulk data and small messages.
    shared_for: u8,
    /// Bulk data for the supervisor to decline. It already counts as being received.
    unwanted: Vec<PendingBulk>,
    /// The peer has ended the connection, and starts no more GPU copies.
    peer_aborted: bool,
}

impl Lifecycle {
    pub(super) fn new(endpoint: EndpointId, route: &Route) -> Self {
        Self {
            outbox: Outbox::new(endpoint, route),
            close: Close::default(),
            ending: Ending::new(route.peer_addr),
            version: route.link.version,
            transfers: Transfers::default(),
            controls: Controls::default(),
            shared_for: 0,
            unwanted: Vec::new(),
            peer_aborted: false,
        }
    }

    #[inline(always)]
    pub(super) fn outbox(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    #[inline(always)]
    pub(super) fn close(&self) -> &Close {
        &self.close
    }

    pub(super) fn ending(&mut self) -> &mut Ending {
        &mut self.ending
    }

    #[inline(always)]
    pub(super) fn has_ended(&self) -> bool {
        self.ending.reason().is_some()
    }

    /// Whether the peer knows Cancel, Decline, Want and Unwant.
    pub(super) fn peer_takes_requests(&self) -> bool {
        self.version >= 3
    }

    pub(super) fn transfers(&mut self) -> &mut Transfers {
        &mut self.transfers
    }

    pub(super) fn controls(&mut self) -> &mut Controls {
        &mut self.controls
    }

    /// The supervisor is woken by the first, and starts their reader.
    pub(super) fn control_arrived(&mut self, record: &[u8], later: &mut Deferred) {
        if self.controls.push(record, later) {
            self.ending.notify(later);
        }
    }

    pub(super) fn is_cancelled(&self, direction: Direction, tag: u64) -> bool {
        self.transfers.is_cancelled(direction, tag as u32)
    }

    /// Sends a control record, unless the peer has no more use for any.
    pub(super) fn tell(&mut self, record: Record<'_>) {
        if self.close.is_unsettled() {
            self.outbox.queue(record);
        }
    }

    #[inline(always)]
    pub(super) fn check_open(&self) -> Result<()> {
        match self.ending.reason() {
            Some(failure) => Err(failure.clone()),
            None if !self.close.may_send() => Err(self.closed_error()),
            None => Ok(()),
        }
    }

    /// Why nothing more will arrive, if so.
    #[inline]
    pub(super) fn end(&self) -> Option<Error> {
        match self.close.may_receive() {
            true => self.ending.reason().cloned(),
            false => Some(self.closed_error()),
        }
    }

    #[cold]
    pub(super) fn closed_error(&self) -> Error {
        if !self.close.peer_left_some() {
            return self.ending.closed_error();
        }
        let peer = self.ending.peer();
        error!(Closed, "{peer} closed the connection without receiving all that was sent")
    }

    pub(super) fn advance(&mut self, event: Event, later: &mut Deferred) {
        self.close.handle(event);
        while let Some(record) = self.close.poll_transmit() {
            self.outbox.queue(record);
        }
        if !self.close.may_send() {
            self.ending.notify(later);
        }
    }

    /// The peer's Settled has arrived.
    pub(super) fn settled(
        &mut self,
        complete: bool,
        later: &mut Deferred,
    ) -> Result<(), Malformed> {
        self.close.handle_settled(complete)?;
        self.ending.notify(later);
        Ok(())
    }

    /// Ends the connection, and returns its first reason for ending.
    pub(super) fn fail(&mut self, error: Error, later: &mut Deferred) -> Error {
        self.close.handle(Event::Ended);
        self.controls.readers().wake_all(later);
        self.ending.notify(later);
        self.ending.end(error)
    }

    #[inline(always)]
    pub(super) fn note_message(&mut self, has_bulk: bool, event: Event) {
        if has_bulk {
            self.close.handle(event);
        } else if self.close.is_moving_bulk() {
            self.shared_for = 3;
        }
    }

    pub(super) fn is_shared(&self) -> bool {
        self.shared_for > 0
    }

    pub(super) fn start_receiving(&mut self, tag: u64, declined: ByKind) -> Result<()> {
        if !self.close.is_unsettled() {
            return Err(self.ending.reason().cloned().unwrap_or_else(|| self.closed_error()));
        }
        self.close.handle(Event::ReceiveStarted);
        let transfer = tag as u32;
        self.transfers.start(Direction::Receive, transfer, 0);
        if declined != ByKind::default() && self.peer_takes_requests() {
            let (host, device) = (declined.host as u64, declined.device as u64);
            self.tell(Record::Decline { transfer, host, device });
        }
        Ok(())
    }

    /// Stops the receive that has this number.
    pub(super) fn cancel(&mut self, transfer: u32, refusal: Refusal) {
        if self.transfers.cancel(Direction::Receive, transfer, refusal)
            && self.peer_takes_requests()
        {
            self.tell(Record::Cancel { transfer, declined: refusal == Refusal::Declined });
        }
    }

    /// The application has let go of the connection, so what cancelled receives left moving is in vain.
    pub(super) fn cancel_all(&mut self) {
        self.transfers.receives().into_iter().for_each(|one| self.cancel(one, Refusal::Discarded));
    }

    pub(super) fn transferred(
        &mut self,
        direction: Direction,
        tag: u64,
        later: &mut Deferred,
    ) -> UnderWay {
        self.shared_for = self.shared_for.saturating_sub(1);
        let sent = direction == Direction::Send;
        self.advance(if sent { Event::SendEnded } else { Event::ReceiveEnded }, later);
        self.transfers.end(direction, tag as u32)
    }

    /// Has the supervisor release the sender of bulk data that nobody will read. As with a small
    /// message that is dropped unread, the send succeeds, and the next one on its channel fails.
    pub(super) fn decline(&mut self, pending: PendingBulk, later: &mut Deferred) {
        if self.start_receiving(pending.tag, ByKind::default()).is_ok() {
            self.cancel(pending.tag as u32, Refusal::Declined);
            self.unwanted.push(pending);
            self.ending.notify(later);
        }
    }

    /// What the supervisor has to decline next, or `None` once the connection is over. The outer
    /// `None` means that it must wait.
    pub(super) fn next_unwanted(&mut self) -> Option<Option<PendingBulk>> {
        let unwanted = self.unwanted.pop();
        (unwanted.is_some() || self.ending.reason().is_some() || self.close.is_over())
            .then_some(unwanted)
    }

    pub(super) fn has_peer_aborted(&self) -> bool {
        self.peer_aborted
    }

    pub(super) fn note_peer_aborted(&mut self) {
        self.peer_aborted = true;
    }

    /// Asks the peer to start no more GPU copies.
    pub(super) fn send_abort(&mut self) {
        self.outbox.queue(Record::Abort);
    }
}
