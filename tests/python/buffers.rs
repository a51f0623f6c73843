//! ucxx's `send`, `send_obj` and `send_multi`, and their receives.

use ucx_comm::MemoryKind::{self, Device, Host};
use ucx_comm::{Context, ErrorKind, IntoFrame, PeerKind, Tag};

use super::memory::{STREAM, check, frame, pattern};
use super::process::{Python, peer, run, with_ucxx};
use crate::support::LOOPBACK;

/// On both sides of ucxx's rendezvous threshold and of a TCP segment.
const SIZES: [usize; 7] = [0, 1, 8191, 8192, 8193, 65537, 10_000_000];
const PLAIN_AND_TAGGED: [Option<Tag>; 2] = [None, Some(Tag(7))];

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn numpy_buffers_go_both_ways() {
    send_and_recv(Host);
}

pub fn send_and_recv(memory: MemoryKind) {
    with_ucxx("buffers.send_and_recv", memory, async |_, endpoint| {
        let ucxx = endpoint.ucxx().unwrap();
        for tag in PLAIN_AND_TAGGED {
            for (seed, size) in SIZES.into_iter().enumerate() {
                ucxx.send(tag, frame(memory, pattern(seed, size))).await.unwrap();

                // Nothing on the wire says where a lone buffer came from.
                check(&ucxx.recv(tag).await.unwrap(), Host, seed + 100, size);
                let (filled, len) = if memory == Device {
                    let buffer = STREAM.alloc_zeros::<u8>(size).unwrap();
                    let (buffer, len) = ucxx.recv_into(tag, buffer).await.unwrap();
                    (buffer.into_frame(), len)
                } else {
                    let (buffer, len) = ucxx.recv_into(tag, vec![0; size]).await.unwrap();
                    (buffer.into_frame(), len)
                };
                assert_eq!(len, size);
                check(&filled, memory, seed + 100, size);
            }
        }
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn integer_tags_match_pythons_hash() {
    with_ucxx("buffers.integer_tags", Host, async |_, endpoint| {
        let tags = [0, 1, (1 << 61) - 1, 1 << 61, 1 << 63, u64::MAX].map(Tag);
        for (seed, tag) in tags.into_iter().enumerate() {
            endpoint.send(tag, pattern(seed, 16)).await.unwrap();
            check(&endpoint.recv(tag).await.unwrap(), Host, seed + 100, 16);
        }
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn tags_are_probed_and_received_in_any_order() {
    with_ucxx("buffers.tags_out_of_order", Host, async |_, endpoint| {
        for seed in (1..9).rev() {
            let tag = Tag(seed as u64);
            assert_eq!(endpoint.probe(tag).await.unwrap().len(), 100_000);
            let error = endpoint.recv_into(tag, vec![0; 99_999]).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::BufferTooSmall);
            check(&endpoint.recv(tag).await.unwrap(), Host, seed, 100_000);
            assert!(endpoint.try_probe(tag).unwrap().is_none());
        }
        check(&endpoint.ucxx().unwrap().recv(None).await.unwrap(), Host, 0, 8);
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn numpy_objects_go_both_ways() {
    objects(Host);
}

pub fn objects(memory: MemoryKind) {
    with_ucxx("buffers.objects", memory, async |_, endpoint| {
        let ucxx = endpoint.ucxx().unwrap();
        for tag in PLAIN_AND_TAGGED {
            for (seed, size) in SIZES.into_iter().enumerate() {
                ucxx.send_obj(tag, frame(memory, pattern(seed, size))).await.unwrap();
                check(&ucxx.recv_obj(tag).await.unwrap(), Host, seed + 100, size);
            }
        }
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn lists_of_numpy_buffers_go_both_ways() {
    multi(Host);
}

pub fn multi(memory: MemoryKind) {
    with_ucxx("buffers.multi", memory, async |_, endpoint| {
        let ucxx = endpoint.ucxx().unwrap();
        let size = |i| [5, 0, 9000][i % 3];
        for tag in PLAIN_AND_TAGGED {
            // One of ucxx's headers describes 100 frames.
            for count in [1, 3, 99, 100, 101, 250] {
                let frames =
                    (0..count).map(|i| frame(memory, pattern(i, size(i)))).collect::<Vec<_>>();
                ucxx.send_multi(tag, frames).await.unwrap();

                let frames = ucxx.recv_multi(tag).await.unwrap();
                assert_eq!(frames.len(), count);
                for (i, frame) in frames.iter().enumerate() {
                    check(frame, memory, i + 100, size(i));
                }
            }
        }
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn one_listener_serves_rust_and_python() {
    run(async {
        let (context, other) = (Context::new().unwrap(), Context::new().unwrap());
        let listener = context.listen(LOOPBACK).await.unwrap();
        let process = Python::dial(peer("buffers.echo"), listener.local_addr());
        let python = listener.accept().await.unwrap();
        let (dialled, rust) =
            tokio::try_join!(other.connect(listener.local_addr()), listener.accept()).unwrap();
        assert_eq!(python.peer_kind(), PeerKind::Python);
        assert_eq!([rust.peer_kind(), dialled.peer_kind()], [PeerKind::Rust; 2]);

        assert_eq!(rust.ucxx().unwrap_err().kind(), ErrorKind::Unsupported);
        for error in [python.open_channel(&()).await, python.accept_channel().await] {
            let error = error.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert!(error.to_string().contains("Python"), "{error}");
        }

        let ticket = other.expose_read_only("text").unwrap().ticket();
        let error = python.get(&ticket, .., vec![0; 4]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("Python") && error.into_buffer().is_some());

        // Both still work, Python even with a buffer that a Rust peer would have been lent.
        dialled.send(Tag(1), pattern(1, 1000)).await.unwrap();
        check(&rust.recv(Tag(1)).await.unwrap(), Host, 1, 1000);
        let mut shared = context.shared_pool().alloc(1 << 20).unwrap();
        shared.copy_from_slice(&pattern(2, 1 << 20));
        let ucxx = python.ucxx().unwrap();
        ucxx.send_obj(None, shared.freeze()).await.unwrap();
        check(&ucxx.recv_obj(None).await.unwrap(), Host, 2, 1 << 20);
        assert_eq!(python.stats().lent_bytes, 0);
        process.finish().await;
    });
}
