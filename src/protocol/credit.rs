//! Flow control. A record is charged to its lane and to the connection until it has been received.
//!
//! A lane with nothing unread may always send one record. So a record larger than the window still
//! goes, and stalled lanes that fill the connection's share cannot stop the others.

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

/// One lane's account, in both directions.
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
    /// The connection's credit is short, and any lane's may make up for it.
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
    pub fn spend(&mut self, lane: &mut Window, charge: usize) -> Result<(), Refusal> {
        let crowded = self.total.sent + charge > self.theirs.unread;
        if lane.sent > 0 && (crowded || lane.sent + charge > self.theirs.window) {
            // The peer holds back less than a quarter of the window, which only these can need.
            let stuck = crowded || charge > self.theirs.window / 2;
            return Err(Refusal {
                crowded,
                tell_peer: stuck && !std::mem::replace(&mut lane.asked, true),
            });
        }
        lane.sent += charge;
        self.total.sent += charge;
        Ok(())
    }

    /// `lane` is `None` if its channel has gone.
    pub fn refund(
        &mut self,
        lane: Option<&mut Window>,
        window: u64,
        connection: u64,
    ) -> Result<(), Malformed> {
        let subtract = |account: &mut Window, amount| {
            let left = account.sent.checked_sub(super::size(amount));
            account.sent = left.ok_or(Malformed("more credit came back than was spent"))?;
            account.asked = false;
            Ok(())
        };
        lane.map_or(Ok(()), |lane| subtract(lane, window))?;
        subtract(&mut self.total, connection)
    }

    #[inline]
    pub fn arrived(&mut self, lane: &mut Window, charge: usize) -> Result<(), Malformed> {
        let was_empty = lane.arrived == 0;
        lane.arrived += charge;
        self.total.arrived += charge;
        if !was_empty && (lane.arrived > self.ours.window || self.total.arrived > self.ours.unread)
        {
            return Err(Malformed("it sent more than its credit"));
        }
        Ok(())
    }

    /// Notes that the peer is blocked. Returns the credit to send, as [`read`](Self::read) does.
    pub fn blocked(&mut self, lane: &mut Window) -> Option<(u64, u64)> {
        lane.urgent = true;
        self.read(lane, 0)
    }

    /// Notes that a record was received. Returns the credit to send, if it is time to: the lane's,
    /// and the connection's.
    #[inline]
    pub fn read(&mut self, lane: &mut Window, charge: usize) -> Option<(u64, u64)> {
        lane.read += charge;
        self.total.read += charge;
        let due = lane.read >= self.ours.window / 4
            || self.total.read >= self.ours.unread / 4
            || (lane.urgent && lane.read == lane.arrived);
        if !due {
            return None;
        }
        lane.urgent = false;
        let pay = |account: &mut Window| {
            account.arrived -= account.read;
            std::mem::take(&mut account.read) as u64
        };
        Some((pay(lane), pay(&mut self.total)))
    }
}
