//! Keeping UCX's workers moving: their locks, the tasks that drive them, and waiting.

#![forbid(unsafe_code)]

mod alarm;
mod blocking;
mod core;
mod deferred;
mod driver;
mod endpoint;
mod engine;
mod hang_up;
mod inert;
mod job;
mod listener;
pub(crate) mod pace;
mod poller;
mod session_ref;
mod sessions;
mod spin;
mod thread_waiter;
mod wait;

pub(crate) use blocking::spawn_blocking;
pub(crate) use deferred::Deferred;
pub(crate) use endpoint::Endpoint;
pub(crate) use engine::{Engine, WaitMode};
pub(crate) use hang_up::HeldHangUp;
pub(crate) use inert::Inert;
pub(crate) use job::Job;
pub(crate) use listener::{Listener, Request};
pub(crate) use poller::Poller;
pub(crate) use session_ref::{Io, SessionRef, WaitReason, Waitable, Waiter};
pub(crate) use sessions::Session;
pub(crate) use thread_waiter::ThreadWaiter;
pub(crate) use wait::{WaitKey, WaitQueue};

use crate::process::fork;
use crate::{Error, error};

/// The error of an operation whose context's runtime has gone.
pub(crate) fn shutdown() -> Error {
    if fork::has_inherited_ucx() {
        return fork::refusal();
    }
    error!(
        Shutdown,
        "the context's driver has stopped; keep the tokio runtime that built the context running, \
         with its I/O and time drivers enabled, or build it with `dedicated_thread(true)`"
    )
}
