//! Messages whose receiver maps the sender's memory: direct copies, loans, and a mapping that fails.

use std::process::Command;

use ucx_comm::cudarc::driver::CudaViewMut;
use ucx_comm::{Access, Context, DeviceFrame, Pages, Ticket};

use crate::gate::Gate;
use crate::support::pages::{gather, region_len, scatter, scrambled};
use crate::*;

fn local() -> Pair {
    Pair::new().only(Link::SharedMemory)
}

/// The same GPU, with the pool that lends.
fn lending(context: &Context) -> Gpu {
    Gpu { pool: context.shared_device_pool().unwrap().clone(), ..Gpu::new(context) }
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn pages_and_small_frames_are_copied_once() {
    let (from, to, frames) = (scrambled(512, 4096), scrambled(256, 8192), [(Kind::Pool, 1001); 50]);
    let check = |endpoint: &Endpoint| {
        let stats = endpoint.stats();
        assert_eq!((stats.staged_bytes, stats.direct_bytes), (0, 512 * 4096 + 50 * 1001));
    };
    local().run(
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            let pages = Pages::new(gpu.buffer(&pattern(1, region_len(&from))), from.clone());
            endpoint.send(TAG, pages.unwrap()).await.unwrap();
            endpoint.send_message(gpu.message(2, &frames)).await.unwrap();
            check(endpoint);
        },
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            let pages = Pages::new(gpu.slice(&vec![0xee; region_len(&to)]), to.clone()).unwrap();
            let region = endpoint.recv_into(TAG, pages).await.unwrap().0.into_inner();
            let data = gather(&pattern(1, region_len(&from)), &from);
            assert!(gpu.stream.clone_dtoh(&region).unwrap() == scatter(&data, &to));
            gpu.assert_message(&endpoint.recv_message().await.unwrap(), 2, &frames);
            check(endpoint);
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_loan_is_not_copied_and_comes_back_when_its_last_view_is_dropped() {
    let shape = [(Kind::Pool, 5 * MIB), (Kind::Host, 100), (Kind::Pool, 300), (Kind::Pool, 1)];
    local().run(
        async |Side { context, endpoint, peer, .. }| {
            let gpu = lending(context);
            endpoint.send_message(gpu.message(1, &shape)).await.unwrap();
            endpoint.send(TAG, gpu.frame(Kind::Pool, 2, MIB)).await.unwrap();
            let stats = endpoint.stats();
            assert_eq!((stats.lent_bytes, stats.direct_bytes), (6 * MIB as u64 + 301, 0));
            peer.meet().await;
            assert_eq!((endpoint.stats().loans_outstanding, gpu.pool.stats().used), (1, MIB));
            assert_pattern(&gpu.bytes(&endpoint.recv(TAG).await.unwrap()), 2, 1000);
            eventually(|| gpu.pool.stats().used == 0).await;
        },
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            let message = endpoint.recv_message().await.unwrap();
            let view = endpoint.recv(TAG).await.unwrap().into_device().unwrap().slice(..1000);
            gpu.assert_message(&message, 1, &shape);
            assert_eq!(gpu.pool.stats().allocations, 0);
            drop(message);
            peer.meet().await;
            // A view can be sent on.
            endpoint.send(TAG, view).await.unwrap();
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn what_cannot_be_a_view_is_copied_and_nothing_stays_lent() {
    pair(
        async |Side { context, endpoint, .. }| {
            let gpu = lending(context);
            for _ in 0..3 {
                endpoint.send(TAG, gpu.frame(Kind::Pool, 1, MIB)).await.unwrap();
            }
            // This one comes back to be written to.
            endpoint.send(TAG, gpu.buffer(&pattern(1, MIB))).await.unwrap();
            let _ = endpoint.send(TAG, gpu.frame(Kind::Pool, 1, MIB)).await;
            assert_eq!(endpoint.stats().lent_bytes, 0);
            eventually(|| gpu.pool.stats().used == 0).await;
        },
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            for kind in [Kind::Host, Kind::Slice, Kind::Pool] {
                assert_pattern(&gpu.recv_into(endpoint, kind, MIB).await, 1, MIB);
            }
            assert_pattern(&gpu.bytes(&endpoint.recv(TAG).await.unwrap()), 1, MIB);
            endpoint.discard(TAG);
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_loan_waits_for_its_writer_and_its_return_for_its_reader() {
    local().run(
        async |Side { context, endpoint, peer, .. }| {
            let gpu = lending(context);
            let (gate, source) = (Gate::new(&gpu.stream), gpu.slice(&pattern(1, MIB)));
            let mut buffer = gpu.buffer(&vec![0; MIB]);
            gate.shut();
            let copy = |mut view: CudaViewMut<'_, u8>| gpu.stream.memcpy_dtod(&source, &mut view);
            buffer.write(&gpu.stream, copy).unwrap().unwrap();
            let (sent, ()) = tokio::join!(endpoint.send(TAG, buffer.freeze()), async {
                peer.meet().await;
                gate.open();
            });
            drop(sent.unwrap());
            peer.meet().await;
            assert_eq!(gpu.pool.stats().used, MIB);
            peer.meet().await;
            eventually(|| gpu.pool.stats().used == 0).await;
        },
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            let gate = Gate::new(&gpu.stream);
            endpoint.probe(TAG).await.unwrap();
            assert_pending(endpoint.recv(TAG)).await;
            peer.meet().await;
            let view = endpoint.recv(TAG).await.unwrap().into_device().unwrap();
            gate.shut();
            let copy = view.to_cuda_slice::<u8>(&gpu.stream).unwrap();
            drop(view);
            peer.meet().await;
            peer.meet().await;
            gate.open();
            assert_pattern(&gpu.stream.clone_dtoh(&copy).unwrap(), 1, MIB);
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_view_outlives_a_lender_that_is_killed() {
    local().run(
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            let view: DeviceFrame = endpoint.recv(TAG).await.unwrap().into_device().unwrap();
            assert_eq!(gpu.pool.stats().allocations, 0);
            peer.kill().await;
            endpoint.closed().await;
            // What the lender's death had freed would be used again by these.
            let _others = [(); 4].map(|()| gpu.buffer(&vec![0; 64 * MIB]));
            assert_pattern(&gpu.download(&view), 1, 64 * MIB);
        },
        async |Side { context, endpoint, .. }| {
            let _ = endpoint.send(TAG, lending(context).frame(Kind::Pool, 1, 64 * MIB)).await;
            std::future::pending().await
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_borrower_that_is_killed_returns_its_loan() {
    local().run(
        async |Side { context, endpoint, peer, .. }| {
            let gpu = lending(context);
            endpoint.send(TAG, gpu.frame(Kind::Pool, 1, MIB)).await.unwrap();
            assert_eq!(gpu.pool.stats().used, MIB);
            peer.kill().await;
            eventually(|| gpu.pool.stats().used == 0).await;
        },
        async |Side { endpoint, .. }| {
            let _view = endpoint.recv(TAG).await.unwrap();
            std::future::pending().await
        },
    );
}

#[test]
#[ignore = "needs a GPU and a C compiler; run scripts/test-gpu"]
fn where_cuda_ipc_fails_that_is_noticed_and_data_is_staged() {
    /// After the first exchange at the latest, each side knows, and stages all that it sends.
    async fn exchange(context: &Context, endpoint: &Endpoint, knows: bool) {
        let path = || endpoint.transports().device().unwrap();
        assert!(!knows || path() == Transport::SharedMemory);
        let gpu = lending(context);
        for seed in 0..3 {
            let before = endpoint.stats().staged_bytes;
            let send = endpoint.send(TAG, gpu.frame(Kind::Pool, seed, MIB));
            let (sent, received) = tokio::join!(send, endpoint.recv(TAG));
            sent.unwrap();
            assert_pattern(&gpu.bytes(&received.unwrap()), seed, MIB);
            assert_eq!(path(), Transport::SharedMemory);
            if knows || seed > 0 {
                assert_eq!(endpoint.stats().staged_bytes - before, 2 * MIB as u64);
            }
        }
    }
    let confined = Role::new(async |peer, is_early: bool| {
        let context = Link::SharedMemory.context();
        let _gpu = is_early.then(|| Gpu::new(&context));
        let endpoint = peer.connect(&context).await;
        exchange(&context, &endpoint, is_early).await;
        let (gpu, ticket) = (Gpu::new(&context), peer.hear::<Ticket>().await);
        let got = endpoint.get(&ticket, .., gpu.pool.alloc(MIB).unwrap()).await.unwrap();
        assert_pattern(&gpu.download(&got.freeze()), 1, MIB);
        endpoint.close().await.unwrap();
    });
    let folder = tempfile::tempdir().unwrap();
    let (source, shim) = (folder.path().join("shim.c"), folder.path().join("shim.so"));
    std::fs::write(&source, "int cuIpcOpenMemHandle_v2(void) { return 201; }").unwrap();
    let compiled = Command::new("cc").args(["-shared", "-o"]).args([&shim, &source]).status();
    assert!(compiled.unwrap().success());
    for is_early in [true, false] {
        run(async {
            let context = Link::SharedMemory.context();
            let (gpu, peer) =
                (Gpu::new(&context), confined.env("LD_PRELOAD", &shim).spawn(is_early));
            let endpoint = peer.accept(&context).await;
            exchange(&context, &endpoint, is_early).await;
            let grant = context.expose(gpu.buffer(&pattern(1, MIB)), Access::Read).unwrap();
            peer.tell(grant.ticket());
            peer.join().await;
        });
    }
}
