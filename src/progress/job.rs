//! Operations of several steps, which finish whatever becomes of the task that started them.

use std::pin::Pin;
use std::task::{Context, Poll};

use async_task::{FallibleTask, Task};

/// Observes a future that an engine owns. Dropping this leaves it running.
pub(crate) struct Job<T>(Option<FallibleTask<T>>);

impl<T> Job<T> {
    pub(super) fn new(task: Task<T>) -> Self {
        Self(Some(task.fallible()))
    }

    pub(super) fn is_finished(&self) -> bool {
        self.0.as_ref().is_some_and(FallibleTask::is_finished)
    }
}

impl<T> Future for Job<T> {
    type Output = Option<T>;

    /// For other jobs, which must not progress the worker themselves.
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        Pin::new(self.0.as_mut().expect("only `drop` takes the task")).poll(cx)
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        if let Some(task) = self.0.take() {
            task.detach();
        }
    }
}
