//! Runs a test's body against a deadline.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, process, thread};

use async_channel::{Receiver, Sender};
use futures::FutureExt;
use tokio::runtime::Builder;
use tokio::time::{sleep, timeout};

use super::process::{is_child, test_name};

/// Runs `body` on a current-thread runtime, for a minute at most.
pub fn run<T>(body: impl Future<Output = T>) -> T {
    Runner::new().run(body)
}

/// Chooses `quick`, unless `TEST_FULL_COUNTS` is set.
pub fn count<T>(quick: T, full: T) -> T {
    if env::var_os("TEST_FULL_COUNTS").is_some() { full } else { quick }
}

/// A deadline that only catches hangs, made longer for an emulated machine.
pub fn patiently(deadline: Duration) -> Duration {
    if env::var_os("TEST_EMULATED").is_some() { 5 * deadline } else { deadline }
}

/// How to run a test's body.
#[derive(Clone, Copy, Debug)]
pub struct Runner {
    deadline: Duration,
    flavor: Flavor,
}

impl Runner {
    pub fn new() -> Self {
        Self { deadline: Duration::from_secs(60), flavor: Flavor::CurrentThread }
    }

    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    pub fn flavor(self, flavor: Flavor) -> Self {
        Self { flavor, ..self }
    }

    /// Runs `body`, and panics if a child fails or the deadline passes first.
    pub fn run<T>(self, body: impl Future<Output = T>) -> T {
        assert!(!is_child(), "declare every role before the test's first `run`");
        let (report, failures) = FAILURES.with(Clone::clone);
        let _watchdog = watchdog(patiently(self.deadline), report);
        let output = self.flavor.block_on(async {
            tokio::select! {
                biased;
                failure = failures.recv() => panic!("{}", failure.unwrap()),
                output = body => output,
            }
        });
        if let Ok(failure) = failures.try_recv() {
            panic!("{failure}");
        }
        output
    }
}

/// The executor that a process runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    CurrentThread,
    MultiThread,
    /// The `futures` crate's executor, with no tokio runtime in sight.
    NoRuntime,
}

impl Flavor {
    pub fn block_on<T>(self, future: impl Future<Output = T>) -> T {
        let runtime = match self {
            Self::CurrentThread => Builder::new_current_thread().enable_all().build(),
            Self::MultiThread => Builder::new_multi_thread().worker_threads(4).enable_all().build(),
            Self::NoRuntime => return futures::executor::block_on(future),
        };
        runtime.unwrap().block_on(future)
    }
}

/// Reports the deadline, unless the returned value is dropped first.
///
/// A body that blocks its thread never sees the report. Only ending the process stops that one.
fn watchdog(deadline: Duration, report: Sender<String>) -> mpsc::Sender<()> {
    const GRACE: Duration = Duration::from_secs(20);

    let test = test_name();
    let (guard, finished) = mpsc::channel();
    thread::spawn(move || {
        if finished.recv_timeout(deadline) != Err(RecvTimeoutError::Timeout) {
            return;
        }
        let _ = report.try_send(format!("the test ran past its deadline of {deadline:?}"));
        if finished.recv_timeout(GRACE) == Err(RecvTimeoutError::Timeout) {
            // `eprintln!` would be captured, and lost with the process.
            let _ = writeln!(io::stderr(), "{test} has blocked its thread past its deadline");
            process::abort();
        }
    });
    guard
}

/// Where to say that the current thread's test has failed.
pub(super) fn failure_report() -> Sender<String> {
    FAILURES.with(|(report, _)| report.clone())
}

thread_local! {
    static FAILURES: (Sender<String>, Receiver<String>) = async_channel::unbounded();
}

/// Awaits `future`, which must take less than `limit`.
#[track_caller]
pub fn within<T>(limit: Duration, future: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    timeout(limit, future)
        .map(move |result| result.unwrap_or_else(|_| panic!("{caller}: took over {limit:?}")))
}

/// Polls `future` for a while, and asserts that it does not finish. Pass `&mut` to keep it.
#[track_caller]
pub fn assert_pending<T>(future: impl Future<Output = T>) -> impl Future<Output = ()> {
    let caller = std::panic::Location::caller();
    timeout(Duration::from_millis(200), future)
        .map(move |result| assert!(result.is_err(), "{caller}: finished, and should have waited"))
}

/// Waits for a state that nothing announces, such as a counter's value.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) -> impl Future<Output = ()> {
    within(patiently(Duration::from_secs(20)), async move {
        while !condition() {
            sleep(Duration::from_millis(2)).await;
        }
    })
}
