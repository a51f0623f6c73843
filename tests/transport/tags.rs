//! Tag matching and probing.

use super::*;

#[test]
fn tags_match_whatever_order_they_are_asked_for_in() {
    const TAGS: [u64; 6] = [0, 1, 1 << 32, (1 << 32) + 1, (1 << 61) - 1, u64::MAX];
    pair(
        async |Side { endpoint, .. }| {
            for len in PATHS {
                let sends = TAGS.map(|tag| endpoint.send(Tag(tag), pattern(tag, len)));
                try_join_all(sends).await.unwrap();
            }
        },
        async |Side { endpoint, .. }| {
            for len in PATHS {
                for tag in TAGS.into_iter().rev() {
                    assert_frame(&endpoint.recv(Tag(tag)).await.unwrap(), tag, len);
                }
            }
        },
    );
}

#[test]
fn a_probe_describes_what_waits_and_leaves_it() {
    pair(
        async |Side { endpoint, peer, .. }| {
            for len in PATHS.into_iter().chain([0]) {
                assert!(endpoint.try_probe(TAG).unwrap().is_none());
                peer.tell(len);
                let info = endpoint.probe(TAG).await.unwrap();
                assert_eq!((info.len(), info.kind()), (len, MemoryKind::Host));
                assert_eq!(endpoint.try_probe(TAG).unwrap().unwrap().len(), len);
                assert!(endpoint.try_probe(Tag(8)).unwrap().is_none());
                assert_frame(&endpoint.recv(TAG).await.unwrap(), 1, len);
            }
        },
        async |Side { endpoint, peer, .. }| {
            for _ in 0..=PATHS.len() {
                endpoint.send(TAG, pattern(1, peer.hear().await)).await.unwrap();
            }
        },
    );
}

#[test]
fn tags_and_messages_do_not_see_each_other() {
    pair(
        async |Side { endpoint, peer, .. }| {
            endpoint.send_message(message(1, &[10])).await.unwrap();
            peer.meet().await;
            endpoint.send(Tag(0), pattern(2, 10)).await.unwrap();
        },
        async |Side { endpoint, peer, .. }| {
            assert_pending(endpoint.recv(Tag(0))).await;
            assert_message(&endpoint.recv_message().await.unwrap(), 1, &[10]);
            peer.meet().await;
            assert_pending(endpoint.recv_message()).await;
            assert_frame(&endpoint.recv(Tag(0)).await.unwrap(), 2, 10);
        },
    );
}

#[test]
fn a_tag_belongs_to_its_connection() {
    pair(
        async |Side { context, endpoint, peer, .. }| {
            let second = peer.accept(context).await;
            for len in PATHS {
                assert_frame(&second.recv(TAG).await.unwrap(), 2, len);
                assert_frame(&endpoint.recv(TAG).await.unwrap(), 1, len);
            }
        },
        async |Side { context, endpoint, peer, .. }| {
            let second = peer.connect(context).await;
            for len in PATHS {
                let sends =
                    [endpoint.send(TAG, pattern(1, len)), second.send(TAG, pattern(2, len))];
                try_join_all(sends).await.unwrap();
            }
            assert_pending(endpoint.recv(TAG)).await;
        },
    );
}

#[test]
fn a_future_that_is_never_polled_does_nothing() {
    pair(
        async |Side { endpoint, .. }| {
            drop(endpoint.send(TAG, pattern(1, 10)));
            endpoint.send(TAG, pattern(2, 10)).await.unwrap();
        },
        async |Side { endpoint, .. }| {
            let _unpolled = endpoint.recv(TAG);
            assert_frame(&endpoint.recv(TAG).await.unwrap(), 2, 10);
        },
    );
}
