//! What a record costs in credit. Both sides work it out, so it is part of the wire format.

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
