//! Operations that every rank calls, in the same order.

mod barrier;
mod broadcast;
mod exchange;
mod gather;
mod round;
mod tree;

pub(super) use barrier::{barrier, tree_barrier};
pub(super) use broadcast::broadcast;
pub(super) use exchange::{all_gather, all_to_all};
pub(super) use gather::gather;
pub(super) use round::Round;
