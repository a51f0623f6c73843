//! Spans, and the one warning that each slow path gives.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::Level;
use tracing_subscriber::fmt::format::FmtSpan;

use super::loans::{recv_bytes, shared};
use super::*;

#[test]
fn a_bulk_transfer_has_a_span_and_the_fast_path_has_no_warning() {
    let sender = Role::new(async |parent, ()| {
        log(Level::DEBUG);
        let endpoint = parent.connect(&Link::SharedMemory.context()).await;
        endpoint.send(TAG, pattern(1, MIB)).await.unwrap();
        endpoint.close().await.unwrap();
    });
    run(async {
        let peer = sender.spawn(());
        let endpoint = peer.accept(&Link::SharedMemory.context()).await;
        assert_pattern(&recv_bytes(&endpoint).await, 1, MIB);
        peer.join().await;
        assert!(peer.output().contains("transfer{direction=Send bytes=1048576"));
        assert_eq!(lines_with(&peer, "WARN ucx_comm::connection"), 0);
    });
}

#[test]
fn falling_back_to_tcp_warns_once() {
    let client = Role::new(async |parent, ()| {
        log(Level::WARN);
        let context = Link::SharedMemory.builder().max_shared_memory_peers(1).build().unwrap();
        let mut endpoints = Vec::new();
        for _ in 0..3 {
            endpoints.push(parent.connect(&context).await);
        }
        parent.meet().await;
    });
    run(async {
        let (context, peer) = (Link::SharedMemory.context(), client.spawn(()));
        let mut endpoints = Vec::new();
        for _ in 0..3 {
            endpoints.push(peer.accept(&context).await);
        }
        peer.meet().await;
        peer.join().await;
        assert_eq!(lines_with(&peer, "max_shared_memory_peers"), 1);
    });
}

#[test]
fn with_no_room_for_shared_memory_sends_copy_and_warn_once() {
    let sender = Role::new(async |parent, ()| {
        log(Level::WARN);
        let context = Link::SharedMemory.context();
        let endpoint = parent.connect(&context).await;
        // With no descriptor to spare, the pool cannot make a segment.
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit }).unwrap();
        let buffers = [1, 2].map(|seed| shared(&context, seed, 8 * MIB));
        setrlimit(Resource::Nofile, limit).unwrap();

        for bytes in buffers {
            endpoint.send(TAG, bytes).await.unwrap();
        }
        assert_eq!(endpoint.stats().lent_bytes, 0);
        endpoint.close().await.unwrap();
    });
    run(async {
        let peer = sender.spawn(());
        let endpoint = peer.accept(&Link::SharedMemory.context()).await;
        for seed in [1, 2] {
            assert_pattern(&recv_bytes(&endpoint).await, seed, 8 * MIB);
        }
        peer.join().await;
        assert_eq!(lines_with(&peer, "WARN ucx_comm::memory"), 1);
    });
}

fn log(level: Level) {
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_span_events(FmtSpan::NEW);
    subscriber.with_max_level(level).init();
}

fn lines_with(peer: &Peer, text: &str) -> usize {
    peer.output().lines().filter(|line| line.contains(text)).count()
}
