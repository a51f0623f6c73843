//! Single tasks, set up through the calls that the engine makes, so that a test polls each stream.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool};
use datafusion::execution::{SessionStateBuilder, TaskContext};
use datafusion::physical_plan::Partitioning;
use datafusion::physical_plan::expressions::col;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_distributed::grpc::DefaultChannelResolver;
use datafusion_distributed::{
    ChannelResolver, DistributedConfig, ExecuteTaskRequest, GetWorkerInfoRequest, MaybeEncoded,
    ProducerHead, SetPlanRequest, TaskKey, Worker,
};
use futures::future::try_join_all;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use http::HeaderMap;
use ucx_comm_datafusion::UcxResolver;
use uuid::Uuid;

use crate::cluster::Process;
use crate::pool::Pool;
use crate::worker::{Kind, with_functions};
use crate::{run, until};

const ENDLESS: &str = "select counted(value) from range(1000000000000000)";
/// 8,192 integers.
const BATCH: usize = 64 << 10;

type Batches = BoxStream<'static, Result<RecordBatch>>;

/// A client, with one query.
struct Client {
    ucx: UcxResolver,
    pool: Arc<Pool>,
    session: SessionContext,
    query: Uuid,
    tasks: Vec<SpawnedTask<()>>,
}

impl Client {
    fn new(memory: usize) -> Self {
        let pool = Pool::new(memory);
        let builder = SessionStateBuilder::new().with_default_features();
        let config = SessionConfig::new().with_target_partitions(1);
        let builder =
            builder.with_config(config.with_option_extension(DistributedConfig::default()));
        let state = with_functions(builder).with_runtime_env(pool.runtime()).build();
        let (ucx, query) = (UcxResolver::new(), Uuid::new_v4());
        Self { ucx, pool, session: state.into(), query, tasks: Vec::new() }
    }

    async fn stream(&mut self, worker: &Process, sql: &str) -> Batches {
        self.streams(worker, sql, 1).await.remove(0)
    }

    /// Has `worker` run `sql`, and split its output by the column `value` if there are several streams.
    async fn streams(&mut self, worker: &Process, sql: &str, count: usize) -> Vec<Batches> {
        let plan = self.session.sql(sql).await.unwrap().create_physical_plan().await.unwrap();
        let producer_head = if count == 1 {
            ProducerHead::None
        } else {
            let by_value = Partitioning::Hash(vec![col("value", &plan.schema()).unwrap()], count);
            ProducerHead::RepartitionExec { partitioning: MaybeEncoded::Decoded(by_value) }
        };
        let task_key = TaskKey { query_id: self.query, stage_id: self.tasks.len(), task_number: 0 };
        let plan = SetPlanRequest {
            task_key,
            task_count: 1,
            plan: MaybeEncoded::Decoded(plan),
            work_unit_feed_declarations: Vec::new(),
            target_worker_url: worker.url(),
            query_start_time_ns: 0,
        };
        let context: Arc<TaskContext> = self.session.task_ctx();
        let (headers, metrics) = (HeaderMap::new, ExecutionPlanMetricsSet::new);
        let mut channel = self.ucx.get_worker_client_for_url(&worker.url()).await.unwrap();
        let open = stream::pending().boxed();
        let answers = channel.coordinator_channel(headers(), plan, open, metrics(), &context).await;
        self.tasks.push(SpawnedTask::spawn(answers.unwrap().for_each(async |_| ())));

        let request = ExecuteTaskRequest {
            task_key,
            target_partition_start: 0,
            target_partition_end: count,
            producer_head,
        };
        channel.execute_task(headers(), request, metrics(), &context).await.unwrap()
    }
}

async fn count_rows(batches: Batches) -> Result<usize> {
    batches.try_fold(0, async |rows, batch| Ok(rows + batch.num_rows())).await
}

#[test]
fn a_thousand_partitions_share_one_connection() {
    run(async {
        for kind in [Kind::Ucx, Kind::Tcp] {
            let (mut worker, mut client) = (Process::start(kind), Client::new(usize::MAX));
            let streams = client.streams(&worker, "select value from range(100000)", 1000).await;
            until(|| worker.status().producers == 1000).await;
            let counts = try_join_all(streams.into_iter().map(count_rows)).await.unwrap();
            assert!(counts.iter().all(|&rows| rows > 0));
            assert_eq!(counts.iter().sum::<usize>(), 100_000);
            assert_eq!(worker.status().connections.len(), 1);
            until(|| worker.status().producers == 0).await;
        }
    });
}

