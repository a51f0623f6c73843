//! Calls that block, each on a thread that ends with it.
//!
//! Tokio's blocking threads linger, and a forked child that drops its runtime would wait for them for
//! ever.

use std::thread::{self, JoinHandle};

use futures::channel::oneshot;
use tokio::runtime::Handle;

use super::shutdown;
use crate::process::fork;
use crate::{Result, error};

/// Starts `work` at the call. `runtime` waits for it when it shuts down, and refuses it afterwards.
pub(crate) fn spawn_blocking<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
    runtime: &Handle,
    work: F,
) -> impl Future<Output = Result<T>> + use<T, F> {
    let (sender, output) = oneshot::channel();
    let started = start(runtime, move || drop(sender.send(work())));
    async move {
        started?;
        output.await.map_err(|_| error!(Other, "a thread of ucx-comm panicked"))
    }
}

fn start(runtime: &Handle, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let (hand_over, thread) = oneshot::channel::<Joined>();
    let (running, ended) = oneshot::channel::<()>();
    runtime.spawn(fork::task(async move {
        let _ = ended.await;
        if let Ok(mut thread) = thread.await {
            thread.0 = None;
        }
    }));
    if hand_over.is_canceled() {
        return Err(shutdown());
    }
    let run = move || {
        work();
        drop(running);
    };
    let thread = thread::Builder::new().name("ucx-comm-work".into()).spawn(run).map_err(
        |cause| error!(Other from cause, "cannot start a thread: {cause}; raise `ulimit -u`"),
    )?;
    let _ = hand_over.send(Joined(Some(thread)));
    Ok(())
}

/// Waits for a thread when dropped.
struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}
