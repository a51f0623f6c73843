//! A receive that is posted gets its payload, whatever lies unread under other tags.

use futures::TryStreamExt;
use futures::stream::FuturesUnordered;

use super::*;

/// Posts a send under each tag from 0, in that order.
async fn send_all(endpoint: &Endpoint, count: u64, len: usize) {
    let sends: FuturesUnordered<_> =
        (0..count).map(|tag| endpoint.send(Tag(tag), pattern(tag, len))).collect();
    sends.try_for_each(async |_| Ok(())).await.unwrap();
}

/// The receiver has so many receives posted `at_once`. A test calls this once, as the child does.
fn in_reverse(pair: Pair, count: u64, len: usize, at_once: usize) {
    pair.deadline(Duration::from_secs(240)).run(
        async |here| send_all(&here.endpoint, count, len).await,
        async |Side { endpoint, .. }| {
            let receive =
                async |&tag: &u64| assert_frame(&endpoint.recv(Tag(tag)).await.unwrap(), tag, len);
            let mut received = 0;
            for tags in Vec::from_iter((0..count).rev()).chunks(at_once) {
                received += join_all(tags.iter().map(&receive)).await.len() as u64;
                // The default window holds 15,887 of the smallest.
                let unread = endpoint.stats().received.host_messages - received;
                assert!(unread <= 16_000, "{unread} payloads lie unread");
            }
        },
    );
}

#[test]
fn a_hundred_thousand_small_payloads_are_received_in_reverse() {
    // One at a time, each takes a round trip.
    in_reverse(Pair::new(), 100_000, 8, count(500, 1));
}

#[test]
fn small_payloads_are_received_in_reverse_one_by_one() {
    in_reverse(Pair::new(), 17_000, 8, 1);
}

#[test]
fn large_payloads_are_received_in_reverse_one_by_one() {
    in_reverse(Pair::new(), 1_000, 40_000, 1);
}

#[test]
fn the_smallest_window_lets_tags_pass_each_other() {
    let pair = Pair::new().configure(|builder| builder.max_unread_per_channel(0).max_unread(1));
    in_reverse(pair, 20, 8, 1);
}

#[test]
fn abandoned_replies_hold_up_no_receive_and_no_probe() {
    pair(
        async |here| send_all(&here.endpoint, 300, 32 * KIB).await,
        async |Side { endpoint, .. }| {
            assert_frame(&endpoint.recv(Tag(299)).await.unwrap(), 299, 32 * KIB);
            assert_eq!(endpoint.probe(Tag(298)).await.unwrap().len(), 32 * KIB);
            eventually(|| endpoint.try_probe(Tag(297)).unwrap().is_some()).await;
            assert_eq!(endpoint.stats().received.host_messages, 127 + 3);
            (0..299).for_each(|tag| endpoint.discard(Tag(tag)));
        },
    );
}

#[test]
fn receives_that_came_first_are_served_in_order_past_a_full_window() {
    const LATE: Tag = Tag(1 << 40);
    pair(
        async |Side { endpoint, peer, .. }| {
            peer.meet().await;
            let mut abandoned = pin!(send_all(endpoint, 200, 32 * KIB));
            assert_pending(&mut abandoned).await;
            try_join_all((0..20).map(|seed| endpoint.send(LATE, pattern(seed, 100))))
                .await
                .unwrap();
        },
        async |Side { endpoint, peer, .. }| {
            let mut receives = pin!(try_join_all((0..20).map(|_| endpoint.recv(LATE))));
            assert_pending(&mut receives).await;
            peer.meet().await;
            (0..)
                .zip(receives.await.unwrap())
                .for_each(|(seed, frame)| assert_frame(&frame, seed, 100));
        },
    );
}

#[test]
fn padding_does_not_make_a_small_message_wait() {
    async fn swap(endpoint: &Endpoint) {
        for sizes in [vec![8; 1_000], vec![10_922; 3], vec![1; 32 * KIB]] {
            endpoint.send_message(message(1, &sizes)).await.unwrap();
            assert_message(&endpoint.recv_message().await.unwrap(), 1, &sizes);
        }
    }
    // With so small a window there is no budget for sending larger messages ahead.
    Pair::new()
        .configure(|builder| builder.max_unread_per_channel(16 * KIB))
        .run(async |here| swap(&here.endpoint).await, async |there| swap(&there.endpoint).await);
}
