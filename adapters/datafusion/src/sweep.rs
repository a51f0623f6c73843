//! Has a worker let go of the tasks that have ended.
//!
//! The worker keeps its tasks in a cache, which frees what is removed from it only during later
//! look-ups. Until then a cancelled task's plan lives on, with its memory, its unread streams, and
//! whatever computes beneath a `RepartitionExec`. On an idle worker that is for ever.

use std::time::Duration;

use datafusion_distributed::{ExecuteTaskRequest, ProducerHead, TaskKey, Worker};
use tokio::time::{sleep, timeout};
use uuid::Uuid;

/// The cache tidies up at most every 300 ms.
const PERIOD: Duration = Duration::from_millis(350);

/// Keeps looking up a task that no query has, which is the only look-up that a worker offers.
pub(crate) async fn sweep(worker: Worker) {
    loop {
        let request = ExecuteTaskRequest {
            task_key: TaskKey { query_id: Uuid::nil(), stage_id: 0, task_number: 0 },
            target_partition_start: 0,
            target_partition_end: 0,
            producer_head: ProducerHead::None,
        };
        // It waits for a plan that never comes.
        let _ = tokio::join!(timeout(PERIOD, worker.execute_task(request)), sleep(PERIOD));
    }
}
