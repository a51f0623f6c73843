//! Host and device buffers, their pools, and their ordering with CUDA streams.
//!
//! Raw addresses stay inside this layer, `ucp` and `same_host`. The layers above handle [`Region`]s, each of
//! which keeps its memory alive, so that dropping or forgetting anything frees nothing in use.

#![allow(unsafe_code)]

mod arena;
mod buffer;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;
mod device;
mod foreign;
mod frame;
mod host;
pub(crate) mod lasting;
mod layout;
mod lease;
mod message;
mod options;
mod paged;
mod ranges;
mod region;
pub(crate) mod shared_file;
mod shared_slab;
mod staging;
mod subset;
mod table;
mod uses;

pub use arena::PoolStats;
pub use buffer::{IntoFrame, RecvBuffer, SendBuffer};
#[cfg(feature = "cuda")]
pub use cuda::cuda_device_count;
pub use device::{DeviceBuffer, DeviceFrame, DevicePool};
pub use foreign::Foreign;
pub use frame::Frame;
pub use host::{HostBuffer, HostPool};
pub use lease::Lease;
pub use message::Message;
pub use options::{PoolOptions, Size, parse_size};
pub use paged::PagedFrame;
pub use ranges::Ranges;
pub use staging::StagingStats;
pub use subset::{Pages, Slice};

pub(crate) use arena::{Arena, Returning};
pub(crate) use buffer::Location;
pub(crate) use cuda::Device;
pub(crate) use cuda::{bind_thread, finish_gpu_work};
pub(crate) use host::{HOST_ALIGN, Reclaim, aligned_buffer, aligned_copy};
pub(crate) use layout::{IoVec, Layout};
pub(crate) use message::{DEFAULT_DEPTH, Frames, collect_small};
pub(crate) use ranges::Cursor;
pub(crate) use region::{AnyBuffer, Keep, PageList, Piece, Region, Shape, Span};
pub(crate) use staging::{Stage, Staging};
pub(crate) use table::{NextPieces, Table};
