//! Connections: making them, and what they do with a Rust peer and with a Python one.
//!
//! The part of a connection that changes is a session, which lives under its worker's lock. A
//! [`Link`](link::Link) holds the rest, and is how tasks and jobs reach the session. The handshake
//! chooses between the two kinds of [`Peer`](peer::Peer), and nothing asks again but [`Connection`].

#![forbid(unsafe_code)]

mod any;
mod census;
mod config;
mod connect;
mod delivery;
mod descriptors;
mod devices;
mod discard;
mod ending;
mod host;
mod in_flight;
mod inbox;
mod landing;
mod link;
mod lookups;
mod loopback;
mod native;
mod network;
mod peer;
mod python;
mod rdma;
mod resources;
mod stats;
mod taken;
mod tcp_table;
mod teardown;
mod workers;

pub use stats::{EndpointStats, Traffic};

pub(crate) use any::Connection;
pub(crate) use config::Config;
pub(crate) use connect::{admit, bind, dial, resolve};
pub(crate) use delivery::{Pool, Target};
pub(crate) use devices::check_interface;
pub(crate) use loopback::instead_of_loopback;
pub(crate) use native::NativePeer;
pub(crate) use python::{Framing, PythonPeer};
pub(crate) use resources::Resources;
pub(crate) use taken::Taken;
