//! The transport's behaviour with host memory, between real processes.

#[path = "../support/mod.rs"]
mod support;

mod addresses;
mod bad_input;
mod blocking;
mod byte_stream;
mod channels;
mod connection;
mod counters;
mod diagnostics;
mod direct;
mod discarding;
mod eager;
mod flow_control;
mod foreign;
mod header_first;
mod loan_lifetimes;
mod loans;
mod one_sided;
mod one_sided_direct;
mod opening;
mod ordering;
mod pages;
mod pools;
mod revoking;
mod runtimes;
mod settings;
mod smoke;
mod staging;
mod strict;
mod tag_order;
mod tags;

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use support::*;
use tokio::join;
use ucx_comm::{Context, Endpoint, Error, ErrorKind, Frame, MemoryKind, Message, Tag};

const TAG: Tag = Tag(7);

/// A size for each way that a payload can travel: inline, eager in pieces, and by rendezvous.
const PATHS: [usize; 3] = [100, 20 * KIB, MIB];

/// A message whose header is `seed`, with a patterned frame of each size.
fn message(seed: u64, sizes: &[usize]) -> Message {
    let frames = (0..).zip(sizes).map(|(i, &len)| pattern(frame_seed(seed, i), len));
    Message::new(&seed).unwrap().with_frames(frames)
}

/// Asserts that `received` is `message(seed, sizes)`.
#[track_caller]
fn assert_message(received: &Message, seed: u64, sizes: &[usize]) {
    assert_eq!(received.header::<u64>().unwrap(), seed);
    assert_eq!(received.frames().len(), sizes.len());
    for ((i, frame), &len) in (0..).zip(received.frames()).zip(sizes) {
        assert_frame(frame, frame_seed(seed, i), len);
    }
}

fn frame_seed(message_seed: u64, index: u64) -> u64 {
    (message_seed << 20) + index
}

#[track_caller]
fn assert_frame(frame: &Frame, seed: u64, len: usize) {
    assert_pattern(frame.as_host().expect("a host frame"), seed, len);
}
