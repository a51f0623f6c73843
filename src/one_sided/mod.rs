//! One-sided transfers: a context's [`Grants`], and each connection's part as their owner and as the
//! initiator of gets and puts.
//!
//! Whatever can reach a grant's memory holds a share in it, and a revoked buffer goes back to its
//! caller when the last share has gone.

#![forbid(unsafe_code)]

mod attachments;
mod control_link;
mod direct;
mod grants;
mod initiator;
mod operation;
mod owner;
mod requests;
mod served;
mod sides;
mod walk;

pub use grants::Note;

pub(crate) use control_link::{ControlLink, Counted};
pub(crate) use grants::{Exposed, Grants};
pub(crate) use operation::Operation;
pub(crate) use sides::OneSided;
