//! A connection's counters.

use std::time::Duration;

use crate::protocol::descriptor::Totals;
use crate::transfer::{Direction, Moved};

/// What an [`Endpoint`](crate::Endpoint) has done so far, on all its channels and tags, or
/// all those of a [`Context`](crate::Context) together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EndpointStats {
    /// A message counts when its send is committed, and a large frame's bytes when they have moved: not
    /// at all if the receiver declines or discards them, or the transfer fails. The message still counts.
    pub sent: Traffic,
    /// A message counts when it is announced, and its bytes as for `sent`, by the kind of memory at its
    /// sender.
    pub received: Traffic,
    /// Bytes copied through staging memory on this side, in either direction.
    pub staged_bytes: u64,
    /// The time that sends have spent waiting for the receiver to read, added up over sends. It grows
    /// while they wait. A wait that ends within the [spin time](crate::ContextBuilder::spin) is left out.
    pub credit_wait: Duration,
    /// The part of the bytes in `sent` that was lent and not copied.
    pub lent_bytes: u64,
    /// Loans that the peer has not dropped yet.
    pub loans_outstanding: u64,
    /// Bytes that went from buffer to buffer in one copy, in either direction, with a peer on this
    /// host.
    pub direct_bytes: u64,
    /// The bytes of this side's gets and puts that have succeeded. No other counter includes them.
    pub one_sided_bytes: u64,
    /// The bytes of the peer's gets and puts that this side's library has had to [serve](crate::Grant).
    pub served_bytes: u64,
}

impl EndpointStats {
    pub(super) fn count(&mut self, direction: Direction, moved: Moved) {
        let Moved { payload, direct, lent, staged } = moved;
        let traffic =
            if direction == Direction::Send { &mut self.sent } else { &mut self.received };
        traffic.host_bytes = traffic.host_bytes.wrapping_add(payload.host as u64);
        traffic.device_bytes = traffic.device_bytes.wrapping_add(payload.device as u64);
        self.direct_bytes += if direct { (payload.host + payload.device) as u64 } else { 0 };
        self.lent_bytes += if lent { payload.device as u64 } else { 0 };
        self.staged_bytes += staged as u64;
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.sent.add(&other.sent);
        self.received.add(&other.received);
        self.staged_bytes += other.staged_bytes;
        self.credit_wait += other.credit_wait;
        self.lent_bytes += other.lent_bytes;
        self.loans_outstanding += other.loans_outstanding;
        self.direct_bytes += other.direct_bytes;
        self.one_sided_bytes += other.one_sided_bytes;
        self.served_bytes += other.served_bytes;
    }
}

/// Payloads in one direction. Headers are not counted, and a tag counts as a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes in host frames.
    pub host_bytes: u64,
    /// Bytes in device frames.
    pub device_bytes: u64,
    /// Messages with no device frame.
    pub host_messages: u64,
    /// Messages with at least one device frame.
    pub device_messages: u64,
}

impl Traffic {
    fn add(&mut self, other: &Self) {
        self.host_bytes = self.host_bytes.wrapping_add(other.host_bytes);
        self.device_bytes = self.device_bytes.wrapping_add(other.device_bytes);
        self.host_messages += other.host_messages;
        self.device_messages += other.device_messages;
    }

    /// Counts a message, but for its bulk data.
    #[inline]
    pub(super) fn count(&mut self, totals: &Totals) {
        self.host_bytes = self.host_bytes.wrapping_add(totals.with_record() as u64);
        self.host_messages += u64::from(!totals.has_device);
        self.device_messages += u64::from(totals.has_device);
    }
}
