//! Test data in host or device memory.

use std::sync::{Arc, LazyLock};

use ucx_comm::cudarc::driver::{CudaContext, CudaStream};
use ucx_comm::{Frame, IntoFrame, MemoryKind};

pub static STREAM: LazyLock<Arc<CudaStream>> =
    LazyLock::new(|| CudaContext::new(0).unwrap().new_stream().unwrap());

/// The same bytes as `Peer.pattern` in Python.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period = (0..251).map(|i| ((i + 7 * seed) % 251) as u8).collect::<Vec<_>>();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

pub fn frame(memory: MemoryKind, bytes: Vec<u8>) -> Frame {
    match memory {
        MemoryKind::Device => STREAM.clone_htod(&bytes).unwrap().into_frame(),
        _ => bytes.into_frame(),
    }
}

pub fn contents(frame: &Frame) -> Vec<u8> {
    match frame.as_device() {
        Some(device) if device.is_empty() => Vec::new(),
        Some(device) => {
            device.read::<u8, _>(&STREAM, |view| STREAM.clone_dtoh(&view)).unwrap().unwrap()
        }
        None => frame.as_host().unwrap().to_vec(),
    }
}

#[track_caller]
pub fn check(frame: &Frame, memory: MemoryKind, seed: usize, len: usize) {
    assert_eq!((frame.kind(), frame.len()), (memory, len));
    assert!(contents(frame) == pattern(seed, len), "{len} bytes of pattern {seed} differ");
}
