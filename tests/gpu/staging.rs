//! The cap on staging memory.

use futures::future::try_join_all;

use crate::*;

const SENDS: u64 = 12;
const LEN: usize = 8 * MIB;
const CAP: usize = 2 * LEN;

/// Over CUDA IPC, two are staged on the GPU, four on the host, and the rest in small chunks.
#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn slices_past_the_cap_go_by_the_host_and_arrive_in_any_order() {
    Pair::new().configure(|b| b.max_staging(CAP)).run(
        async |Side { context, endpoint, link, .. }| {
            let gpu = Gpu::new(context);
            let slices: Vec<_> = (0..SENDS).map(|seed| gpu.slice(&pattern(seed, LEN))).collect();
            let sends = (0..).zip(slices).map(|(tag, slice)| endpoint.send(Tag(tag), slice));
            try_join_all(sends).await.unwrap();

            let stats = context.staging_stats();
            let (on_device, unslowed) = if *link == Link::Tcp { (0, 4) } else { (CAP, 2) };
            assert_eq!((stats.device.peak_used, stats.device.reserved), (on_device, on_device));
            assert!(stats.host.peak_used <= CAP + SENDS as usize * 256 * KIB, "{stats:?}");
            assert_eq!((stats.slowed_sends, stats.device.used), (SENDS - unslowed, 0));
        },
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            for seed in (0..SENDS).rev() {
                assert_pattern(&gpu.bytes(&endpoint.recv(Tag(seed)).await.unwrap()), seed, LEN);
            }
        },
    );
}
