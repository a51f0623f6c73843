//! Getting data to the GPU and back.

use std::sync::Arc;

use ucx_comm::cudarc::driver::{CudaContext, CudaSlice, CudaStream, CudaView};
use ucx_comm::{Context, DeviceBuffer, DeviceFrame, DevicePool, IntoFrame};

use crate::*;

/// Where a buffer comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Host,
    /// A plain `CudaSlice`, which is staged.
    Slice,
    /// A buffer from the device pool, which moves where it lies.
    Pool,
}

impl Kind {
    pub const DEVICE: [Self; 2] = [Self::Slice, Self::Pool];

    pub fn memory(self) -> MemoryKind {
        if self == Self::Host { MemoryKind::Host } else { MemoryKind::Device }
    }
}

/// A context's device pool, and a non-blocking stream on the same GPU.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub pool: DevicePool,
    pub stream: Arc<CudaStream>,
}

impl Gpu {
    /// Panics if there is no GPU.
    pub fn new(context: &Context) -> Self {
        let pool = context.device_pool().unwrap().clone();
        let stream = CudaContext::new(pool.ordinal()).unwrap().new_stream().unwrap();
        Self { pool, stream }
    }

    /// A message whose header is `seed`, with a patterned frame of each kind and size.
    pub fn message(&self, seed: u64, shape: &[(Kind, usize)]) -> Message {
        let frames =
            (seed << 20..).zip(shape).map(|(seed, &(kind, len))| self.frame(kind, seed, len));
        Message::new(&seed).unwrap().with_frames(frames)
    }

    pub fn frame(&self, kind: Kind, seed: u64, len: usize) -> Frame {
        let data = pattern(seed, len);
        match kind {
            Kind::Host => data.into_frame(),
            Kind::Slice => self.slice(&data).into_frame(),
            Kind::Pool => self.buffer(&data).into_frame(),
        }
    }

    pub fn slice(&self, data: &[u8]) -> CudaSlice<u8> {
        self.stream.clone_htod(data).unwrap()
    }

    pub fn buffer(&self, data: &[u8]) -> DeviceBuffer {
        let mut buffer = self.pool.alloc(data.len()).unwrap();
        let copied =
            buffer.write(&self.stream, |mut view| self.stream.memcpy_htod(data, &mut view));
        copied.unwrap().unwrap();
        buffer
    }

    /// Receives `len` bytes into a larger buffer of this kind, and checks that the rest is untouched.
    pub async fn recv_into(&self, endpoint: &Endpoint, kind: Kind, len: usize) -> Vec<u8> {
        const SPARE: [u8; 37] = [0xee; 37];

        let blank = vec![0xee; len + SPARE.len()];
        let (mut bytes, received) = match kind {
            Kind::Host => endpoint.recv_into(TAG, blank).await.unwrap(),
            Kind::Slice => {
                let (slice, received) = endpoint.recv_into(TAG, self.slice(&blank)).await.unwrap();
                (self.stream.clone_dtoh(&slice).unwrap(), received)
            }
            Kind::Pool => {
                let (buffer, received) =
                    endpoint.recv_into(TAG, self.buffer(&blank)).await.unwrap();
                (self.download(&buffer.freeze()), received)
            }
        };
        assert_eq!(received, len);
        assert_eq!(bytes.split_off(len), SPARE);
        bytes
    }

    /// Asserts that `received` is `self.message(seed, shape)`.
    #[track_caller]
    pub fn assert_message(&self, received: &Message, seed: u64, shape: &[(Kind, usize)]) {
        assert_eq!(received.header::<u64>().unwrap(), seed);
        assert_eq!(received.frames().len(), shape.len());
        for ((seed, frame), &(kind, len)) in (seed << 20..).zip(received.frames()).zip(shape) {
            assert_eq!(frame.kind(), kind.memory(), "a frame of {len} bytes");
            assert_pattern(&self.bytes(frame), seed, len);
        }
    }

    pub fn bytes(&self, frame: &Frame) -> Vec<u8> {
        match frame.as_device() {
            Some(frame) => self.download(frame),
            None => frame.as_host().unwrap().to_vec(),
        }
    }

    pub fn download(&self, frame: &DeviceFrame) -> Vec<u8> {
        frame
            .read(&self.stream, |view: CudaView<'_, u8>| self.stream.clone_dtoh(&view))
            .unwrap()
            .unwrap()
    }
}

/// Returns whatever comes on [`TAG`], until the connection ends.
pub async fn echo<P>(Side { endpoint, .. }: &Side<P>) {
    while let Ok(frame) = endpoint.recv(TAG).await {
        endpoint.send(TAG, frame).await.unwrap();
    }
    assert_eq!(endpoint.recv(TAG).await.unwrap_err().kind(), ErrorKind::Closed);
}