#[test]
fn a_slow_consumer_slows_only_its_own_producer() {
    run(async {
        for kind in [Kind::Ucx, Kind::Tcp] {
            let (mut worker, mut client) = (Process::start(kind), Client::new(usize::MAX));
            let _unpolled = client.stream(&worker, ENDLESS).await;
            let mut slow = client.stream(&worker, ENDLESS).await;
            slow.next().await.unwrap().unwrap();
            // The one that was read, a window of four, and the next.
            until(|| worker.status().batches >= 6).await;

            let fast = client.stream(&worker, "select value from range(4000000)").await;
            assert_eq!(count_rows(fast).await.unwrap(), 4_000_000);
            until(|| worker.status().producers == 2).await;
            let status = worker.status();
            assert_eq!(status.batches, 6);
            assert!((4 * BATCH..5 * BATCH).contains(&status.reserved), "{status:?}");

            slow.next().await.unwrap().unwrap();
            until(|| worker.status().batches == 7).await;
            drop((slow, _unpolled));
            until(|| matches!(worker.status(), status if status.producers + status.reserved == 0))
                .await;
        }
    });
}

#[test]
fn batches_count_against_the_consumers_pool() {
    run(async {
        let worker = Process::start(Kind::Ucx);
        let sql = "select value from range(81920)";
        let mut client = Client::new(2 * BATCH);
        assert_eq!(count_rows(client.stream(&worker, sql).await).await.unwrap(), 81920);
        assert!((10 * BATCH..11 * BATCH).contains(&client.pool.received()));
        assert_eq!(client.pool.reserved(), 0);

        // An operator that has filled the pool still gets its input, and can spill.
        let sort = MemoryConsumer::new("sort").register(client.session.task_ctx().memory_pool());
        sort.try_grow(2 * BATCH).unwrap();
        assert_eq!(count_rows(client.stream(&worker, sql).await).await.unwrap(), 81920);
        assert!(client.pool.received() >= 20 * BATCH);

        let mut client = Client::new(BATCH / 2);
        let error = count_rows(client.stream(&worker, sql).await).await.unwrap_err();
        assert!(matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)), "{error}");
        assert!(error.to_string().contains("raise the pool's limit"), "{error}");
        assert_eq!((client.pool.received(), client.pool.reserved()), (0, 0));
    });
}

#[test]
fn a_producer_that_panics_gives_an_error_after_its_batches() {
    run(async {
        let (worker, mut client) = (Process::start(Kind::Ucx), Client::new(usize::MAX));
        let batches = client.stream(&worker, "select explode(value) from range(100000)").await;
        let mut items: Vec<_> = batches.collect().await;
        let error = items.pop().unwrap().unwrap_err();
        assert!(error.to_string().contains("a producer panicked: on purpose"), "{error}");
        assert!(!items.is_empty() && items.iter().all(Result::is_ok));
    });
}

#[test]
fn a_producer_that_is_aborted_gives_an_error() {
    run(async {
        let (mut worker, mut client) = (Process::start(Kind::Abortable), Client::new(usize::MAX));
        let mut batches = client.stream(&worker, ENDLESS).await;
        batches.next().await.unwrap().unwrap();
        worker.tell("abort");
        let error = count_rows(batches).await.unwrap_err().to_string();
        assert!(error.starts_with("Cannot receive batches from the worker at"), "{error}");

        // Its listener has gone too, and gRPC has not.
        client.query = Uuid::new_v4();
        until(|| client.ucx.connections().is_empty()).await;
        let batches = client.stream(&worker, "select value from range(10)").await;
        assert_eq!(count_rows(batches).await.unwrap(), 10);
        let url = worker.url();
        assert_eq!(
            crate::log::lines().iter().filter(|line| line.contains(url.as_str())).count(),
            1
        );
    });
}

