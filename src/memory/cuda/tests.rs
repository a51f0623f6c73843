//! What becomes of memory when CUDA has no event to give, or a copy panics.

use std::cell::Cell;

use cudarc::driver::{DriverError, sys};

thread_local!(static REFUSING: Cell<bool> = const { Cell::new(false) });

pub(super) fn unless_refused<T>(created: Result<T, DriverError>) -> Result<T, DriverError> {
    if REFUSING.get() { Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) } else { created }
}

mod gpu {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use cudarc::driver::{CudaContext, CudaViewMut, sys};
    use futures::executor::block_on;

    use super::REFUSING;
    use crate::ErrorKind;
    use crate::memory::layout::Move;
    use crate::memory::{Device, DevicePool, Piece, PoolOptions, Region, Table, cuda};

    /// Copying this much takes milliseconds.
    const LEN: usize = 512 << 20;

    fn is_idle(stream: sys::CUstream) -> bool {
        // SAFETY: the tests' streams are live.
        unsafe { sys::cuStreamQuery(stream) == sys::CUresult::CUDA_SUCCESS }
    }

    #[test]
    #[ignore = "needs a GPU; run scripts/test-gpu"]
    fn a_copy_without_an_event_has_ended_when_it_fails() {
        let device = Device::open(0).unwrap();
        let _context = device.enter().unwrap();
        let slabs = (device.slab(LEN).unwrap(), device.pinned_slab(LEN).unwrap());
        let moves = vec![Move { from: slabs.0.span, to: slabs.1.span }];
        REFUSING.set(true);
        // SAFETY: the slabs own the spans, and nothing else uses them.
        let outcome = block_on(unsafe { cuda::copy(moves, true, slabs.0._owner.clone()) });
        REFUSING.set(false);
        assert!(is_idle(device.gpu().unwrap().copier.stream));
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cuda);
    }

    #[test]
    #[ignore = "needs a GPU; run scripts/test-gpu"]
    fn a_panic_after_a_launch_keeps_the_table_that_it_reads() {
        let device = Device::open(0).unwrap();
        let [from, to] = [(); 2].map(|()| {
            let slab = device.slab(2 << 20).unwrap();
            Region { span: slab.span.slice(0..2000), keep: slab._owner.clone() }
        });
        // The first launch takes 1,024 of these, and the second table overruns the regions.
        let mut rest = (0..).map(|at| Piece { from: at, to: at, len: 1 });
        let mut pieces = |table: &mut Table<'_>| table.extend(rest.by_ref().take(table.room()));
        let tables = &device.gpu().unwrap().copier.tables;
        let before = tables.stats().used;
        let copy = AssertUnwindSafe(|| from.copy_on(device, &to, &mut pieces, ()));
        assert!(catch_unwind(copy).is_err());
        assert_eq!(rest.next().unwrap().from, 2001);
        assert!(tables.stats().used >= before + 1024 * size_of::<Piece>());
    }

    #[test]
    #[ignore = "needs a GPU; run scripts/test-gpu"]
    fn work_without_an_event_has_ended_when_its_buffer_returns_to_the_pool() {
        let pool = DevicePool::new(0, PoolOptions::new()).unwrap();
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let mut buffer = pool.alloc(LEN).unwrap();
        let zero = |mut view: CudaViewMut<'_, u8>| {
            (0..100).for_each(|_| stream.memset_zeros(&mut view).unwrap());
        };
        REFUSING.set(true);
        buffer.write(&stream, zero).unwrap();
        REFUSING.set(false);
        drop(buffer);
        assert_eq!(pool.stats().used, 0);
        assert!(is_idle(stream.cu_stream()));
    }
}
