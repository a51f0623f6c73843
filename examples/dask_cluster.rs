//! Joins a Dask cluster: asks the scheduler who it is, hands it an array, and fetches from a worker
//! what Python computed.
//!
//! ```text
//! python examples/dask_cluster.py        # prints the scheduler's address
//! cargo run --features dask --example dask_cluster -- ucx://127.0.0.1:PORT
//! ```
//!
//! With `--gpu` on both commands, the arrays are CuPy's and stay in device memory.

use std::error::Error;
use std::process::ExitCode;

use ucx_comm::Context;
use ucx_comm::cudarc::driver::CudaContext;
use ucx_comm::dask::{Array, Comm, DType, Order, Value};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROWS: usize = 100_000;
const COLUMNS: usize = 3;

#[tokio::main]
async fn main() -> ExitCode {
    let arguments = std::env::args().skip(1).collect::<Vec<_>>();
    let outcome = match &arguments[..] {
        [scheduler] => run(scheduler, false).await,
        [scheduler, flag] if flag == "--gpu" => run(scheduler, true).await,
        _ => Err("give the address that examples/dask_cluster.py prints, then maybe --gpu".into()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Does the whole exchange with the cluster whose scheduler is at `address`.
pub async fn run(address: &str, gpu: bool) -> Result<()> {
    if gpu && ucx_comm::cuda_device_count()? == 0 {
        return Err("--gpu needs a GPU, and none is visible".into());
    }
    let stream = gpu.then(|| CudaContext::new(0)).transpose()?.map(|cuda| cuda.default_stream());
    let context = Context::new()?;

    let mut scheduler = Comm::connect(&context, address).await?;
    let identity = scheduler.request("identity", []).await?;
    let id = identity["id"].as_str().ok_or("the peer has no id")?;
    let workers = identity["workers"].as_map().ok_or("the peer is not a scheduler")?;
    println!("{id} has {} workers", workers.len());

    let elements = (0..ROWS * COLUMNS).map(|i| (i % 7) as f64).collect::<Vec<_>>();
    let expected = gram(&elements);
    let input = match &stream {
        Some(stream) => {
            let elements = stream.clone_htod(&elements)?;
            Array::new(DType::of::<f64>(), [ROWS, COLUMNS], Order::C, elements)?
        }
        None => Array::from_vec([ROWS, COLUMNS], elements)?,
    };
    // The scheduler keeps the array on a worker for as long as some named client wants it.
    let data = Value::map([("input", input)]);
    let arguments = [("data", data), ("workers", Value::None), ("client", "rust".into())];
    scheduler.request("scatter", arguments).await?;

    // These are Python's `distributed.Event`s.
    scheduler.request("event_set", [("name", "input ready".into())]).await?;
    scheduler.request("event_wait", [("name", "output ready".into())]).await?;

    let holders = scheduler.request("who_has", [("keys", Value::list(["output"]))]).await?;
    let holder = holders["output"][0].as_str().ok_or("no worker has the output")?;
    let mut worker = Comm::connect(&context, holder).await?;
    let output = worker.get_data("output").await?.ok_or("the worker has lost the output")?;
    let output = output.as_array().ok_or("the output is not an array")?;
    worker.close().await?;

    let elements = match &stream {
        Some(stream) => {
            let frame = output.frames()[0].as_device().ok_or("the output is not on the GPU")?;
            frame.read::<f64, _>(stream, |view| stream.clone_dtoh(&view))??
        }
        None => output.to_vec::<f64>()?,
    };
    println!("{holder} computed {:?} in {:?} memory: {elements:?}", output.shape(), output.kind());

    scheduler.request("event_set", [("name", "output fetched".into())]).await?;
    if elements != expected {
        return Err(format!("expected {expected:?}").into());
    }
    Ok(scheduler.close().await?)
}

/// The product of the matrix's transpose and the matrix.
fn gram(matrix: &[f64]) -> Vec<f64> {
    let dot = |i: usize, j: usize| matrix.chunks(COLUMNS).map(|row| row[i] * row[j]).sum();
    (0..COLUMNS * COLUMNS).map(|cell| dot(cell / COLUMNS, cell % COLUMNS)).collect()
}
