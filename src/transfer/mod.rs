//! How a frame's bytes travel: [`plan`] chooses the path, and a [`Transfer`] moves bulk data along it.

#![forbid(unsafe_code)]

mod bulk;
mod chunks;
mod direct;
pub(crate) mod plan;
mod registration;
mod route;
mod transport;

pub use transport::{Transport, Transports};

pub(crate) use bulk::Transfer;
pub(crate) use registration::Rdma;
pub(crate) use route::{ByKind, Carrier, Direction, Moved, Route};
