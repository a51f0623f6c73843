//! When memory from the shared pool is lent, and when it is copied.

use std::fs;

use ucx_comm::{PoolOptions, Slice};

use super::*;

/// Patterned bytes from the shared pool.
pub fn shared(context: &Context, seed: u64, len: usize) -> Bytes {
    let mut buffer = context.shared_pool().alloc(len).unwrap();
    fill(seed, &mut buffer);
    buffer.freeze()
}

pub async fn recv_bytes(endpoint: &Endpoint) -> Bytes {
    endpoint.recv(TAG).await.unwrap().into_host().unwrap()
}

pub fn same_host() -> Pair {
    Pair::new().only(Link::SharedMemory)
}

/// Where the kernel says that `bytes` lie: the permissions, and the file's inode and offset.
pub fn mapping(bytes: &[u8]) -> (String, (u64, usize)) {
    let hex = |text| usize::from_str_radix(text, 16).unwrap();
    let address = bytes.as_ptr().addr();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let found = maps.lines().find_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (start, end) = fields[0].split_once('-').unwrap();
        let skipped = address.checked_sub(hex(start)).filter(|_| address < hex(end))?;
        Some((fields[1].into(), (fields[4].parse().unwrap(), hex(fields[2]) + skipped)))
    });
    found.unwrap()
}

/// Asserts that `view` is a read-only mapping of the memory that the peer says it sent.
async fn assert_lent(view: &[u8], peer: &Control) {
    assert_eq!(mapping(view), ("r--s".into(), peer.hear().await));
}

#[test]
fn the_receiver_sees_the_same_memory_as_a_tag_or_a_frame_whole_or_sliced() {
    same_host().run(
        async |Side { context, endpoint, peer, .. }| {
            let bytes = shared(context, 1, 10 * MIB);
            for part in [bytes.clone(), bytes.slice(4096..MIB)] {
                endpoint.send(TAG, part.clone()).await.unwrap();
                peer.tell(mapping(&part).1);
                endpoint.send_message(message(2, &PATHS).with_frame(part.clone())).await.unwrap();
                peer.tell(mapping(&part).1);
            }
            assert_eq!(endpoint.stats().lent_bytes as usize, 2 * (11 * MIB - 4096));
        },
        async |Side { endpoint, peer, .. }| {
            for range in [0..10 * MIB, 4096..MIB] {
                let expected = &pattern(1, 10 * MIB)[range];
                let view = recv_bytes(endpoint).await;
                assert_lent(&view, peer).await;
                assert!(view == expected);

                let frames = endpoint.recv_message().await.unwrap().into_frames();
                assert_frame(&frames[2], frame_seed(2, 2), MIB);
                assert_lent(frames[3].as_host().unwrap(), peer).await;
                assert!(frames[3].as_host().unwrap() == expected);
            }
        },
    );
}

#[test]
fn a_slice_at_an_odd_offset_arrives() {
    pair(
        async |Side { context, endpoint, .. }| {
            let bytes = shared(context, 1, MIB);
            endpoint.send(TAG, Slice::new(bytes, 3..MIB - 1).unwrap()).await.unwrap();
        },
        async |there| assert!(recv_bytes(&there.endpoint).await == pattern(1, MIB)[3..MIB - 1]),
    );
}

#[test]
fn only_large_frozen_shared_memory_for_a_local_peer_is_lent() {
    pair(
        async |Side { context, endpoint, link, .. }| {
            endpoint.send(TAG, shared(context, 1, 64 * KIB - 1)).await.unwrap();
            endpoint.send(TAG, Bytes::from(pattern(2, MIB))).await.unwrap();
            let mut private = context.host_pool().alloc(MIB).unwrap();
            fill(3, &mut private);
            endpoint.send(TAG, private.freeze()).await.unwrap();
            // This one comes back writable, so the peer must not be left with a view of it.
            let mut writable = context.shared_pool().alloc(MIB).unwrap();
            fill(4, &mut writable);
            endpoint.send(TAG, writable).await.unwrap().fill(0);
            assert_eq!(endpoint.stats().lent_bytes, 0);

            endpoint.send(TAG, shared(context, 5, 64 * KIB)).await.unwrap();
            let lent = if *link == Link::SharedMemory { 64 * KIB } else { 0 };
            assert_eq!(endpoint.stats().lent_bytes as usize, lent);
        },
        async |Side { endpoint, .. }| {
            let mut views = Vec::new();
            for _ in 0..5 {
                views.push(recv_bytes(endpoint).await);
            }
            for ((seed, view), len) in (1..).zip(views).zip([64 * KIB - 1, MIB, MIB, MIB, 64 * KIB])
            {
                assert_pattern(&view, seed, len);
            }
        },
    );
}

