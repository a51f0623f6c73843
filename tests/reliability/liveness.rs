//! Traffic that must keep moving, and keep to its own connection.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::{self, Wake};
use std::time::{Duration, Instant};
use std::{panic, thread};

use bytes::Buf;
use fastrand::Rng;
use futures::executor::block_on;
use futures::future::{join_all, try_join_all};
use futures::poll;
use ucx_comm::{Endpoint, Tag};

use crate::common::{ANY_PORT, LARGE, PROMPTLY, count, echo_server, message, round_trip, verify};
use crate::support::{
    Control, Flavor, KIB, Link, MIB, Pair, Runner, Side, assert_pattern, assert_pending, pair,
    pattern, run,
};

const THREADS: u64 = 4;

/// A lost wake-up stalls a round until some unrelated timer fires, or for ever.
#[test]
fn no_wake_up_is_lost_when_threads_post_after_random_pauses() {
    let rounds = count(4_000, 100_000) / THREADS;
    Pair::new().deadline(Duration::from_secs(count(60, 600))).run(
        async |here| {
            let threads = (0..THREADS).map(|index| {
                let endpoint = here.endpoint.clone();
                tokio::task::spawn_blocking(move || ping(&endpoint, Tag(index), rounds))
            });
            let worst = try_join_all(threads).await.unwrap().into_iter().max().unwrap();
            assert!(worst < count(PROMPTLY, Duration::from_secs(1)), "a round took {worst:?}");
        },
        async |there| {
            join_all((0..THREADS).map(async |index| {
                for _ in 0..rounds {
                    let frame = there.endpoint.recv(Tag(index)).await.unwrap();
                    there.endpoint.send(Tag(index), frame).await.unwrap();
                }
            }))
            .await;
        },
    );
}

/// Returns the time of the slowest round.
fn ping(endpoint: &Endpoint, tag: Tag, rounds: u64) -> Duration {
    let mut rng = Rng::with_seed(tag.0);
    let round = |seed| {
        // On both sides of the time for which a waiting task spins.
        thread::sleep(Duration::from_micros(rng.choice([0, 10, 50, 200, 1_500]).unwrap()));
        let len = if seed % 50 == 0 { 3 * MIB } else { rng.choice([8, 8, 8, 64 * KIB]).unwrap() };
        let start = Instant::now();
        block_on(endpoint.send(tag, pattern(seed, len))).unwrap();
        assert_pattern(block_on(endpoint.recv(tag)).unwrap().as_host().unwrap(), seed, len);
        start.elapsed()
    };
    (0..rounds).map(round).max().unwrap()
}

/// A task gives up its thread every so often, and may never come back to that call.
#[test]
fn a_send_that_is_no_longer_polled_holds_up_no_other() {
    pair(
        async |here| {
            let mut sent = 0u64;
            let _stuck = loop {
                let mut send = Box::pin(here.endpoint.send(Tag(1), "early"));
                sent += 1;
                if poll!(&mut send).is_pending() {
                    break send;
                }
            };
            here.endpoint.send(Tag(2), sent.to_le_bytes().to_vec()).await.unwrap();
        },
        async |there| {
            let sent = there.endpoint.recv(Tag(2)).await.unwrap().into_host().unwrap().get_u64_le();
            for _ in 0..sent {
                assert_eq!(there.endpoint.recv(Tag(1)).await.unwrap().as_host().unwrap(), "early");
            }
        },
    );
}

#[test]
fn a_loop_of_failing_sends_lets_timers_fire() {
    pair(
        async |Side { endpoint, .. }| {
            endpoint.closed().await;
            assert_pending(async { while endpoint.send(Tag(1), "late").await.is_err() {} }).await;
            assert_pending(async {
                while endpoint.send_message(message(1, &[])).await.is_err() {}
            })
            .await;
        },
        async |there| there.endpoint.abort(),
    );
}

#[test]
fn a_waker_that_panics_stalls_nobody_else() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            // Unlike `panic!`, this does not call the hook that fails the test.
            panic::resume_unwind(Box::new(()));
        }
    }
    pair(
        async |here| {
            let (waker, mut doomed) = (Arc::new(Panics).into(), pin!(here.endpoint.recv(Tag(1))));
            assert!(doomed.as_mut().poll(&mut task::Context::from_waker(&waker)).is_pending());
            here.peer.tell(());
            here.endpoint.recv(Tag(2)).await.unwrap();
            assert_eq!(doomed.await.unwrap().as_host().unwrap(), "first");
        },
        async |there| {
            there.peer.hear::<()>().await;
            there.endpoint.send(Tag(1), "first").await.unwrap();
            there.endpoint.send(Tag(2), "second").await.unwrap();
        },
    );
}

