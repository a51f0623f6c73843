//! The conversions between our buffers and cudarc's types.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceRepr, result, sys,
};

use super::Event;
use super::driver::{Device, Doing};
use crate::memory::buffer::{Readable, Writable};
use crate::memory::device::Work;
use crate::memory::region::Span;
use crate::memory::{DeviceBuffer, DeviceFrame, IntoFrame, Location, RecvBuffer, SendBuffer};
use crate::{Result, error};

impl DeviceBuffer {
    /// Lends the buffer to `queue` as `T`s, to queue work that writes it on `stream`.
    ///
    /// That work is ordered after all earlier work on the buffer, and later operations wait for it.
    /// Nothing blocks the host.
    ///
    /// # Errors
    ///
    /// If the bytes are not whole, aligned `T`s, or the stream is another GPU's.
    pub fn write<T: Pod, R>(
        &mut self,
        stream: &Arc<CudaStream>,
        queue: impl FnOnce(CudaViewMut<'_, T>) -> R,
    ) -> Result<R> {
        Ok(queue(Access::new(&self.0, stream, true)?.slice.as_view_mut()))
    }

    /// Like [`DeviceFrame::read`].
    ///
    /// # Errors
    ///
    /// If the bytes are not whole, aligned `T`s, or the stream is another GPU's.
    pub fn read<T: Pod, R>(
        &self,
        stream: &Arc<CudaStream>,
        queue: impl FnOnce(CudaView<'_, T>) -> R,
    ) -> Result<R> {
        self.0.read(stream, queue)
    }
}

impl DeviceFrame {
    /// Lends the bytes to `queue` as `T`s, to queue work that reads them on `stream`.
    ///
    /// That work is ordered after earlier writes, and the memory is not reused until it has
    /// finished. Nothing blocks the host.
    ///
    /// # Errors
    ///
    /// If the bytes are not whole, aligned `T`s, or the stream is another GPU's.
    pub fn read<T: Pod, R>(
        &self,
        stream: &Arc<CudaStream>,
        queue: impl FnOnce(CudaView<'_, T>) -> R,
    ) -> Result<R> {
        Ok(queue(Access::new(self, stream, false)?.slice.as_view()))
    }

    /// Copies the bytes into a new `CudaSlice`, in order on `stream`.
    ///
    /// # Errors
    ///
    /// As for [`read`](Self::read), or if the GPU is full.
    pub fn to_cuda_slice<T: Pod + DeviceRepr>(
        &self,
        stream: &Arc<CudaStream>,
    ) -> Result<CudaSlice<T>> {
        self.read(stream, |view: CudaView<'_, T>| stream.clone_dtod(&view))?
            .doing("copying a frame")
    }
}

/// A frame posing as a `CudaSlice`, of which only views get out. Dropping it records the work.
struct Access<'a, T> {
    frame: &'a DeviceFrame,
    slice: ManuallyDrop<CudaSlice<T>>,
    writes: bool,
}

impl<'a, T: Pod> Access<'a, T> {
    fn new(frame: &'a DeviceFrame, stream: &Arc<CudaStream>, writes: bool) -> Result<Self> {
        let (len, size, name) = (frame.len(), size_of::<T>(), std::any::type_name::<T>());
        if size == 0 || len % size != 0 || !frame.span().address.is_multiple_of(align_of::<T>()) {
            return Err(error!(
                InvalidInput,
                "these {len} bytes are not a whole number of aligned `{name}`; view them as `u8`"
            ));
        }
        let (ours, theirs) = (frame.ordinal(), stream.context().ordinal());
        if ours != theirs {
            return Err(error!(
                InvalidInput,
                "the buffer is on GPU {ours} but the stream is on GPU {theirs}; use a stream of GPU {ours}"
            ));
        }
        if !stream.context().is_primary() {
            return Err(error!(
                InvalidInput,
                "the stream is not in GPU {ours}'s primary context, so its work on the buffer cannot \
                 be tracked; use a stream of `CudaContext::new({ours})`"
            ));
        }
        stream.context().bind_to_thread().doing("entering the stream's context")?;
        for event in frame.pending(writes) {
            let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
            // SAFETY: both handles are live.
            unsafe { result::stream::wait_event(stream.cu_stream(), event.raw()?, flags) }
                .doing("ordering a stream after earlier work")?;
        }
        // SAFETY: the memory holds that many `T`s, for which any bits will do. The slice is leaked
        // on drop, so it never frees them.
        let slice = unsafe { stream.upgrade_device_ptr(frame.as_ptr(), len / size) };
        Ok(Self { frame, slice: ManuallyDrop::new(slice), writes })
    }
}

impl<T> Drop for Access<'_, T> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let slice = unsafe { ManuallyDrop::take(&mut self.slice) };
        let stream = slice.stream().clone();
        // This also makes `stream` wait for any other stream on which cudarc saw a view used.
        slice.leak();
        let (memory, raw) = (&self.frame.memory, stream.cu_stream());
        // The caller's closure may have made another context current.
        let _context = memory.device.enter();
        // SAFETY: the stream is live, and its context is current.
        let end = unsafe {
            Event::mark(memory.device, raw.cast()).map(|end| end.or_wait(raw, || memory.clone()))
        };
        if let Some(end) = end {
            memory.work.lock().push(Work { end, writes: self.writes });
        }
    }
}

impl<T: 'static> Readable for CudaSlice<T> {
    fn byte_len(&self) -> Option<usize> {
        Some(self.num_bytes())
    }

    fn location(&mut self) -> Location {
        let (address, record) = self.device_ptr(self.stream());
        // cudarc need not track this use: it is over before the caller has the slice again.
        std::mem::forget(record);
        location_of(self, address)
    }
}

impl<T: Pod> Writable for CudaSlice<T> {
    fn location_mut(&mut self) -> Result<Location> {
        let stream = self.stream().clone();
        let (address, record) = self.device_ptr_mut(&stream);
        // As in `location`.
        std::mem::forget(record);
        Ok(location_of(self, address))
    }
}

impl<T: 'static> SendBuffer for CudaSlice<T> {}
impl<T: Pod> RecvBuffer for CudaSlice<T> {}
impl<T: 'static> IntoFrame for CudaSlice<T> {}

/// Asking for `address` made the slice's stream wait for its uses on other streams.
fn location_of<T>(slice: &CudaSlice<T>, address: u64) -> Location {
    let device = Device(slice.ordinal());
    // SAFETY: the slice keeps its stream alive.
    let ready = unsafe { Event::mark(device, slice.stream().cu_stream().cast()) };
    // UCX takes stream-ordered memory for managed memory, and gives it no CUDA IPC.
    let span = Span {
        address: address as usize,
        len: slice.num_bytes(),
        device: Some(device),
        in_place: false,
    };
    Location::new(span, ready.into_iter().collect())
}
