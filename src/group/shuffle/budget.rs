//! How messages are counted against a budget. Both ends must count alike, so this is part of the wire.

use crate::Message;

/// Budgets are counted in units of this many bytes, so that a semaphore can hold any.
pub(super) const UNIT: usize = 256;
/// What a message and a frame take besides their bytes.
const PER_MESSAGE: usize = 256;
const PER_FRAME: usize = 64;
/// With less, not even a message with a short header would fit.
pub(super) const SMALLEST: usize = 1024;

/// Half of `budget`, in units.
pub(super) fn half(budget: usize) -> u32 {
    u32::try_from(budget / 2 / UNIT).unwrap_or(u32::MAX)
}

pub(super) fn units(message: &Message) -> u32 {
    let frames = message.frames().iter().map(|frame| frame.len().saturating_add(PER_FRAME));
    let bytes = frames.fold(message.raw_header().len() + PER_MESSAGE, usize::saturating_add);
    u32::try_from(bytes.div_ceil(UNIT)).unwrap_or(u32::MAX)
}
