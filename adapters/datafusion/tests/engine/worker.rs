//! The worker process. Its standard input is a socket to its test.

use std::io::{BufRead, BufReader, Write, stdin};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::{env, process};

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::memory_pool::MemoryPool;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion_distributed::{DistributedExt, Worker, WorkerQueryContext};
use serde::{Deserialize, Serialize};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use ucx_comm_datafusion::UcxResolver;

use crate::log;
use crate::pool::Pool;

pub const VARIABLE: &str = "TEST_WORKER";
/// The value at which the functions `fail` and `explode` do so, some batches in.
const FATAL: i64 = 50_000;

static BATCHES: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Ucx,
    Tcp,
    /// It has the adapter, and no UCX to load.
    NoUcx,
    /// It lacks the adapter.
    Stock,
    /// Its UCX side has a runtime of its own, which the line `abort` shuts down, and which is held up
    /// from `stall` to `resume`.
    Abortable,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// How many have gone through the function `counted`.
    pub batches: usize,
    pub reserved: usize,
    pub producers: usize,
    /// The ports at this end and the other of each connection.
    pub connections: Vec<(u16, u16)>,
    pub warnings: Vec<String>,
}

pub fn serve_if_asked() {
    let Ok(order) = env::var(VARIABLE) else { return };
    let (kind, address): (Kind, String) = serde_json::from_str(&order).unwrap();
    let test = UnixStream::from(stdin().as_fd().try_clone_to_owned().unwrap());
    let (pool, runtime) = (Pool::new(usize::MAX), crate::runtime());
    let ucx = match kind {
        Kind::Stock => None,
        Kind::Tcp | Kind::Abortable => {
            let context = UcxResolver::context_builder().strict_channels(false);
            let context = context.shared_memory(kind != Kind::Tcp).build().unwrap();
            Some(UcxResolver::from_context(context))
        }
        Kind::Ucx | Kind::NoUcx => Some(UcxResolver::new()),
    };

    let resolver = ucx.clone();
    let worker = Worker::from_session_builder(move |query: WorkerQueryContext| {
        let mut builder = with_functions(query.builder);
        if let Some(resolver) = &resolver {
            builder.set_distributed_channel_resolver(resolver.clone());
        }
        async { Ok(builder.build()) }
    });
    let worker = worker.with_runtime_env(pool.runtime());
    let mut second = (kind == Kind::Abortable).then(crate::runtime);
    let service = ucx.as_ref().map(|ucx| {
        second.as_ref().unwrap_or(&runtime).block_on(ucx.serve(&worker, "127.0.0.1:0")).unwrap()
    });

    let _inside = runtime.enter();
    let incoming = TcpIncoming::bind(address.parse().unwrap()).unwrap().with_nodelay(Some(true));
    writeln!(&test, "{}", incoming.local_addr().unwrap()).unwrap();
    let server = Server::builder().add_service(worker.into_worker_server());
    runtime.spawn(server.add_optional_service(service).serve_with_incoming(incoming));

    let barrier = Arc::new(Barrier::new(crate::THREADS + 1));
    for line in BufReader::new(&test).lines().map_while(Result::ok) {
        match line.as_str() {
            "abort" => second.take().unwrap().shutdown_background(),
            "stall" => {
                for barrier in vec![barrier.clone(); crate::THREADS] {
                    second.as_ref().unwrap().spawn(async move { (barrier.wait(), barrier.wait()) });
                }
                barrier.wait();
            }
            "resume" => _ = barrier.wait(),
            _ => {}
        }
        let peers = ucx.iter().flat_map(UcxResolver::connections);
        let status = Status {
            batches: BATCHES.load(SeqCst),
            reserved: pool.reserved(),
            producers: pool.producers(),
            connections: peers.map(|to| (to.local_addr().port(), to.peer_addr().port())).collect(),
            warnings: log::lines(),
        };
        writeln!(&test, "{}", serde_json::to_string(&status).unwrap()).unwrap();
    }
    process::exit(0);
}

/// Adds functions that pass a column of integers through, and do something on the way.
pub fn with_functions(mut builder: SessionStateBuilder) -> SessionStateBuilder {
    type Effect = fn(bool) -> Result<()>;
    let effects: [(&str, Effect); 3] = [
        ("counted", |_| {
            BATCHES.fetch_add(1, SeqCst);
            Ok(())
        }),
        ("fail", |is_fatal| match is_fatal {
            true => Err(DataFusionError::ResourcesExhausted("no room. ".repeat(500))),
            false => Ok(()),
        }),
        ("explode", |is_fatal| if is_fatal { panic!("on purpose") } else { Ok(()) }),
    ];
    for (name, effect) in effects {
        let call = Arc::new(move |arguments: &[ColumnarValue]| {
            let values = arguments[0].to_array(1)?;
            effect(values.as_primitive::<Int64Type>().values().contains(&FATAL))?;
            Ok(arguments[0].clone())
        });
        let function =
            create_udf(name, vec![DataType::Int64], DataType::Int64, Volatility::Volatile, call);
        builder.scalar_functions().get_or_insert_default().push(function.into());
    }
    builder
}
