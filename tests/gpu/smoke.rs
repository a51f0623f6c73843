//! Every size, frame count and kind of memory, over CUDA IPC and over TCP.

use crate::fixture::echo;
use crate::*;

fn sizes() -> impl Iterator<Item = usize> {
    let thresholds = [32, 8 * KIB, 32 * KIB, 64 * KIB, 512 * KIB, 4 * MIB];
    let edges = thresholds.into_iter().flat_map(|size| [size - 1, size, size + 1]);
    [0, 1, 8].into_iter().chain(edges).chain([10_000_000, 64 * MIB])
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn both_ends_name_the_path_of_device_data() {
    fn check<P>(Side { endpoint, link, .. }: &Side<P>) {
        let expected = if *link == Link::Tcp { Transport::Tcp } else { Transport::CudaIpc };
        assert_eq!(endpoint.transports().device(), Some(expected), "{:?}", endpoint.transports());
    }
    pair(async |here| check(here), async |there| check(there));
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn device_data_keeps_cuda_ipc_without_shared_memory() {
    Pair::new()
        .only(Link::Tcp)
        .configure(|_| Link::SharedMemory.builder().shared_memory(false))
        .run(
            async |Side { context, endpoint, .. }| {
                let gpu = Gpu::new(context);
                assert_eq!(endpoint.transports().device(), Some(Transport::CudaIpc));
                endpoint.send(TAG, gpu.frame(Kind::Pool, 1, 10 * MIB)).await.unwrap();
                assert_pattern(&gpu.recv_into(endpoint, Kind::Pool, 10 * MIB).await, 1, 10 * MIB);
                assert_eq!(endpoint.stats().staged_bytes, 0);
                endpoint.close().await.unwrap();
            },
            echo,
        );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn tags_of_every_size_are_echoed() {
    echo_tags(sizes().collect());
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_buffer_longer_than_a_chunk_is_echoed() {
    echo_tags(vec![256 * MIB + 12_345]);
}

fn echo_tags(sizes: Vec<usize>) {
    pair(
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            for kind in Kind::DEVICE {
                for (seed, &len) in (0..).zip(&sizes) {
                    endpoint.send(TAG, gpu.frame(kind, seed, len)).await.unwrap();
                    let info = endpoint.probe(TAG).await.unwrap();
                    assert_eq!((info.len(), info.kind()), (len, MemoryKind::Device));
                    assert_pattern(&gpu.recv_into(endpoint, kind, len).await, seed, len);
                }
            }
            endpoint.close().await.unwrap();
        },
        echo,
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn messages_of_every_frame_count_are_echoed() {
    let sized = |count| [0, 1, 4 * KIB, 70_001].map(|len| vec![(Kind::Pool, len); count]);
    let mut shapes: Vec<_> = [1, 2, 3, 101].into_iter().flat_map(sized).collect();
    shapes.extend([vec![(Kind::Slice, 4 * KIB); 256], vec![(Kind::Slice, 3 * MIB + 1); 9]]);
    echo_messages(Pair::new(), shapes);
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn host_device_and_empty_frames_keep_their_order() {
    echo_messages(Pair::new(), mixed_shapes());
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn mixed_frames_arrive_without_packing() {
    echo_messages(Pair::new().configure(|builder| builder.packing(false)), mixed_shapes());
}

fn mixed_shapes() -> Vec<Vec<(Kind, usize)>> {
    use Kind::{Host, Pool, Slice};
    vec![
        vec![(Pool, 0), (Host, 5), (Slice, MIB), (Host, 0)],
        vec![(Host, MIB), (Slice, 0), (Pool, 3), (Host, 20 * KIB), (Pool, 9 * MIB), (Slice, 7)],
        [Host, Pool, Slice, Pool]
            .into_iter()
            .cycle()
            .zip(sizes().filter(|&len| len < 8 * MIB))
            .collect(),
    ]
}

fn echo_messages(pair: Pair, shapes: Vec<Vec<(Kind, usize)>>) {
    pair.run(
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            for (seed, shape) in (0..).zip(&shapes) {
                endpoint.send_message(gpu.message(seed, shape)).await.unwrap();
                let echo = endpoint.recv_message().await.unwrap();
                gpu.assert_message(&echo, seed, shape);
                for frame in echo.frames().iter().filter_map(Frame::as_device) {
                    assert!(frame.is_empty() || frame.as_ptr().is_multiple_of(64), "{frame:?}");
                }
            }
        },
        async |Side { endpoint, .. }| {
            for _ in &shapes {
                endpoint.send_message(endpoint.recv_message().await.unwrap()).await.unwrap();
            }
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn frames_at_odd_offsets_and_of_odd_sizes_arrive() {
    let ranges = || (0..256).map(|i| i * 1001..i * 1001 + i * i % 4999);
    pair(
        async |Side { context, endpoint, .. }| {
            let whole = Gpu::new(context).buffer(&pattern(1, MIB)).freeze();
            let frames = ranges().map(|range| whole.slice(range));
            endpoint.send_message(Message::new(&()).unwrap().with_frames(frames)).await.unwrap();
            endpoint.send(TAG, whole.slice(3..MIB - 2)).await.unwrap();
        },
        async |Side { context, endpoint, .. }| {
            let (gpu, whole) = (Gpu::new(context), pattern(1, MIB));
            let received = endpoint.recv_message().await.unwrap();
            let frames = received.frames().iter().map(|frame| gpu.bytes(frame));
            assert!(frames.eq(ranges().map(|range| &whole[range])));
            assert!(gpu.bytes(&endpoint.recv(TAG).await.unwrap()) == whole[3..MIB - 2]);
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn device_data_and_its_staging_are_counted() {
    const LEN: u64 = 10 * MIB as u64;
    pair(
        async |Side { context, endpoint, link, .. }| {
            let gpu = Gpu::new(context);
            endpoint.send(TAG, gpu.frame(Kind::Pool, 1, LEN as usize)).await.unwrap();
            let staged = if *link == Link::Tcp { LEN } else { 0 };
            assert_eq!(endpoint.stats().staged_bytes, staged);
            endpoint.send(TAG, gpu.frame(Kind::Slice, 1, LEN as usize)).await.unwrap();
            let stats = endpoint.stats();
            assert_eq!(stats.staged_bytes, staged + LEN);
            assert_eq!((stats.sent.device_messages, stats.sent.device_bytes), (2, 2 * LEN));
            assert_eq!((stats.sent.host_messages, stats.sent.host_bytes), (0, 0));
        },
        async |Side { endpoint, .. }| {
            for _ in 0..2 {
                endpoint.recv(TAG).await.unwrap();
            }
            let received = endpoint.stats().received;
            assert_eq!((received.device_messages, received.device_bytes), (2, 2 * LEN));
        },
    );
}
