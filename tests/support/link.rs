//! The table of transports.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use ucx_comm::{Context, ContextBuilder, Endpoint, Transport};

use super::{Control, Rdma, patiently};

/// Where tests listen: any free port, on this machine only.
pub const LOOPBACK: &str = "127.0.0.1:0";

/// A way for two processes on this machine to talk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Link {
    /// The default: shared memory, and CUDA IPC for device data.
    SharedMemory,
    /// TCP for everything, as between hosts without RDMA.
    Tcp,
    /// RDMA for everything, under `scripts/test-rdma`. A connection to a loopback address is made by TCP's
    /// connection manager, and one by [`Control::accept`] by RDMA's.
    Rdma,
}

impl Link {
    /// Those that this run of the tests is for.
    pub fn all() -> Vec<Self> {
        if Rdma::chosen().is_some() {
            vec![Self::Rdma]
        } else {
            vec![Self::SharedMemory, Self::Tcp]
        }
    }

    pub fn context(self) -> Context {
        self.builder().build().unwrap()
    }

    /// Settings that choose this link, and keep UCX to the loopback interface and the RDMA device.
    pub fn builder(self) -> ContextBuilder {
        let builder = Context::builder().ucx_option("NET_DEVICES", "lo");
        match self {
            Self::SharedMemory => builder,
            Self::Tcp => builder.shared_memory(false).ucx_option("TLS", "^sm,cuda_ipc"),
            Self::Rdma => {
                let Rdma { port, interface, .. } = Rdma::get();
                let limit = patiently(Duration::from_secs(30));
                builder
                    .connect_timeout(limit)
                    .close_timeout(limit)
                    .shared_memory(false)
                    .ucx_option("NET_DEVICES", format!("lo,{interface},{port}"))
            }
        }
    }

    /// What an endpoint on this link reports for host data.
    pub fn transport(self) -> Transport {
        match self {
            Self::SharedMemory => Transport::SharedMemory,
            Self::Tcp => Transport::Tcp,
            Self::Rdma => Transport::Rdma,
        }
    }
}

impl Control {
    /// Accepts the connection that the other process makes with [`Control::connect`].
    pub async fn accept(&self, context: &Context) -> Endpoint {
        let has_port = |rdma: &Rdma| {
            context.ucx().settings().iter().any(|setting| setting.value.contains(&rdma.port))
        };
        let on_rdma = Rdma::chosen().filter(has_port).map(|rdma| format!("{}:0", rdma.address));
        let listener = context.listen(on_rdma.as_deref().unwrap_or(LOOPBACK)).await.unwrap();
        self.tell(listener.local_addr());
        listener.accept().await.unwrap()
    }

    /// Connects to the other process, which is in [`Control::accept`].
    pub async fn connect(&self, context: &Context) -> Endpoint {
        context.connect(self.hear::<std::net::SocketAddr>().await).await.unwrap()
    }
}
