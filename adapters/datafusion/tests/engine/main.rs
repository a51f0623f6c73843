//! The adapter within the engine, between real worker processes.

mod cluster;
mod log;
mod pool;
mod queries;
mod streams;
mod worker;

use std::time::Duration;

/// Of each runtime.
const THREADS: usize = 2;

/// Runs a test under a deadline, unless this process was started as a worker.
fn run(test: impl Future<Output = ()>) {
    log::capture();
    worker::serve_if_asked();
    runtime().block_on(async {
        tokio::time::timeout(Duration::from_secs(180), test).await.expect("the test timed out");
    });
}

fn runtime() -> tokio::runtime::Runtime {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(THREADS).thread_stack_size(16 << 20).enable_all().build().unwrap()
}

/// Waits for what other processes bring about. The test's deadline bounds it.
async fn until(mut is_met: impl FnMut() -> bool) {
    while !is_met() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
