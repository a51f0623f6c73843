//! Opening GPUs, making their contexts current, and allocating slabs.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, OnceLock};

use cudarc::driver::{DriverError, result, sys};
use parking_lot::Mutex;

use super::copy::Copier;
use crate::memory::arena::Slab;
use crate::memory::region::Span;
use crate::{Result, error};

/// A slot for each GPU, filled when it is opened.
static GPUS: LazyLock<Result<Vec<OnceLock<&'static Gpu>>>> =
    LazyLock::new(|| Ok(vec![OnceLock::new(); cuda_device_count()?]));
/// The first GPU that was opened.
static FIRST: OnceLock<&'static Gpu> = OnceLock::new();

/// The number of GPUs that CUDA sees. This creates no CUDA context.
///
/// # Errors
///
/// [`Cuda`](crate::ErrorKind::Cuda) if the driver is missing or finds no GPU.
pub fn cuda_device_count() -> Result<usize> {
    // SAFETY: loading the driver has no precondition. Without it, cudarc's first call would panic.
    if unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) }.is_null() {
        return Err(error!(
            Cuda,
            "no GPU: the CUDA driver, libcuda.so.1, was not found; install it, or use host buffers"
        ));
    }
    let count = result::init().and_then(|()| result::device::get_count()).map_err(|cause| {
        error!(
            Cuda from cause,
            "no GPU: CUDA reports {:?}; check CUDA_VISIBLE_DEVICES and the driver", cause.0
        )
    })?;
    Ok(count as usize)
}

/// Gives this thread a CUDA context if the process uses one and the thread has none, as UCX needs.
#[inline]
pub(crate) fn bind_thread() {
    thread_local!(static BOUND: Cell<bool> = const { Cell::new(false) });
    if let Some(gpu) = FIRST.get()
        && !BOUND.replace(true)
        && let Ok(None) = result::ctx::get_current()
    {
        // SAFETY: the context is retained for good. If this fails, so does UCX's next CUDA call.
        let _ = unsafe { result::ctx::set_current(gpu.context) };
    }
}

/// Blocks until every open GPU has finished all that this process has queued on it, on UCX's streams
/// too. False if CUDA cannot say that it has.
pub(crate) fn finish_gpu_work() -> bool {
    let mut open = GPUS.iter().flatten().filter_map(OnceLock::get);
    open.all(|gpu| {
        Entered::push(gpu.context).is_ok_and(|_context| result::ctx::synchronize().is_ok())
    })
}

/// What the process keeps, for good, of a GPU that it has used.
pub(super) struct Gpu {
    device: Device,
    handle: sys::CUdevice,
    context: sys::CUcontext,
    pub(super) copier: Copier,
}

// SAFETY: CUDA's handles can be used from any thread.
unsafe impl Sync for Gpu {}

/// A GPU, by its CUDA ordinal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Device(pub(super) usize);

impl Device {
    pub(crate) fn ordinal(self) -> usize {
        self.0
    }

    pub(crate) fn open(ordinal: usize) -> Result<Self> {
        Self(ordinal).gpu().map(|_| Self(ordinal))
    }

    /// Fails unless there is such a GPU. This creates no CUDA context.
    pub(crate) fn check(ordinal: usize) -> Result<()> {
        Self(ordinal).slot().map(drop)
    }

    fn slot(self) -> Result<&'static OnceLock<&'static Gpu>> {
        let gpus = GPUS.as_ref().map_err(Clone::clone)?;
        gpus.get(self.0).ok_or_else(|| {
            let (ordinal, count) = (self.0, gpus.len());
            error!(Cuda, "there is no GPU {ordinal}: CUDA sees {count}; check CUDA_VISIBLE_DEVICES")
        })
    }

    pub(super) fn gpu(self) -> Result<&'static Gpu> {
        static OPENING: Mutex<()> = Mutex::new(());

