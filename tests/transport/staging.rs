//! The cap on staging memory. On the host, only pages that are received through UCX are staged.

use ucx_comm::Pages;

use super::support::pages::{gather, region_len, scrambled};
use super::*;

#[test]
fn pages_are_sent_without_staging_and_received_with_little() {
    let list = scrambled(2000, 5001);
    let pages = |seed| Pages::new(pattern(seed, region_len(&list)), list.clone()).unwrap();
    Pair::new().only(Link::Tcp).run(
        async |Side { context, endpoint, .. }| {
            endpoint.send(TAG, pages(1)).await.unwrap();
            let stats = context.staging_stats();
            // The handshake takes a little.
            assert!(stats.host.peak_used < 4 * KIB && stats.slowed_sends == 0, "{stats:?}");
        },
        async |Side { context, endpoint, .. }| {
            endpoint.recv_into(TAG, pages(2)).await.unwrap();
            let stats = context.staging_stats().host;
            assert_eq!((stats.peak_used, stats.used), (4 * MIB, 0));
        },
    );
}

#[test]
fn a_cap_of_zero_stops_neither_end() {
    let list = scrambled(500, 5001);
    let pages = |seed| Pages::new(pattern(seed, region_len(&list)), list.clone()).unwrap();
    Pair::new().configure(|b| b.max_staging(0)).run(
        async |Side { endpoint, .. }| drop(endpoint.send(TAG, pages(1)).await.unwrap()),
        async |Side { endpoint, .. }| {
            let (received, _) = endpoint.recv_into(TAG, pages(2)).await.unwrap();
            let expected = gather(&pages(1).into_inner(), &list);
            assert!(gather(&received.into_inner(), &list) == expected);
        },
    );
}

/// A direct copy stages the peer's map.
#[test]
fn a_send_that_waits_for_credit_takes_no_staging() {
    Pair::new().only(Link::SharedMemory).configure(|b| b.max_unread_per_channel(KIB)).run(
        async |Side { context, endpoint, .. }| {
            endpoint.send(TAG, pattern(1, KIB)).await.unwrap();
            let mut blocked = pin!(endpoint.send(TAG, pattern(2, 2 * MIB)));
            assert_pending(&mut blocked).await;
            assert_eq!(context.staging_stats().host.used, 0);
        },
        async |_| {},
    );
}
