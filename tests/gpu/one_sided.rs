//! Gets and puts with a GPU at either end.

use ucx_comm::cudarc::driver::CudaViewMut;
use ucx_comm::{Access, Context, Pages, RecvBuffer, Ticket};

use crate::gate::Gate;
use crate::support::pages::{List, gather, region_len, scatter, scrambled};
use crate::*;

const KINDS: [Kind; 3] = [Kind::Host, Kind::Slice, Kind::Pool];

/// Has `act` use `pages` of a buffer of this kind that holds `data`, and gives what it holds then.
macro_rules! with_pages {
    ($gpu:expr, $kind:expr, $data:expr, $pages:expr, $act:ident($($argument:expr),*)) => {{
        let list = $pages.clone();
        match $kind {
            Kind::Host => $act($($argument,)* Pages::new($data, list).unwrap()).await.into_inner(),
            Kind::Slice => {
                let pages = $act($($argument,)* Pages::new($gpu.slice(&$data), list).unwrap()).await;
                $gpu.stream.clone_dtoh(&pages.into_inner()).unwrap()
            }
            Kind::Pool => {
                let pages = $act($($argument,)* Pages::new($gpu.buffer(&$data), list).unwrap()).await;
                $gpu.download(&pages.into_inner().freeze())
            }
        }
    }};
}

/// The grant's pages and those at the other end: one, odd ones, and more than a launch takes.
fn cases() -> [(List, List); 3] {
    [
        (vec![(256, 4096)], vec![(512, 4096)]),
        (scrambled(3, 2 * MIB + 2), scrambled(6, MIB + 1)),
        (scrambled(40_000, 96), scrambled(20_000, 192)),
    ]
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn every_kind_of_memory_is_got_from_and_put_to_every_other() {
    async fn expose<B: RecvBuffer>(context: &Context, peer: &Peer, buffer: B) -> B {
        let grant = context.expose(buffer, Access::ReadWrite).unwrap();
        peer.tell(grant.ticket());
        grant.completed().await.unwrap();
        grant.revoke().await.unwrap()
    }
    async fn get<B: RecvBuffer>(endpoint: &Endpoint, ticket: &Ticket, buffer: B) -> B {
        endpoint.get(ticket, .., buffer).await.unwrap()
    }
    async fn put<B: RecvBuffer>(endpoint: &Endpoint, ticket: &Ticket, buffer: B) -> B {
        endpoint.put_with_note(ticket, .., buffer, b"").await.unwrap()
    }
    let crossed = || {
        let kinds = KINDS.into_iter().flat_map(|owners| KINDS.map(|others| (owners, others)));
        kinds.flat_map(|kinds| cases().map(|lists| (kinds, lists)))
    };
    pair(
        async |Side { context, endpoint, peer, link }| {
            let gpu = Gpu::new(context);
            for ((kind, _), (granted, others)) in crossed() {
                let (len, served) = (granted.len() * granted[0].1, endpoint.stats().served_bytes);
                let data = scatter(&pattern(1, len), &granted);
                let after = with_pages!(gpu, kind, data, granted, expose(context, peer));
                let put = gather(&pattern(2, region_len(&others)), &others);
                assert!(after == scatter(&put, &granted), "{kind:?}");
                let is_served = *link == Link::Tcp || kind == Kind::Slice;
                let expected = if is_served { 2 * len as u64 } else { 0 };
                assert_eq!(endpoint.stats().served_bytes - served, expected, "{kind:?}");
            }
        },
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            for (kinds @ (owners, kind), (_, ours)) in crossed() {
                let ticket = peer.hear::<Ticket>().await;
                assert_eq!(ticket.kind(), owners.memory());
                let blank = vec![0xee; region_len(&ours)];
                let got = with_pages!(gpu, kind, blank, ours, get(endpoint, &ticket));
                assert!(got == scatter(&pattern(1, ticket.len()), &ours), "{kinds:?}");
                with_pages!(gpu, kind, pattern(2, region_len(&ours)), ours, put(endpoint, &ticket));
            }
        },
    );
}

