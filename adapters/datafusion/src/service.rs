//! The worker's side: a listener, and the gRPC service that says where it is.

use std::convert::Infallible;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll};

use datafusion::common::config_datafusion_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::Result;
use datafusion_distributed::Worker;
use futures::FutureExt;
use futures::future::{BoxFuture, Ready, ready};
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::server::{Grpc, NamedService, UnaryService};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use ucx_comm::ToAddress;

use crate::produce::Producers;
use crate::routes::Routes;
use crate::sweep::sweep;
use crate::wire::{DESCRIBE, Description, SERVICE, WIRE_VERSION};

/// The tonic service that tells peers how to reach a worker by UCX, made by
/// [`UcxResolver::serve`](crate::UcxResolver::serve).
///
/// Dropping the last clone closes the listener and refuses new streams. Those under way go on.
#[derive(Clone)]
#[must_use = "add this to the worker's gRPC server; dropping it stops serving"]
pub struct UcxService {
    description: Description,
    listening: Option<Arc<Listening>>,
}

struct Listening {
    address: SocketAddr,
    _accepting: SpawnedTask<()>,
    _sweeping: SpawnedTask<()>,
    /// Held here and not by the resolver, which the worker's session builder holds in turn.
    _producers: Arc<Producers>,
    _routes: Arc<Routes>,
}

impl UcxService {
    pub(crate) async fn start(
        routes: Arc<Routes>,
        worker: Worker,
        address: impl ToAddress,
    ) -> Result<Self> {
        let mut description = Description {
            versions: vec![WIRE_VERSION],
            batch_versions: vec![ucx_comm_arrow::WIRE_VERSION.into()],
            ..Description::default()
        };
        let links = match routes.links() {
            Ok(links) => links.clone(),
            Err(reason) => {
                description.unavailable = reason.into();
                return Ok(Self { description, listening: None });
            }
        };
        let listener = links.context().listen(address).await;
        let listener =
            listener.map_err(|error| config_datafusion_err!("cannot serve by UCX: {error}"))?;
        let producers = Arc::new(Producers::new(worker.clone()));
        links.set_producers(&producers)?;

        let address = listener.local_addr();
        description.id = links.id().to_string();
        description.port = address.port().into();
        description.host = match address.ip() {
            ip if ip.is_unspecified() => String::new(),
            IpAddr::V4(ip) => ip.to_string(),
            IpAddr::V6(ip) => format!("[{ip}]"),
        };
        let listening = Listening {
            address,
            _accepting: SpawnedTask::spawn(links.accept(listener)),
            _sweeping: SpawnedTask::spawn(sweep(worker)),
            _producers: producers,
            _routes: routes,
        };
        Ok(Self { description, listening: Some(Arc::new(listening)) })
    }

    /// The address of the UCX listener, with the real port, or `None` if the process has no UCX.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.listening.as_ref().map(|listening| listening.address)
    }
}

impl NamedService for UcxService {
    const NAME: &'static str = SERVICE;
}

impl Service<http::Request<Body>> for UcxService {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        if request.uri().path() != DESCRIBE {
            let unknown = Status::unimplemented(format!("{SERVICE} has only {DESCRIBE}"));
            return ready(Ok(unknown.into_http())).boxed();
        }
        let describe = Describe(self.description.clone());
        async move { Ok(Grpc::new(ProstCodec::default()).unary(describe, request).await) }.boxed()
    }
}

impl fmt::Debug for UcxService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("UcxService").field(&self.local_addr()).finish()
    }
}

struct Describe(Description);

impl UnaryService<()> for Describe {
    type Response = Description;
    type Future = Ready<Result<Response<Description>, Status>>;

    fn call(&mut self, _: Request<()>) -> Self::Future {
        ready(Ok(Response::new(self.0.clone())))
    }
}
