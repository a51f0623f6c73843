//! The path that a connection's data takes, and the sizes that suit it.

use std::fmt;

use crate::protocol::parcel::{Bulk, Packing, Router};
use crate::ucp::Lane;

/// A way for data to travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// A queue in memory that both processes map.
    SharedMemory,
    /// TCP sockets.
    Tcp,
    /// InfiniBand, RoCE or EFA.
    Rdma,
    /// From GPU to GPU, or within one.
    CudaIpc,
    /// Another of UCX's; see [`Transports::lanes`].
    Other,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::SharedMemory => "shared memory",
            Self::Tcp => "TCP",
            Self::Rdma => "RDMA",
            Self::CudaIpc => "CUDA IPC",
            Self::Other => "another transport",
        })
    }
}

/// The transports of one connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transports {
    host: Transport,
    device: Option<Transport>,
    lanes: Vec<String>,
}

impl Transports {
    /// The path of host data.
    pub fn host(&self) -> Transport {
        self.host
    }

    /// The path of device data, or `None` if the loaded UCX cannot move any. On TCP and shared
    /// memory it goes by way of pinned host memory.
    pub fn device(&self) -> Option<Transport> {
        self.device
    }

    /// UCX's own names for what it chose, as `transport/device`.
    pub fn lanes(&self) -> &[String] {
        &self.lanes
    }
}

impl fmt::Display for Transports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host: {}", self.host)?;
        self.device.map_or(Ok(()), |device| write!(f, ", device: {device}"))
    }
}

pub(crate) struct Route {
    pub(crate) transports: Transports,
    /// The longest active message that the transport carries in one piece.
    pub(super) fragment: usize,
    /// We copy device data to the host before UCX sees it.
    pub(super) stages_device: bool,
    host_chunk: u8,
    host_packing: Packing,
}

/// Each chunk can cost a switch between two processes on one GPU, so they are large.
const DEVICE_CHUNK: u8 = 28;
const DEVICE_PACKING: Packing = Packing { below: 4 << 20, up_to: 64 << 20 };

impl Route {
    pub(super) fn new(lanes: &[Lane], our_cuda: bool, their_cuda: bool) -> Self {
        let uses = |names: &[&str]| {
            lanes.iter().any(|lane| names.iter().any(|name| lane.transport.starts_with(name)))
        };
        let (host, fragment, host_chunk, pack_below) = if uses(&["posix", "sysv"]) {
            (Transport::SharedMemory, 8 << 10, 20, 16 << 10)
        } else if uses(&["rc_", "dc_", "ud_", "srd"]) {
            (Transport::Rdma, 8 << 10, 24, 16 << 10)
        } else if uses(&["tcp"]) {
            (Transport::Tcp, 60 << 10, 20, 256 << 10)
        } else {
            (Transport::Other, 8 << 10, 20, 16 << 10)
        };
        let ipc = their_cuda && uses(&["cuda_ipc"]);
        let device = our_cuda.then_some(if ipc { Transport::CudaIpc } else { host });
        let mut lanes: Vec<_> =
            lanes.iter().map(|lane| format!("{}/{}", lane.transport, lane.device)).collect();
        lanes.dedup();
        Self {
            transports: Transports { host, device, lanes },
            fragment,
            stages_device: !(ipc || their_cuda && host == Transport::Rdma),
            host_chunk,
            host_packing: Packing { below: pack_below, up_to: 1 << 20 },
        }
    }

    pub(super) fn router(&self) -> Router {
        Router::new(self.host_packing, DEVICE_PACKING)
    }

    pub(super) fn bulk(&self, transfer: u32, separate: bool) -> Bulk {
        let Self { host_chunk, stages_device: staged, .. } = *self;
        Bulk { transfer, host_chunk, device_chunk: DEVICE_CHUNK, staged, separate }
    }
}
