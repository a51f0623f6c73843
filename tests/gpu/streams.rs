//! Operations wait for the work queued on their buffers, and nothing else waits with them.

use std::pin::pin;

use ucx_comm::cudarc::driver::{CudaContext, CudaStream, CudaView, CudaViewMut, DevicePtr};
use ucx_comm::{DeviceBuffer, Foreign};

use crate::fixture::echo;
use crate::gate::Gate;
use crate::*;

const LEN: usize = MIB;

/// Runs `test` against an echo, on a connection that has already made its slabs and mappings.
fn gated(test: impl AsyncFnOnce(&Gpu, &Gate, &There)) {
    // Streams that share a hardware queue wait for each other, whatever the library does.
    Pair::new().env("CUDA_DEVICE_MAX_CONNECTIONS", "32").run(echo, async |side| {
        let gpu = Gpu::new(&side.context);
        for kind in Kind::DEVICE {
            side.endpoint.send(TAG, gpu.frame(kind, 1, 8 * LEN)).await.unwrap();
            gpu.recv_into(&side.endpoint, kind, 8 * LEN).await;
        }
        test(&gpu, &Gate::new(&gpu.stream), side).await;
        side.endpoint.close().await.unwrap();
    });
}

/// Holds `operation` back at the gate, while timers and other streams run, and then finishes it.
async fn through<T>(gate: &Gate, stream: &CudaStream, operation: impl Future<Output = T>) -> T {
    let mut operation = pin!(operation);
    assert_pending(&mut operation).await;
    let other = stream.context().new_stream().unwrap();
    other.record_event(None).unwrap().synchronize().unwrap();
    gate.open();
    operation.await
}

async fn assert_echo(gpu: &Gpu, endpoint: &Endpoint, seed: u64) {
    assert_pattern(&gpu.bytes(&endpoint.recv(TAG).await.unwrap()), seed, LEN);
}

