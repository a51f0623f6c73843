//! Device pools, and typed views of their buffers.

use ucx_comm::cudarc::driver::{CudaView, CudaViewMut};
use ucx_comm::{DevicePool, PoolOptions, cuda_device_count};

use crate::gate::Gate;
use crate::*;

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn use_is_tracked_and_memory_is_reused_until_trimmed() {
    let pool = DevicePool::new(0, PoolOptions::new()).unwrap();
    let small = pool.alloc(256).unwrap();
    let view = pool.alloc(10 * MIB).unwrap().freeze().slice(..10);
    assert!(small.as_ptr().is_multiple_of(256) && view.as_ptr().is_multiple_of(256));
    assert_eq!(pool.stats().used, 10 * MIB + 256);
    let reserved = pool.stats().reserved;
    drop((small, view));
    for _ in 0..100 {
        drop(pool.alloc(10 * MIB).unwrap());
    }
    let stats = pool.stats();
    assert_eq!((stats.used, stats.peak_used, stats.reserved), (0, 10 * MIB + 256, reserved));
    pool.trim();
    assert_eq!(pool.stats().reserved, 0);
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn sizes_are_bytes_text_or_a_fraction_of_the_card() {
    let new = PoolOptions::new;
    let reserved = |options| DevicePool::new(0, options).unwrap().stats().reserved;
    assert_eq!(reserved(new().initial_size(4 * MIB)), 4 * MIB);
    assert_eq!(reserved(new().initial_size("8 MiB")), 8 * MIB);
    let card = Gpu::new(&Link::Tcp.context()).stream.context().total_mem().unwrap();
    assert!(reserved(new().initial_size(0.001)).abs_diff(card / 1000) <= 256);

    let pool = DevicePool::new(0, new().max_size("64 MiB").release_threshold(MIB)).unwrap();
    let held = pool.alloc(60 * MIB).unwrap();
    assert_error(&pool.alloc(5 * MIB).unwrap_err(), ErrorKind::OutOfMemory, &["max_size"]);
    drop(held);
    assert_eq!(pool.stats().reserved, 0);
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn impossible_requests_are_refused() {
    let new = PoolOptions::new;
    let pool = DevicePool::new(0, new()).unwrap();
    assert_eq!(pool.alloc(1 << 50).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(pool.alloc(MIB).unwrap().len(), MIB);

    let error = DevicePool::new(0, new().initial_size(0.5).max_size("1 MB")).unwrap_err();
    assert_error(&error, ErrorKind::InvalidInput, &["initial_size", "max_size"]);
    let error = DevicePool::new(0, new().max_size(1.5)).unwrap_err();
    assert_error(&error, ErrorKind::InvalidInput, &["max_size", "fraction"]);
    let error = DevicePool::new(cuda_device_count().unwrap(), new()).unwrap_err();
    assert_error(&error, ErrorKind::Cuda, &["CUDA_VISIBLE_DEVICES"]);
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn typed_data_is_written_sent_and_viewed() {
    let numbers: Vec<f32> = (0..10_000u16).map(f32::from).collect();
    pair(
        async |Side { context, endpoint, .. }| {
            let Gpu { pool, stream } = Gpu::new(context);
            let mut buffer = pool.alloc(size_of_val(&*numbers)).unwrap();
            let write = |mut view: CudaViewMut<'_, f32>| stream.memcpy_htod(&numbers, &mut view);
            buffer.write(&stream, write).unwrap().unwrap();
            endpoint.send(TAG, buffer).await.unwrap();
            endpoint.send(TAG, stream.clone_htod(&numbers).unwrap()).await.unwrap();
        },
        async |Side { context, endpoint, .. }| {
            let Gpu { stream, .. } = Gpu::new(context);
            let frame = endpoint.recv(TAG).await.unwrap().into_device().unwrap();
            let read = |view: CudaView<'_, f32>| stream.clone_dtoh(&view).unwrap();
            assert_eq!(frame.slice(400..).read(&stream, read).unwrap(), numbers[100..]);
            for misfit in [frame.slice(..7), frame.slice(2..6)] {
                let error = misfit.read(&stream, read).unwrap_err();
                assert_error(&error, ErrorKind::InvalidInput, &["f32"]);
            }
            let copy = frame.to_cuda_slice::<f32>(&stream).unwrap();
            drop(frame);
            assert_eq!(stream.clone_dtoh(&copy).unwrap(), numbers);

            let short = stream.alloc_zeros::<f32>(numbers.len() - 1).unwrap();
            let error = endpoint.recv_into(TAG, short).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::BufferTooSmall);
            let exact = stream.alloc_zeros::<f32>(numbers.len()).unwrap();
            let (slice, len) = endpoint.recv_into(TAG, exact).await.unwrap();
            assert_eq!(len, size_of_val(&*numbers));
            assert_eq!(stream.clone_dtoh(&slice).unwrap(), numbers);
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_full_pool_has_a_dropped_buffer_as_soon_as_its_work_has_finished() {
    let stream = Gpu::new(&Link::Tcp.context()).stream;
    let pool = DevicePool::new(0, PoolOptions::new().max_size(2 * MIB)).unwrap();
    let gate = Gate::new(&stream);
    for _ in 0..100 {
        let buffer = pool.alloc(2 * MIB).unwrap();
        gate.shut();
        buffer.read(&stream, |_: CudaView<'_, u8>| {}).unwrap();
        drop(buffer);
        assert_error(&pool.alloc(1).unwrap_err(), ErrorKind::OutOfMemory, &["max_size"]);
        gate.open();
        stream.synchronize().unwrap();
    }
}