#[test]
fn a_worker_that_dies_fails_a_query_that_is_not_reading_from_it() {
    run(async {
        let (busy, mut idle) = (Process::start(Kind::Ucx), Process::start(Kind::Ucx));
        let mut client = Client::new(usize::MAX);
        let batches = client.stream(&busy, ENDLESS).await;
        let _unpolled = client.stream(&idle, ENDLESS).await;
        idle.kill();
        let error = count_rows(batches).await.unwrap_err().to_string();
        assert!(error.contains(idle.url().as_str()), "{error}");
    });
}

#[test]
fn serving_twice_or_on_a_bad_address_is_explained() {
    run(async {
        let (ucx, worker) = (UcxResolver::new(), Worker::default());
        let service = ucx.serve(&worker, "127.0.0.1:0").await.unwrap();
        let error = ucx.serve(&worker, "127.0.0.1:0").await.unwrap_err();
        assert!(error.to_string().contains("make one for each worker"), "{error}");

        let error =
            UcxResolver::new().serve(&worker, service.local_addr().unwrap()).await.unwrap_err();
        assert!(matches!(error, DataFusionError::Configuration(_)), "{error}");

        drop(service);
        assert!(ucx.serve(&worker, "127.0.0.1:0").await.unwrap().local_addr().is_some());
    });
}

#[test]
fn discovery_and_control_calls_use_the_callers_grpc_channels() {
    run(async {
        let (worker, mut client) = (Process::start(Kind::Ucx), Client::new(usize::MAX));
        let (channels, calls) = (DefaultChannelResolver::default(), Arc::new(AtomicUsize::new(0)));
        let counter = calls.clone();
        client.ucx = client.ucx.with_grpc(move |url| {
            counter.fetch_add(1, SeqCst);
            let channels = channels.clone();
            async move { channels.get_channel(&url).await }
        });
        let batches = client.stream(&worker, "select value from range(10)").await;
        assert_eq!(count_rows(batches).await.unwrap(), 10);
        assert_eq!(calls.load(SeqCst), 2);
        assert_eq!(client.ucx.connections().len(), 1);
    });
}

#[test]
fn a_stream_outlives_its_resolver_and_then_the_connection_closes() {
    run(async {
        let (mut worker, mut client) = (Process::start(Kind::Ucx), Client::new(usize::MAX));
        let batches = client.stream(&worker, "select value from range(1000000)").await;
        client.ucx = UcxResolver::new();
        assert_eq!(count_rows(batches).await.unwrap(), 1_000_000);
        drop(client);
        until(|| worker.status().connections.is_empty()).await;
    });
}

#[test]
fn a_worker_that_still_holds_a_lost_connection_takes_a_new_one() {
    run(async {
        let (worker, mut client) = (Process::start(Kind::Ucx), Client::new(usize::MAX));
        // The gRPC channel is made on this runtime, and the connection on one that ends.
        let mut channel = client.ucx.get_worker_client_for_url(&worker.url()).await.unwrap();
        channel.get_worker_info(GetWorkerInfoRequest {}).await.unwrap();
        let brief = crate::runtime();
        let first =
            brief.spawn(async move { (client.stream(&worker, ENDLESS).await, client, worker) });
        let (_keeps_it_open, mut client, worker) = first.await.unwrap();
        brief.shutdown_background();
        until(|| client.ucx.connections().is_empty()).await;

        client.query = Uuid::new_v4();
        let batches = client.stream(&worker, "select value from range(10)").await;
        assert_eq!(client.ucx.connections().len(), 1, "{:?}", crate::log::lines());
        assert_eq!(count_rows(batches).await.unwrap(), 10);
    });
}

#[test]
fn a_worker_that_missed_a_dial_is_dialled_again_and_no_query_waits_for_that() {
    async fn goes_by_ucx(client: &mut Client, worker: &Process) -> bool {
        client.query = Uuid::new_v4();
        let before = client.pool.received();
        let batches = client.stream(worker, "select value from range(10)").await;
        assert_eq!(count_rows(batches).await.unwrap(), 10);
        client.pool.received() > before
    }

    run(async {
        let (mut worker, mut client) = (Process::start(Kind::Abortable), Client::new(usize::MAX));
        worker.tell("stall");
        assert!(!goes_by_ucx(&mut client, &worker).await);
        worker.tell("resume");

        // The pause that the README gives.
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(!goes_by_ucx(&mut client, &worker).await);
        until(|| client.ucx.connections().len() == 1).await;
        assert!(goes_by_ucx(&mut client, &worker).await);
    });
}
