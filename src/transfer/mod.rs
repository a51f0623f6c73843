//! How a frame's bytes travel: [`plan`] chooses the path, and a [`Transfer`] moves bulk data along it.

#![forbid(unsafe_code)]

mod bulk;
mod chunks;
mod direct;
mod mapped;
pub(crate) mod plan;
mod registration;
mod route;
mod transport;

pub use transport::{Transport, Transports};

pub(crate) use bulk::{Borrowing, Transfer};
pub(crate) use chunks::Chunks;
pub(crate) use registration::Rdma;
pub(crate) use route::{ByKind, Carrier, Direction, Moved, Route};
