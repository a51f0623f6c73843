//! The handle that a session and a worker are given.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::error::Result;
use datafusion_distributed::grpc::{BoxCloneSyncChannel, DefaultChannelResolver};
use datafusion_distributed::{ChannelResolver, Worker, WorkerChannel};
use futures::FutureExt;
use ucx_comm::{Context, ContextBuilder, Endpoint, ToAddress};
use url::Url;

use crate::UcxService;
use crate::channel::{Connect, UcxChannel};
use crate::routes::Routes;

/// How long a worker that cannot be reached by UCX may delay a query, which then uses gRPC.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A [`ChannelResolver`] that fetches batches over UCX, and makes all other calls by gRPC.
///
/// Make one for the process, and give clones to its sessions and its worker. They share its
/// connections, which close once the last clone, [`UcxService`] and stream have been dropped.
///
/// A connection is served by the tokio runtime of the query that first needed it, and a gRPC channel
/// cannot outlive that runtime. So do not share a resolver between runtimes that come and go.
#[derive(Clone)]
pub struct UcxResolver {
    routes: Arc<Routes>,
    grpc: Connect,
}

impl UcxResolver {
    /// Starts UCX, which blocks for some milliseconds. If it is missing or cannot start, this
    /// warns, and the resolver uses gRPC for everything.
    pub fn new() -> Self {
        let context = Self::context_builder().build().map_err(|error| {
            tracing::warn!("this process exchanges all its batches by gRPC: {error}");
            error.to_string()
        });
        Self::start(context)
    }

    /// Uses a context of your own, which is best made from
    /// [`context_builder`](Self::context_builder). If building it fails with
    /// [`UcxUnavailable`](ucx_comm::ErrorKind::UcxUnavailable), [`new`](Self::new) gives a resolver
    /// that uses gRPC.
    pub fn from_context(context: Context) -> Self {
        Self::start(Ok(context))
    }

    /// The options that [`new`](Self::new) uses. The driver has a thread of its own, because
    /// DataFusion's tasks compute for long without yielding.
    pub fn context_builder() -> ContextBuilder {
        Context::builder()
            .dedicated_thread(true)
            .strict_channels(true)
            .connect_timeout(CONNECT_TIMEOUT)
    }

    /// Gets gRPC channels from `connect`, for TLS, authentication or other tower layers. It is
    /// called for every request, so it should keep its channels, as the default does:
    /// [`DefaultChannelResolver::get_channel`]. Clones that were made earlier are not changed.
    #[must_use]
    pub fn with_grpc<F>(mut self, connect: impl Fn(Url) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<BoxCloneSyncChannel>> + Send + 'static,
    {
        self.grpc = Arc::new(move |url| connect(url).boxed());
        self
    }

    /// Serves the output of `worker`'s tasks on `address`, and on the current tokio runtime. Add
    /// the result to the gRPC server that has the worker: it tells peers where to connect.
    ///
    /// Port 0 picks a free port. If the address is unspecified, as `0.0.0.0:0` is, peers use the
    /// host of the worker's URL. Without UCX nothing listens, and peers are told to use gRPC.
    ///
    /// # Errors
    ///
    /// [`Configuration`](datafusion::error::DataFusionError::Configuration) if the address cannot
    /// be listened on, or this resolver serves a worker already.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: nothing is left listening.
    pub async fn serve(&self, worker: &Worker, address: impl ToAddress) -> Result<UcxService> {
        UcxService::start(self.routes.clone(), worker.clone(), address).await
    }

    /// The open connections, one for each peer, for their transports and counters.
    ///
    /// Only look at them: to send, receive or close on one disturbs queries. One that you keep stays
    /// open.
    pub fn connections(&self) -> Vec<Endpoint> {
        self.routes.links().map(|links| links.endpoints()).unwrap_or_default()
    }

    fn start(context: Result<Context, String>) -> Self {
        let channels = DefaultChannelResolver::default();
        let grpc: Connect = Arc::new(move |url| {
            let channels = channels.clone();
            async move { channels.get_channel(&url).await }.boxed()
        });
        Self { routes: Arc::new(Routes::new(context)), grpc }
    }
}

impl Default for UcxResolver {
    fn default() -> Self {
        Self::new()
    }
}

#[async_trait]
impl ChannelResolver for UcxResolver {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        Ok(Box::new(UcxChannel::new(url.clone(), self.routes.clone(), self.grpc.clone())))
    }
}

impl fmt::Debug for UcxResolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UcxResolver").field("connections", &self.connections()).finish()
    }
}
