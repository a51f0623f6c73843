//! Independent, ordered, two-way channels on one connection.

use futures::{SinkExt, StreamExt, stream};
use tokio::time::timeout;
use ucx_comm::Channel;

use super::*;

async fn next(channel: &mut Channel) -> Message {
    channel.recv_message().await.unwrap().expect("the channel finished early")
}

#[test]
fn either_end_opens_channels_with_a_header() {
    async fn check(endpoint: &Endpoint, ours: u64, theirs: u64) {
        let mut opened = endpoint.open_channel(&("from", ours)).await.unwrap();
        let accepted = endpoint.accept_channel().await.unwrap();
        assert_eq!(opened.header::<(&str, u64)>().unwrap(), ("from", ours));
        assert_eq!(accepted.header::<(&str, u64)>().unwrap(), ("from", theirs));
        let (sent, received) =
            join!(accepted.send_message(message(ours, &PATHS)), next(&mut opened));
        sent.unwrap();
        assert_message(&received, theirs, &PATHS);
    }
    pair(
        async |here| check(&here.endpoint, 1, 2).await,
        async |there| check(&there.endpoint, 2, 1).await,
    );
}

#[test]
fn finishing_ends_one_direction() {
    pair(
        async |Side { endpoint, .. }| {
            let mut channel = endpoint.open_channel(&()).await.unwrap();
            channel.send_message(message(1, &[10])).await.unwrap();
            channel.finish();
            let error = channel.send_message(message(9, &[])).await.unwrap_err();
            assert_error(&error, ErrorKind::Closed, &["finish"]);
            assert_message(&next(&mut channel).await, 2, &PATHS);
            assert!(channel.recv_message().await.unwrap().is_none());
        },
        async |Side { endpoint, .. }| {
            let mut channel = endpoint.accept_channel().await.unwrap();
            assert_message(&next(&mut channel).await, 1, &[10]);
            assert!(channel.recv_message().await.unwrap().is_none());
            assert!(channel.recv_header().await.unwrap().is_none());
            channel.send_message(message(2, &PATHS)).await.unwrap();
        },
    );
}

#[test]
fn a_reset_follows_what_was_sent_and_gives_its_reason() {
    const REASON: &str = "query 12 was cancelled: ünïcode";
    pair(
        async |Side { endpoint, .. }| {
            let mut channel = endpoint.open_channel(&()).await.unwrap();
            channel.send_message(message(1, &[10])).await.unwrap();
            channel.reset(REASON);
            assert_eq!(channel.recv_message().await.unwrap_err().kind(), ErrorKind::Reset);
            assert_usable(endpoint).await;
        },
        async |Side { endpoint, .. }| {
            assert_usable(endpoint).await;
            let mut channel = endpoint.accept_channel().await.unwrap();
            assert_message(&next(&mut channel).await, 1, &[10]);
            let error = channel.recv_message().await.unwrap_err();
            assert_error(&error, ErrorKind::Reset, &[REASON]);
            assert_eq!(error.reset_reason(), Some(REASON));
            let error = channel.send_message(message(2, &[])).await.unwrap_err();
            assert_eq!(error.reset_reason(), Some(REASON));
        },
    );
}

#[test]
fn dropping_the_reading_end_tells_the_producer() {
    pair(
        async |Side { endpoint, peer, .. }| {
            let (sender, mut receiver) = endpoint.open_channel(&()).await.unwrap().split();
            assert_pending(sender.stopped()).await;
            let mut large = pin!(sender.send_message(message(1, &[MIB])));
            assert_pending(&mut large).await;
            peer.meet().await;
            sender.stopped().await;
            // What was already on offer is declined, which is no error to its sender.
            large.await.unwrap();
            let error = sender.send_message(message(2, &[])).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Stopped);
            assert_message(&receiver.next().await.unwrap().unwrap(), 3, &PATHS);
        },
        async |Side { endpoint, peer, .. }| {
            let (sender, receiver) = endpoint.accept_channel().await.unwrap().split();
            peer.meet().await;
            drop(receiver);
            sender.send_message(message(3, &PATHS)).await.unwrap();
        },
    );
}

#[test]
fn the_last_sender_to_go_finishes_the_channel() {
    pair(
        async |Side { endpoint, .. }| {
            let (first, _receiver) = endpoint.open_channel(&()).await.unwrap().split();
            let second = first.clone();
            first.send_message(message(0, &[])).await.unwrap();
            drop(first);
            second.send_message(message(1, &[])).await.unwrap();
        },
        async |Side { endpoint, .. }| {
            let channel = endpoint.accept_channel().await.unwrap();
            let seeds = channel.map(|received| received.unwrap().header::<u64>().unwrap());
            assert_eq!(seeds.collect::<Vec<_>>().await, [0, 1]);
        },
    );
}

#[test]
fn a_channel_is_a_stream_and_a_sink() {
    let shape = |seed| [PATHS[seed as usize % 3]];
    pair(
        async |Side { endpoint, .. }| {
            let (mut sender, receiver) = endpoint.open_channel(&()).await.unwrap().split();
            let send = async {
                let mut messages = stream::iter(0..60).map(|seed| Ok(message(seed, &shape(seed))));
                sender.send_all(&mut messages).await.unwrap();
                sender.close().await.unwrap();
            };
            let ((), echoes) = join!(send, receiver.collect::<Vec<_>>());
            assert_eq!(echoes.len(), 60);
            for (seed, echo) in (0..).zip(echoes) {
                assert_message(&echo.unwrap(), seed, &shape(seed));
            }
        },
        async |Side { endpoint, .. }| {
            let mut channel = endpoint.accept_channel().await.unwrap();
            while let Some(received) = channel.next().await {
                channel.send(received.unwrap()).await.unwrap();
            }
            channel.close().await.unwrap();
        },
    );
}

