//! Zero-copy async transport for host and GPU buffers over [UCX](https://openucx.org).
//!
//! A [`Context`] listens and connects. Each [`Endpoint`] carries buffers matched by [`Tag`],
//! [`Message`]s of a header and frames, and any number of [`Channel`]s, and can get from or put to
//! a peer's [`Grant`]. Peers on one host use shared memory and CUDA IPC, a dead peer fails every pending
//! call, and dropping a future is always safe.
//!
//! ```
//! use ucx_comm::{Context, Message, Tag};
//!
//! #[tokio::main]
//! async fn main() -> ucx_comm::Result<()> {
//!     let context = Context::new()?;
//!     let listener = context.listen("127.0.0.1:0").await?;
//!     let (client, server) = tokio::try_join!(context.connect(listener.local_addr()), listener.accept())?;
//!
//!     client.send(Tag(7), "hello").await?;
//!     assert_eq!(server.recv(Tag(7)).await?.as_host().unwrap(), "hello");
//!
//!     // A large send waits for its receiver, so the two run together.
//!     let message = Message::new(&("batch", 1))?.with_frame(vec![0u8; 10_000_000]);
//!     let ((), message) = tokio::try_join!(client.send_message(message), server.recv_message())?;
//!     assert_eq!(message.header::<(&str, u32)>()?, ("batch", 1));
//!
//!     client.close().await
//! }
//! ```
//!
//! UCX 1.18 or later is loaded at run time; if it is missing, the error says how to install it.
//! UCX has no authentication, and whoever can reach its ports can write to the process's memory, so
//! this crate is sound only among peers that you trust.
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `cuda` | yes | Device buffers, through cudarc. CUDA is loaded on first use. |
//! | `cli` | yes | The binaries, and `nvml`. A library should leave it out. |
//! | `nvml` | with `cli` | `gpus`: GPU discovery and the placement of workers. |
//! | `dask` | no | `dask`: Dask's handshake, requests and arrays. |
//! | `nvtx` | no | NVTX ranges around transfers. |

mod address;
mod builder;
mod byte_stream;
mod channel;
mod connection;
mod context;
mod endpoint;
mod error;
mod grant;
mod group;
mod incoming;
mod listener;
mod memory;
mod one_sided;
mod process;
mod progress;
#[cfg(not(feature = "internals"))]
mod protocol;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod protocol;
mod same_host;
mod transfer;
mod ucp;
mod ucxx;

#[cfg(feature = "dask")]
pub mod dask;
#[cfg(feature = "nvml")]
pub mod gpus;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod tools;

pub use address::{Address, ToAddress, default_ip};
pub use builder::ContextBuilder;
pub use byte_stream::{BlockingReader, BlockingWriter, ByteStream};
pub use channel::{Channel, ChannelReceiver, ChannelSender};
pub use connection::{EndpointStats, Traffic};
pub use context::{Context, UcxInfo};
/// The release of cudarc whose types this crate takes.
#[cfg(feature = "cuda")]
pub use cudarc;
pub use endpoint::{Endpoint, PeerKind, Tag};
pub use error::{BufferError, Error, ErrorKind, Result};
pub use grant::Grant;
pub use group::{EndpointSet, Group, GroupBuilder, ShuffleReader, ShuffleWriter};
pub use incoming::{Incoming, Placement};
pub use listener::Listener;
#[cfg(feature = "cuda")]
pub use memory::cuda_device_count;
pub use memory::{
    DeviceBuffer, DeviceFrame, DevicePool, Foreign, Frame, HostBuffer, HostPool, IntoFrame, Lease,
    Message, PagedFrame, Pages, PoolOptions, PoolStats, Ranges, RecvBuffer, SendBuffer, Size,
    Slice, StagingStats, parse_size,
};
pub use one_sided::Note;
pub use protocol::ticket::{Access, Ticket};
pub use protocol::{FrameInfo, MemoryKind};
pub use transfer::{Transport, Transports};
pub use ucp::settings::{Scope, SetBy, Setting};
pub use ucxx::Ucxx;

use error::error;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../docs/groups.md")]
struct Groups;

#[cfg(doctest)]
#[doc = include_str!("../docs/one-sided.md")]
struct OneSided;
