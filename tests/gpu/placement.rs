//! Landing on the host instead of the device, or the reverse.

use ucx_comm::Placement;

use crate::*;

const SIZES: [usize; 4] = [100, 20 * KIB, 300, 9 * MIB + 1];

fn shape(kind: Kind) -> [(Kind, usize); 4] {
    SIZES.map(|len| (kind, len))
}

/// Runs `here` against a peer that sends one message of each of `kinds`.
fn with_messages(kinds: &[Kind], here: impl AsyncFn(&Gpu, &Endpoint)) {
    pair(
        async |side| here(&Gpu::new(&side.context), &side.endpoint).await,
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            for &kind in kinds {
                endpoint.send_message(gpu.message(1, &shape(kind))).await.unwrap();
            }
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn frames_land_on_the_side_that_the_receiver_chooses() {
    const KINDS: [Kind; 3] = [Kind::Host, Kind::Slice, Kind::Pool];
    with_messages(&KINDS.repeat(2), async |gpu, endpoint| {
        for first in [0, 1] {
            for sent in KINDS {
                let mut incoming = endpoint.recv_header().await.unwrap();
                assert!(incoming.frames().iter().all(|frame| frame.kind() == sent.memory()));
                let mut expected = shape(Kind::Host);
                for (i, (kind, _)) in expected.iter_mut().enumerate() {
                    let choices = [(Kind::Host, Placement::Host), (Kind::Pool, Placement::Device)];
                    let (chosen, placement) = choices[(first + i) % 2];
                    incoming.place(i, placement).unwrap();
                    *kind = chosen;
                }
                gpu.assert_message(&incoming.accept().await.unwrap(), 1, &expected);
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn frames_land_in_the_callers_device_buffers() {
    with_messages(&[Kind::Host, Kind::Pool], async |gpu, endpoint| {
        for _ in 0..2 {
            let mut incoming = endpoint.recv_header().await.unwrap();
            incoming.allocate_with(|_, frame| gpu.pool.alloc(frame.len())).unwrap();
            let lease = incoming.place_into(2, gpu.slice(&[0xee; 301])).unwrap();
            gpu.assert_message(&incoming.accept().await.unwrap(), 1, &shape(Kind::Pool));
            let bytes = gpu.stream.clone_dtoh(&lease.into_inner().unwrap()).unwrap();
            assert_eq!(bytes, [pattern((1 << 20) + 2, 300), vec![0xee]].concat());
        }
    });
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn device_frames_can_be_skipped_or_declined() {
    with_messages(&[Kind::Slice, Kind::Pool, Kind::Slice], async |gpu, endpoint| {
        endpoint.recv_header().await.unwrap().decline();
        endpoint.recv_header().await.unwrap().decline();
        let mut incoming = endpoint.recv_header().await.unwrap();
        incoming.place(0, Placement::Nowhere).unwrap();
        incoming.place(3, Placement::Nowhere).unwrap();
        let frames = incoming.accept().await.unwrap().into_frames();
        assert!(frames[0].is_empty() && frames[3].is_empty());
        assert_pattern(&gpu.bytes(&frames[2]), (1 << 20) + 2, SIZES[2]);
    });
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_tag_is_received_into_the_other_kind_of_memory() {
    use Kind::{Host, Pool, Slice};
    let routes =
        [(Host, Slice), (Host, Pool), (Slice, Host), (Pool, Host), (Slice, Pool), (Pool, Slice)];
    let cases = || routes.into_iter().flat_map(|route| SIZES.map(|len| (route, len)));
    pair(
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            for (seed, ((from, _), len)) in (0..).zip(cases()) {
                endpoint.send(TAG, gpu.frame(from, seed, len)).await.unwrap();
            }
        },
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            for (seed, ((_, to), len)) in (0..).zip(cases()) {
                assert_pattern(&gpu.recv_into(endpoint, to, len).await, seed, len);
            }
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_loan_is_received_into_device_memory() {
    pair(
        async |Side { context, endpoint, .. }| {
            let mut buffer = context.shared_pool().alloc(MIB).unwrap();
            fill(1, &mut buffer);
            endpoint.send(TAG, buffer.freeze()).await.unwrap();
        },
        async |Side { context, endpoint, .. }| {
            assert_pattern(&Gpu::new(context).recv_into(endpoint, Kind::Pool, MIB).await, 1, MIB);
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_placement_can_name_a_gpu() {
    with_messages(&[Kind::Host, Kind::Pool], async |gpu, endpoint| {
        let count = ucx_comm::cuda_device_count().unwrap();
        for _ in 0..2 {
            let mut incoming = endpoint.recv_header().await.unwrap();
            let error = incoming.place_on_gpu(0, count).unwrap_err();
            assert_error(&error, ErrorKind::Cuda, &["there is no GPU"]);
            (0..SIZES.len()).for_each(|i| incoming.place_on_gpu(i, 0).unwrap());
            gpu.assert_message(&incoming.accept().await.unwrap(), 1, &shape(Kind::Pool));
        }
    });
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_gpu_that_is_not_the_contexts_gets_a_pool_of_its_own() {
    // The context's GPU is never opened, so this needs only one.
    Pair::new().configure_here(|builder| builder.device(1)).run(
        async |Side { endpoint, link, .. }| {
            let gpu = Gpu::new(&link.context());
            let mut incoming = endpoint.recv_header().await.unwrap();
            (0..SIZES.len()).for_each(|i| incoming.place_on_gpu(i, 0).unwrap());
            gpu.assert_message(&incoming.accept().await.unwrap(), 1, &shape(Kind::Pool));
            assert_eq!(gpu.pool.stats().allocations, 0);
        },
        async |Side { context, endpoint, .. }| {
            endpoint.send_message(Gpu::new(context).message(1, &shape(Kind::Pool))).await.unwrap();
        },
    );
}
