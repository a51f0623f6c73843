//! Memory that is owned elsewhere, and parts of buffers.

#![allow(unsafe_code, reason = "wrapping a raw pointer is the subject")]

use std::sync::{Arc, Weak};

use futures::FutureExt;
use ucx_comm::{Foreign, IntoFrame, Pages, Slice};

use super::*;

/// Wraps `bytes`. The second value says whether they are still alive.
fn wrap(mut bytes: Vec<u8>) -> (Foreign, Weak<Vec<u8>>) {
    let (pointer, len) = (bytes.as_mut_ptr(), bytes.len());
    let owner = Arc::new(bytes);
    let watch = Arc::downgrade(&owner);
    // SAFETY: the owner keeps the bytes where they are, and tests read them only between operations.
    (unsafe { Foreign::host(pointer, len, owner) }, watch)
}

/// Returns whatever comes on [`TAG`], until the connection ends.
pub async fn echo(Side { endpoint, .. }: &There) {
    while let Ok(frame) = endpoint.recv(TAG).await {
        endpoint.send(TAG, frame).await.unwrap();
    }
}

#[test]
fn foreign_memory_is_sent_and_received_into_registered_or_not() {
    pair(
        async |Side { context, endpoint, .. }| {
            for (len, register) in PATHS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
                let (source, _) = wrap(pattern(1, len));
                let (target, contents) = wrap(vec![0; len]);
                if register {
                    source.register(context).unwrap();
                    target.register(context).unwrap();
                }
                endpoint.send(TAG, source).await.unwrap();
                let (target, received) = endpoint.recv_into(TAG, target).await.unwrap();
                assert_eq!((target.len(), received), (len, len));
                assert_pattern(&contents.upgrade().unwrap(), 1, len);
            }
            endpoint.close().await.unwrap();
        },
        echo,
    );
}

#[test]
fn the_owner_lives_until_the_last_user_has_gone() {
    pair(
        async |Side { endpoint, .. }| {
            let (foreign, owner) = wrap(pattern(frame_seed(1, 0), MIB));
            let message = Message::new(&1).unwrap().with_frame(foreign.clone());
            drop(foreign);
            endpoint.send_message(message.clone()).await.unwrap();
            assert_eq!(owner.strong_count(), 1);
            drop(message);
            assert_eq!(owner.strong_count(), 0);
        },
        async |there| assert_message(&there.endpoint.recv_message().await.unwrap(), 1, &[MIB]),
    );
}

#[test]
fn a_cancelled_send_is_released_once_it_has_been_received() {
    pair(
        async |Side { endpoint, peer, .. }| {
            let (foreign, _) = wrap(pattern(1, MIB));
            foreign.released().await;
            assert_pending(endpoint.send(TAG, foreign.clone())).await;
            assert_pending(foreign.released()).await;
            peer.meet().await;
            foreign.released().await;
        },
        async |Side { endpoint, peer, .. }| {
            peer.meet().await;
            assert_frame(&endpoint.recv(TAG).await.unwrap(), 1, MIB);
        },
    );
}

#[test]
fn a_receive_cancelled_before_its_match_is_released_untouched() {
    pair(
        async |Side { endpoint, peer, .. }| {
            let (foreign, contents) = wrap(vec![0xee; MIB]);
            assert_pending(endpoint.recv_into(TAG, foreign.clone())).await;
            foreign.released().await;
            peer.meet().await;
            assert_frame(&endpoint.recv(TAG).await.unwrap(), 1, MIB);
            assert!(*contents.upgrade().unwrap() == vec![0xee; MIB]);
        },
        async |Side { endpoint, peer, .. }| {
            peer.meet().await;
            endpoint.send(TAG, pattern(1, MIB)).await.unwrap();
        },
    );
}

#[test]
fn ranges_are_released_while_the_rest_is_busy() {
    pair(
        async |Side { endpoint, peer, .. }| {
            let (pool, _) = wrap(pattern(1, 4 * MIB));
            let others = Pages::new(pool.clone(), [(2 * MIB, MIB), (0, MIB)]).unwrap();
            let mut busy = pin!(endpoint.recv_into(Tag(8), others));
            assert_pending(&mut busy).await;
            assert_pending(endpoint.send(TAG, Slice::new(pool.clone(), MIB..2 * MIB).unwrap()))
                .await;

            let mut released = pin!(pool.ranges_released([(MIB, MIB)]));
            assert_pending(&mut released).await;
            peer.meet().await;
            released.await;
            assert_pending(pool.released()).await;
        },
        async |Side { endpoint, peer, .. }| {
            peer.meet().await;
            let frame = endpoint.recv(TAG).await.unwrap();
            assert!(frame.as_host().unwrap() == &pattern(1, 4 * MIB)[MIB..2 * MIB]);
        },
    );
}

#[test]
fn a_range_waits_for_exactly_the_uses_that_overlap_it_at_the_call() {
    let (pool, _) = wrap(vec![0; 100]);
    let view = |range| Slice::new(Slice::new(pool.clone(), 10..).unwrap(), range).unwrap();
    let is_free = |ranges: &[_]| pool.ranges_released(ranges.to_vec()).now_or_never().is_some();
    let (frame, _empty) = (view(10..20).into_frame(), view(50..50).into_frame());

    assert!(is_free(&[]));
    assert!(is_free(&[(30, usize::MAX), (0, 20), (25, 0), (usize::MAX, 9)]));
    for ranges in [&[(0, 21)][..], &[(29, 1)], &[(90, 5), (0, 100), (5, 5)]] {
        assert!(!is_free(ranges), "{ranges:?}");
    }

    let released = pool.ranges_released([(0, 100)]);
    let _later = view(10..20).into_frame();
    drop(frame);
    assert_eq!(released.now_or_never(), Some(()));
}

#[test]
fn a_slice_moves_its_range_and_touches_nothing_else() {
    pair(
        async |Side { endpoint, .. }| {
            for len in PATHS.into_iter().chain([0]) {
                let data = pattern(1, len + 10);
                let source = Slice::new(data.clone(), 3..3 + len).unwrap();
                assert!(endpoint.send(TAG, source).await.unwrap().into_inner() == data);

                let (foreign, contents) = wrap(vec![0xee; len + 20]);
                let outer = Slice::new(foreign, 5..len + 15).unwrap();
                let target = Slice::new(outer, 2..2 + len).unwrap();
                let (_target, received) = endpoint.recv_into(TAG, target).await.unwrap();
                assert_eq!(received, len);
                let expected = [&[0xee; 7], &data[3..3 + len], &[0xee; 13]].concat();
                assert!(*contents.upgrade().unwrap() == expected);
            }
            endpoint.close().await.unwrap();
        },
        echo,
    );
}

#[test]
fn a_slice_is_a_frame() {
    pair(
        async |here| {
            let slice = Slice::new([vec![0; 3], pattern(1, MIB)].concat(), 3..3 + MIB).unwrap();
            here.endpoint.send_message(message(1, &[]).with_frame(slice)).await.unwrap();
        },
        async |there| {
            assert_frame(&there.endpoint.recv_message().await.unwrap().frames()[0], 1, MIB)
        },
    );
}

#[test]
fn a_slice_outside_its_buffer_is_refused() {
    for (start, end) in [(0, 11), (11, 11), (6, 5), (1, usize::MAX)] {
        let error = Slice::new(vec![1; 10], start..end).unwrap_err();
        assert_error(error.error(), ErrorKind::InvalidInput, &["10"]);
        assert_eq!(error.into_buffer(), Some(vec![1; 10]));
    }
}
