//! Giving up on a message stops its transfer, and tells its sender.

use std::future::{pending, ready};

use futures::{FutureExt, poll};

use super::*;

const LARGE: usize = 256 * MIB;

/// The receiver's memory is zero wherever the transfer has not come.
fn ones() -> Vec<u8> {
    vec![1; LARGE]
}

#[track_caller]
fn assert_mostly_untouched(buffer: &[u8]) {
    let touched = buffer.iter().step_by(MIB).filter(|&&byte| byte != 0).count();
    assert!(touched <= 64, "{touched} MiB were moved");
}

#[test]
fn dropping_a_channel_stops_the_transfer_of_a_cancelled_receive() {
    pair(
        async |Side { endpoint, .. }| {
            let channel = endpoint.open_channel(&()).await.unwrap();
            let sent = channel.send_message(Message::default().with_frames([ones()])).await;
            assert_error(&sent.unwrap_err(), ErrorKind::Stopped, &["dropped"]);
            assert_eq!((endpoint.stats().sent.host_bytes, endpoint.stats().direct_bytes), (0, 0));
            assert_usable(endpoint).await;
        },
        async |Side { context, endpoint, .. }| {
            let mut channel = endpoint.accept_channel().await.unwrap();
            let mut incoming = channel.recv_header().await.unwrap().unwrap();
            let mut lease = Some(incoming.place_into(0, vec![0; LARGE]).unwrap());
            assert!(incoming.accept().now_or_never().is_none());
            drop(channel);
            eventually(|| match lease.take().unwrap().into_inner() {
                Ok(buffer) => {
                    assert_mostly_untouched(&buffer);
                    true
                }
                Err(held) => lease.replace(held).is_some(),
            })
            .await;
            assert!(context.host_pool().stats().peak_used < 16 * MIB);
            assert_usable(endpoint).await;
        },
    );
}

#[test]
fn a_stopped_receive_gives_its_buffer_back_and_discards_its_payload() {
    pair(
        async |Side { endpoint, .. }| {
            let error = endpoint.send(TAG, ones()).await.unwrap_err();
            assert_error(error.error(), ErrorKind::Stopped, &["discarded"]);
            assert_eq!(error.into_buffer().unwrap().len(), LARGE);
            endpoint.send(TAG, pattern(2, 2 * MIB)).await.unwrap();
        },
        async |Side { context, endpoint, .. }| {
            endpoint.probe(TAG).await.unwrap();
            let (buffer, len) =
                endpoint.recv_into_until(TAG, vec![0; LARGE], ready(())).await.unwrap();
            assert_eq!(len, None);
            assert_mostly_untouched(&buffer);
            assert!(context.host_pool().stats().peak_used < 16 * MIB);

            let (buffer, len) =
                endpoint.recv_into_until(TAG, buffer, pending::<()>()).await.unwrap();
            assert_pattern(&buffer[..len.unwrap()], 2, 2 * MIB);
            assert_eq!(endpoint.stats().received.host_bytes, 2 * MIB as u64);
        },
    );
}

#[test]
fn a_receive_that_is_stopped_early_discards_its_own_payload_when_that_comes() {
    pair(
        async |Side { endpoint, peer, .. }| {
            peer.meet().await;
            for seed in 0..3 {
                endpoint.send(TAG, pattern(seed, 100)).await.unwrap();
            }
        },
        async |Side { endpoint, peer, .. }| {
            let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
            let mut first = pin!(endpoint.recv(TAG));
            let mut second = pin!(endpoint.recv_into_until(TAG, vec![0; 100], stopped));
            let mut third = pin!(endpoint.recv(TAG));
            assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending());
            assert!(poll!(&mut third).is_pending());
            drop(stop);
            assert_eq!(second.await.unwrap(), (vec![0; 100], None));
            peer.meet().await;
            assert_frame(&first.await.unwrap(), 0, 100);
            assert_frame(&third.await.unwrap(), 2, 100);
        },
    );
}

#[test]
fn a_stopped_accept_frees_its_leases_and_leaves_the_next_message() {
    pair(
        async |Side { endpoint, .. }| {
            let sent = endpoint.send_message(Message::default().with_frames([ones()])).await;
            assert_error(&sent.unwrap_err(), ErrorKind::Stopped, &["discarded"]);
            endpoint.send_message(message(2, &PATHS)).await.unwrap();
        },
        async |Side { endpoint, .. }| {
            let mut incoming = endpoint.recv_header().await.unwrap();
            let lease = incoming.place_into(0, vec![0; LARGE]).unwrap();
            assert!(incoming.accept_until(ready(())).await.unwrap().is_none());
            assert_mostly_untouched(&lease.into_inner().unwrap());
            let next = endpoint.recv_header().await.unwrap().accept_until(pending::<()>());
            assert_message(&next.await.unwrap().unwrap(), 2, &PATHS);
        },
    );
}

#[test]
fn declining_a_message_that_a_cancelled_receive_left_moving_is_no_error() {
    pair(
        async |Side { endpoint, .. }| {
            endpoint.send_message(Message::default().with_frames([ones()])).await.unwrap();
            assert_eq!(endpoint.stats().sent.host_bytes, 0);
        },
        async |Side { endpoint, .. }| {
            assert!(endpoint.recv_header().await.unwrap().accept().now_or_never().is_none());
            endpoint.recv_header().await.unwrap().decline();
        },
    );
}

#[test]
fn discard_drops_what_has_come_and_what_is_yet_to() {
    const ENDLESS: Tag = Tag(8);
    pair(
        async |Side { endpoint, peer, .. }| {
            endpoint.send(TAG, pattern(0, 100)).await.unwrap();
            peer.meet().await;
            let error = endpoint.send(TAG, pattern(1, 8 * MIB)).await.unwrap_err();
            assert_eq!(error.error().kind(), ErrorKind::Stopped);
            // Many windows' worth.
            for _ in 0..1_000 {
                endpoint.send(ENDLESS, pattern(1, 32 * KIB)).await.unwrap();
            }
            peer.meet().await;
            endpoint.send(TAG, pattern(2, 100)).await.unwrap();
            endpoint.close().await.unwrap();
        },
        async |Side { endpoint, peer, .. }| {
            endpoint.probe(TAG).await.unwrap();
            endpoint.discard(TAG);
            endpoint.discard(TAG);
            endpoint.discard_all(ENDLESS);
            let mut third = pin!(endpoint.recv(TAG));
            assert_pending(&mut third).await;
            peer.meet().await;
            peer.meet().await;
            assert_frame(&third.await.unwrap(), 2, 100);
        },
    );
}
