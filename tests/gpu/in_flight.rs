//! When device memory that a peer may be copying to, by CUDA IPC, comes back after a failure. Only
//! UCX has a sender copy, so most of these send a `CudaSlice`, which the receiver does not map.

use std::future::pending;

use tokio::runtime::Runtime;
use tokio::time::sleep;

use crate::gate::Gate;
use crate::*;

const LEN: usize = 8 * MIB;

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn both_ends_get_their_memory_back_after_an_abort() {
    Pair::new().only(Link::SharedMemory).run(
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            let (sent, ()) = tokio::join!(endpoint.send(TAG, gpu.slice(&pattern(1, LEN))), async {
                endpoint.probe(TAG).await.unwrap();
                peer.meet().await;
                endpoint.abort();
            });
            drop(sent.unwrap_err());
            eventually(|| context.staging_stats().device.used == 0).await;
        },
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            let send = endpoint.send(TAG, gpu.buffer(&pattern(2, LEN)));
            drop(tokio::join!(send, peer.meet()).0.unwrap_err());
            eventually(|| gpu.pool.stats().used == 0).await;
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_destination_comes_back_when_its_sender_vouches_for_its_copies() {
    after_a_hang_up(true, async |gpu, _| eventually(|| gpu.pool.stats().used == 0).await);
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_destination_is_withheld_until_a_sender_that_only_hung_up_has_exited() {
    after_a_hang_up(false, async |gpu, sender| {
        sleep(Duration::from_secs(3)).await;
        assert_eq!(gpu.pool.stats().used, LEN);
        sender.kill().await;
        eventually(|| gpu.pool.stats().used == 0).await;
    });
}

/// Fails a receive that is posted. Its sender lives on, and either `aborts` or drops its runtime.
#[track_caller]
fn after_a_hang_up(aborts: bool, check: impl AsyncFnOnce(&Gpu, &Peer)) {
    let sender = Role::on(Flavor::NoRuntime, async |peer, ()| {
        let runtime = Runtime::new().unwrap();
        let context = runtime.block_on(async { Link::SharedMemory.context() });
        let (endpoint, gpu) = (peer.connect(&context).await, Gpu::new(&context));
        let (gate, buffer) = (Gate::new(&gpu.stream), gpu.slice(&vec![0; LEN]));
        // The message is announced, and its data held back.
        gate.shut();
        runtime.block_on(async { assert_pending(endpoint.send(TAG, buffer)).await });
        peer.meet().await;
        if aborts {
            endpoint.abort()
        } else {
            runtime.shutdown_background()
        }
        peer.meet().await;
        gate.open();
        pending().await
    });
    run(async {
        let (sender, context) = (sender.spawn(()), Link::SharedMemory.context());
        let (gpu, endpoint) = (Gpu::new(&context), sender.accept(&context).await);
        endpoint.probe(TAG).await.unwrap();
        let mut receive = Box::pin(endpoint.recv_into(TAG, gpu.pool.alloc(LEN).unwrap()));
        assert_pending(&mut receive).await;
        sender.meet().await;
        assert_eq!(receive.await.unwrap_err().kind(), ErrorKind::ConnectionLost);
        sender.meet().await;
        check(&gpu, &sender).await;
        if sender.is_running() {
            sender.kill().await;
        }
    });
}
