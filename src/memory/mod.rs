//! Host and device buffers, their pools, and their ordering with CUDA streams.
//!
//! Raw addresses stay inside this layer and `ucp`. The layers above handle [`Region`]s, each of
//! which keeps its memory alive, so that dropping or forgetting anything frees nothing in use.

#![allow(unsafe_code)]

mod arena;
mod buffer;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;
mod device;
mod foreign;
mod frame;
#[path = "../same_host/gate.rs"]
mod gate;
mod host;
mod layout;
mod lease;
#[path = "../same_host/loan.rs"]
pub(crate) mod loan;
mod options;
mod region;
#[path = "../same_host/remote.rs"]
pub(crate) mod remote;
mod staging;
mod subset;

pub use arena::PoolStats;
pub use buffer::{IntoFrame, RecvBuffer, SendBuffer};
#[cfg(feature = "cuda")]
pub use cuda::cuda_device_count;
pub use device::{DeviceBuffer, DeviceFrame, DevicePool};
pub use foreign::Foreign;
pub use frame::{Frame, FrameInfo, MemoryKind};
pub use host::{HostBuffer, HostPool};
pub use lease::Lease;
pub use options::{PoolOptions, Size, parse_size};
pub use subset::{Pages, Slice};

pub(crate) use buffer::Location;
pub(crate) use cuda::bind_thread;
pub(crate) use device::Device;
pub(crate) use gate::GateGuard;
pub(crate) use host::{HOST_ALIGN, aligned_buffer, aligned_copy};
pub(crate) use layout::{IoVec, Layout};
pub(crate) use loan::{Borrower, FileId, Ledger, Loan};
pub(crate) use region::{AnyBuffer, Keep, Region};
pub(crate) use remote::{MapEntry, Remote};
pub(crate) use staging::{Stage, Staging};
