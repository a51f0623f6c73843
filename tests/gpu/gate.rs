//! Holds a stream up with a running kernel, so that tests of ordering do not depend on timing.

use std::ffi::{CStr, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ucx_comm::cudarc::driver::{CudaEvent, CudaStream, result, sys};

/// Runs until `*open` is not zero, or for 10 seconds, so that a failing test frees the GPU.
const KERNEL: &CStr = c"
.version 7.0
.target sm_70
.address_size 64
.visible .entry gate(.param .u64 open) {
    .reg .pred %shut, %early;
    .reg .u32 %value;
    .reg .u64 %open, %now, %limit;
    ld.param.u64 %open, [open];
    mov.u64 %limit, %globaltimer;
    add.u64 %limit, %limit, 10000000000;
again:
    nanosleep.u32 20000;
    ld.volatile.u32 %value, [%open];
    mov.u64 %now, %globaltimer;
    setp.eq.u32 %shut, %value, 0;
    setp.lt.and.u64 %early, %now, %limit, %shut;
    @%early bra again;
    ret;
}";

/// A kernel and its flag. Both are leaked, as freeing them would wait for the whole GPU.
#[derive(Debug)]
pub struct Gate {
    stream: Arc<CudaStream>,
    kernel: sys::CUfunction,
    open: &'static AtomicU32,
    passed: CudaEvent,
}

impl Gate {
    pub fn new(stream: &Arc<CudaStream>) -> Self {
        let passed = stream.context().new_event(None).unwrap();
        // SAFETY: making the event made a context current, the PTX ends with a zero, and the pinned
        // word is never freed.
        unsafe {
            let module = result::module::load_data(KERNEL.as_ptr().cast()).unwrap();
            let kernel = result::module::get_function(module, c"gate".into()).unwrap();
            let word = result::malloc_host(4, sys::CU_MEMHOSTALLOC_DEVICEMAP).unwrap();
            Self { stream: stream.clone(), kernel, open: AtomicU32::from_ptr(word.cast()), passed }
        }
    }

    /// Work queued on the stream from now on waits for [`open`](Self::open).
    pub fn shut(&self) {
        self.stream.synchronize().unwrap();
        self.open.store(0, Ordering::SeqCst);
        let mut flag = self.open.as_ptr();
        let arguments = &mut [(&raw mut flag).cast::<c_void>()];
        let (one, stream) = ((1, 1, 1), self.stream.cu_stream());
        // SAFETY: the kernel takes one pointer, to a word that it only reads.
        unsafe { result::launch_kernel(self.kernel, one, one, 0, stream, arguments) }.unwrap();
        self.passed.record(&self.stream).unwrap();
    }

    #[track_caller]
    pub fn open(&self) {
        assert!(!self.passed.is_complete(), "something blocked until the gate timed out");
        self.open.store(1, Ordering::SeqCst);
    }
}
