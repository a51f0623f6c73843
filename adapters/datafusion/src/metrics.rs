//! What `EXPLAIN ANALYZE` shows of an exchange. Where gRPC has the same metric, the name is its.

use datafusion::physical_plan::metrics::{
    Count, ExecutionPlanMetricsSet, MetricBuilder, MetricValue, ScopedTimerGuard, Time,
};
use datafusion_distributed::{BytesCounterMetric, BytesMetricExt, ExecuteTaskRequest};
use ucx_comm::Transport;

pub(crate) struct Metrics {
    bytes: [BytesCounterMetric; 2],
    batches: Count,
    decoding: Time,
}

impl Metrics {
    pub fn new(set: &ExecutionPlanMetricsSet, transport: Transport) -> Self {
        let by_transport = match transport {
            Transport::SharedMemory => "ucx_shared_memory_bytes",
            Transport::Tcp => "ucx_tcp_bytes",
            Transport::Rdma => "ucx_rdma_bytes",
            _ => "ucx_other_bytes",
        };
        let new = || MetricBuilder::new(set);
        let decoding = Time::new();
        new().build(MetricValue::ElapsedCompute(decoding.clone()));
        Self {
            bytes: ["bytes_transferred", by_transport].map(|name| new().bytes_counter(name)),
            batches: new().global_counter("msg_count"),
            decoding,
        }
    }

    /// Counts a batch, and times its decoding.
    pub fn received(&self, size: usize) -> ScopedTimerGuard<'_> {
        for bytes in &self.bytes {
            bytes.add_bytes(size);
        }
        self.batches.add(1);
        self.decoding.timer()
    }
}

pub(crate) fn count_grpc_streams(set: &ExecutionPlanMetricsSet, request: &ExecuteTaskRequest) {
    let partitions = request.target_partition_start..request.target_partition_end;
    MetricBuilder::new(set).global_counter("grpc_streams").add(partitions.len());
}
