//! The table of transports.

use serde::{Deserialize, Serialize};
use ucx_comm::{Context, ContextBuilder, Endpoint, Transport};

use super::Control;

/// Where tests listen: any free port, on this machine only.
pub const LOOPBACK: &str = "127.0.0.1:0";

/// A way for two processes on this machine to talk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Link {
    /// The default: shared memory, and CUDA IPC for device data.
    SharedMemory,
    /// TCP for everything, as between hosts without RDMA.
    Tcp,
}

impl Link {
    pub const ALL: [Self; 2] = [Self::SharedMemory, Self::Tcp];

    pub fn context(self) -> Context {
        self.builder().build().unwrap()
    }

    /// Settings that choose this link, and keep UCX to the loopback interface.
    pub fn builder(self) -> ContextBuilder {
        let builder = Context::builder().ucx_option("NET_DEVICES", "lo");
        match self {
            Self::SharedMemory => builder,
            Self::Tcp => builder.shared_memory(false).ucx_option("TLS", "^sm,cuda_ipc"),
        }
    }

    /// What an endpoint on this link reports for host data.
    pub fn transport(self) -> Transport {
        match self {
            Self::SharedMemory => Transport::SharedMemory,
            Self::Tcp => Transport::Tcp,
        }
    }
}

impl Control {
    /// Accepts the connection that the other process makes with [`Control::connect`].
    pub async fn accept(&self, context: &Context) -> Endpoint {
        let listener = context.listen(LOOPBACK).await.unwrap();
        self.tell(listener.local_addr());
        listener.accept().await.unwrap()
    }

    /// Connects to the other process, which is in [`Control::accept`].
    pub async fn connect(&self, context: &Context) -> Endpoint {
        context.connect(self.hear::<std::net::SocketAddr>().await).await.unwrap()
    }
}
