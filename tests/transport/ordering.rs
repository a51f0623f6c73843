//! Order, with many operations or tasks at once.

use tokio::task::JoinSet;

use super::*;

const TASKS: u64 = 8;
const EACH: u64 = 100;

/// Sizes that alternate between paths, so that a fast one could overtake a slow one.
fn size(seed: u64) -> usize {
    [300 * KIB, 8, 20 * KIB, 0, 40 * KIB, 1000, 8 * KIB][seed as usize % 7]
}

fn shape(seed: u64) -> Vec<usize> {
    (seed..seed + seed % 4).map(size).collect()
}

#[test]
fn concurrent_sends_on_a_tag_arrive_in_the_order_first_polled() {
    pair(
        async |Side { endpoint, .. }| {
            let sends = (0..28).map(|seed| endpoint.send(TAG, pattern(seed, size(seed))));
            try_join_all(sends).await.unwrap();
        },
        async |Side { endpoint, .. }| {
            for seed in 0..28 {
                assert_frame(&endpoint.recv(TAG).await.unwrap(), seed, size(seed));
            }
        },
    );
}

#[test]
fn concurrent_receives_on_a_tag_are_served_in_the_order_first_polled() {
    pair(
        async |Side { endpoint, peer, .. }| {
            let mut receives = pin!(join_all((0..28).map(|_| endpoint.recv(TAG))));
            assert_pending(&mut receives).await;
            peer.meet().await;
            for (seed, frame) in (0..).zip(receives.await) {
                assert_frame(&frame.unwrap(), seed, size(seed));
            }
        },
        async |Side { endpoint, peer, .. }| {
            peer.meet().await;
            for seed in 0..28 {
                endpoint.send(TAG, pattern(seed, size(seed))).await.unwrap();
            }
        },
    );
}

#[test]
fn a_long_stream_of_small_sends_keeps_its_order() {
    const COUNT: u32 = 50_000;
    pair(
        async |Side { endpoint, .. }| {
            for i in 0..COUNT {
                endpoint.send(TAG, i.to_le_bytes().repeat(1 + i as usize % 50)).await.unwrap();
            }
        },
        async |Side { endpoint, .. }| {
            for i in 0..COUNT {
                let bytes = endpoint.recv(TAG).await.unwrap().into_host().unwrap();
                assert_eq!(bytes, i.to_le_bytes().repeat(1 + i as usize % 50));
            }
        },
    );
}

#[test]
fn messages_from_many_tasks_arrive_whole_and_in_each_tasks_order() {
    Pair::new().flavor(Flavor::MultiThread).run(
        async |Side { endpoint, .. }| {
            in_tasks(endpoint, |endpoint, task| async move {
                for seed in task * EACH..(task + 1) * EACH {
                    endpoint.send_message(message(seed, &shape(seed))).await.unwrap();
                }
            })
            .await;
        },
        async |Side { endpoint, .. }| {
            let mut next: Vec<u64> = (0..TASKS).map(|task| task * EACH).collect();
            for _ in 0..TASKS * EACH {
                let received = endpoint.recv_message().await.unwrap();
                let seed = &mut next[(received.header::<u64>().unwrap() / EACH) as usize];
                assert_message(&received, *seed, &shape(*seed));
                *seed += 1;
            }
        },
    );
}

#[test]
fn many_receiving_tasks_get_each_message_once() {
    Pair::new().flavor(Flavor::MultiThread).run(
        async |Side { endpoint, .. }| {
            let seen = in_tasks(endpoint, |endpoint, _| async move {
                let mut seeds = Vec::new();
                for _ in 0..EACH {
                    let received = endpoint.recv_message().await.unwrap();
                    let seed = received.header().unwrap();
                    assert_message(&received, seed, &shape(seed));
                    seeds.push(seed);
                }
                assert!(seeds.is_sorted());
                seeds
            });
            let mut seen = seen.await.concat();
            seen.sort();
            assert!(seen.into_iter().eq(0..TASKS * EACH));
        },
        async |Side { endpoint, .. }| {
            for seed in 0..TASKS * EACH {
                endpoint.send_message(message(seed, &shape(seed))).await.unwrap();
            }
        },
    );
}

#[test]
fn tasks_on_their_own_tags_run_side_by_side() {
    Pair::new().flavor(Flavor::MultiThread).run(
        async |Side { endpoint, .. }| {
            in_tasks(endpoint, |endpoint, task| async move {
                for seed in task * EACH..(task + 1) * EACH {
                    endpoint.send(Tag(task), pattern(seed, size(seed))).await.unwrap();
                    assert_frame(&endpoint.recv(Tag(task)).await.unwrap(), seed, size(seed));
                }
            })
            .await;
        },
        async |Side { endpoint, .. }| {
            in_tasks(endpoint, |endpoint, task| async move {
                for _ in 0..EACH {
                    let frame = endpoint.recv(Tag(task)).await.unwrap();
                    endpoint.send(Tag(task), frame).await.unwrap();
                }
            })
            .await;
        },
    );
}

async fn in_tasks<F>(endpoint: &Endpoint, task: impl Fn(Endpoint, u64) -> F) -> Vec<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    JoinSet::from_iter((0..TASKS).map(|i| task(endpoint.clone(), i))).join_all().await
}

/// With the receiver stopped, the transport's queue fills, and small records then travel in batches.
#[test]
fn order_holds_while_the_queue_is_full() {
    const LENS: [usize; 7] = [0, 8, 64, 900, 8, 2 * KIB, 9 * KIB];
    let sends =
        || (0..12_000).map(|seed| (seed, if seed % 10 == 0 { LENS[seed as usize % 7] } else { 8 }));
    Pair::new().configure(|builder| builder.max_unread_per_channel(64 * MIB)).run(
        async |Side { endpoint, peer, .. }| {
            peer.stop();
            for (seed, len) in sends() {
                match seed % 3 {
                    0 => endpoint.send_message(message(seed, &[len])).await.unwrap(),
                    _ => drop(endpoint.send(TAG, pattern(seed, len)).await.unwrap()),
                }
            }
            peer.resume();
        },
        async |Side { endpoint, .. }| {
            for (seed, len) in sends() {
                match seed % 3 {
                    0 => assert_message(&endpoint.recv_message().await.unwrap(), seed, &[len]),
                    _ => assert_frame(&endpoint.recv(TAG).await.unwrap(), seed, len),
                }
            }
        },
    );
}
