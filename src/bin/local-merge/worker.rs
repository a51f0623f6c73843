//! A worker process: one chunk of each table, and a rank in the group of all workers.

use std::fs;
use std::net::TcpListener;
use std::time::Instant;

use anyhow::{Context as _, Error, Result, bail};
use ucx_comm::tools::Parent;
use ucx_comm::tools::page::{Phase, Span};
use ucx_comm::{Context, Group, PoolOptions};

use crate::args::{Backend, Memory};
use crate::engine::{Engine, HostEngine};
use crate::exchange::{Exchange, LOST_PEER};
use crate::orders::{Footprint, Order, Round, Setup};
use crate::workload::Workload;

pub async fn work(parent: &mut Parent) -> Result<()> {
    let setup: Setup = parent.recv().await?;
    let context = context(&setup)?;
    let mut engine = engine(&setup, &context)?;

    let group = join(parent, &setup, &context).await?;
    let mut exchange = Exchange::connect(&setup, &group).await.context(LOST_PEER)?;
    parent.send(&exchange.transports(setup.options.object_type)).await?;

    loop {
        let order = tokio::select! {
            order = parent.recv() => order?,
            error = group.failed() => return Err(Error::new(error).context(LOST_PEER)),
        };
        let Order::Run { round } = order else { break };
        if setup.options.cuda_profile && round == setup.job.warmup_iter {
            engine.start_profile()?;
        }
        let account = run(&mut *engine, &group, &mut exchange, round as u64).await?;
        parent.send(&account).await?;
    }

    let (device_memory, lent) = (engine.device_memory(), context.stats().lent_bytes);
    drop(engine);
    group.close().await.context(LOST_PEER)?;
    parent.send(&Footprint { host_memory: peak_resident_set(), device_memory, lent }).await?;
    // To a node, a worker that leaves before it is dismissed has failed.
    parent.recv().await
}

/// The workers meet at the first one's socket. The others bind theirs only to check their address.
async fn join(parent: &mut Parent, setup: &Setup, context: &Context) -> Result<Group> {
    let Order::Listen = parent.recv().await? else { bail!(OUT_OF_TURN) };
    let socket = TcpListener::bind((setup.address, 0))
        .with_context(|| format!("cannot use {} as --listen-address", setup.address))?;
    parent.send(&socket.local_addr()?).await?;

    let Order::Connect(first) = parent.recv().await? else { bail!(OUT_OF_TURN) };
    let group = Group::builder(setup.rank, setup.workers).ip(setup.address);
    let group = if setup.rank == 0 { group.listener(socket) } else { group.address(first.into()) };
    group.join(context).await.context("cannot join the other workers")
}

const OUT_OF_TURN: &str = "received an order out of turn";

/// One iteration. Computing keeps this thread from serving the network, so barriers part it from
/// the exchange. They also keep a slow partition out of the peers' transfer times.
async fn run(
    engine: &mut dyn Engine,
    group: &Group,
    exchange: &mut Exchange,
    stamp: u64,
) -> Result<Round> {
    let barrier = async || group.barrier().await.context(LOST_PEER);
    barrier().await?;
    let mut clock = Clock { origin: Instant::now(), spans: Vec::new() };

    let parts = engine.partition(stamp)?;
    clock.lap(Phase::Partition);
    barrier().await?;
    clock.lap(Phase::Wait);

    let exchanged = exchange.run(group.rank(), parts).await?;
    clock.lap(Phase::Transfer);
    barrier().await?;
    clock.lap(Phase::Wait);

    engine.join(&exchanged.parts)?;
    drop(exchanged.parts);
    clock.lap(Phase::Join);
    barrier().await?;
    clock.lap(Phase::Wait);

    Ok(Round {
        spans: clock.spans,
        bytes_sent: exchanged.bytes_sent,
        arrivals: exchanged.arrivals,
        digest: engine.digest(stamp)?,
    })
}

/// Both backends take their buffers from this context's pools, so that only the transport differs.
fn context(setup: &Setup) -> Result<Context> {
    let pool = PoolOptions::new().initial_size(setup.options.initial_pool_size.unwrap_or(0));
    let builder = Context::builder().max_message_size(usize::MAX).max_lent(usize::MAX);
    let builder = match setup.options.object_type {
        Memory::Host if lends(setup) => builder.shared_pool(pool),
        Memory::Host => builder.host_pool(pool),
        #[cfg(feature = "cuda")]
        Memory::Cuda => builder.device_pool(pool),
        #[cfg(not(feature = "cuda"))]
        Memory::Cuda => builder,
    };
    Ok(builder.build()?)
}

fn engine(setup: &Setup, context: &Context) -> Result<Box<dyn Engine>> {
    let Setup { job, rank, workers, .. } = *setup;
    let tables = Workload::new(workers, job.chunk_size, job.frac_match).tables(rank);
    Ok(match setup.options.object_type {
        Memory::Host => {
            let pool = if lends(setup) { context.shared_pool() } else { context.host_pool() };
            Box::new(HostEngine::new(tables, workers, pool.clone()))
        }
        #[cfg(feature = "cuda")]
        Memory::Cuda => {
            let pool = context.device_pool()?.clone();
            Box::new(crate::engine::CudaEngine::new(tables, workers, pool)?)
        }
        #[cfg(not(feature = "cuda"))]
        Memory::Cuda => bail!("this build has no `cuda` feature"),
    })
}

fn lends(setup: &Setup) -> bool {
    setup.options.loans && setup.job.backend == Backend::Ucx
}

fn peak_resident_set() -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(value.strip_suffix("kB")?.trim().parse::<usize>().ok()? * 1024)
}

/// Divides the time since `origin` into spans.
struct Clock {
    origin: Instant,
    spans: Vec<Span>,
}

impl Clock {
    fn lap(&mut self, phase: Phase) {
        let start = self.spans.last().map_or(0.0, |span| span.end);
        let end = self.origin.elapsed().as_secs_f64();
        self.spans.push(Span { phase, start, end, note: String::new() });
    }
}
