//! A connection's counters.

use std::time::Duration;

use crate::protocol::descriptor::Totals;

/// What an [`Endpoint`](crate::Endpoint) has done so far, on all its channels and tags, or
/// all those of a [`Context`](crate::Context) together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EndpointStats {
    /// Counted when a send is committed.
    pub sent: Traffic,
    /// Counted when a tag or message is announced, by the memory kind at its sender.
    pub received: Traffic,
    /// Bytes copied through staging memory on this side, in either direction.
    pub staged_bytes: u64,
    /// The time that sends have spent waiting for the receiver to read, added up over sends.
    pub credit_wait: Duration,
    /// The part of `sent.host_bytes` that was lent and not copied.
    pub lent_bytes: u64,
    /// Loans that the peer has not dropped yet.
    pub loans_outstanding: u64,
    /// Bytes that went from buffer to buffer in one copy, in either direction, with a peer on this
    /// host.
    pub direct_bytes: u64,
}

impl EndpointStats {
    pub(super) fn add(&mut self, other: &Self) {
        self.sent.add(&other.sent);
        self.received.add(&other.received);
        self.staged_bytes += other.staged_bytes;
        self.credit_wait += other.credit_wait;
        self.lent_bytes += other.lent_bytes;
        self.loans_outstanding += other.loans_outstanding;
        self.direct_bytes += other.direct_bytes;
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

    #[inline]
    pub(super) fn count(&mut self, totals: &Totals) {
        self.host_bytes = self.host_bytes.wrapping_add((totals.payload - totals.on_device) as u64);
        self.device_bytes = self.device_bytes.wrapping_add(totals.on_device as u64);
        self.host_messages += u64::from(!totals.has_device);
        self.device_messages += u64::from(totals.has_device);
    }
}