/// Three pages are the fewest for a kernel, 1,024 fill its first launch, and 131,072 a step.
#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn equal_pages_all_arrive_on_both_sides_of_each_limit() {
    let lists = || [2, 3, 4, 1023, 1024, 1025, 131_072, 131_073].map(|count| scrambled(count, 24));
    let reversed = |list: &List| List::from_iter(list.iter().rev().copied());
    Pair::new().only(Link::SharedMemory).run(
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            for list in lists() {
                let len = region_len(&list);
                let grant = context
                    .expose(gpu.buffer(&scatter(&pattern(1, len), &list)), Access::ReadWrite)
                    .unwrap();
                peer.tell(grant.ticket());
                grant.completed().await.unwrap();
                let after = gpu.download(&grant.revoke().await.unwrap().freeze());
                let put = gather(&pattern(2, len), &reversed(&list));
                assert!(after == scatter(&put, &list), "{} pages", list.len());
            }
            assert_eq!(endpoint.stats().served_bytes, 0);
        },
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            for theirs in lists() {
                let (ticket, ours) = (peer.hear::<Ticket>().await, reversed(&theirs));
                let len = region_len(&ours);
                let pages = |data: &[u8]| Pages::new(gpu.buffer(data), ours.clone()).unwrap();
                let got =
                    endpoint.get(&ticket, &theirs[..], pages(&vec![0xee; len])).await.unwrap();
                let got = gpu.download(&got.into_inner().freeze());
                assert!(got == scatter(&pattern(1, len), &ours), "{} pages", ours.len());
                endpoint
                    .put_with_note(&ticket, theirs, pages(&pattern(2, len)), b"")
                    .await
                    .unwrap();
            }
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_stopped_owners_gpu_is_got_from_and_put_to() {
    Pair::new().only(Link::SharedMemory).run(
        async |Side { context, endpoint, peer, .. }| {
            let (gpu, ticket) = (Gpu::new(context), peer.hear::<Ticket>().await);
            endpoint.get(&ticket, 0..0, Vec::new()).await.unwrap();
            peer.stop();
            let got = endpoint.get(&ticket, .., gpu.pool.alloc(MIB).unwrap()).await.unwrap();
            assert_pattern(&gpu.download(&got.freeze()), 1, MIB);
            endpoint.put_with_note(&ticket, .., gpu.slice(&pattern(2, MIB)), b"").await.unwrap();
            peer.resume();
        },
        async |Side { context, peer, .. }| {
            let gpu = Gpu::new(context);
            let grant = context.expose(gpu.buffer(&pattern(1, MIB)), Access::ReadWrite).unwrap();
            peer.tell(grant.ticket());
            grant.completed().await.unwrap();
            assert_pattern(&gpu.download(&grant.revoke().await.unwrap().freeze()), 2, MIB);
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn transfers_wait_for_the_streams_at_both_ends() {
    /// A buffer that will hold `pattern(seed)` once the gate has opened.
    fn late(gpu: &Gpu, gate: &Gate, seed: u64) -> ucx_comm::DeviceBuffer {
        let (source, mut buffer) = (gpu.slice(&pattern(seed, MIB)), gpu.buffer(&vec![0; MIB]));
        gate.shut();
        let copy = |mut view: CudaViewMut<'_, u8>| gpu.stream.memcpy_dtod(&source, &mut view);
        buffer.write(&gpu.stream, copy).unwrap().unwrap();
        buffer
    }
    pair(
        async |Side { context, peer, .. }| {
            let gpu = Gpu::new(context);
            let gate = Gate::new(&gpu.stream);
            let grant = context.expose(late(&gpu, &gate, 1), Access::ReadWrite).unwrap();
            peer.tell(grant.ticket());
            peer.meet().await;
            gate.open();
            grant.completed().await.unwrap();
            assert_pattern(&gpu.download(&grant.revoke().await.unwrap().freeze()), 2, MIB);
        },
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            let (gate, ticket) = (Gate::new(&gpu.stream), peer.hear::<Ticket>().await);
            let mut get = Box::pin(endpoint.get(&ticket, .., gpu.pool.alloc(MIB).unwrap()));
            assert_pending(&mut get).await;
            peer.meet().await;
            assert_pattern(&gpu.download(&get.await.unwrap().freeze()), 1, MIB);

            let mut put = Box::pin(endpoint.put_with_note(&ticket, .., late(&gpu, &gate, 2), b""));
            assert_pending(&mut put).await;
            gate.open();
            put.await.unwrap();
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn no_kernel_gets_past_a_revocation() {
    const LEN: usize = 16 * MIB;
    const ROUNDS: usize = 500;
    // The last page is the last to be written.
    let tail = |gpu: &Gpu, buffer: &ucx_comm::DeviceBuffer| {
        let read = buffer
            .read::<u8, _>(&gpu.stream, |view| gpu.stream.clone_dtoh(&view.slice(LEN - 4096..)));
        read.unwrap().unwrap()
    };
    Pair::new().only(Link::SharedMemory).run(
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            let mut buffer = gpu.pool.alloc(LEN).unwrap();
            for _ in 0..ROUNDS {
                let grant = context.expose(buffer, Access::ReadWrite).unwrap();
                endpoint.send(TAG, grant.ticket().to_bytes()).await.unwrap();
                grant.completed().await.unwrap();
                buffer = grant.revoke().await.unwrap();
                let zero = |mut view: CudaViewMut<'_, u8>| gpu.stream.memset_zeros(&mut view);
                buffer.write(&gpu.stream, zero).unwrap().unwrap();
                endpoint.recv(TAG).await.unwrap();
                assert!(tail(&gpu, &buffer) == [0; 4096], "a put came after the revocation");
            }
        },
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            let ones = gpu.buffer(&vec![1; LEN]).freeze();
            for round in 0..ROUNDS {
                let ticket = endpoint.recv(TAG).await.unwrap();
                let ticket = Ticket::from_bytes(ticket.as_host().unwrap()).unwrap();
                endpoint.put_with_note(&ticket, .., ones.clone(), b"").await.unwrap();
                let error: ucx_comm::Error = loop {
                    if round % 2 == 0 {
                        let Err(error) = endpoint.put(&ticket, .., ones.clone()).await else {
                            continue;
                        };
                        break error.into();
                    }
                    match endpoint.get(&ticket, .., gpu.pool.alloc(LEN).unwrap()).await {
                        Ok(got) => {
                            assert!(tail(&gpu, &got) == [1; 4096], "a get holds what came later")
                        }
                        Err(error) => break error.into(),
                    }
                };
                assert_eq!(error.kind(), ErrorKind::Revoked);
                endpoint.send(TAG, "refused").await.unwrap();
            }
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_writer_that_is_stopped_and_then_killed_lets_go() {
    Pair::new().only(Link::SharedMemory).run(
        async |Side { context, peer, .. }| {
            let gpu = Gpu::new(context);
            let revoking = loop {
                let grant =
                    context.expose(gpu.pool.alloc(1024 * MIB).unwrap(), Access::Write).unwrap();
                peer.tell(grant.ticket());
                grant.completed().await.unwrap();
                peer.stop();
                let mut revoking = Box::pin(grant.revoke());
                match tokio::time::timeout(Duration::from_millis(300), &mut revoking).await {
                    Ok(_) => peer.resume(),
                    Err(_) => break revoking,
                }
            };
            peer.allow_failure();
            peer.signal(rustix::process::Signal::KILL);
            within(Duration::from_secs(2), revoking).await.unwrap();
            peer.status().await;
        },
        async |Side { context, endpoint, peer, .. }| {
            let data = Gpu::new(context).pool.alloc(1024 * MIB).unwrap().freeze();
            loop {
                let ticket = peer.hear::<Ticket>().await;
                while endpoint.put_with_note(&ticket, .., data.clone(), b"").await.is_ok() {}
            }
        },
    );
}
