//! A Rust peer: records, flow control, channels and the acknowledged close.

mod channels;
mod close;
mod controls;
mod decode;
mod flow;
mod grants;
mod lifecycle;
mod outbox;
mod peer;
mod queues;
mod recv;
mod send;
mod session;
mod supervise;
mod transfers;
mod waiting;
mod wants;

pub(crate) use peer::NativePeer;

pub(super) use grants::GrantLink;
pub(super) use session::{Session, Terms};
pub(super) use supervise::supervise;
