//! The engine's calls to one worker.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{
    CoordinatorToWorkerMsg, ExecuteTaskRequest, GetWorkerInfoRequest, GetWorkerInfoResponse,
    SetPlanRequest, WorkerChannel, WorkerToCoordinatorMsg,
};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http::HeaderMap;
use url::Url;

use crate::routes::Routes;
use crate::{consume, metrics};

/// Gives the gRPC channel to a worker.
pub(crate) type Connect =
    Arc<dyn Fn(Url) -> BoxFuture<'static, Result<BoxCloneSyncChannel>> + Send + Sync>;

pub(crate) struct UcxChannel {
    url: Url,
    routes: Arc<Routes>,
    connect: Connect,
}

impl UcxChannel {
    pub fn new(url: Url, routes: Arc<Routes>, connect: Connect) -> Self {
        Self { url, routes, connect }
    }

    async fn grpc(&self) -> Result<BoxCloneSyncChannel> {
        (self.connect)(self.url.clone()).await
    }
}

#[async_trait]
impl WorkerChannel for UcxChannel {
    async fn coordinator_channel(
        &mut self,
        headers: HeaderMap,
        plan: SetPlanRequest,
        messages: BoxStream<'static, CoordinatorToWorkerMsg>,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<WorkerToCoordinatorMsg>>> {
        let query = self.routes.query(plan.task_key.query_id);
        let call = async {
            let grpc = self.grpc().await?;
            // For its effect on the channel.
            let _ = query.ask(&self.url, &grpc).await;
            let mut client = create_worker_client(grpc);
            client.coordinator_channel(headers, plan, messages, metrics, context).await
        };
        let answers = call.await.map_err(|error| query.fail(name_worker(&self.url, error)))?;
        let url = self.url.clone();
        Ok(answers.map_err(move |error| query.fail(name_worker(&url, error))).boxed())
    }

    async fn execute_task(
        &mut self,
        headers: HeaderMap,
        request: ExecuteTaskRequest,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<BoxStream<'static, Result<RecordBatch>>>> {
        let query = self.routes.query(request.task_key.query_id);
        let open = async {
            let grpc = self.grpc().await?;
            let find = self.routes.find(&self.url, query.ask(&self.url, &grpc).await);
            match query.endpoint(&self.url, find).await {
                Some(peer) => consume::open(&peer, &self.url, request, &metrics, context).await,
                None => {
                    metrics::count_grpc_streams(&metrics, &request);
                    let mut client = create_worker_client(grpc);
                    let streams = client.execute_task(headers, request, metrics, context).await?;
                    let named = |batches: BoxStream<'static, _>| {
                        let url = self.url.clone();
                        batches.map_err(move |error| name_worker(&url, error)).boxed()
                    };
                    Ok(streams.into_iter().map(named).collect())
                }
            }
        };
        let streams = tokio::select! {
            streams = open => streams?,
            error = query.failed() => return Err(error),
        };
        Ok(streams.into_iter().map(|batches| query.clone().guard(batches)).collect())
    }

    async fn get_worker_info(
        &mut self,
        request: GetWorkerInfoRequest,
    ) -> Result<GetWorkerInfoResponse> {
        create_worker_client(self.grpc().await?).get_worker_info(request).await
    }
}

/// gRPC's own errors do not say which worker they are about.
fn name_worker(url: &Url, error: DataFusionError) -> DataFusionError {
    match &error {
        DataFusionError::External(cause) if cause.is::<tonic::Status>() => {
            error.context(format!("A gRPC call to the worker at {url} failed"))
        }
        _ => error,
    }
}
