//! Messages under 1 MiB go without waiting for their receiver, within its budget.

use ucx_comm::{Pages, Placement, PoolOptions};

use super::*;

const SIZES: [usize; 6] = [8 * KIB, 32 * KIB, 32 * KIB + 1, 64 * KIB, 300 * KIB + 7, MIB - 1];

#[test]
fn only_a_send_of_1_mib_or_more_waits_for_its_receiver() {
    pair(
        async |Side { endpoint, peer, .. }| {
            for len in SIZES {
                endpoint.send(TAG, pattern(1, len)).await.unwrap();
            }
            endpoint.send_message(message(2, &[100, 0, 40 * KIB, 3, 500 * KIB])).await.unwrap();
            let pages = Pages::new(pattern(3, 100 * KIB), [(0, 30 * KIB), (30 * KIB, 70 * KIB)]);
            endpoint.send(TAG, pages.unwrap()).await.unwrap();
            let mut large = pin!(endpoint.send(TAG, pattern(4, MIB)));
            assert_pending(&mut large).await;
            peer.meet().await;
            large.await.unwrap();
        },
        async |Side { endpoint, peer, .. }| {
            peer.meet().await;
            for (index, len) in SIZES.into_iter().enumerate() {
                if index % 2 == 0 {
                    assert_frame(&endpoint.recv(TAG).await.unwrap(), 1, len);
                    continue;
                }
                let (buffer, received) = endpoint.recv_into(TAG, vec![0; MIB]).await.unwrap();
                assert_pattern(&buffer[..received], 1, len);
            }
            let received = endpoint.recv_message().await.unwrap();
            assert_message(&received, 2, &[100, 0, 40 * KIB, 3, 500 * KIB]);
            assert!(
                received
                    .frames()
                    .iter()
                    .all(|frame| frame.as_host().unwrap().as_ptr().addr() % 64 == 0)
            );
            assert_frame(&endpoint.recv(TAG).await.unwrap(), 3, 100 * KIB);
            assert_frame(&endpoint.recv(TAG).await.unwrap(), 4, MIB);
        },
    );
}

#[test]
fn past_the_receivers_budget_a_send_waits_and_receiving_makes_room_again() {
    const LEN: usize = 100 * KIB;
    Pair::new().configure_there(|builder| builder.max_unread_per_channel(4 * LEN)).run(
        async |Side { endpoint, peer, .. }| {
            for round in 0..3 {
                for seed in 0..4 {
                    endpoint.send(TAG, pattern(round + seed, LEN)).await.unwrap();
                }
                let mut fifth = pin!(endpoint.send(TAG, pattern(round + 4, LEN)));
                assert_pending(&mut fifth).await;
                peer.meet().await;
                fifth.await.unwrap();
                peer.meet().await;
                // The room comes back ahead of this answer.
                endpoint.recv(TAG).await.unwrap();
            }
        },
        async |Side { endpoint, peer, .. }| {
            // Frames that are kept take nothing from the budget.
            let mut kept = Vec::new();
            for round in 0..3 {
                peer.meet().await;
                for seed in 0..5 {
                    kept.push((round + seed, endpoint.recv(TAG).await.unwrap()));
                }
                peer.meet().await;
                endpoint.send(TAG, "").await.unwrap();
            }
            kept.iter().for_each(|(seed, frame)| assert_frame(frame, *seed, LEN));
        },
    );
}

#[test]
fn they_count_against_a_limited_pool_and_can_be_placed() {
    const SHAPE: [usize; 3] = [200 * KIB, 300 * KIB, 10];
    Pair::new()
        .configure_here(|builder| builder.host_pool(PoolOptions::new().max_size(256 * KIB)))
        .run(
            async |Side { context, endpoint, .. }| {
                assert_error(
                    &endpoint.recv_message().await.unwrap_err(),
                    ErrorKind::OutOfMemory,
                    &[],
                );
                let mut incoming = endpoint.recv_header().await.unwrap();
                let lease = incoming.place_into(1, vec![0; SHAPE[1]]).unwrap();
                incoming.place(2, Placement::Nowhere).unwrap();
                let received = incoming.accept().await.unwrap();
                assert_frame(&received.frames()[0], frame_seed(1, 0), SHAPE[0]);
                assert!(received.frames()[2].is_empty());
                assert_eq!(context.host_pool().stats().used, SHAPE[0]);
                drop(received);
                assert_pattern(&lease.into_inner().unwrap(), frame_seed(1, 1), SHAPE[1]);

                let error = endpoint.recv_into(TAG, vec![0; KIB]).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::BufferTooSmall);
                assert_frame(&endpoint.recv(TAG).await.unwrap(), 2, 100 * KIB);
            },
            async |Side { endpoint, .. }| {
                endpoint.send_message(message(1, &SHAPE)).await.unwrap();
                endpoint.send(TAG, pattern(2, 100 * KIB)).await.unwrap();
            },
        );
}

#[test]
fn they_can_be_received_after_their_sender_has_closed_and_exited() {
    let sender = Role::new(async |parent, link: Link| {
        let endpoint = parent.connect(&link.context()).await;
        for len in SIZES {
            endpoint.send(TAG, pattern(1, len)).await.unwrap();
        }
        endpoint.close().await.unwrap();
    });
    for link in Link::all() {
        run(async {
            let peer = sender.spawn(link);
            let endpoint = peer.accept(&link.context()).await;
            peer.join().await;
            for len in SIZES {
                assert_frame(&endpoint.recv(TAG).await.unwrap(), 1, len);
            }
        });
    }
}

#[test]
fn a_peer_maps_no_other_peers_messages() {
    let other = Role::new(async |parent, ()| {
        let endpoint = parent.connect(&Link::SharedMemory.context()).await;
        endpoint.probe(TAG).await.unwrap();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let files = maps.lines().filter(|line| line.contains("memfd:ucx-comm"));
        parent.tell(files.map(|line| line.split_whitespace().nth(4)).collect::<Vec<_>>());
        parent.hear().await
    });
    run(async {
        let (context, mut mapped) = (Link::SharedMemory.context(), Vec::new());
        for peer in [other.spawn(()), other.spawn(())] {
            let endpoint = peer.accept(&context).await;
            endpoint.send(TAG, pattern(1, 100 * KIB)).await.unwrap();
            mapped.push((peer.hear::<Vec<String>>().await, peer, endpoint));
        }
        assert!(!mapped[0].0.is_empty());
        assert!(mapped[0].0.iter().all(|inode| !mapped[1].0.contains(inode)));
    });
}