        let slot = self.slot()?;
        if let Some(gpu) = slot.get() {
            return Ok(gpu);
        }
        let _opening = OPENING.lock();
        if let Some(gpu) = slot.get() {
            return Ok(gpu);
        }
        let handle = result::device::get(self.0 as i32).doing("finding the GPU")?;
        // SAFETY: the handle came from CUDA just now.
        let context = unsafe { result::primary_ctx::retain(handle) }.doing("starting the GPU")?;
        let _context = Entered::push(context)?;
        let copier = Copier::new(self)?;
        let gpu = &*Box::leak(Box::new(Gpu { device: self, handle, context, copier }));
        FIRST.get_or_init(|| gpu);
        Ok(slot.get_or_init(|| gpu))
    }

    /// The first that this process opened, which is the one that [`bind_thread`] makes current.
    pub(crate) fn first() -> Option<Self> {
        FIRST.get().map(|gpu| gpu.device)
    }

    /// Makes the GPU's context current until the guard is dropped.
    pub(crate) fn enter(self) -> Result<Entered> {
        Entered::push(self.gpu()?.context)
    }

    /// Blocks until the copy kernel is loaded.
    pub(in crate::memory) fn load_kernel(self) -> Result<()> {
        self.gpu()?.copier.kernel.load().map(drop)
    }

    /// The same, without blocking this thread.
    pub(crate) async fn kernel_loaded(self) -> Result<()> {
        self.gpu()?.copier.kernel.loaded().await.map(drop)
    }

    pub(in crate::memory) fn total_memory(self) -> Result<usize> {
        // SAFETY: the handle came from CUDA.
        unsafe { result::device::total_mem(self.gpu()?.handle) }.doing("reading the GPU's size")
    }

    /// Allocates with `cuMemAlloc`, the one allocator whose memory UCX moves by CUDA IPC.
    pub(in crate::memory) fn slab(self, len: usize) -> Result<Slab> {
        let _context = self.enter()?;
        // SAFETY: a context is current.
        let address = self.allocate(len, || unsafe { result::malloc_sync(len) })?;
        let span = Span { address: address as usize, len, device: Some(self), in_place: true };
        Ok(Slab { span, file: None, _owner: Arc::new(Allocation { device: self, span }) })
    }

    pub(in crate::memory) fn pinned_slab(self, len: usize) -> Result<Slab> {
        let _context = self.enter()?;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: a context is current.
        let start = self.allocate(len, || unsafe { result::malloc_host(len, flags) })?;
        let span = Span::host(start.cast(), len);
        Ok(Slab { span, file: None, _owner: Arc::new(Allocation { device: self, span }) })
    }

    /// Fails only if the slabs that are on their way back to CUDA do not make room.
    fn allocate<T>(self, len: usize, call: impl Fn() -> Result<T, DriverError>) -> Result<T> {
        let again = |_| {
            free_released();
            call()
        };
        call().or_else(again).map_err(|cause| self.full(len, cause))
    }

    fn full(self, len: usize, cause: DriverError) -> crate::Error {
        error!(
            OutOfMemory from cause,
            "cannot allocate {len} bytes for GPU {} ({:?}); free some memory, or receive to the host",
            self.0,
            cause.0
        )
    }
}

/// Restores the thread's previous context when dropped.
pub(crate) struct Entered(PhantomData<*const ()>);

impl Entered {
    fn push(context: sys::CUcontext) -> Result<Self> {
        // SAFETY: the context is retained for good.
        unsafe { sys::cuCtxPushCurrent_v2(context) }
            .result()
            .doing("entering the GPU's context")?;
        Ok(Self(PhantomData))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this undoes the push, on the same thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

struct Allocation {
    device: Device,
    span: Span,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        UNFREED.lock().push((self.device, self.span));
        off_the_runtime(free_released);
    }
}

/// Freeing and unmapping wait for every kernel on the GPU, which a runtime's thread must not do.
pub(super) fn off_the_runtime(free: impl FnOnce() + Send + 'static) {
    match tokio::runtime::Handle::try_current() {
        Ok(runtime) => drop(runtime.spawn_blocking(free)),
        Err(_) => free(),
    }
}

/// The slabs that pools have released, and CUDA has yet to get back.
static UNFREED: Mutex<Vec<(Device, Span)>> = Mutex::new(Vec::new());

/// Blocks until CUDA has every slab that has been released, whichever thread frees it.
fn free_released() {
    static FREEING: Mutex<()> = Mutex::new(());

    let _freeing = FREEING.lock();
    let unfreed = std::mem::take(&mut *UNFREED.lock());
    for (device, span) in unfreed {
        let _context = device.enter();
        // SAFETY: the slab had no block left, so nothing uses it.
        let _ = unsafe {
            match span.device {
                Some(_) => result::free_sync(span.address as u64),
                None => result::free_host(span.as_ptr().cast()),
            }
        };
    }
}

pub(super) trait Doing<T> {
    fn doing(self, what: &str) -> Result<T>;
}

impl<T> Doing<T> for Result<T, DriverError> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|cause| error!(Cuda from cause, "CUDA failed while {what}: {:?}", cause.0))
    }
}
