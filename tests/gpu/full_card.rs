//! A receiver whose GPU has no memory left. These take all of it, from any other process too.

use std::sync::Arc;

use ucx_comm::cudarc::driver::{CudaContext, DriverError, result, sys};
use ucx_comm::{DevicePool, Placement, PoolOptions};

use crate::*;

const LEN: usize = 64 * MIB;

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_refused_message_is_received_once_there_is_room() {
    after_a_refusal(async |endpoint, gpu, hog| {
        hog.release();
        gpu.assert_message(&endpoint.recv_message().await.unwrap(), 1, &[(Kind::Pool, LEN)]);
    });
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_refused_message_lands_on_the_host() {
    after_a_refusal(async |endpoint, gpu, _| {
        let mut incoming = endpoint.recv_header().await.unwrap();
        incoming.place(0, Placement::Host).unwrap();
        gpu.assert_message(&incoming.accept().await.unwrap(), 1, &[(Kind::Host, LEN)]);
    });
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn declining_a_refused_message_releases_its_sender() {
    after_a_refusal(async |endpoint, _, _| endpoint.recv_header().await.unwrap().decline());
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_slab_that_is_on_its_way_back_to_cuda_makes_room() {
    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).build();
    runtime.unwrap().block_on(async {
        let pool = DevicePool::new(0, PoolOptions::new().release_threshold(0)).unwrap();
        let buffer = pool.alloc(LEN).unwrap();
        let mut hog = Hog::fill(&CudaContext::new(0).unwrap());
        // The thread that would free the slab is busy.
        let (_busy, done) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || done.recv());
        drop(buffer);
        let again = pool.alloc(LEN);
        hog.release();
        assert_eq!(again.unwrap().len(), LEN);
    });
}

/// Fills the card under a receiver, sees its receive fail, and has `recover` finish the send.
#[track_caller]
fn after_a_refusal(recover: impl AsyncFnOnce(&Endpoint, &Gpu, &mut Hog)) {
    pair(
        async |Side { context, endpoint, peer, .. }| {
            let message = Gpu::new(context).message(1, &[(Kind::Pool, LEN)]);
            endpoint.send_message(message).await.unwrap();
            peer.meet().await;
            assert_usable(endpoint).await;
        },
        async |Side { context, endpoint, peer, .. }| {
            let gpu = Gpu::new(context);
            // The sender shares the card, and has what it needs of it once the header is here.
            endpoint.recv_header().await.unwrap().put_back();
            let mut hog = Hog::fill(gpu.stream.context());
            let error = endpoint.recv_message().await.unwrap_err();
            assert_error(&error, ErrorKind::OutOfMemory, &["GPU 0", "free some memory", "host"]);
            recover(endpoint, &gpu, &mut hog).await;
            peer.meet().await;
            assert_usable(endpoint).await;
        },
    );
}

/// All the memory that `cuMemAlloc` would give. What is not released goes with the process.
struct Hog {
    cuda: Arc<CudaContext>,
    blocks: Vec<sys::CUdeviceptr>,
}

impl Hog {
    fn fill(cuda: &Arc<CudaContext>) -> Self {
        cuda.bind_to_thread().unwrap();
        let (mut blocks, mut len) =
            (Vec::new(), cuda.mem_get_info().unwrap().1.next_power_of_two());
        while len >= KIB {
            // SAFETY: a context is current, and the memory is never read.
            match unsafe { result::malloc_sync(len) } {
                Ok(block) => blocks.push(block),
                Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => len /= 2,
                Err(error) => panic!("allocating {len} bytes: {error:?}"),
            }
        }
        Self { cuda: cuda.clone(), blocks }
    }

    fn release(&mut self) {
        self.cuda.bind_to_thread().unwrap();
        for block in self.blocks.drain(..) {
            // SAFETY: the block came from `cuMemAlloc`, and nothing has used it.
            unsafe { result::free_sync(block) }.unwrap();
        }
    }
}
