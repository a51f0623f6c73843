//! What goes wrong around a transport, and what must happen then. See `docs/reliability.md`.
//!
//! Ignored tests are grouped by a word in their path: `soak` takes minutes, `gpu` needs a GPU,
//! `rdma` an RDMA device, `netns` and `root` need root, `versions` needs two more UCX releases, and `consumer` needs
//! `tests/consumer` built.

#[path = "../support/mod.rs"]
mod support;

mod addresses;
mod cancellation;
mod chaos;
mod closing;
mod common;
mod consumer;
mod crowds;
mod death;
mod executors;
mod fork;
mod guest;
mod idle;
mod installing;
mod leaks;
mod lending;
mod limits;
mod listeners;
mod liveness;
mod netns;
mod privileges;
mod rdma;
mod revocation;
mod root;
mod settings;
mod strays;
mod teardown;
mod threads;
mod usage;
mod versions;
#[cfg(feature = "internals")]
mod wire;
