//! Cancellation, death and exhaustion, with device data in flight.

use std::future::pending;
use std::pin::pin;
use std::task::Poll;

use futures::poll;
use ucx_comm::cudarc::driver::CudaViewMut;
use ucx_comm::{Placement, PoolOptions};

use crate::gate::Gate;
use crate::*;

const LEN: usize = 64 * MIB;

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn an_aborted_send_never_delivers_its_buffers_next_contents() {
    pair(
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            let mut send = pin!(endpoint.send(TAG, gpu.buffer(&pattern(1, LEN))));
            assert_pending(&mut send).await;
            peer.meet().await;
            peer.stop();
            endpoint.abort();
            // Overwrite the buffer if it comes back, or else whatever the pool hands out next.
            let returned = send.await.unwrap_err().into_buffer();
            let mut buffer = returned.unwrap_or_else(|| gpu.pool.alloc(LEN).unwrap());
            let zero = |mut view: CudaViewMut<'_, u8>| gpu.stream.memset_zeros(&mut view);
            buffer.write(&gpu.stream, zero).unwrap().unwrap();
            gpu.stream.synchronize().unwrap();
            peer.resume();
            peer.meet().await;
        },
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            endpoint.probe(TAG).await.unwrap();
            peer.tell(());
            // Block the driver, so that the receive starts before the abort is noticed.
            futures::executor::block_on(async {
                peer.hear::<()>().await;
                peer.meet().await;
            });
            match endpoint.recv(TAG).await {
                Ok(frame) => assert_pattern(&gpu.bytes(&frame), 1, LEN),
                Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionLost, "{error}"),
            }
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn cancelled_operations_lose_no_device_data() {
    // A receive is dropped as its copy runs, and then as it waits for its buffer's stream.
    let rounds = || Kind::DEVICE.into_iter().flat_map(|kind| [(kind, false), (kind, true)]);
    Pair::new().env("CUDA_DEVICE_MAX_CONNECTIONS", "32").run(
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            for (kind, _) in rounds() {
                assert_pending(endpoint.send(TAG, gpu.frame(kind, 1, LEN))).await;
                let _canaries = (gpu.buffer(&vec![0; LEN]), gpu.slice(&vec![0; LEN]));
                peer.meet().await;
                peer.meet().await;
            }
        },
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            let gate = Gate::new(&gpu.stream);
            for (_, is_held) in rounds() {
                peer.meet().await;
                endpoint.probe(TAG).await.unwrap();
                let target = gpu.stream.alloc_zeros::<u8>(LEN).unwrap();
                gpu.stream.synchronize().unwrap();
                if is_held {
                    gate.shut();
                }
                let polled = poll!(pin!(endpoint.recv_into(TAG, target)));
                if is_held {
                    assert!(polled.is_pending(), "{polled:?}");
                    gate.open();
                }
                let canary = gpu.slice(&pattern(2, LEN));
                let received = match polled {
                    Poll::Pending => gpu.bytes(&endpoint.recv(TAG).await.unwrap()),
                    // A copy from mapped memory needs nothing of the sender, so it can end in one poll.
                    Poll::Ready(outcome) => gpu.stream.clone_dtoh(&outcome.unwrap().0).unwrap(),
                };
                assert_pattern(&received, 1, LEN);
                assert_pattern(&gpu.stream.clone_dtoh(&canary).unwrap(), 2, LEN);
                peer.meet().await;
            }
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_killed_peer_fails_device_operations_and_leaves_the_gpu_usable() {
    pair(
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            let received = endpoint.recv(TAG).await.unwrap();
            let mut send = pin!(endpoint.send(TAG, gpu.frame(Kind::Pool, 2, LEN)));
            assert_pending(&mut send).await;
            endpoint.probe(TAG).await.unwrap();
            peer.kill().await;
            assert_eq!(send.await.unwrap_err().kind(), ErrorKind::ConnectionLost);
            assert_eq!(endpoint.recv(TAG).await.unwrap_err().kind(), ErrorKind::ConnectionLost);
            assert_pattern(&gpu.bytes(&received), 1, LEN);
        },
        async |Side { context, endpoint, .. }| {
            let frame =
                endpoint.send(TAG, Gpu::new(context).frame(Kind::Pool, 1, LEN)).await.unwrap();
            let _ = endpoint.send(TAG, frame).await;
            pending().await
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_full_device_pool_loses_no_message() {
    Pair::new().configure_here(|b| b.device_pool(PoolOptions::new().max_size(8 * MIB))).run(
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            let hog = gpu.pool.alloc(6 * MIB).unwrap();
            let error = endpoint.recv_message().await.unwrap_err();
            assert_error(&error, ErrorKind::OutOfMemory, &["max_size"]);
            drop(hog);
            gpu.assert_message(
                &endpoint.recv_message().await.unwrap(),
                1,
                &[(Kind::Pool, 4 * MIB)],
            );

            assert_eq!(endpoint.recv_message().await.unwrap_err().kind(), ErrorKind::OutOfMemory);
            let mut incoming = endpoint.recv_header().await.unwrap();
            incoming.place(0, Placement::Host).unwrap();
            gpu.assert_message(&incoming.accept().await.unwrap(), 2, &[(Kind::Host, LEN)]);
        },
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            endpoint.send_message(gpu.message(1, &[(Kind::Pool, 4 * MIB)])).await.unwrap();
            endpoint.send_message(gpu.message(2, &[(Kind::Pool, LEN)])).await.unwrap();
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn gpu_memory_levels_off_as_buffers_and_connections_come_and_go() {
    const CONNECTIONS: u64 = 10;
    const EACH: u64 = 200;
    fn size(seed: u64) -> usize {
        1 + (seed % EACH * 1_000_003) as usize % (4 * MIB)
    }

    Pair::new().only(Link::SharedMemory).run(
        async |Side { context, peer, .. }| {
            let gpu = Gpu::new(context);
            let mut free = Vec::new();
            for connection in 0..CONNECTIONS {
                let endpoint = peer.accept(context).await;
                for seed in connection * EACH..(connection + 1) * EACH {
                    let kind = Kind::DEVICE[seed as usize % 2];
                    endpoint.send(TAG, gpu.frame(kind, seed, size(seed))).await.unwrap();
                }
                endpoint.close().await.unwrap();
                peer.meet().await;
                free.push(gpu.stream.context().mem_get_info().unwrap().0);
            }
            // Gigabytes have been allocated since the second connection.
            assert!(free[1].saturating_sub(*free.last().unwrap()) < 128 * MIB, "{free:?}");
        },
        async |Side { context, peer, .. }| {
            let gpu = Gpu::new(context);
            for connection in 0..CONNECTIONS {
                let endpoint = peer.connect(context).await;
                for seed in connection * EACH..(connection + 1) * EACH {
                    assert_pattern(
                        &gpu.bytes(&endpoint.recv(TAG).await.unwrap()),
                        seed,
                        size(seed),
                    );
                }
                peer.meet().await;
            }
        },
    );
}
