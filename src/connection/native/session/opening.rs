//! Opening, accepting and ending channels, and telling the peer.

use std::iter::empty;

use super::Session;
use crate::connection::delivery::Charge;
use crate::connection::inbox::Inbox;
use crate::connection::native::channels::End;
use crate::memory::Message;
use crate::progress::{Deferred, Io, shutdown};
use crate::protocol::record::Record;
use crate::protocol::{Malformed, credit};
use crate::{Error, Result};

impl Session {
    pub(crate) fn open_channel(&mut self, io: &mut Io<'_>, header: &[u8]) -> Result<u32> {
        self.check_open()?;
        let worker = io.worker.as_mut().ok_or_else(shutdown)?;
        let channel = self.channels.open()?;
        self.flows.open(channel);
        // A new flow is always admitted.
        self.admit(channel, credit::charge(header.len(), 0, false), 0)?;
        self.outbox.send(worker, |out| Record::Open { channel, header }.encode(out), empty(), 0);
        Ok(channel)
    }

    pub(crate) fn accept_channel(&mut self) -> Option<Result<(u32, Message)>> {
        let Some((id, header)) = self.channels.accept() else { return self.end().map(Err) };
        let credit = credit::charge(header.raw_header().len(), 0, false);
        self.credit(id, Charge { credit, eager: 0 });
        Some(Ok((id, header)))
    }

    /// A `reason` makes this a reset.
    pub(crate) fn end_sending(&mut self, id: u32, reason: Option<&str>, later: &mut Deferred) {
        if self.channels.is_open(id, End::OurSending) {
            let _ = self.note_end(id, End::OurSending, reason, later);
            self.tell(Record::End { channel: id, reason });
        }
    }

    pub(crate) fn stop_reading(&mut self, id: u32, reason: Option<&str>, later: &mut Deferred) {
        let Some(unread) = self.channels.inbox_if_read(id).map(Inbox::take_all) else { return };
        let _ = self.note_end(id, End::OurReading, reason, later);
        self.tell(Record::Stop { channel: id, reason });
        unread.into_iter().for_each(|delivery| self.drop_unread(id, delivery, later));
    }

    pub(crate) fn drop_channel_half(&mut self, id: u32, later: &mut Deferred) {
        if self.channels.drop_half(id, later) {
            self.flows.remove(id, later);
        }
    }

    /// Why nothing more can be sent on the channel, if so.
    pub(crate) fn channel_refusal(&self, id: u32) -> Option<Error> {
        self.channels.refusal(id).or_else(|| self.check_open().err())
    }

    pub(super) fn note_end(
        &mut self,
        id: u32,
        end: End,
        reason: Option<&str>,
        later: &mut Deferred,
    ) -> Result<(), Malformed> {
        let gone = self.channels.end(id, end, reason, later)?;
        self.flows.senders(id).into_iter().for_each(|senders| senders.wake_all(later));
        if gone {
            self.flows.remove(id, later);
        }
        Ok(())
    }

    pub(super) fn tell(&mut self, record: Record<'_>) {
        if self.close.is_unsettled() {
            self.outbox.queue(record);
        }
    }
}
