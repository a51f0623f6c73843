//! Which of UCX's transports a connection uses.

use std::fmt;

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
    pub(crate) fn new(lanes: &[Lane], our_cuda: bool, their_cuda: bool) -> Self {
        let uses = |names: &[&str]| {
            lanes.iter().any(|lane| names.iter().any(|name| lane.transport.starts_with(name)))
        };
        let host = if uses(&["posix", "sysv"]) {
            Transport::SharedMemory
        } else if uses(&["rc_", "dc_", "ud_", "srd"]) {
            Transport::Rdma
        } else if uses(&["tcp"]) {
            Transport::Tcp
        } else {
            Transport::Other
        };
        let ipc = their_cuda && uses(&["cuda_ipc"]);
        let device = our_cuda.then_some(if ipc { Transport::CudaIpc } else { host });
        let mut lanes: Vec<_> =
            lanes.iter().map(|lane| format!("{}/{}", lane.transport, lane.device)).collect();
        lanes.dedup();
        Self { host, device, lanes }
    }

    /// Whether device data goes from GPU to GPU, and not by way of the host.
    pub(crate) fn reaches_device(&self, their_cuda: bool) -> bool {
        their_cuda && matches!(self.device, Some(Transport::CudaIpc | Transport::Rdma))
    }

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
