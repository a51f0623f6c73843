//! Zero-copy async transport for host and GPU buffers over UCX.

#[cfg(feature = "nvml")]
pub mod gpus;
