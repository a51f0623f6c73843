//! `-o cuda` and `-o pool`. The launcher has made the chosen GPU this process's first.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use ucx_comm::cudarc::driver::{self, CudaContext, CudaSlice, CudaStream};
use ucx_comm::{Context, DeviceBuffer, DevicePool, Frame, IntoFrame};

use crate::memory::Memory;

/// Plain `CudaSlice`s, as an application that knows only cudarc has.
#[derive(Debug)]
pub struct Slices(Arc<CudaStream>);

impl Slices {
    pub fn new() -> Result<Self> {
        // cudarc panics if there is no driver; this does not.
        ensure!(ucx_comm::cuda_device_count()? > 0, "CUDA finds no GPU; use -o host");
        Ok(Self(CudaContext::new(0).context("cannot use the GPU")?.default_stream()))
    }
}

impl Memory for Slices {
    type Buffer = CudaSlice<u8>;

    fn alloc(&self, len: usize) -> Result<CudaSlice<u8>> {
        self.0.alloc_zeros(len).with_context(|| cannot_allocate(len))
    }

    fn frame(&self, len: usize, write: impl FnOnce(&mut [u8])) -> Result<Frame> {
        let slice = self.0.clone_htod(&written(len, write));
        Ok(slice.with_context(|| cannot_allocate(len))?.into_frame())
    }

    fn read<R>(&self, buffer: &CudaSlice<u8>, read: impl FnOnce(&[u8]) -> R) -> Result<R> {
        Ok(read(&self.0.clone_dtoh(buffer)?))
    }

    fn read_frame<R>(&self, frame: &Frame, read: impl FnOnce(&[u8]) -> R) -> Result<R> {
        if frame.is_empty() {
            return Ok(read(&[]));
        }
        let frame = frame.as_device().context("received host memory instead of device memory")?;
        Ok(read(&frame.read::<u8, _>(&self.0, |view| self.0.clone_dtoh(&view))??))
    }

    fn profile(&self, on: bool) -> Result<()> {
        self.0.context().bind_to_thread()?;
        Ok(if on { driver::profiler_start() } else { driver::profiler_stop() }?)
    }
}

/// Buffers from the library's device pool.
#[derive(Debug)]
pub struct Pooled {
    pool: DevicePool,
    slices: Slices,
}

impl Pooled {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self { slices: Slices::new()?, pool: context.device_pool()?.clone() })
    }
}

impl Memory for Pooled {
    type Buffer = DeviceBuffer;

    fn alloc(&self, len: usize) -> Result<DeviceBuffer> {
        Ok(self.pool.alloc(len)?)
    }

    fn frame(&self, len: usize, write: impl FnOnce(&mut [u8])) -> Result<Frame> {
        let (stream, mut buffer) = (&self.slices.0, self.alloc(len)?);
        let bytes = written(len, write);
        buffer.write::<u8, _>(stream, |mut view| stream.memcpy_htod(&bytes, &mut view))??;
        Ok(Frame::Device(buffer.freeze()))
    }

    fn read<R>(&self, buffer: &DeviceBuffer, read: impl FnOnce(&[u8]) -> R) -> Result<R> {
        let stream = &self.slices.0;
        Ok(read(&buffer.read::<u8, _>(stream, |view| stream.clone_dtoh(&view))??))
    }

    fn read_frame<R>(&self, frame: &Frame, read: impl FnOnce(&[u8]) -> R) -> Result<R> {
        self.slices.read_frame(frame, read)
    }

    fn profile(&self, on: bool) -> Result<()> {
        self.slices.profile(on)
    }
}

fn written(len: usize, write: impl FnOnce(&mut [u8])) -> Vec<u8> {
    let mut bytes = vec![0; len];
    write(&mut bytes);
    bytes
}

fn cannot_allocate(len: usize) -> String {
    format!("cannot allocate {len} bytes on the GPU; lower --n-bytes or --n-buffers")
}
