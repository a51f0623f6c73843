//! Receives the partitions of a task, each on a channel of its own.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion_distributed::ExecuteTaskRequest;
use futures::StreamExt;
use futures::stream::{BoxStream, try_unfold};
use ucx_comm::{Channel, Endpoint, Message};
use ucx_comm_arrow::{Decoder, is_batch};
use url::Url;

use crate::failure::Failure;
use crate::metrics::Metrics;
use crate::wire::Fetch;

/// How many batches a producer may be ahead. ucx-comm's own flow control does not bound that well
/// enough, since lent memory counts for little in it.
const WINDOW: usize = 4;

/// Opens a stream for each partition. Its producer starts when it is first polled, and stops when
/// it is dropped.
pub(crate) async fn open(
    endpoint: &Endpoint,
    url: &Url,
    request: ExecuteTaskRequest,
    metrics: &ExecutionPlanMetricsSet,
    context: &Arc<TaskContext>,
) -> Result<Vec<BoxStream<'static, Result<RecordBatch>>>> {
    let pool = context.memory_pool();
    let exchange = Arc::new(Exchange {
        url: url.clone(),
        metrics: Metrics::new(metrics, endpoint.transports().host()),
        pool: pool.clone(),
        reservation: MemoryConsumer::new("UcxReceive").register(pool),
    });
    let mut streams = Vec::new();
    for fetch in Fetch::each_of(request, WINDOW, context)? {
        let channel = endpoint.open_channel_when_ready(&fetch).await;
        let channel = channel.map_err(|error| exchange.lost(error))?;
        let consumer = Consumer {
            channel,
            decoder: Decoder::new(),
            exchange: exchange.clone(),
            started: false,
        };
        let batches = try_unfold(consumer, |mut consumer| async move {
            Ok(consumer.next().await?.map(|batch| (batch, consumer)))
        });
        streams.push(batches.boxed());
    }
    Ok(streams)
}

struct Consumer {
    channel: Channel,
    decoder: Decoder,
    exchange: Arc<Exchange>,
    started: bool,
}

impl Consumer {
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        if !std::mem::replace(&mut self.started, true) {
            self.signal().await;
        }
        let lost = |error| self.exchange.lost(error);
        let Some(incoming) = self.channel.recv_header().await.map_err(lost)? else {
            return Ok(None);
        };
        if !is_batch(incoming.raw_header()) {
            return Err(incoming.header::<Failure>().map_err(lost)?.into());
        }
        let size = incoming.frames().iter().map(|frame| frame.len()).fold(0, usize::saturating_add);
        // Until the batch is handed over: an operator accounts for what it keeps.
        let _reserved = self.exchange.reserve(size)?;
        let message = incoming.accept().await.map_err(lost)?;
        self.signal().await;
        let _timer = self.exchange.metrics.received(size);
        self.decoder.decode(message).map(Some).map_err(lost)
    }

    /// Starts the producer, or acknowledges a batch.
    async fn signal(&self) {
        // If this fails the producer has ended, and the next receive tells how.
        let _ = self.channel.send_message(Message::from_raw_header(Vec::new())).await;
    }
}

/// What the streams from one task share.
struct Exchange {
    url: Url,
    metrics: Metrics,
    pool: Arc<dyn MemoryPool>,
    reservation: MemoryReservation,
}

impl Exchange {
    /// Refuses only a batch that could never fit. A sort or an aggregation fills the pool before it
    /// spills, and needs its next batch to find that out, so a full pool is overdrawn.
    fn reserve(&self, size: usize) -> Result<MemoryReservation> {
        let reservation = self.reservation.new_empty();
        if let Err(error) = reservation.try_grow(size) {
            if matches!(self.pool.memory_limit(), MemoryLimit::Finite(limit) if size > limit) {
                return Err(error.context(format!(
                    "A batch from {} is larger than the memory pool; raise the pool's limit, or \
                     lower `distributed.shuffle_batch_size`",
                    self.url
                )));
            }
            reservation.grow(size);
        }
        Ok(reservation)
    }

    fn lost(&self, error: ucx_comm::Error) -> DataFusionError {
        DataFusionError::External(Box::new(error))
            .context(format!("Cannot receive batches from the worker at {}", self.url))
    }
}
