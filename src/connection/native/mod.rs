//! A Rust peer: records, flow control, channels and the acknowledged close.

mod channels;
mod close;
mod decode;
mod flow;
mod lifecycle;
mod outbox;
mod peer;
mod queues;
mod recv;
mod send;
mod session;
mod supervise;

pub(crate) use peer::NativePeer;
pub(crate) use send::PendingWrite;

pub(super) use session::{Session, Terms};
pub(super) use supervise::supervise;
