//! Device buffers that change threads.

use std::thread;

use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep};

use crate::fixture::echo;
use crate::*;

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn buffers_are_made_sent_and_dropped_on_threads_that_have_never_seen_cuda() {
    async fn on_new_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
        spawn_blocking(|| thread::spawn(work).join().unwrap()).await.unwrap()
    }

    // UCX has started, and connected, before the first CUDA context exists.
    Pair::new().run(echo, async |Side { context, endpoint, link, .. }| {
        for kind in [Kind::Pool, Kind::Slice] {
            let (maker, sender) = (context.clone(), endpoint.clone());
            let frame = on_new_thread(move || Gpu::new(&maker).frame(kind, 1, 10 * MIB)).await;
            let (sent, echo) = on_new_thread(move || {
                Flavor::NoRuntime.block_on(async {
                    (sender.send(TAG, frame).await.unwrap(), sender.recv(TAG).await.unwrap())
                })
            })
            .await;
            assert_pattern(&Gpu::new(context).bytes(&echo), 1, 10 * MIB);
            on_new_thread(|| drop((sent, echo))).await;
            if (kind, *link) == (Kind::Pool, Link::SharedMemory) {
                assert_eq!(endpoint.stats().staged_bytes, 0);
            }
        }
        endpoint.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_program_without_a_runtime_moves_device_data() {
    Pair::new().flavor(Flavor::NoRuntime).run(echo, async |Side { context, endpoint, .. }| {
        let gpu = Gpu::new(context);
        for kind in Kind::DEVICE {
            endpoint.send(TAG, gpu.frame(kind, 1, 10 * MIB)).await.unwrap();
            assert_pattern(&gpu.recv_into(endpoint, kind, 10 * MIB).await, 1, 10 * MIB);
        }
        endpoint.close().await.unwrap();
    });
}

/// A lost wake-up would show as a round that waits for a keepalive, or for ever.
#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn no_round_trip_stalls_when_the_driver_sleeps_between_them() {
    const TASKS: u64 = 4;
    const LEN: usize = 70_000;
    let rounds = count(2_000, 100_000) / TASKS;
    let limit = Duration::from_secs(count(5, 1));

    Pair::new()
        .deadline(Duration::from_secs(count(60, 600)))
        .flavor(Flavor::MultiThread)
        .configure(|builder| builder.spin(Duration::ZERO))
        .run(
            async |Side { context, endpoint, .. }| {
                let gpu = Gpu::new(context);
                let tasks = (0..TASKS).map(|task| {
                    let (gpu, endpoint) = (gpu.clone(), endpoint.clone());
                    async move {
                        let mut frame = gpu.frame(Kind::DEVICE[task as usize % 2], task, LEN);
                        let mut worst = Duration::ZERO;
                        for (round, pause) in (0..rounds).zip(pattern(task, rounds as usize)) {
                            sleep(Duration::from_micros(u64::from(pause) * 8)).await;
                            let start = Instant::now();
                            endpoint.send(Tag(task), frame).await.unwrap();
                            frame = endpoint.recv(Tag(task)).await.unwrap();
                            // In the first round the peer starts CUDA.
                            if round > 0 {
                                worst = worst.max(start.elapsed());
                                assert!(worst < limit, "round {round} took {worst:?}");
                            }
                        }
                        assert_pattern(&gpu.bytes(&frame), task, LEN);
                        worst
                    }
                });
                let worst = JoinSet::from_iter(tasks).join_all().await.into_iter().max().unwrap();
                eprintln!("the slowest of {} rounds took {worst:?}", rounds * TASKS);
            },
            async |Side { endpoint, .. }| {
                let tasks = (0..TASKS).map(|task| {
                    let endpoint = endpoint.clone();
                    async move {
                        for _ in 0..rounds {
                            let frame = endpoint.recv(Tag(task)).await.unwrap();
                            endpoint.send(Tag(task), frame).await.unwrap();
                        }
                    }
                });
                JoinSet::from_iter(tasks).join_all().await;
            },
        );
}
