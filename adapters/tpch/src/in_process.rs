//! Workers in this process, which hand batches over in memory. Whatever a real cluster takes beyond
//! these is the cost of its transport.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion_distributed::{
    ChannelResolver, CoordinatorToWorkerMsg, DistributedExt, ExecuteTaskRequest,
    GetWorkerInfoRequest, GetWorkerInfoResponse, MaybeEncoded, SetPlanRequest, Worker,
    WorkerChannel, WorkerQueryContext, WorkerToCoordinatorMsg,
};
use futures::StreamExt;
use futures::stream::BoxStream;
use http::HeaderMap;
use url::Url;

#[derive(Clone, Default)]
pub struct InProcess(Arc<OnceLock<HashMap<Url, Worker>>>);

impl InProcess {
    /// Returns the workers' URLs, which are only names.
    pub fn start(&self, count: u16) -> Vec<Url> {
        let worker = |number| {
            let resolver = self.clone();
            let worker = Worker::from_session_builder(move |query: WorkerQueryContext| {
                let builder = query.builder.with_distributed_channel_resolver(resolver.clone());
                async { Ok(builder.build()) }
            });
            (format!("memory:{number}").parse().expect("it is a URL"), worker)
        };
        self.0.get_or_init(|| (0..count).map(worker).collect()).keys().cloned().collect()
    }
}

#[async_trait]
impl ChannelResolver for InProcess {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        Ok(Box::new(Direct(self.0.wait()[url].clone())))
    }
}

struct Direct(Worker);

#[async_trait]
impl WorkerChannel for Direct {
    async fn coordinator_channel(
        &mut self,
        headers: HeaderMap,
        mut request: SetPlanRequest,
        messages: BoxStream<'static, CoordinatorToWorkerMsg>,
        _: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<WorkerToCoordinatorMsg>>> {
        // Operators have state, so each task needs a copy of its own.
        request.plan = MaybeEncoded::Encoded(request.plan.encode(context)?);
        self.0.coordinator_channel(headers, request, messages.map(Ok).boxed()).await
    }

    async fn execute_task(
        &mut self,
        _: HeaderMap,
        request: ExecuteTaskRequest,
        _: ExecutionPlanMetricsSet,
        _: &Arc<TaskContext>,
    ) -> Result<Vec<BoxStream<'static, Result<RecordBatch>>>> {
        let (streams, _) = self.0.execute_task(request).await?;
        Ok(streams.into_iter().map(StreamExt::boxed).collect())
    }

    async fn get_worker_info(&mut self, _: GetWorkerInfoRequest) -> Result<GetWorkerInfoResponse> {
        Ok(GetWorkerInfoResponse { version: self.0.version().into() })
    }
}
