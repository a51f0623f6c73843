//! Whose turn it is to send, and what a send does to the accounts.

use std::time::Instant;

use super::{Commit, Session, mark};
use crate::Result;
use crate::connection::inbox::Source;
use crate::connection::native::close::Event;
use crate::connection::native::flow::Flows;
use crate::connection::native::outbox::Outbox;
use crate::progress::{Io, shutdown};
use crate::protocol::record::TAGS;
use crate::ucp::Worker;

impl Session {
    /// Has `send` put a record on the wire, if it is this sender's turn and there is credit.
    /// `None` if the sender must wait, which it has then done since `blocked`.
    #[inline(always)]
    pub(crate) fn try_commit(
        &mut self,
        io: &mut Io<'_>,
        Commit { flow, charge, totals }: Commit,
        ahead: usize,
        blocked: &mut Option<Instant>,
        send: impl FnOnce(&mut Outbox, &mut Worker),
    ) -> Option<Result<()>> {
        match (self.admit(flow, charge, ahead), &mut io.worker) {
            (Err(error), _) => Some(Err(error)),
            (_, None) => Some(Err(shutdown())),
            (Ok(false), _) => {
                blocked.get_or_insert_with(Instant::now);
                None
            }
            (Ok(true), Some(worker)) => {
                send(&mut self.outbox, worker);
                self.note_message(totals.has_bulk, Event::SendStarted);
                self.stats.sent.count(&totals);
                self.stats.lent_bytes += totals.lent as u64;
                if let Some(since) = blocked.take() {
                    self.stats.credit_wait += since.elapsed();
                }
                Some(Ok(()))
            }
        }
    }

    #[inline(always)]
    pub(super) fn note_message(&mut self, has_bulk: bool, event: Event) {
        if has_bulk {
            self.close.handle(event);
        } else if self.close.is_moving_bulk() {
            self.shared_for = 3;
        }
    }

    pub(crate) fn flows(&mut self) -> &mut Flows {
        &mut self.flows
    }

    /// The mark by which the peer would show that it is polling for our next message, if that goes to
    /// `source`.
    pub(crate) fn next_mark(&self, source: Source) -> u32 {
        mark(source, self.stats.sent.host_messages + self.stats.sent.device_messages)
    }

    #[inline(always)]
    pub(super) fn admit(&mut self, flow: u32, charge: usize, ahead: usize) -> Result<bool> {
        self.check_open()?;
        if flow != TAGS {
            self.channels.check_sending(flow)?;
        }
        if ahead > 0 {
            return Ok(false);
        }
        let Err(blocked) = self.flows.spend(flow, charge) else { return Ok(true) };
        blocked.into_iter().for_each(|record| self.outbox.queue(record));
        Ok(false)
    }

    #[inline(always)]
    pub(super) fn check_open(&self) -> Result<()> {
        match self.ending.reason() {
            Some(failure) => Err(failure.clone()),
            None if !self.close.may_send() => Err(self.closed_error()),
            None => Ok(()),
        }
    }
}
