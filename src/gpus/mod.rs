//! Finds this host's GPUs and plans one worker process for each.
//!
//! Everything here asks NVML, so it creates no CUDA context and is safe to call in a launcher that
//! will never use a GPU itself. A host without NVIDIA's driver has no GPUs; that is not an error.
//!
//! ```no_run
//! use std::process::Command;
//! use ucx_comm::gpus;
//!
//! # fn main() -> std::io::Result<()> {
//! for plan in gpus::plan(&gpus::visible()?, [10, 0, 0, 7].into())? {
//!     let mut command = Command::new("my-worker");
//!     plan.apply(&mut command);
//!     command.spawn()?;
//! }
//! # Ok(())
//! # }
//! ```

use std::{env, io};

mod gpu;
mod network;
mod nvml;
mod selection;
mod worker_plan;

pub use gpu::Gpu;
pub use worker_plan::{WorkerPlan, plan};

use nvml::Driver;

const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// Lists the GPUs that this process may use, in the order of their CUDA ordinals.
///
/// That is [`select`] applied to `CUDA_VISIBLE_DEVICES`, or [`all`] if it is not set.
///
/// # Errors
///
/// Fails if the driver is present but cannot be queried.
pub fn visible() -> io::Result<Vec<Gpu>> {
    match env::var_os(VISIBLE_DEVICES) {
        Some(list) => select(&list.to_string_lossy()),
        None => all(),
    }
}

/// Lists the GPUs that a value of `CUDA_VISIBLE_DEVICES` names.
///
/// Entries are indices into [`all`], UUIDs or unambiguous prefixes of them, and the names of MIG
/// instances. As in CUDA, the list ends before the first entry that names no GPU, so `""`, `"-1"`
/// and `"NoDevFiles"` select nothing.
///
/// CUDA itself numbers the fastest GPU first. On a host with several models, set
/// `CUDA_DEVICE_ORDER=PCI_BUS_ID` to make its indices agree with these.
///
/// # Errors
///
/// Fails if the driver is present but cannot be queried, or if the list names a GPU twice.
pub fn select(list: &str) -> io::Result<Vec<Gpu>> {
    let Some(driver) = Driver::load()? else { return Ok(Vec::new()) };
    selection::select(list, &driver.gpus()?, |name| driver.mig_instance(name))
}

/// Lists every GPU of this host in PCI bus order, whatever `CUDA_VISIBLE_DEVICES` says.
///
/// # Errors
///
/// Fails if the driver is present but cannot be queried.
pub fn all() -> io::Result<Vec<Gpu>> {
    Driver::load()?.map_or(Ok(Vec::new()), |driver| driver.gpus())
}
