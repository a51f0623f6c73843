//! A slow receiver slows its sender.

use tokio::time::timeout;
use ucx_comm::ContextBuilder;

use super::*;

const WINDOW: usize = 256 * KIB;
/// How long a send must wait to count as held back.
const STALL: Duration = Duration::from_millis(500);

fn narrow(builder: ContextBuilder) -> ContextBuilder {
    builder.max_unread_per_channel(WINDOW)
}

#[test]
fn tags_wait_for_a_receiver_that_does_not_read() {
    for len in [0, 100, 4 * KIB, 20 * KIB] {
        stalls_and_resumes(
            len,
            async |endpoint, seed, len| drop(endpoint.send(TAG, pattern(seed, len)).await.unwrap()),
            async |endpoint, seed, len| assert_frame(&endpoint.recv(TAG).await.unwrap(), seed, len),
        );
    }
}

#[test]
fn messages_wait_for_a_receiver_that_does_not_read() {
    for len in [0, 100, 4 * KIB] {
        stalls_and_resumes(
            len,
            async |endpoint, seed, len| endpoint.send_message(message(seed, &[len])).await.unwrap(),
            async |endpoint, seed, len| {
                assert_message(&endpoint.recv_message().await.unwrap(), seed, &[len]);
            },
        );
    }
}

/// Sends until held back, and then as much again once the receiver reads.
fn stalls_and_resumes(
    len: usize,
    send: impl AsyncFn(&Endpoint, u64, usize),
    receive: impl AsyncFn(&Endpoint, u64, usize),
) {
    Pair::new().configure(narrow).run(
        async |Side { endpoint, peer, .. }| {
            let mut count = 0;
            loop {
                let mut sending = pin!(send(endpoint, count, len));
                count += 1;
                if timeout(STALL, &mut sending).await.is_err() {
                    peer.tell((2 * count, len));
                    break sending.await;
                }
                // Even an empty send has a cost. The last one may overdraw the window.
                assert!((count as usize - 1) * len.max(8) <= WINDOW, "{count} sends of {len} B");
            }
            for seed in count..2 * count {
                send(endpoint, seed, len).await;
            }
            assert!(endpoint.stats().credit_wait >= STALL / 2);
        },
        async |Side { endpoint, peer, .. }| {
            let (count, len) = peer.hear().await;
            for seed in 0..count {
                receive(endpoint, seed, len).await;
            }
        },
    );
}

#[test]
fn credit_returns_on_receiving_and_not_on_dropping() {
    const COUNT: u64 = (8 * WINDOW / KIB) as u64;
    Pair::new().configure(narrow).run(
        async |Side { endpoint, .. }| {
            let mut kept = Vec::new();
            for _ in 0..COUNT {
                kept.push(endpoint.recv_message().await.unwrap());
            }
            (0..).zip(&kept).for_each(|(seed, received)| assert_message(received, seed, &[KIB]));
        },
        async |Side { endpoint, .. }| {
            for seed in 0..COUNT {
                endpoint.send_message(message(seed, &[KIB])).await.unwrap();
            }
        },
    );
}

#[test]
fn a_message_larger_than_the_window_gets_through() {
    const SHAPE: [usize; 1000] = [2 * KIB; 1000];
    Pair::new().configure(narrow).run(
        async |here| here.endpoint.send_message(message(1, &SHAPE)).await.unwrap(),
        async |there| assert_message(&there.endpoint.recv_message().await.unwrap(), 1, &SHAPE),
    );
}

#[test]
fn an_unread_large_send_takes_none_of_the_receivers_memory() {
    pair(
        async |Side { context, endpoint, .. }| {
            assert_eq!(endpoint.probe(TAG).await.unwrap().len(), 64 * MIB);
            assert!(context.host_pool().stats().peak_used < MIB);
            assert_frame(&endpoint.recv(TAG).await.unwrap(), 1, 64 * MIB);
        },
        async |there| drop(there.endpoint.send(TAG, pattern(1, 64 * MIB)).await.unwrap()),
    );
}