/// The largest host buffer whose send does not wait for the receiver.
const EAGER: usize = 1024 * KIB - 1;

#[test]
fn both_sides_send_and_receive_at_once() {
    async fn exchange(endpoint: &Endpoint) {
        for len in [8_191, 8_192, 8_193, 32 * KIB, 32 * KIB + 1, EAGER, EAGER + 1, LARGE] {
            let (sent, received) =
                tokio::join!(endpoint.send(Tag(1), pattern(1, len)), endpoint.recv(Tag(1)));
            sent.unwrap();
            assert_pattern(received.unwrap().as_host().unwrap(), 1, len);
        }
    }
    pair(
        async |here| exchange(&here.endpoint).await,
        async |there| exchange(&there.endpoint).await,
    );
}

#[test]
fn sending_first_on_both_sides_completes_up_to_the_eager_limit_and_waits_beyond_it() {
    pair(
        async |here| send_first(&here.endpoint, &here.peer).await,
        async |there| send_first(&there.endpoint, &there.peer).await,
    );
}

async fn send_first(endpoint: &Endpoint, peer: &Control) {
    for len in [8_191, 8_192, 8_193, 32 * KIB, 32 * KIB + 1, EAGER] {
        endpoint.send(Tag(1), pattern(1, len)).await.unwrap();
        assert_pattern(endpoint.recv(Tag(1)).await.unwrap().as_host().unwrap(), 1, len);
    }
    assert_pending(endpoint.send(Tag(1), pattern(2, EAGER + 1))).await;
    peer.meet().await;
    assert_pattern(endpoint.recv(Tag(1)).await.unwrap().as_host().unwrap(), 2, EAGER + 1);
}

#[test]
fn two_hundred_clients_connect_at_once_past_a_silent_one() {
    let server = echo_server();
    for link in Link::all() {
        run(async {
            let server = server.spawn((link, ANY_PORT));
            let address: SocketAddr = server.hear().await;
            let _silent = tokio::net::TcpStream::connect(address).await.unwrap();
            let context = link.context();
            let clients = (0..200).map(async |seed| {
                let endpoint = context.connect(address).await?;
                round_trip(&endpoint, seed, &[64]).await.map(|()| endpoint)
            });
            let endpoints = try_join_all(clients).await.unwrap();
            try_join_all(endpoints.iter().map(Endpoint::close)).await.unwrap();
        });
    }
}

#[test]
fn connections_within_one_process_do_not_cross() {
    for link in Link::all() {
        Runner::new().flavor(Flavor::MultiThread).run(async {
            let context = link.context();
            let listener = context.listen(ANY_PORT).await.unwrap();
            let mut tasks = Vec::new();
            for connection in 0..50 {
                let (a, b) =
                    tokio::try_join!(context.connect(listener.local_addr()), listener.accept())
                        .unwrap();
                let (to_b, to_a) = (2 * connection, 2 * connection + 1);
                tasks.push(talk(a, to_b, to_a));
                tasks.push(talk(b, to_a, to_b));
            }
            try_join_all(tasks.into_iter().map(tokio::spawn)).await.unwrap();
        });
    }
}

/// Sends data seeded with `ours` from several tasks, and expects only `theirs`, all on one tag.
async fn talk(endpoint: Endpoint, ours: u64, theirs: u64) {
    const WRITERS: usize = 3;
    const EACH: usize = 3;
    let writers = [(); WRITERS].map(|()| {
        let endpoint = endpoint.clone();
        tokio::spawn(async move {
            for _ in 0..EACH {
                endpoint.send(Tag(7), pattern(ours, 64)).await.unwrap();
                endpoint.send_message(message(ours, &[64, 40 * KIB, 0, 9 * KIB])).await.unwrap();
            }
        })
    });
    for _ in 0..WRITERS * EACH {
        assert_pattern(endpoint.recv(Tag(7)).await.unwrap().as_host().unwrap(), theirs, 64);
        assert_eq!(verify(&endpoint.recv_message().await.unwrap()), theirs);
    }
    try_join_all(writers).await.unwrap();
}
