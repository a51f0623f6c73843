//! The path that a connection's data takes, and the sizes that suit it.

use std::fmt;

use crate::MemoryKind;
use crate::memory::Layout;
use crate::protocol::descriptor::{Bulk, INLINE, Packing, Router};
use crate::protocol::direct::{Direct, MOST_MAP_ENTRIES};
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
    /// Each side can have the kernel copy to and from the other's memory.
    pub(super) direct: bool,
    host_chunk: u8,
    host_packing: Packing,
}

/// Each chunk can cost a switch between two processes on one GPU, so they are large.
const DEVICE_CHUNK: u8 = 28;
/// Larger still for memory that the sender need not stage.
const UNSTAGED_DEVICE_CHUNK: u8 = 29;
/// Below this, sharing a direct copy saves less than the second exchange costs.
const SMALLEST_SPLIT: usize = 96 << 10;
/// Pinning one piece of the peer's memory takes the kernel as long as copying about this much.
const PINNING: usize = 4 << 10;
/// So pieces that are smaller than this, on average, go faster through UCX's queue.
const SMALLEST_PIECES: usize = PINNING / 2;
/// What a message that has to wait for its receiver anyway carries in its record.
const INLINE_BESIDE_BULK: usize = 1 << 10;
const DEVICE_PACKING: Packing = Packing { below: 4 << 20, up_to: 64 << 20 };

impl Route {
    pub(super) fn new(lanes: &[Lane], our_cuda: bool, their_cuda: bool, direct: bool) -> Self {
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
            direct,
            host_chunk,
            host_packing: Packing { below: pack_below, up_to: 1 << 20 },
        }
    }

    /// Whether UCX has to copy host data, so that registering it would gain nothing.
    pub(super) fn copies_host_data(&self) -> bool {
        matches!(self.transports.host, Transport::SharedMemory | Transport::Tcp)
    }

    /// `copied` is the least host data that the message will copy.
    pub(super) fn router(&self, copied: usize) -> Router {
        let inline = if copied > INLINE { INLINE_BESIDE_BULK } else { INLINE };
        Router::new(inline, self.host_packing, DEVICE_PACKING)
    }

    pub(super) fn bulk(&self, separate: bool) -> Bulk {
        let Self { host_chunk, stages_device: staged, .. } = *self;
        Bulk { transfer: 0, host_chunk, device_chunk: DEVICE_CHUNK, staged, separate, direct: None }
    }

    /// Suits `bulk` to the segments that are to be sent to a peer of wire `version`.
    pub(super) fn suit(&self, bulk: &mut Bulk, version: u16, segments: &[(Layout, MemoryKind)]) {
        let layouts = || segments.iter().map(|(layout, _)| layout);
        if segments.iter().any(|(_, kind)| *kind == MemoryKind::Device) {
            let unstaged = |layout: &Layout| layout.in_place(0..layout.len()).is_some();
            // The first release stages two chunks, however large.
            if version >= 2
                && layouts().filter(|layout| layout.len() > 1 << DEVICE_CHUNK).all(unstaged)
            {
                bulk.device_chunk = UNSTAGED_DEVICE_CHUNK;
            }
            return;
        }
        let (len, pieces) = layouts()
            .fold((0, 0), |(len, pieces), layout| (len + layout.len(), pieces + layout.pieces()));
        if self.direct && pieces <= MOST_MAP_ENTRIES && len >= pieces * SMALLEST_PIECES {
            bulk.direct =
                Some(Direct(if len < SMALLEST_SPLIT { 0 } else { senders_share(len, pieces) }));
        }
    }
}

/// The sixteenths at which both sides finish together. Reading scattered pieces is slow, as the kernel
/// pins each; writing them to the one buffer in which a pack lands is not.
fn senders_share(len: usize, pieces: usize) -> u8 {
    let reading = len + pieces * PINNING;
    ((16 * reading + len) / (reading + len)).min(15) as u8
}
