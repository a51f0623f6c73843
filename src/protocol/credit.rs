//! What a record costs in credit. Both sides work it out, so it is part of the wire format.

use super::descriptor::{INLINE, Totals};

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

/// The charge for a message. One whose inline frames are long costs what bulk data would, so that
/// being eager takes no room from other messages.
#[inline]
pub fn message_charge(header: usize, frames: usize, totals: &Totals) -> usize {
    match eager(totals) {
        0 => charge(header + totals.inline, frames, totals.has_bulk),
        _ => charge(header, frames, true),
    }
}

/// What a message takes of the receiver's [budget](super::limits::Limits::eager_budget).
#[inline]
pub fn eager(totals: &Totals) -> usize {
    let is_long = totals.inline > INLINE && totals.with_record() - totals.lent > INLINE;
    if is_long { totals.inline } else { 0 }
}
