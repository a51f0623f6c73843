//! One get or put, checked against its ticket.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::memory::{AnyBuffer, Cursor, Ranges};
use crate::protocol::one_sided::{LONGEST_NOTE, Refusal};
use crate::protocol::ticket::{Access, GrantId, Ticket};
use crate::transfer::Direction;
use crate::{Result, error};

/// A put sends, and a get receives.
pub(crate) struct Operation {
    direction: Direction,
    grant: GrantId,
    ranges: Cursor,
    /// As the ticket gives it. The ranges lie within that.
    grant_len: usize,
    /// It is as long as the ranges.
    ours: AnyBuffer,
    note: Option<Vec<u8>>,
    interest: Interest,
}

impl Operation {
    pub(crate) fn new(
        direction: Direction,
        ticket: &Ticket,
        ranges: Ranges,
        ours: AnyBuffer,
        note: Option<&[u8]>,
    ) -> Result<Self> {
        let room = ours.len();
        if !ticket.access().allows(access(direction)) {
            return Err(Refusal::Denied.into());
        }
        let ranges = ranges.walk(ticket.len()).map_err(|end| {
            error!(
                OutOfBounds,
                "a range ends at {end}, and the grant has {} bytes; offsets count from the start of \
                 what was exposed, and through its pages end to end",
                ticket.len()
            )
        })?;
        let (len, grant_len) = (ranges.left(), ticket.len());
        if note.is_some_and(|note| note.len() > LONGEST_NOTE) {
            return Err(error!(
                InvalidInput,
                "a note has at most {LONGEST_NOTE} bytes; send a message"
            ));
        }
        let ours = match (direction, ours.pages()) {
            _ if room == len => ours,
            (Direction::Receive, None) if room > len => ours.fitted(len)?,
            (Direction::Receive, None) => {
                return Err(error!(
                    BufferTooSmall,
                    "a buffer of length {room} cannot hold the ranges' {len} bytes; use a longer one"
                ));
            }
            _ => {
                return Err(error!(
                    InvalidInput,
                    "the buffer has {room} bytes and the ranges have {len}; make the two agree, with \
                     a `Slice` if need be"
                ));
            }
        };
        let (note, interest) = (note.map(Vec::from), Interest::default());
        Ok(Self { direction, grant: ticket.id(), ranges, grant_len, ours, note, interest })
    }

    /// Dropping the result stops the operation at its next step.
    pub(crate) fn stop_on_drop(&self) -> impl Send + use<> {
        Stop(self.interest.clone())
    }

    pub(super) fn direction(&self) -> Direction {
        self.direction
    }

    pub(super) fn grant(&self) -> GrantId {
        self.grant
    }

    pub(super) fn ranges(&self) -> &Cursor {
        &self.ranges
    }

    pub(super) fn grant_len(&self) -> usize {
        self.grant_len
    }

    pub(super) fn len(&self) -> usize {
        self.ranges.left()
    }

    pub(super) fn ours(&self) -> &AnyBuffer {
        &self.ours
    }

    pub(super) fn note(&self) -> Option<&Vec<u8>> {
        self.note.as_ref()
    }

    pub(super) fn interest(&self) -> &Interest {
        &self.interest
    }
}

fn access(direction: Direction) -> Access {
    if direction == Direction::Send { Access::Write } else { Access::Read }
}

/// Whether anybody still waits for an operation.
#[derive(Clone, Default)]
pub(super) struct Interest(Arc<AtomicBool>);

impl Interest {
    pub(super) fn check(&self) -> Result<()> {
        if self.0.load(Ordering::Relaxed) {
            Err(error!(Aborted, "it was cancelled"))
        } else {
            Ok(())
        }
    }
}

struct Stop(Interest);

impl Drop for Stop {
    fn drop(&mut self) {
        self.0.0.store(true, Ordering::Relaxed);
    }
}
