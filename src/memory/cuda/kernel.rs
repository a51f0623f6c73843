//! Loading the copy kernel.
//!
//! CUDA loads a module only once every running kernel has finished. So this is kept apart from
//! opening the GPU, which a send does on its caller's thread.

use std::sync::OnceLock;
use std::thread;

use cudarc::driver::{result, sys};
use futures::channel::oneshot;

use super::driver::Doing;
use crate::memory::Device;
use crate::{Result, error};

const PTX: &str = concat!(include_str!("copy.ptx"), "\0");

/// `copy_pieces` on one GPU, loaded when it is first wanted.
pub(super) struct Kernel {
    device: Device,
    function: OnceLock<Result<Function>>,
}

#[derive(Clone, Copy)]
pub(super) struct Function(pub(super) sys::CUfunction);

// SAFETY: CUDA's handles can be used from any thread.
unsafe impl Send for Function {}
// SAFETY: as above, and concurrently.
unsafe impl Sync for Function {}

impl Kernel {
    pub(super) fn new(device: Device) -> Self {
        Self { device, function: OnceLock::new() }
    }

    /// Waits for the kernel, without blocking this thread.
    pub(super) async fn loaded(&'static self) -> Result<Function> {
        if let Some(function) = self.function.get() {
            return function.clone();
        }
        let (sender, loaded) = oneshot::channel();
        thread::Builder::new().spawn(move || drop(sender.send(self.load()))).map_err(|cause| {
            error!(Other from cause, "cannot start a thread to load the copy kernel: {cause}")
        })?;
        loaded.await.map_err(|_| error!(Cuda, "the thread that loads the copy kernel panicked"))?
    }

    pub(super) fn load(&self) -> Result<Function> {
        let load = || {
            let _context = self.device.enter()?;
            // SAFETY: the image is PTX that ends with a zero, and the module is never unloaded.
            let function = unsafe {
                result::module::load_data(PTX.as_ptr().cast())
                    .and_then(|module| result::module::get_function(module, c"copy_pieces".into()))
            };
            function
                .map(Function)
                .doing("loading the copy kernel, which needs a driver for CUDA 12")
        };
        self.function.get_or_init(load).clone()
    }
}
