//! The gather and scatter kernels.

use ucx_comm::Pages;

use crate::support::pages::{List, gather, region_len, scatter, scrambled};
use crate::*;

/// Lists with equal totals: a KV cache, odd sizes, and a few large pages against many small ones.
fn cases() -> [(List, List); 4] {
    [
        (scrambled(4096, 32 * KIB), scrambled(4096, 32 * KIB)),
        (scrambled(1001, 33), scrambled(33, 1001)),
        (scrambled(3, 5 * MIB + 5), scrambled(15, MIB + 1)),
        (vec![(0, 4096), (8192, 4096)], vec![(16, 16), (4096, 0), (1024, 8000), (64, 176)]),
    ]
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn pages_move_between_different_lists() {
    pair(
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            for (from, _) in cases() {
                let region = gpu.buffer(&pattern(1, region_len(&from)));
                endpoint.send(TAG, Pages::new(region, from).unwrap()).await.unwrap();
            }
        },
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            for (from, to) in cases() {
                let data = gather(&pattern(1, region_len(&from)), &from);
                let pages =
                    Pages::new(gpu.slice(&vec![0xee; region_len(&to)]), to.clone()).unwrap();
                let (pages, _) = endpoint.recv_into(TAG, pages).await.unwrap();
                let region = gpu.stream.clone_dtoh(&pages.into_inner()).unwrap();
                assert!(region == scatter(&data, &to), "{} pages", to.len());
            }
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn pages_move_between_the_host_and_the_device() {
    let (from, to) = (scrambled(300, 7001), scrambled(7001, 300));
    let source = pattern(1, region_len(&from));
    let blank = vec![0xee; region_len(&to)];
    let expected = scatter(&gather(&source, &from), &to);
    pair(
        async |Side { context, endpoint, .. }| {
            let on_device = Gpu::new(context).buffer(&source);
            endpoint.send(TAG, Pages::new(source.clone(), from.clone()).unwrap()).await.unwrap();
            endpoint.send(TAG, Pages::new(on_device, from.clone()).unwrap()).await.unwrap();
        },
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            let on_device = Pages::new(gpu.buffer(&blank), to.clone()).unwrap();
            let (on_device, _) = endpoint.recv_into(TAG, on_device).await.unwrap();
            assert!(gpu.download(&on_device.into_inner().freeze()) == expected);
            let on_host = Pages::new(blank.clone(), to.clone()).unwrap();
            assert!(endpoint.recv_into(TAG, on_host).await.unwrap().0.into_inner() == expected);
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn every_pair_of_alignments_is_copied_exactly() {
    const LENGTHS: [usize; 9] = [1, 15, 16, 17, 31, 33, 48, 100, 32 * KIB + 19];
    // Seventeen pages of one length and a byte more walk the packed side through every alignment.
    let mut pages = List::new();
    let mut end = 0_usize;
    for (len, skew) in LENGTHS.into_iter().flat_map(|len| (0..16).map(move |skew| (len, skew))) {
        for len in [len, len | 1].repeat(17) {
            let offset = end.next_multiple_of(16) + 16 + skew;
            pages.push((offset, len));
            end = offset + len;
        }
    }
    let source = pattern(1, region_len(&pages));
    let data = gather(&source, &pages);
    Pair::new().only(Link::SharedMemory).run(
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            endpoint
                .send(TAG, Pages::new(gpu.buffer(&source), pages.clone()).unwrap())
                .await
                .unwrap();
            let target = Pages::new(gpu.buffer(&vec![0xee; source.len()]), pages.clone()).unwrap();
            let (target, _) = endpoint.recv_into(TAG, target).await.unwrap();
            assert!(gpu.download(&target.into_inner().freeze()) == scatter(&data, &pages));
        },
        async |Side { context, endpoint, .. }| {
            let packed = endpoint.recv(TAG).await.unwrap();
            assert!(Gpu::new(context).bytes(&packed) == data);
            endpoint.send(TAG, packed).await.unwrap();
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_paged_frame_arrives_contiguous_or_in_other_pages() {
    pair(
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            for (from, _) in cases() {
                let region = pattern(1, region_len(&from));
                let message = Message::default()
                    .with_frame(Pages::new(gpu.buffer(&region), from.clone()).unwrap())
                    .with_frame(gpu.frame(Kind::Pool, 2, 1001))
                    .with_frame(Pages::new(gpu.slice(&region), from).unwrap());
                endpoint.send_message(message).await.unwrap();
            }
        },
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            for (from, to) in cases() {
                let data = gather(&pattern(1, region_len(&from)), &from);
                let mut incoming = endpoint.recv_header().await.unwrap();
                let pages = Pages::new(gpu.slice(&vec![0xee; region_len(&to)]), to.clone());
                let lease = incoming.place_into(2, pages.unwrap()).unwrap();
                let message = incoming.accept().await.unwrap();
                assert!(gpu.download(message.frames()[0].as_device().unwrap()) == data);
                assert_pattern(&gpu.bytes(&message.frames()[1]), 2, 1001);
                drop(message);
                let region = lease.into_inner().unwrap().into_inner();
                assert!(gpu.stream.clone_dtoh(&region).unwrap() == scatter(&data, &to));
            }
        },
    );
}
