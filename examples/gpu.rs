//! Sends GPU buffers to another process, which squares the numbers in them with its own kernel.
//!
//! The program starts a copy of itself as that process. Both use GPU 0.

#![allow(unsafe_code, reason = "launching a kernel is unsafe in cudarc")]

use std::env;
use std::error::Error;
use std::process::ExitCode;

use tokio::process::Command;
use ucx_comm::cudarc::driver::{CudaContext, CudaView, CudaViewMut, LaunchConfig, PushKernelArg};
use ucx_comm::cudarc::nvrtc::Ptx;
use ucx_comm::{Context, Message, Tag};

const SQUARES: Tag = Tag(1);
/// A multiple of the kernel's block size, so that every thread has a number.
const COUNT: u32 = 1 << 20;

/// `output[i] = input[i] * input[i]`, as PTX so that the example needs no CUDA toolkit.
const SQUARE: &str = "
.version 7.0
.target sm_70
.address_size 64
.visible .entry square(.param .u64 input, .param .u64 output) {
    .reg .u32 %block, %width, %thread, %i;
    .reg .u64 %from, %to;
    .reg .f32 %x;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %i, %block, %width, %thread;
    ld.param.u64 %from, [input];
    ld.param.u64 %to, [output];
    mad.wide.u32 %from, %i, 4, %from;
    mad.wide.u32 %to, %i, 4, %to;
    ld.f32 %x, [%from];
    mul.rn.f32 %x, %x, %x;
    st.f32 [%to], %x;
    ret;
}";

#[tokio::main]
async fn main() -> ExitCode {
    let result = match env::args().nth(1) {
        None => ask().await,
        Some(address) => answer(&address).await,
    };
    result
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn ask() -> Result<(), Box<dyn Error>> {
    // cudarc panics where there is no driver. This returns an error.
    ucx_comm::cuda_device_count()?;
    let stream = CudaContext::new(0)?.default_stream();

    let context = Context::new()?;
    let listener = context.listen("127.0.0.1:0").await?;
    let mut worker = Command::new(env::current_exe()?)
        .arg(listener.local_addr().to_string())
        .kill_on_drop(true)
        .spawn()?;
    let endpoint = tokio::select! {
        biased;
        endpoint = listener.accept() => endpoint?,
        status = worker.wait() => return Err(format!("the worker left early: {}", status?).into()),
    };

    // Any `CudaSlice` is a frame. The send waits for the upload, so nothing is synchronized here.
    let numbers: Vec<f32> = (0..COUNT).map(|i| i as f32).collect();
    endpoint.send_message(Message::new("square")?.with_frame(stream.clone_htod(&numbers)?)).await?;

    let (squares, _) =
        endpoint.recv_into(SQUARES, stream.alloc_zeros::<f32>(numbers.len())?).await?;
    assert!(stream.clone_dtoh(&squares)?.into_iter().eq(numbers.iter().map(|x| x * x)));
    println!("received {COUNT} squares ({})", endpoint.transports());

    assert!(worker.wait().await?.success());
    Ok(())
}

async fn answer(address: &str) -> Result<(), Box<dyn Error>> {
    let cuda = CudaContext::new(0)?;
    let stream = cuda.default_stream();
    let square = cuda.load_module(Ptx::from_src(SQUARE))?.load_function("square")?;

    let context = Context::new()?;
    let endpoint = context.connect(address).await?;
    let request = endpoint.recv_message().await?;
    assert_eq!(request.header::<&str>()?, "square");
    let input = request.frames()[0].as_device().expect("it was sent from the device");
    assert_eq!(input.len(), COUNT as usize * size_of::<f32>());

    // A pool buffer is sent where it lies. `read` and `write` lend cudarc views, and note the work
    // that is queued on them.
    let mut output = context.device_pool()?.alloc(input.len())?;
    let launched = input.read(&stream, |input: CudaView<'_, f32>| {
        output.write(&stream, |mut output: CudaViewMut<'_, f32>| {
            let mut launch = stream.launch_builder(&square);
            launch.arg(&input).arg(&mut output);
            // SAFETY: the kernel takes these two pointers, and each has an `f32` for every thread.
            unsafe { launch.launch(LaunchConfig::for_num_elems(COUNT)) }
        })
    })?; // Fails if the input cannot be viewed as `f32`s on this stream.
    let launched = launched?; // The same for the output.
    launched?; // The kernel's own launch.

    endpoint.send(SQUARES, output).await?;
    Ok(endpoint.close().await?)
}
