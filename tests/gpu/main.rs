//! The transport's behaviour with GPU memory, between real processes that share GPU 0.
//!
//! `scripts/test-gpu` runs these one at a time, since some hold a stream up or watch free memory.

#![allow(unsafe_code, reason = "the tests use CUDA's allocators and launch a kernel")]

#[path = "../support/mod.rs"]
mod support;

mod fixture;
mod gate;

/// Gives every test a name that `cargo test gpu` matches.
#[path = "."]
mod gpu {
    mod environment;
    mod failures;
    mod foreign;
    mod full_card;
    mod groups;
    mod in_flight;
    mod mapping;
    mod one_sided;
    mod pages;
    mod placement;
    mod pools;
    mod smoke;
    mod staging;
    mod streams;
    mod threads;
}

use std::time::Duration;

use fixture::{Gpu, Kind};
use support::*;
use ucx_comm::{Endpoint, ErrorKind, Frame, MemoryKind, Message, Tag, Transport};

const TAG: Tag = Tag(7);
