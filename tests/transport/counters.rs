//! What an endpoint counts.

use ucx_comm::{Placement, Traffic};

use super::*;

fn host(traffic: Traffic) -> (u64, usize) {
    assert_eq!((traffic.device_messages, traffic.device_bytes), (0, 0));
    (traffic.host_messages, traffic.host_bytes as usize)
}

#[test]
fn tags_are_counted_at_both_ends() {
    let total = PATHS.iter().sum();
    pair(
        async |Side { endpoint, .. }| {
            for len in PATHS {
                endpoint.send(TAG, pattern(1, len)).await.unwrap();
            }
            let stats = endpoint.stats();
            assert_eq!((host(stats.sent), host(stats.received)), ((3, total), (0, 0)));
            assert_eq!((stats.staged_bytes, stats.lent_bytes), (0, 0));
            assert_eq!(stats.credit_wait, Duration::ZERO);
        },
        async |Side { endpoint, .. }| {
            for len in PATHS {
                endpoint.recv_into(TAG, vec![0; 2 * len]).await.unwrap();
            }
            let stats = endpoint.stats();
            assert_eq!((host(stats.sent), host(stats.received)), ((0, 0), (3, total)));
        },
    );
}

#[test]
fn a_message_counts_once_on_any_channel_and_counts_survive_a_close() {
    let total = 2 * PATHS.iter().sum::<usize>();
    let headless = || Message::from_raw_header("").with_frames(PATHS.map(|len| pattern(1, len)));
    pair(
        async |Side { endpoint, .. }| {
            endpoint.send_message(headless()).await.unwrap();
            endpoint.open_channel(&()).await.unwrap().send_message(headless()).await.unwrap();
            endpoint.close().await.unwrap();
            assert_eq!(host(endpoint.stats().sent), (2, total));
        },
        async |Side { endpoint, .. }| {
            endpoint.recv_message().await.unwrap();
            endpoint.accept_channel().await.unwrap().recv_message().await.unwrap();
            endpoint.closed().await;
            assert_eq!(host(endpoint.stats().received), (2, total));
        },
    );
}

#[test]
fn a_context_adds_up_its_connections_and_remembers_those_that_have_gone() {
    pair(
        async |Side { context, endpoint, peer, .. }| {
            let second = peer.accept(context).await;
            endpoint.send(TAG, pattern(1, 100)).await.unwrap();
            second.send(TAG, pattern(1, 1000)).await.unwrap();
            second.recv(TAG).await.unwrap();
            let both = context.stats();
            assert_eq!((host(both.sent), host(both.received)), ((2, 1100), (1, 10)));
            peer.meet().await;
            second.close().await.unwrap();
            drop(second);
            assert_usable(endpoint).await;
            assert_eq!(host(context.stats().sent), (3, 1100 + MIB));
        },
        async |Side { context, endpoint, peer, .. }| {
            let second = peer.connect(context).await;
            second.send(TAG, pattern(1, 10)).await.unwrap();
            peer.meet().await;
            assert_usable(endpoint).await;
        },
    );
}

#[test]
fn declined_bytes_are_not_counted() {
    fn assert_only_the_wanted(endpoint: &Endpoint, traffic: Traffic) {
        assert_eq!(host(traffic), (2, 2 * MIB));
        assert!(endpoint.stats().direct_bytes <= 2 * MIB as u64);
    }
    pair(
        async |Side { endpoint, .. }| {
            endpoint.send_message(message(1, &[8 * MIB])).await.unwrap();
            endpoint.send_message(message(1, &[8 * MIB, 2 * MIB])).await.unwrap();
            assert_only_the_wanted(endpoint, endpoint.stats().sent);
        },
        async |Side { endpoint, .. }| {
            endpoint.recv_header().await.unwrap().decline();
            let mut incoming = endpoint.recv_header().await.unwrap();
            incoming.place(0, Placement::Nowhere).unwrap();
            incoming.accept().await.unwrap();
            assert_only_the_wanted(endpoint, endpoint.stats().received);
        },
    );
}

#[test]
fn the_wait_for_credit_grows_while_a_send_is_blocked_and_outlasts_it() {
    const A_WHILE: Duration = Duration::from_millis(100);
    Pair::new().configure_there(|builder| builder.max_unread_per_channel(KIB)).run(
        async |Side { endpoint, .. }| {
            endpoint.send(TAG, pattern(1, KIB)).await.unwrap();
            let mut blocked = Box::pin(endpoint.send(TAG, pattern(1, KIB)));
            assert_pending(&mut blocked).await;
            eventually(|| endpoint.stats().credit_wait >= A_WHILE).await;
            drop(blocked);
            let total = endpoint.stats().credit_wait;
            assert!(total >= A_WHILE && endpoint.stats().credit_wait == total);
        },
        async |_| {},
    );
}
