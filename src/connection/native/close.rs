//! The close, as a state machine without I/O: events go in, and the records to send come out.
//!
//! Each side sends Goodbye when it will send no more messages, and Settled when it will receive no
//! more bulk data. The connection is over once both have sent Settled.

use crate::protocol::Malformed;
use crate::protocol::record::Record;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Event {
    /// This side's application asks for the close.
    Close,
    /// The connection has ended, and nothing more is sent.
    Ended,
    /// The peer's Goodbye has arrived.
    Goodbye,
    /// Bulk data of ours has been announced, and has then left or failed.
    SendStarted,
    SendEnded,
    /// The peer holds bulk data ready, which this side starts to receive or decline, and finishes.
    Announced,
    ReceiveStarted,
    ReceiveEnded,
}

/// What one side has said.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum Said {
    #[default]
    Nothing,
    Goodbye,
    /// With whether it took all of the other's bulk data.
    Settled(bool),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Close {
    ours: Said,
    theirs: Said,
    requested: bool,
    ended: bool,
    /// Bulk transfers: ours under way, the peer's under way, and the peer's not yet started.
    sending: usize,
    receiving: usize,
    announced: usize,
}

impl Close {
    #[inline]
    pub(super) fn handle(&mut self, event: Event) {
        match event {
            Event::Close => self.requested = true,
            Event::Ended => self.ended = true,
            Event::Goodbye if self.theirs == Said::Nothing => self.theirs = Said::Goodbye,
            Event::Goodbye => {}
            Event::SendStarted => self.sending += 1,
            Event::SendEnded => self.sending -= 1,
            Event::Announced => self.announced += 1,
            Event::ReceiveStarted => {
                (self.announced, self.receiving) = (self.announced - 1, self.receiving + 1)
            }
            Event::ReceiveEnded => self.receiving -= 1,
        }
    }

    /// The peer's Settled has arrived.
    pub(super) fn handle_settled(&mut self, complete: bool) -> Result<(), Malformed> {
        if self.theirs == Said::Nothing {
            return Err(Malformed("a record is out of place"));
        }
        self.theirs = Said::Settled(complete);
        Ok(())
    }

    /// The next record that is due. The caller sends it.
    pub(super) fn poll_transmit(&mut self) -> Option<Record<'static>> {
        // The application gets to take what has been announced, unless it has closed.
        let quiet = self.receiving == 0 && (self.announced == 0 || self.requested);
        let complete = self.announced == 0;
        let (said, record) = match self.ours {
            _ if self.ended => return None,
            Said::Nothing if self.requested || !self.may_receive() => {
                (Said::Goodbye, Record::Goodbye)
            }
            Said::Goodbye if quiet && !self.may_receive() => {
                (Said::Settled(complete), Record::Settled { complete })
            }
            _ => return None,
        };
        self.ours = said;
        Some(record)
    }

    #[inline]
    pub(super) fn is_moving_bulk(&self) -> bool {
        self.sending + self.receiving > 0
    }

    /// Whether new messages may be sent.
    #[inline]
    pub(super) fn may_send(&self) -> bool {
        self.ours == Said::Nothing
    }

    /// Whether new messages may arrive.
    #[inline]
    pub(super) fn may_receive(&self) -> bool {
        self.theirs == Said::Nothing
    }

    /// Whether this side may still start on bulk data, and tell the peer of its channels.
    pub(super) fn is_unsettled(&self) -> bool {
        !self.ended && !matches!(self.ours, Said::Settled(_))
    }

    /// Once both sides have settled: whether the peer has all that this side sent.
    pub(super) fn outcome(&self) -> Option<bool> {
        match (self.ours, self.theirs) {
            (Said::Settled(_), Said::Settled(complete)) => Some(complete),
            _ => None,
        }
    }

    pub(super) fn peer_left_some(&self) -> bool {
        self.theirs == Said::Settled(false)
    }

    /// Whether the endpoints can be closed. A send that the peer took may have yet to hear of that,
    /// and one that it left never will.
    pub(super) fn is_over(&self) -> bool {
        self.outcome().is_some_and(|complete| self.sending == 0 || !complete)
    }
}

#[cfg(test)]
mod tests;
