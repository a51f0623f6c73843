//! Zero-copy async transport for host and GPU buffers over UCX.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "nvml")]
pub mod gpus;
