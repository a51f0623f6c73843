//! Takes the TCP baseline's device rows through pinned host memory.

use std::sync::Arc;

use anyhow::Result;
use tokio::io::{AsyncRead, AsyncReadExt};
use ucx_comm::cudarc::driver::{CudaContext, CudaStream, PinnedHostSlice};
use ucx_comm::{DeviceFrame, DevicePool};

/// One pinned buffer, kept from one iteration to the next.
#[derive(Default)]
pub struct Staging(Option<PinnedHostSlice<u8>>);

impl Staging {
    pub fn download(&mut self, frame: &DeviceFrame) -> Result<&[u8]> {
        let (stream, bytes) = self.reserve(frame.ordinal(), frame.len())?;
        frame.read::<u8, _>(&stream, |view| stream.memcpy_dtoh(&view, bytes))??;
        stream.synchronize()?;
        Ok(bytes)
    }

    pub async fn upload(
        &mut self,
        reader: &mut (impl AsyncRead + Unpin),
        len: usize,
        pool: &DevicePool,
    ) -> Result<DeviceFrame> {
        let (stream, bytes) = self.reserve(pool.ordinal(), len)?;
        reader.read_exact(bytes).await?;
        let mut buffer = pool.alloc(len)?;
        buffer.write::<u8, _>(&stream, |mut view| stream.memcpy_htod(bytes, &mut view))??;
        stream.synchronize()?;
        Ok(buffer.freeze())
    }

    fn reserve(&mut self, ordinal: usize, len: usize) -> Result<(Arc<CudaStream>, &mut [u8])> {
        let pinned = match self.0.take() {
            Some(pinned) if pinned.len() >= len => pinned,
            _ => zeroed(&CudaContext::new(ordinal)?, len)?,
        };
        let pinned = self.0.insert(pinned);
        Ok((pinned.context().default_stream(), &mut pinned.as_mut_slice()?[..len]))
    }
}

#[allow(unsafe_code)]
fn zeroed(context: &Arc<CudaContext>, len: usize) -> Result<PinnedHostSlice<u8>> {
    // SAFETY: all `len` bytes are written before anyone can read them. With no flags the memory is
    // cached, where cudarc's default is write-combined and slow for the socket to read.
    unsafe {
        let mut pinned = context.alloc_pinned_with_flags::<u8>(len, 0)?;
        pinned.as_mut_ptr()?.write_bytes(0, len);
        Ok(pinned)
    }
}