#[test]
fn a_loan_received_into_a_buffer_or_declined_is_returned_at_once() {
    same_host().run(
        async |Side { context, endpoint, peer, .. }| {
            endpoint.send(TAG, shared(context, 1, MIB)).await.unwrap();
            endpoint
                .send_message(message(2, &[]).with_frame(shared(context, 2, MIB)))
                .await
                .unwrap();
            eventually(|| endpoint.stats().loans_outstanding == 0).await;
            assert_eq!(context.shared_pool().stats().used, 0);
            peer.meet().await;
        },
        async |Side { endpoint, peer, .. }| {
            let (buffer, _) = endpoint.recv_into(TAG, vec![0; MIB]).await.unwrap();
            endpoint.recv_header().await.unwrap().decline();
            peer.meet().await;
            assert_pattern(&buffer, 1, MIB);
        },
    );
}

#[test]
fn past_the_cap_sends_copy_until_views_are_dropped() {
    same_host()
        .configure(|b| b.max_lent(4 * MIB).shared_pool(PoolOptions::new().max_size(8 * MIB)))
        .run(
            async |Side { context, endpoint, peer, .. }| {
                for seed in 0..32 {
                    endpoint.send(TAG, shared(context, seed, MIB)).await.unwrap();
                }
                let stats = endpoint.stats();
                assert_eq!((stats.lent_bytes as usize, stats.loans_outstanding), (4 * MIB, 4));
                peer.meet().await;

                eventually(|| endpoint.stats().loans_outstanding == 0).await;
                endpoint.send(TAG, shared(context, 32, MIB)).await.unwrap();
                assert_eq!(endpoint.stats().lent_bytes as usize, 5 * MIB);
            },
            async |Side { endpoint, peer, .. }| {
                let mut views = Vec::new();
                for _ in 0..32 {
                    views.push(recv_bytes(endpoint).await);
                }
                peer.meet().await;
                (0..).zip(views).for_each(|(seed, view)| assert_pattern(&view, seed, MIB));
                assert_pattern(&recv_bytes(endpoint).await, 32, MIB);
            },
        );
}

#[test]
fn a_long_run_of_loans_reuses_a_small_pool() {
    const COUNT: u64 = 5000;
    same_host().configure(|b| b.shared_pool(PoolOptions::new().max_size(MIB))).run(
        async |Side { context, endpoint, .. }| {
            for seed in 0..COUNT {
                let mut buffer = context.shared_pool().alloc(256 * KIB).unwrap();
                fill(seed, &mut buffer[..64]);
                endpoint.send(TAG, buffer.freeze()).await.unwrap();
                endpoint.recv(TAG).await.unwrap();
            }
            assert_eq!(endpoint.stats().lent_bytes, COUNT * 256 * KIB as u64);
        },
        async |Side { endpoint, .. }| {
            for seed in 0..COUNT {
                assert_pattern(&recv_bytes(endpoint).await[..64], seed, 64);
                endpoint.send(TAG, "next").await.unwrap();
            }
        },
    );
}

#[test]
fn a_borrowed_view_can_be_sent_on() {
    same_host().run(
        async |Side { context, endpoint, .. }| {
            endpoint.send(TAG, shared(context, 1, MIB)).await.unwrap();
            assert_pattern(&recv_bytes(endpoint).await, 1, MIB);
        },
        async |Side { endpoint, .. }| {
            endpoint.send(TAG, recv_bytes(endpoint).await).await.unwrap();
        },
    );
}
