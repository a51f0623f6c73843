//! Items whose sizes, memory and every byte follow from their stream and number.

use std::sync::LazyLock;

use bytes::{Buf, BufMut, Bytes};
use fastrand::Rng;
use serde::{Deserialize, Serialize};
use ucx_comm::{Context, Frame, Message};

use crate::support::{KIB, MIB, eventually, pattern};

/// An item's place in its stream.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stamp {
    pub number: u32,
    /// One past the latest item whose send completed. Items after that were cancelled.
    pub confirmed: u32,
    pub last: bool,
}

/// Makes and checks items.
pub struct Payloads {
    context: Context,
    device: bool,
}

impl Payloads {
    pub fn new(context: &Context, device: bool) -> Self {
        Self { context: context.clone(), device }
    }

    /// A tag has no header, so the stamp goes in front of the data.
    pub fn tagged(&self, stream: u64, stamp: Stamp) -> Frame {
        let spec = self.specs(stream, stamp).next().unwrap();
        let mut bytes = Vec::new();
        bytes.put_u32(stamp.number);
        bytes.put_u32(stamp.confirmed);
        bytes.put_u8(stamp.last.into());
        bytes.put_slice(spec.data);
        self.place(bytes, spec.memory)
    }

    pub fn verify_tagged(&self, stream: u64, frame: &Frame) -> Stamp {
        let mut bytes = contents(frame);
        let stamp = Stamp {
            number: bytes.get_u32(),
            confirmed: bytes.get_u32(),
            last: bytes.get_u8() == 1,
        };
        let spec = self.specs(stream, stamp).next().unwrap();
        assert!(bytes == spec.data, "{stamp:?} is corrupt");
        stamp
    }

    pub fn message(&self, stream: u64, stamp: Stamp) -> Message {
        let frame = |spec: Spec| self.place(spec.data.to_vec(), spec.memory);
        Message::new(&stamp).unwrap().with_frames(self.specs(stream, stamp).map(frame))
    }

    pub fn verify_message(&self, stream: u64, message: &Message) -> Stamp {
        let stamp = message.header().unwrap();
        assert_eq!(message.frames().len(), self.specs(stream, stamp).count());
        for (frame, spec) in message.frames().iter().zip(self.specs(stream, stamp)) {
            assert_eq!(frame.as_host().is_none(), spec.memory == Memory::Device);
            assert!(contents(frame) == spec.data, "{stamp:?} is corrupt");
        }
        stamp
    }

    /// Waits for every buffer and loan to come back, and then releases the memory.
    pub async fn drain_pools(&self) {
        for pool in [self.context.host_pool(), self.context.shared_pool()] {
            eventually(|| pool.stats().used == 0).await;
            pool.trim();
        }
        #[cfg(feature = "cuda")]
        if self.device {
            let pool = self.context.device_pool().unwrap();
            eventually(|| pool.stats().used == 0).await;
            pool.trim();
        }
    }

    fn specs(&self, stream: u64, stamp: Stamp) -> impl Iterator<Item = Spec> {
        let mut rng = Rng::with_seed(stream ^ u64::from(stamp.number));
        (0..rng.u8(1..4)).map(move |_| {
            let len = match rng.u16(0..1_000) {
                0..50 => 0,
                50..800 => rng.usize(1..256),
                800..940 => rng.usize(256..10 * KIB),
                940..997 => rng.usize(10 * KIB..200 * KIB),
                _ => rng.usize(200 * KIB..4 * MIB),
            };
            let memory = match rng.u8(0..8) {
                0..2 if len > 0 => Memory::Shareable,
                2 if len > 0 && self.device => Memory::Device,
                _ => Memory::Heap,
            };
            Spec { data: &NOISE[rng.usize(..MIB)..][..len], memory }
        })
    }

    fn place(&self, bytes: Vec<u8>, memory: Memory) -> Frame {
        match memory {
            Memory::Heap => Frame::Host(bytes.into()),
            Memory::Shareable => {
                let mut buffer = self.context.shared_pool().alloc(bytes.len()).unwrap();
                buffer.copy_from_slice(&bytes);
                Frame::Host(buffer.freeze())
            }
            #[cfg(feature = "cuda")]
            Memory::Device => device::upload(&self.context, &bytes),
            #[cfg(not(feature = "cuda"))]
            Memory::Device => unreachable!("device runs need the cuda feature"),
        }
    }
}

/// Each frame is a stretch of this, which is quick to make and to check.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(0, 5 * MIB));

struct Spec {
    data: &'static [u8],
    memory: Memory,
}

#[derive(Clone, Copy, PartialEq)]
enum Memory {
    Heap,
    /// Lent, if it is large enough and the peer can map it.
    Shareable,
    Device,
}

fn contents(frame: &Frame) -> Bytes {
    #[cfg(feature = "cuda")]
    if let Some(frame) = frame.as_device() {
        return device::download(frame).into();
    }
    frame.as_host().unwrap().clone()
}

#[cfg(feature = "cuda")]
mod device {
    use std::sync::{Arc, LazyLock};

    use ucx_comm::cudarc::driver::{CudaContext, CudaStream};
    use ucx_comm::{Context, DeviceFrame, Frame};

    static STREAM: LazyLock<Arc<CudaStream>> =
        LazyLock::new(|| CudaContext::new(0).unwrap().new_stream().unwrap());

    pub fn upload(context: &Context, bytes: &[u8]) -> Frame {
        let mut buffer = context.device_pool().unwrap().alloc(bytes.len()).unwrap();
        let written =
            buffer.write::<u8, _>(&STREAM, |mut view| STREAM.memcpy_htod(bytes, &mut view));
        written.unwrap().unwrap();
        Frame::Device(buffer.freeze())
    }

    pub fn download(frame: &DeviceFrame) -> Vec<u8> {
        let bytes = frame.read::<u8, _>(&STREAM, |view| STREAM.clone_dtoh(&view)).unwrap().unwrap();
        STREAM.synchronize().unwrap();
        bytes
    }
}
