//! Flow control. A record is charged to its flow and to the connection until it has been received.
//!
//! A flow with nothing unread may always send one record. So a record larger than the window still
//! goes, and stalled flows that fill the connection's share cannot stop the others.

use super::Malformed;
use super::limits::Limits;

/// The receiver's cost of queueing a record.
const PER_RECORD: usize = 256;
/// Its cost of a frame that has no bytes in the record.
const PER_FRAME: usize = 64;
/// Small bulk data is sent eagerly, and waits inside the receiver's UCX.
const PER_TRANSFER: usize = 8192;

/// The charge for a record that carries `bytes` of header and payload, and describes `frames`.
#[inline]
pub fn charge(bytes: usize, frames: usize, has_bulk: bool) -> usize {
    PER_RECORD + bytes + frames * PER_FRAME + usize::from(has_bulk) * PER_TRANSFER
}

/// One flow's account, in both directions.
#[derive(Debug, Default)]
pub struct Window {
    /// Sent, and not credited back.
    sent: usize,
    /// We have said that we are blocked, and had no credit since.
    asked: bool,
    /// Arrived, and not credited back.
    arrived: usize,
    /// The part of that which the application has received.
    read: usize,
    /// The peer has said that it is blocked.
    urgent: bool,
}

/// Why a record cannot be sent yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// Credit might never come unless the peer is told.
    pub tell_peer: bool,
    /// The connection's credit is short, and any flow's may make up for it.
    pub crowded: bool,
}

/// The connection's account.
#[derive(Debug)]
pub struct Credits {
    ours: Limits,
    theirs: Limits,
    total: Window,
}

impl Credits {
    pub fn new(ours: Limits, theirs: Limits) -> Self {
        Self { ours, theirs, total: Window::default() }
    }

    #[inline]
    pub fn spend(&mut self, flow: &mut Window, charge: usize) -> Result<(), Refusal> {
        let crowded = self.total.sent + charge > self.theirs.unread;
        if flow.sent > 0 && (crowded || flow.sent + charge > self.theirs.window) {
            // The peer holds back less than a quarter of the window, which only these can need.
            let stuck = crowded || charge > self.theirs.window / 2;
            return Err(Refusal {
                crowded,
                tell_peer: stuck && !std::mem::replace(&mut flow.asked, true),
            });
        }
        flow.sent += charge;
        self.total.sent += charge;
        Ok(())
    }

    /// `flow` is `None` if its channel has gone.
    pub fn refund(
        &mut self,
        flow: Option<&mut Window>,
        window: u64,
        connection: u64,
    ) -> Result<(), Malformed> {
        let subtract = |account: &mut Window, amount| {
            let left = account.sent.checked_sub(super::size(amount));
            account.sent = left.ok_or(Malformed("more credit came back than was spent"))?;
            account.asked = false;
            Ok(())
        };
        flow.map_or(Ok(()), |flow| subtract(flow, window))?;
        subtract(&mut self.total, connection)
    }

    #[inline]
    pub fn arrived(&mut self, flow: &mut Window, charge: usize) -> Result<(), Malformed> {
        let was_empty = flow.arrived == 0;
        flow.arrived += charge;
        self.total.arrived += charge;
        if !was_empty && (flow.arrived > self.ours.window || self.total.arrived > self.ours.unread)
        {
            return Err(Malformed("it sent more than its credit"));
        }
        Ok(())
    }

    /// Notes that the peer is blocked. Returns the credit to send, as [`read`](Self::read) does.
    pub fn blocked(&mut self, flow: &mut Window) -> Option<(u64, u64)> {
        flow.urgent = true;
        self.read(flow, 0)
    }

    /// Notes that a record was received. Returns the credit to send, if it is time to: the flow's,
    /// and the connection's.
    #[inline]
    pub fn read(&mut self, flow: &mut Window, charge: usize) -> Option<(u64, u64)> {
        flow.read += charge;
        self.total.read += charge;
        let due = flow.read >= self.ours.window / 4
            || self.total.read >= self.ours.unread / 4
            || (flow.urgent && flow.read == flow.arrived);
        if !due {
            return None;
        }
        flow.urgent = false;
        let pay = |account: &mut Window| {
            account.arrived -= account.read;
            std::mem::take(&mut account.read) as u64
        };
        Some((pay(flow), pay(&mut self.total)))
    }
}
