//! Futures that are dropped or forgotten part-way. `scripts/valgrind` runs these too.

use std::mem;
use std::time::Duration;

use fastrand::Rng;
use futures::future::BoxFuture;
use futures::poll;
use tokio::time::timeout;
use ucx_comm::{ErrorKind, Tag};

use crate::common::{LARGE, PROMPTLY, cancel_after, count, deadline, message, verify};
use crate::support::{Here, KIB, Pair, There, assert_pattern, assert_pending, pattern, within};

/// When a receive is given up, relative to its transfer.
#[derive(Clone, Copy, PartialEq)]
enum Moment {
    Before,
    During,
    After,
}

const MOMENTS: [(u64, Moment); 3] = [(0, Moment::Before), (1, Moment::During), (2, Moment::After)];

#[test]
fn a_dropped_receive_loses_no_message_and_writes_to_no_freed_memory() {
    pair().run(
        async |here| {
            for (round, moment) in MOMENTS {
                let canary = give_up_receive(here, Tag(round), moment, drop).await;
                let frame = here.endpoint.recv(Tag(round)).await.unwrap();
                assert_pattern(frame.as_host().unwrap(), round, LARGE);
                here.peer.meet().await;
                canary.check();
            }
        },
        send_each_round,
    );
}

#[test]
fn a_forgotten_receive_writes_to_no_freed_memory() {
    pair().run(
        async |here| {
            for (round, moment) in MOMENTS {
                let canary = give_up_receive(here, Tag(round), moment, mem::forget).await;
                here.peer.meet().await;
                canary.check();
            }
        },
        send_each_round,
    );
}

async fn give_up_receive<'a>(
    here: &'a Here,
    tag: Tag,
    moment: Moment,
    give_up: fn(BoxFuture<'a, ()>),
) -> Canary {
    let mut receive: BoxFuture<'a, ()> = Box::pin(async move {
        let _ = here.endpoint.recv_into(tag, vec![0; LARGE]).await;
    });
    if moment != Moment::Before {
        here.peer.tell(());
        here.endpoint.probe(tag).await.unwrap();
        // With the sender stopped, the transfer starts and cannot finish.
        here.peer.stop();
    }
    assert!(poll!(&mut receive).is_pending());
    if moment == Moment::After {
        here.peer.resume();
        here.endpoint.recv(SENT).await.unwrap();
    }

    give_up(receive);
    let canary = Canary::new();
    match moment {
        Moment::Before => here.peer.tell(()),
        Moment::During => here.peer.resume(),
        Moment::After => {}
    }
    canary
}

const SENT: Tag = Tag(100);

async fn send_each_round(there: &There) {
    for (round, moment) in MOMENTS {
        there.peer.hear::<()>().await;
        let send = there.endpoint.send(Tag(round), pattern(round, LARGE));
        match moment {
            // A receive that was forgotten this early never takes it.
            Moment::Before => drop(timeout(Duration::from_millis(200), send).await),
            Moment::During | Moment::After => drop(send.await.unwrap()),
        }
        if moment == Moment::After {
            there.endpoint.send(SENT, "").await.unwrap();
        }
        there.peer.meet().await;
    }
}

#[test]
fn the_buffer_of_an_aborted_send_can_be_overwritten() {
    pair().run(
        async |here| {
            let mut send = Box::pin(here.endpoint.send(Tag(1), pattern(1, LARGE)));
            assert_pending(&mut send).await;
            here.peer.hear::<()>().await;
            // The peer will act on the offer before it learns of the abort.
            here.peer.stop();
            here.endpoint.abort();
            let error = within(PROMPTLY, send).await.map(drop).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Aborted);
            let mut returned = error.into_buffer();
            returned.iter_mut().for_each(|buffer| buffer.fill(0));
            let canary = Canary::new();

            here.peer.tell(());
            here.peer.resume();
            here.peer.meet().await;
            canary.check();
        },
        async |there| {
            there.endpoint.probe(Tag(1)).await.unwrap();
            there.peer.meet().await;
            match there.endpoint.recv(Tag(1)).await {
                Ok(frame) => assert_pattern(frame.as_host().unwrap(), 1, LARGE),
                Err(error) => assert_ne!(error.kind(), ErrorKind::Closed),
            }
            there.peer.meet().await;
        },
    );
}

