//! Groups of ranks, on top of endpoints. `docs/groups.md` has the algorithms and the wire format.
//!
//! The ranks learn each other's addresses in `meeting`. The `mesh` then holds their links, which
//! `connect` makes, and spreads the news of a failure. Collectives and shuffles run over those links.

#![forbid(unsafe_code)]

mod arrivals;
mod builder;
mod close;
mod collective;
mod connect;
mod handle;
mod launcher;
mod link;
mod meeting;
mod mesh;
mod roster;
mod set;
mod shuffle;
mod wire;

pub use builder::GroupBuilder;
pub use handle::Group;
pub use set::EndpointSet;
pub use shuffle::{ShuffleReader, ShuffleWriter};
