//! The cap on staging memory. On the host, pages that go by TCP are staged.

use ucx_comm::Pages;

use super::support::pages::{gather, region_len, scrambled};
use super::*;

const SENDS: u64 = 12;
const CAP: usize = 8 * MIB;

#[test]
fn sends_past_the_cap_take_little_and_arrive_in_any_order() {
    let list = scrambled(1000, 5001);
    let region = || Bytes::from(pattern(1, region_len(&list)));
    Pair::new().only(Link::Tcp).configure(|b| b.max_staging(CAP)).run(
        async |Side { context, endpoint, peer, .. }| {
            let pages = Pages::new(region(), list.clone()).unwrap();
            let sends = try_join_all((0..SENDS).map(|tag| endpoint.send(Tag(tag), pages.clone())));
            let (sent, ()) = join!(sends, async {
                peer.meet().await;
                let stats = context.staging_stats();
                assert_eq!(stats.slowed_sends, SENDS - 2);
                assert_eq!(stats.host.used, CAP + (SENDS as usize - 2) * 256 * KIB);
                peer.meet().await;
            });
            sent.unwrap();
            assert_eq!(context.staging_stats().host.used, 0);

            endpoint.send(TAG, pages).await.unwrap();
            assert_eq!(context.staging_stats().slowed_sends, SENDS - 2);
        },
        async |Side { endpoint, peer, .. }| {
            endpoint.probe(Tag(SENDS - 1)).await.unwrap();
            peer.meet().await;
            peer.meet().await;
            let expected = gather(&region(), &list);
            for tag in (0..SENDS).rev().map(Tag).chain([TAG]) {
                assert!(*endpoint.recv(tag).await.unwrap().as_host().unwrap() == expected);
            }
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
