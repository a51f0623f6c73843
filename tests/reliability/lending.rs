//! Getting lent memory back.

use ucx_comm::Tag;

use crate::support::{KIB, Link, MIB, Pair, Side, assert_pattern, eventually, fill};
use crate::usage::footprint;

const TAG: Tag = Tag(1);

#[test]
fn trimming_frees_what_a_borrower_still_has_mapped() {
    const LEN: usize = 64 * MIB;
    Pair::new().only(Link::SharedMemory).run(
        async |Side { context, endpoint, peer, .. }| {
            let pool = context.shared_pool();
            for seed in [1, 2] {
                let mut buffer = pool.alloc(LEN).unwrap();
                fill(seed, &mut buffer);
                endpoint.send(TAG, buffer.freeze()).await.unwrap();
                pool.trim();
                peer.meet().await;
                let before = footprint(peer.id());
                peer.meet().await;

                eventually(|| pool.stats().used == 0).await;
                pool.trim();
                assert_eq!(pool.stats().reserved, 0);
                // Half of the slab counted as the borrower's.
                let after = footprint(peer.id());
                assert!(after + LEN / 4 < before, "it went from {before} to {after}");
            }
        },
        async |Side { endpoint, peer, .. }| {
            for seed in [1, 2] {
                let view = endpoint.recv(TAG).await.unwrap().into_host().unwrap();
                assert_pattern(&view, seed, LEN);
                peer.meet().await;
                peer.meet().await;
            }
        },
    );
}

#[test]
fn the_returned_are_found_among_many_loans() {
    const LOANS: u64 = 16_000;
    Pair::new().only(Link::SharedMemory).configure(|builder| builder.max_lent(usize::MAX)).run(
        async |Side { context, endpoint, peer, .. }| {
            let bytes = context.shared_pool().alloc(64 * KIB).unwrap().freeze();
            for _ in 0..LOANS {
                endpoint.send(TAG, bytes.clone()).await.unwrap();
            }
            assert_eq!(endpoint.stats().loans_outstanding, LOANS);
            peer.meet().await;
            eventually(|| endpoint.stats().loans_outstanding == LOANS / 2).await;
            peer.meet().await;
        },
        async |Side { endpoint, peer, .. }| {
            let mut views = Vec::new();
            for _ in 0..LOANS {
                views.push(endpoint.recv(TAG).await.unwrap());
            }
            peer.meet().await;
            let _kept: Vec<_> = views.into_iter().step_by(2).collect();
            peer.meet().await;
        },
    );
}