#[test]
fn a_dropped_send_keeps_its_buffer_until_the_peer_has_it() {
    pair().run(
        async |here| {
            assert_pending(here.endpoint.send(Tag(1), pattern(1, LARGE))).await;
            let canary = Canary::new();
            here.peer.meet().await;
            here.peer.meet().await;
            canary.check();
        },
        async |there| {
            there.peer.meet().await;
            assert_pattern(there.endpoint.recv(Tag(1)).await.unwrap().as_host().unwrap(), 1, LARGE);
            there.peer.meet().await;
        },
    );
}

#[test]
fn receives_under_a_timer_get_every_message_once_and_in_order() {
    let messages = count(1_000, 10_000);
    pair().run(
        async |here| {
            let mut rng = Rng::with_seed(1);
            let (mut next, mut cancelled) = (0, 0);
            while next < messages {
                match cancel_after(short_timer(&mut rng), here.endpoint.recv_message()).await {
                    Some(received) => {
                        assert_eq!(verify(&received.unwrap()), next);
                        next += 1;
                    }
                    None => cancelled += 1,
                }
            }
            assert!(cancelled > 0);
        },
        async |there| {
            let mut rng = Rng::with_seed(2);
            for seed in 0..messages {
                there.endpoint.send_message(message(seed, &mixed_sizes(&mut rng))).await.unwrap();
            }
        },
    );
}

#[test]
fn sends_under_a_timer_arrive_whole_or_not_at_all() {
    let last = count(1_000, 10_000);
    // A small window has some sends cancelled while they wait for credit.
    pair().configure(|builder| builder.max_unread_per_channel(128 * KIB)).run(
        async |here| {
            let mut rng = Rng::with_seed(3);
            let mut completed = Vec::new();
            for seed in 0..last {
                let send = here.endpoint.send_message(message(seed, &mixed_sizes(&mut rng)));
                if let Some(result) = cancel_after(short_timer(&mut rng), send).await {
                    result.unwrap();
                    completed.push(seed);
                }
            }
            here.endpoint.send_message(message(last, &[])).await.unwrap();

            let arrived: Vec<u64> = here.peer.hear().await;
            assert!(completed.len() < last as usize, "no send was cancelled");
            assert!(arrived.is_sorted_by(|a, b| a < b));
            assert!(completed.iter().all(|seed| arrived.binary_search(seed).is_ok()));
        },
        async |there| {
            let mut arrived = Vec::new();
            while arrived.last() != Some(&last) {
                arrived.push(verify(&there.endpoint.recv_message().await.unwrap()));
            }
            there.peer.tell(arrived);
        },
    );
}

fn pair() -> Pair {
    Pair::new().deadline(deadline())
}

fn short_timer(rng: &mut Rng) -> Duration {
    Duration::from_micros(rng.u64(0..200))
}

fn mixed_sizes(rng: &mut Rng) -> Vec<usize> {
    let frames = rng.usize(1..4);
    (0..frames).map(|_| rng.choice([0, 8, 64, 700, 9 * KIB, 100 * KIB]).unwrap()).collect()
}

/// Memory that takes the place of a large buffer, had that just been freed.
struct Canary([Vec<u8>; 2]);

impl Canary {
    const PAGE: [u8; 4 * KIB] = [0xca; _];

    fn new() -> Self {
        Self([(); 2].map(|()| vec![Self::PAGE[0]; LARGE]))
    }

    #[track_caller]
    fn check(self) {
        let mut pages = self.0.iter().flat_map(|buffer| buffer.chunks(Self::PAGE.len()));
        assert!(pages.all(|page| page == Self::PAGE), "freed memory was written to");
    }
}
