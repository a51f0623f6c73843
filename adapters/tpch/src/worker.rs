//! A worker process. It prints its URL, then its CPU time for each line that it reads, and exits
//! when its input ends.

use std::io::stdin;
use std::net::SocketAddr;

use anyhow::{Context as _, Result};
use datafusion_distributed::{DistributedExt, Worker, WorkerQueryContext};
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::{Builder, Runtime};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use ucx_comm_datafusion::UcxResolver;

use crate::options::{Mode, Options};

pub fn run(options: &Options, mode: Mode) -> Result<()> {
    let runtime = runtime(options.threads())?;
    println!("http://{}", runtime.block_on(start(options, mode))?);
    for line in stdin().lines() {
        line?;
        println!("{}", cpu_seconds());
    }
    runtime.shutdown_background();
    Ok(())
}

async fn start(options: &Options, mode: Mode) -> Result<SocketAddr> {
    let any_port = SocketAddr::new(options.listen, 0);
    let incoming = TcpIncoming::bind(any_port).with_context(|| {
        format!("cannot listen on {}; give --listen an address of this host", options.listen)
    })?;
    let address = incoming.local_addr()?;
    let (worker, service) = match mode {
        Mode::Ucx => {
            let ucx = resolver(options)?;
            let resolver = ucx.clone();
            let worker = Worker::from_session_builder(move |query: WorkerQueryContext| {
                let builder = query.builder.with_distributed_channel_resolver(resolver.clone());
                async { Ok(builder.build()) }
            });
            let service = ucx.serve(&worker, any_port).await?;
            (worker, Some(service))
        }
        _ => (Worker::default(), None),
    };
    let server = Server::builder().add_service(worker.into_worker_server());
    // As `serve` would set it.
    let incoming = incoming.with_nodelay(Some(true));
    tokio::spawn(server.add_optional_service(service).serve_with_incoming(incoming));
    Ok(address)
}

/// Fails without UCX, where `UcxResolver::new` would have gRPC measured in its place.
pub fn resolver(options: &Options) -> Result<UcxResolver> {
    let shared_memory = !options.tcp_only && !options.no_shared_memory;
    let mut context = UcxResolver::context_builder().shared_memory(shared_memory);
    if options.tcp_only {
        context = context.tcp(true);
    }
    Ok(UcxResolver::from_context(context.build()?))
}

pub fn runtime(threads: usize) -> Result<Runtime> {
    // Unoptimised, the engine's recursion over a plan outgrows tokio's stacks.
    let stack = 16 << 20;
    Ok(Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_stack_size(stack)
        .enable_all()
        .build()?)
}

/// Of all this process's threads, in the kernel too.
pub fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
