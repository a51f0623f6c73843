//! What the calls of one query share within a process.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Poll;

use datafusion::error::{DataFusionError, Result};
use datafusion_distributed::grpc::BoxCloneSyncChannel;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, SetOnce};
use ucx_comm::Endpoint;
use url::Url;

use crate::discovery::{self, Answer};

#[derive(Default)]
pub(crate) struct Query {
    routes: Mutex<HashMap<Url, Arc<Route>>>,
    failure: SetOnce<Arc<DataFusionError>>,
}

/// The way to one worker.
#[derive(Default)]
struct Route {
    answer: OnceCell<Answer>,
    endpoint: OnceCell<Option<Endpoint>>,
}

impl Query {
    /// Each query asks a worker once, and so meets one that has been replaced or upgraded.
    pub async fn ask(&self, url: &Url, grpc: &BoxCloneSyncChannel) -> Answer {
        self.route(url).answer.get_or_init(|| discovery::ask(url, grpc)).await.clone()
    }

    /// The connection that this query uses, which `find` finds at first, or `None` for gRPC.
    pub async fn endpoint(
        &self,
        url: &Url,
        find: impl Future<Output = Option<Endpoint>>,
    ) -> Option<Endpoint> {
        self.route(url).endpoint.get_or_init(|| find).await.clone()
    }

    fn route(&self, url: &Url) -> Arc<Route> {
        self.routes.lock().entry(url.clone()).or_default().clone()
    }

    /// Notes that a control call has failed, and hands the error back.
    ///
    /// The engine reports such an error only after the last batch. That may be long in coming, if
    /// nothing is reading from the worker that has died.
    pub fn fail(&self, error: DataFusionError) -> DataFusionError {
        let error = Arc::new(error);
        let _ = self.failure.set(error.clone());
        DataFusionError::Shared(error)
    }

    pub async fn failed(&self) -> DataFusionError {
        DataFusionError::Shared(self.failure.wait().await.clone())
    }

    /// `items`, cut short by the error of any control call that fails.
    pub fn guard<T: Send + 'static>(
        self: Arc<Self>,
        items: BoxStream<'static, Result<T>>,
    ) -> BoxStream<'static, Result<T>> {
        let failed = async move { self.failed().await }.boxed();
        let mut live = Some((items, failed));
        stream::poll_fn(move |cx| {
            let Some((items, failed)) = &mut live else { return Poll::Ready(None) };
            let next = match failed.poll_unpin(cx) {
                Poll::Ready(error) => Some(Err(error)),
                Poll::Pending => std::task::ready!(items.poll_next_unpin(cx)),
            };
            if !matches!(next, Some(Ok(_))) {
                live = None;
            }
            Poll::Ready(next)
        })
        .boxed()
    }
}
