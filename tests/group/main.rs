//! Groups of ranks, each in a process of its own.

#[path = "../support/mod.rs"]
mod support;

mod any;
mod closing;
mod collectives;
mod failures;
mod forming;
mod launchers;
mod links;
mod mock;
mod mpi;
mod netns;
mod network;
mod python;
mod ranks;
mod shuffle;
mod work;
