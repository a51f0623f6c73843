//! Everything that calls CUDA. It uses only the driver API, and only primary contexts.

mod copy;
mod driver;
mod event;
mod ipc;
mod kernel;
#[cfg(test)]
mod tests;
mod views;
mod watcher;

pub(super) use copy::{copy, copy_pieces};
pub use driver::cuda_device_count;
pub(crate) use driver::{Device, bind_thread, finish_gpu_work};
pub(super) use event::Event;
pub(super) use watcher::drop_finished;