#[test]
fn a_stalled_consumer_blocks_no_other_channel() {
    pair(
        async |Side { endpoint, peer, .. }| {
            let stalled = endpoint.open_channel(&()).await.unwrap();
            let lively = endpoint.open_channel(&()).await.unwrap();
            let mut count = 0;
            let send = |seed| stalled.send_message(message(seed, &[4 * KIB]));
            while let Ok(sent) = timeout(Duration::from_millis(500), send(count)).await {
                sent.unwrap();
                count += 1;
            }
            peer.tell(count);
            for seed in 0..2 * count {
                lively.send_message(message(seed, &[4 * KIB])).await.unwrap();
            }
            assert_usable(endpoint).await;
        },
        async |Side { endpoint, peer, .. }| {
            let mut stalled = endpoint.accept_channel().await.unwrap();
            let mut lively = endpoint.accept_channel().await.unwrap();
            let count: u64 = peer.hear().await;
            for seed in 0..2 * count {
                assert_message(&next(&mut lively).await, seed, &[4 * KIB]);
            }
            assert_usable(endpoint).await;
            for seed in 0..count {
                assert_message(&next(&mut stalled).await, seed, &[4 * KIB]);
            }
        },
    );
}

#[test]
fn a_small_message_overtakes_a_large_one_in_flight() {
    const LARGE: [usize; 1] = [256 * MIB];
    pair(
        async |Side { endpoint, .. }| {
            let bulk = endpoint.open_channel(&()).await.unwrap();
            let mut urgent = endpoint.open_channel(&()).await.unwrap();
            let reply = async {
                let request = next(&mut urgent).await;
                urgent.send_message(request).await
            };
            tokio::try_join!(bulk.send_message(message(1, &LARGE)), reply).unwrap();
        },
        async |Side { endpoint, .. }| {
            let mut bulk = endpoint.accept_channel().await.unwrap();
            let mut urgent = endpoint.accept_channel().await.unwrap();
            let mut large = pin!(bulk.recv_header().await.unwrap().unwrap().accept());
            let round_trip = async {
                urgent.send_message(message(2, &[10])).await.unwrap();
                next(&mut urgent).await
            };
            tokio::select! {
                biased;
                _ = &mut large => panic!("the small message waited for the large one"),
                reply = round_trip => assert_message(&reply, 2, &[10]),
            }
            assert_message(&large.await.unwrap(), 1, &LARGE);
        },
    );
}

#[test]
fn ten_thousand_channels_are_open_at_once() {
    const COUNT: u64 = 10_000;
    pair(
        async |Side { context, endpoint, .. }| {
            let mut channels = Vec::new();
            for seed in 0..COUNT {
                let channel = endpoint.open_channel(&seed).await.unwrap();
                channel.send_message(message(seed, &[100])).await.unwrap();
                channels.push(channel);
            }
            for (seed, channel) in (0..).zip(&mut channels) {
                assert_message(&next(channel).await, seed, &[100]);
            }
            assert!(context.host_pool().stats().peak_used < 64 * MIB);
        },
        async |Side { endpoint, .. }| {
            let mut channels = Vec::new();
            for seed in 0..COUNT {
                let channel = endpoint.accept_channel().await.unwrap();
                assert_eq!(channel.header::<u64>().unwrap(), seed);
                channels.push(channel);
            }
            for channel in channels.iter_mut().rev() {
                let received = next(channel).await;
                channel.send_message(received).await.unwrap();
            }
        },
    );
}

#[test]
fn channels_that_have_ended_make_room_for_more() {
    Pair::new().configure(|builder| builder.max_channels(8)).run(
        async |Side { endpoint, .. }| {
            for seed in 0..500 {
                let mut channel = endpoint.open_channel(&seed).await.unwrap();
                assert_message(&next(&mut channel).await, seed, &[10]);
                assert!(channel.recv_message().await.unwrap().is_none());
            }
        },
        async |Side { endpoint, .. }| {
            for seed in 0..500 {
                let channel = endpoint.accept_channel().await.unwrap();
                channel.send_message(message(seed, &[10])).await.unwrap();
            }
        },
    );
}

#[test]
fn a_channel_keeps_its_connection_open() {
    pair(
        async |Side { context, peer, .. }| {
            let channel = peer.accept(context).await.open_channel(&()).await.unwrap();
            channel.send_message(message(1, &PATHS)).await.unwrap();
        },
        async |Side { context, peer, .. }| {
            let mut channel = peer.connect(context).await.accept_channel().await.unwrap();
            assert_message(&next(&mut channel).await, 1, &PATHS);
            assert!(channel.recv_message().await.unwrap().is_none());
        },
    );
}

#[test]
fn a_lost_connection_is_not_the_end_of_a_stream() {
    pair(
        async |Side { endpoint, peer, .. }| {
            let mut channel = endpoint.accept_channel().await.unwrap();
            peer.kill().await;
            assert_eq!(
                channel.next().await.unwrap().unwrap_err().kind(),
                ErrorKind::ConnectionLost
            );
            assert!(endpoint.accept_channel().await.is_err());
        },
        async |Side { endpoint, .. }| {
            let _channel = endpoint.open_channel(&()).await.unwrap();
            std::future::pending().await
        },
    );
}