fn queue_copy(gpu: &Gpu, from: &impl DevicePtr<u8>, to: &mut DeviceBuffer) {
    let copy = |mut view: CudaViewMut<'_, u8>| gpu.stream.memcpy_dtod(from, &mut view);
    to.write(&gpu.stream, copy).unwrap().unwrap();
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_send_waits_for_the_work_that_fills_its_buffer() {
    gated(async |gpu, gate, Side { endpoint, .. }| {
        let source = gpu.slice(&pattern(2, LEN));
        let (mut slice, mut buffer) = (gpu.slice(&vec![0; LEN]), gpu.buffer(&vec![0; LEN]));

        gate.shut();
        gpu.stream.memcpy_dtod(&source, &mut slice).unwrap();
        through(gate, &gpu.stream, endpoint.send(TAG, slice)).await.unwrap();
        assert_echo(gpu, endpoint, 2).await;

        gate.shut();
        queue_copy(gpu, &source, &mut buffer);
        through(gate, &gpu.stream, endpoint.send(TAG, buffer)).await.unwrap();
        assert_echo(gpu, endpoint, 2).await;
    });
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn the_librarys_first_use_of_a_busy_gpu_blocks_nothing() {
    Pair::new().env("CUDA_DEVICE_MAX_CONNECTIONS", "32").run(
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            let received = endpoint.recv_message().await.unwrap();
            assert_eq!(received.frames().len(), 3);
            received.frames().iter().for_each(|frame| assert_pattern(&gpu.bytes(frame), 1, KIB));
        },
        async |Side { endpoint, .. }| {
            let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
            let source = stream.clone_htod(&pattern(1, KIB)).unwrap();
            let gate = Gate::new(&stream);
            gate.shut();
            // Three frames are enough to need the gather kernel.
            let frames = [(); 3].map(|()| stream.clone_dtod(&source).unwrap());
            let message = Message::new(&()).unwrap().with_frames(frames);
            through(&gate, &stream, endpoint.send_message(message)).await.unwrap();
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_receive_waits_for_the_work_that_still_uses_its_buffer() {
    gated(async |gpu, gate, Side { endpoint, .. }| {
        let mut slice = gpu.slice(&vec![0; LEN]);
        endpoint.send(TAG, gpu.frame(Kind::Pool, 2, LEN)).await.unwrap();
        gate.shut();
        gpu.stream.memset_zeros(&mut slice).unwrap();
        let (mut slice, _) =
            through(gate, &gpu.stream, endpoint.recv_into(TAG, slice)).await.unwrap();
        assert_pattern(&gpu.stream.clone_dtoh(&slice).unwrap(), 2, LEN);

        let buffer = gpu.buffer(&pattern(3, LEN));
        endpoint.send(TAG, gpu.frame(Kind::Pool, 4, LEN)).await.unwrap();
        gate.shut();
        let read = |view: CudaView<'_, u8>| gpu.stream.memcpy_dtod(&view, &mut slice);
        buffer.read(&gpu.stream, read).unwrap().unwrap();
        let (buffer, _) =
            through(gate, &gpu.stream, endpoint.recv_into(TAG, buffer)).await.unwrap();
        assert_pattern(&gpu.stream.clone_dtoh(&slice).unwrap(), 3, LEN);
        assert_pattern(&gpu.download(&buffer.freeze()), 4, LEN);
    });
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn foreign_memory_waits_for_its_stream_or_event() {
    gated(async |gpu, gate, Side { endpoint, .. }| {
        for (seed, by_event) in [(2, false), (3, true)] {
            let (source, mut slice) = (gpu.slice(&pattern(seed, LEN)), gpu.slice(&vec![0; LEN]));
            gate.shut();
            gpu.stream.memcpy_dtod(&source, &mut slice).unwrap();
            let address = slice.device_ptr(&gpu.stream).0;
            let event = gpu.stream.record_event(None).unwrap();
            let raw = event.cu_event();
            // SAFETY: the owner keeps the memory, its stream and the event alive.
            let foreign = unsafe {
                let foreign = Foreign::device(address, LEN, 0, (slice, event)).unwrap();
                match by_event {
                    true => foreign.after_event(raw.cast()),
                    false => foreign.on_stream(gpu.stream.cu_stream().cast()),
                }
            };
            through(gate, &gpu.stream, endpoint.send(TAG, foreign)).await.unwrap();
            assert_echo(gpu, endpoint, seed).await;
        }
    });
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn an_unready_buffer_holds_up_no_other_send() {
    const OTHER: Tag = Tag(8);
    Pair::new().env("CUDA_DEVICE_MAX_CONNECTIONS", "32").run(
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            for _ in 0..2 {
                assert_pattern(&gpu.bytes(&endpoint.recv(OTHER).await.unwrap()), 1, LEN);
            }
            assert_usable(endpoint).await;
            gpu.assert_message(&endpoint.recv_message().await.unwrap(), 0, &[(Kind::Pool, LEN)]);
        },
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            let gate = Gate::new(&gpu.stream);
            let (source, mut late) = (gpu.slice(&pattern(0, LEN)), gpu.buffer(&vec![0; LEN]));
            let ready = endpoint.send(OTHER, gpu.frame(Kind::Pool, 1, LEN)).await.unwrap();

            gate.shut();
            queue_copy(&gpu, &source, &mut late);
            let mut held = pin!(endpoint.send_message(Message::new(&0).unwrap().with_frame(late)));
            assert_pending(&mut held).await;
            endpoint.send(OTHER, ready).await.unwrap();
            assert_usable(endpoint).await;
            gate.open();
            held.await.unwrap();
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_dropped_buffer_is_not_reused_while_a_stream_reads_it() {
    run(async {
        let gpu = Gpu::new(&Link::SharedMemory.context());
        let gate = Gate::new(&gpu.stream);
        let (frame, mut copy) = (gpu.buffer(&pattern(1, LEN)).freeze(), gpu.slice(&vec![0; LEN]));
        let address = frame.as_ptr();

        gate.shut();
        let read = |view: CudaView<'_, u8>| gpu.stream.memcpy_dtod(&view, &mut copy);
        frame.read(&gpu.stream, read).unwrap().unwrap();
        drop(frame);
        assert_eq!(gpu.pool.stats().used, LEN);
        assert_ne!(gpu.pool.alloc(LEN).unwrap().as_ptr(), address);
        gate.open();
        eventually(|| gpu.pool.stats().used == 0).await;
        assert_pattern(&gpu.stream.clone_dtoh(&copy).unwrap(), 1, LEN);
    });
}
