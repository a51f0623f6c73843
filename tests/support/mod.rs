//! Runs a test's peers in real child processes, on plain libtest.
//!
//! A child is the test binary again, running the same test. It gets as far as the [`Role`] that it
//! was started for, plays it, and exits. So a test declares its roles first, and whatever comes
//! before them runs in every process.
//!
//! Most tests need two connected processes, once for each transport, which is what [`pair`] gives:
//!
//! ```ignore
//! pair(
//!     async |here| assert_eq!(here.endpoint.recv(Tag(1)).await.unwrap().len(), 2),
//!     async |there| drop(there.endpoint.send(Tag(1), "hi").await.unwrap()),
//! );
//! ```
//!
//! The others start processes themselves:
//!
//! ```ignore
//! let client = Role::new(async |parent, address: SocketAddr| {
//!     let context = Link::Tcp.context();
//!     let endpoint = context.connect(address).await.unwrap();
//!     parent.tell(endpoint.local_addr());
//!     std::future::pending().await
//! });
//! run(async {
//!     let listener = Link::Tcp.context().listen(LOOPBACK).await.unwrap();
//!     let peer = client.env("UCX_LOG_LEVEL", "info").spawn(listener.local_addr());
//!     let endpoint = listener.accept().await.unwrap();
//!     assert_eq!(endpoint.peer_addr(), peer.hear().await);
//!     peer.kill().await;
//! });
//! ```
//!
//! A test fails as soon as a child does or its deadline passes, and no child outlives it.

#![allow(dead_code, unused_imports, reason = "each test binary uses a part of the harness")]

mod checks;
mod control;
mod link;
pub mod netns;
pub mod pages;
mod pair;
mod pattern;
mod process;
mod quick_start;
mod rdma;
mod runner;

pub use checks::{assert_error, assert_usable};
pub use control::Control;
pub use link::{LOOPBACK, Link};
pub use pair::{Here, Pair, Side, There, pair};
pub use pattern::{assert_pattern, fill, pattern};
pub use process::{Peer, Role};
pub use quick_start::QUICK_START;
pub use rdma::{Packets, Rdma};
pub use runner::{Flavor, Runner, assert_pending, count, eventually, patiently, run, within};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
