//! Uses ucx-comm with no runtime of its own, and prints what happened.

use std::ffi::{CStr, c_char};

use futures::executor::block_on;
use ucx_comm::{Context, Message, Result};

/// Has the server at `address` echo a message, asks for a device pool if `task` is `gpu`, and
/// returns an exit status.
pub fn run(task: &str, address: &str) -> u8 {
    println!("panic = {}", if cfg!(panic = "abort") { "abort" } else { "unwind" });
    match block_on(work(task, address)) {
        Ok(()) => 0,
        Err(error) => {
            println!("{:?}: {error}", error.kind());
            1
        }
    }
}

/// [`run`], for a host that has loaded this library.
///
/// # Safety
///
/// Both arguments must be C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plugin_run(task: *const c_char, address: *const c_char) -> u8 {
    // SAFETY: the caller passes C strings.
    let [task, address] = [task, address].map(|text| unsafe { CStr::from_ptr(text) });
    run(&task.to_string_lossy(), &address.to_string_lossy())
}

async fn work(task: &str, address: &str) -> Result<()> {
    let context = Context::new()?;
    let (major, minor, patch) = context.ucx().version();
    println!("UCX {major}.{minor}.{patch} at {:?}", context.ucx().path());

    let endpoint = context.connect(address).await?;
    let sent: Vec<u8> = (0..=250).cycle().take(1 << 20).collect();
    endpoint.send_message(Message::new(&())?.with_frame(sent.clone())).await?;
    let echo = endpoint.recv_message().await?;
    assert!(echo.frames()[0].as_host().is_some_and(|bytes| *bytes == sent), "the echo differs");
    println!("echoed over {:?}", endpoint.transports().host());
    endpoint.close().await?;

    if task == "gpu" {
        context.device_pool()?;
    }
    Ok(())
}
