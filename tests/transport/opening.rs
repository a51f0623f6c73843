//! A channel for each request, at a server that falls behind.

use tokio::time::timeout;

use super::*;

/// How long an open must wait to count as held back.
const STALL: Duration = Duration::from_millis(300);

fn request(number: usize) -> (usize, String) {
    (number, "x".repeat(10_000))
}

#[test]
fn an_open_waits_for_room_and_then_passes() {
    const COUNT: usize = 1_000;
    Pair::new().configure_there(|builder| builder.max_unread(MIB)).run(
        async |Side { endpoint, peer, .. }| {
            let mut opened = 0;
            while timeout(STALL, endpoint.open_channel_when_ready(&request(opened))).await.is_ok() {
                opened += 1;
                assert!(opened * 10_000 <= MIB, "{opened} requests were not held back");
            }
            assert!(opened >= 100);
            peer.meet().await;
            for number in opened..COUNT {
                endpoint.open_channel_when_ready(&request(number)).await.unwrap();
            }
        },
        async |Side { endpoint, peer, .. }| {
            peer.meet().await;
            for number in 0..COUNT {
                let channel = endpoint.accept_channel().await.unwrap();
                assert_eq!(channel.header::<(usize, String)>().unwrap(), request(number));
            }
        },
    );
}

#[test]
fn an_open_waits_for_a_channel_to_close() {
    Pair::new().configure_there(|builder| builder.max_channels(1)).run(
        async |Side { endpoint, .. }| {
            let first = endpoint.open_channel_when_ready(&1).await.unwrap();
            let mut second = pin!(endpoint.open_channel_when_ready(&2));
            assert_pending(&mut second).await;
            drop(first);
            let _second = second.await.unwrap();
            let (third, ()) = join!(endpoint.open_channel_when_ready(&3), async {
                endpoint.close().await.unwrap()
            });
            assert_eq!(third.unwrap_err().kind(), ErrorKind::Closed);
        },
        async |Side { endpoint, .. }| {
            for number in 1..=2 {
                assert_eq!(
                    endpoint.accept_channel().await.unwrap().header::<u8>().unwrap(),
                    number
                );
            }
        },
    );
}

#[test]
fn stalled_channels_do_not_keep_a_server_from_its_requests() {
    Pair::new().configure_there(|builder| builder.max_unread(64 * KIB)).run(
        async |Side { endpoint, .. }| {
            let stalled = endpoint.open_channel(&0).await.unwrap();
            while timeout(STALL, stalled.send_message(message(1, &[4 * KIB]))).await.is_ok() {}
            let mut open = vec![endpoint.open_channel(&1).await.unwrap()];
            for number in 2..20 {
                open.push(endpoint.open_channel_when_ready(&request(number)).await.unwrap());
            }
        },
        async |Side { endpoint, .. }| {
            let mut open = Vec::new();
            while open.len() < 20 {
                open.push(endpoint.accept_channel().await.unwrap());
            }
            assert_eq!(open[19].header::<(usize, String)>().unwrap(), request(19));
        },
    );
}

#[test]
fn requests_that_are_cancelled_in_time_neither_count_nor_arrive() {
    Pair::new()
        .configure_there(|builder| {
            builder.skip_abandoned_channels(true).max_channels(10).max_unread(MIB)
        })
        .run(
            async |Side { endpoint, peer, .. }| {
                for number in 0..1_000 {
                    let channel = endpoint.open_channel_when_ready(&request(number)).await.unwrap();
                    channel.send_message(message(1, &[100])).await.unwrap();
                    if number % 2 == 0 {
                        channel.reset("timed out");
                    }
                }
                let mut channel = endpoint.open_channel_when_ready(&request(1_000)).await.unwrap();
                channel.finish();
                endpoint.send(TAG, Vec::<u8>::new()).await.unwrap();
                assert_message(&channel.recv_message().await.unwrap().unwrap(), 2, &[10]);
                peer.meet().await;
            },
            async |Side { endpoint, peer, .. }| {
                endpoint.recv(TAG).await.unwrap();
                let channel = endpoint.accept_channel().await.unwrap();
                assert_eq!(channel.header::<(usize, String)>().unwrap().0, 1_000);
                channel.send_message(message(2, &[10])).await.unwrap();
                peer.meet().await;
            },
        );
}

#[test]
fn an_open_does_not_wait_for_a_peer_that_allows_no_channels() {
    Pair::new().configure_there(|builder| builder.max_channels(0)).run(
        async |Side { endpoint, .. }| {
            let error = endpoint.open_channel_when_ready(&()).await.unwrap_err();
            assert_error(&error, ErrorKind::LimitExceeded, &["max_channels"]);
        },
        async |_| {},
    );
}
