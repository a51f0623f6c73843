//! A session in one mode, with its workers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext};
use datafusion_distributed::{
    DistributedExt, DistributedMetricsFormat, SessionStateBuilderExt, WorkerResolver,
    rewrite_distributed_plan_with_metrics,
};
use tokio::time::timeout;
use ucx_comm_datafusion::UcxResolver;
use url::Url;

use crate::cluster::Cluster;
use crate::data::Tables;
use crate::in_process::InProcess;
use crate::options::{Mode, Options};
use crate::queries::{Query, RepartitionScan};
use crate::worker;

/// What the engine gives each partition of a scan by default.
const BYTES_PER_PARTITION: usize = 16 << 20;

pub struct Engine {
    mode: Mode,
    scale_factor: f64,
    session: SessionContext,
    cluster: Cluster,
    ucx: Option<UcxResolver>,
}

#[derive(Debug)]
pub struct Run {
    pub rows: Vec<String>,
    pub seconds: f64,
    /// Of the client and all the workers.
    pub cpu_seconds: f64,
    /// What went from one process to another, if that was asked for.
    pub bytes: Option<usize>,
}

impl Engine {
    pub async fn start(options: &Options, mode: Mode) -> Result<Self> {
        // Below scale factor 10 the planner's thresholds shrink with the tables, or it would neither
        // distribute the scans nor partition the joins.
        let shrunk = |size| (size as f64 * (options.scale_factor / 10.0).min(1.0)) as usize;
        let threads = if mode == Mode::OneNode { options.cores() } else { options.threads() };
        // With one partition the planner puts in no repartition, and so no shuffle.
        let mut config = SessionConfig::new().with_target_partitions(threads.max(2));
        config.options_mut().sql_parser.parse_float_as_decimal = true;
        let optimizer = &mut config.options_mut().optimizer;
        for threshold in [
            &mut optimizer.hash_join_single_partition_threshold,
            &mut optimizer.hash_join_single_partition_threshold_rows,
        ] {
            *threshold = shrunk(*threshold);
        }

        let mut builder = SessionStateBuilder::new().with_default_features().with_config(config);
        let (mut cluster, mut ucx) = (Cluster::default(), None);
        if mode != Mode::OneNode {
            let urls = match mode {
                Mode::Ucx => {
                    let resolver = ucx.insert(worker::resolver(options)?);
                    builder.set_distributed_channel_resolver(resolver.clone());
                    cluster.start(options, mode)?
                }
                Mode::NoTransport => {
                    let resolver = InProcess::default();
                    builder.set_distributed_channel_resolver(resolver.clone());
                    resolver.start(options.workers)
                }
                _ => cluster.start(options, mode)?,
            };
            builder = builder
                .with_distributed_worker_resolver(Urls(urls))
                .with_distributed_planner()
                .with_distributed_file_scan_config_bytes_per_partition(shrunk(
                    BYTES_PER_PARTITION,
                ))?;
        }
        if mode == Mode::Grpc {
            builder.set_distributed_compression(None)?;
        }
        let session = SessionContext::new_with_state(builder.build());
        Ok(Self { mode, scale_factor: options.scale_factor, session, cluster, ucx })
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The transports of the client's UCX connections.
    pub fn lanes(&self) -> BTreeSet<String> {
        let peers = self.ucx.iter().flat_map(UcxResolver::connections);
        let lanes = peers.map(|peer| peer.transports());
        lanes.map(|used| format!("{} ({})", used.host(), used.lanes().join(", "))).collect()
    }

    pub async fn register(&self, tables: &Tables) -> Result<()> {
        for (name, folder) in tables.list() {
            self.session.register_parquet(name, folder, ParquetReadOptions::new()).await?;
        }
        Ok(())
    }

    /// Times a query from its text to its last row.
    pub async fn run(&mut self, query: Query, count_bytes: bool) -> Result<Run> {
        let mut session = self.session.clone();
        if query == Query::Repartition {
            let builder = SessionStateBuilder::new_from_existing(session.state());
            session =
                builder.with_physical_optimizer_rule(Arc::new(RepartitionScan)).build().into();
        }
        let statements = query.statements(self.scale_factor);
        let (mut batches, mut plans) = (Vec::new(), Vec::new());

        let cpu_before = self.cluster.cpu_seconds()? + worker::cpu_seconds();
        let start = Instant::now();
        for statement in statements {
            let plan = session.sql(&statement).await?.create_physical_plan().await?;
            batches.extend(collect(plan.clone(), session.task_ctx()).await?);
            plans.push(plan);
        }
        let seconds = start.elapsed().as_secs_f64();
        let cpu_seconds = self.cluster.cpu_seconds()? + worker::cpu_seconds() - cpu_before;

        let bytes = if count_bytes { Some(bytes_of(plans).await?) } else { None };
        Ok(Run { rows: rows_of(&batches)?, seconds, cpu_seconds, bytes })
    }
}

/// Fails if the adapter fell back on gRPC, which would be measured in its name.
async fn bytes_of(plans: Vec<Arc<dyn ExecutionPlan>>) -> Result<usize> {
    let (mut bytes, mut fallbacks) = (0, 0);
    for plan in plans {
        let plan =
            rewrite_distributed_plan_with_metrics(plan, DistributedMetricsFormat::Aggregated);
        let plan = timeout(Duration::from_secs(60), plan).await.context("no metrics came")??;
        plan.apply(|node| {
            for metric in node.metrics().unwrap_or_default().iter() {
                match metric.value().name() {
                    "bytes_transferred" => bytes += metric.value().as_usize(),
                    "grpc_streams" => fallbacks += metric.value().as_usize(),
                    _ => {}
                }
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    ensure!(fallbacks == 0, "{fallbacks} streams went by gRPC; see the warnings above");
    Ok(bytes)
}

fn rows_of(batches: &[RecordBatch]) -> Result<Vec<String>> {
    let row = |batch: &RecordBatch, index| {
        let cells = batch.columns().iter().map(|column| array_value_to_string(column, index));
        Ok(cells.collect::<Result<Vec<_>, _>>()?.join("|"))
    };
    batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |at| row(batch, at))).collect()
}

struct Urls(Vec<Url>);

impl WorkerResolver for Urls {
    fn get_urls(&self) -> datafusion::error::Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}
