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
    pub(crate) fn new(
        lanes: &[Lane],
        detects_failure: bool,
        our_cuda: bool,
        their_cuda: bool,
    ) -> Self {
        let uses = |names: &[&str]| {
            lanes.iter().any(|lane| names.iter().any(|name| lane.transport.starts_with(name)))
        };
        // With failure detection, UCX prefers TCP to EFA for bulk data.
        let uses_efa = uses(&["srd"]) && !(detects_failure && uses(&["tcp"]));
        let host = if uses(&["posix", "sysv"]) {
            Transport::SharedMemory
        } else if uses(&["rc_", "dc_", "ud_"]) || uses_efa {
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
    pub(crate) fn reaches_device(&self, has_gpu_direct: impl FnOnce() -> bool) -> bool {
        match self.device {
            Some(Transport::CudaIpc) => true,
            Some(Transport::Rdma) => has_gpu_direct(),
            _ => false,
        }
    }

    pub(super) fn without_ipc(self) -> Self {
        Self { device: self.device.map(|_| self.host), ..self }
    }

    /// Whether closing the endpoint ends the peer's access to our memory. With DC it keeps its access,
    /// since it talks to the worker and not to a queue pair of its own.
    pub(crate) fn is_revocable(&self) -> bool {
        !self.lanes.iter().any(|lane| lane.starts_with("dc_"))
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

#[cfg(test)]
mod tests {
    use super::Transport::{CudaIpc, Rdma, Tcp};
    use super::*;

    fn through(names: &[&str], detects_failure: bool) -> Transports {
        let lane = |&name: &&str| Lane { transport: name.into(), device: "any".into() };
        Transports::new(&Vec::from_iter(names.iter().map(lane)), detects_failure, true, true)
    }

    #[test]
    fn efa_counts_as_rdma_only_where_it_carries_the_data() {
        assert_eq!(through(&["tcp", "srd"], true).host(), Tcp);
        assert_eq!(through(&["tcp", "srd"], false).host(), Rdma);
        assert_eq!(through(&["rc_mlx5", "tcp"], true).host(), Rdma);
    }

    #[test]
    fn rdma_reaches_a_gpu_only_with_gpu_direct() {
        let (rdma, ipc) = (through(&["rc_mlx5"], true), through(&["rc_mlx5", "cuda_ipc"], true));
        assert_eq!((rdma.device(), ipc.device()), (Some(Rdma), Some(CudaIpc)));
        assert!(rdma.reaches_device(|| true) && !rdma.reaches_device(|| false));
        assert!(ipc.reaches_device(|| false));
    }
}
