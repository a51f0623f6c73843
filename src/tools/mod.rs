//! What this package's binaries share. Not a stable API.
//!
//! Each binary starts as a launcher, which parses the flags, runs copies of itself as
//! [`Children`], and reports what they measured. [`run`] tells the two roles apart.

mod build;
mod children;
mod fetch;
mod installation;
mod inventory;
pub mod page;
mod parent;
mod pattern;
mod rdma;
mod text;

use std::io;
use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

pub use build::Build;
pub use children::Children;
pub use fetch::fetch_ucx;
pub use installation::{Difference, Installation};
pub use inventory::Inventory;
pub use parent::Parent;
pub use pattern::Pattern;
pub use rdma::{own_address, rdma_obstacle};
pub use text::{Table, Text, format_bytes, format_rate, print, print_json, progress_bar};

/// How long a launcher that has failed waits to learn of a signal that caused it.
const SIGNAL_DELAY: Duration = Duration::from_millis(20);

/// The whole of `main`: runs `child` if [`Children::spawn`] started this process, and `launcher`
/// otherwise, on a current-thread runtime.
///
/// An error from either is printed once, by the launcher. SIGINT and SIGTERM cancel the launcher,
/// which ends its children.
pub fn run(
    launcher: impl AsyncFnOnce() -> Result<()>,
    child: impl AsyncFnOnce(&mut Parent) -> Result<()>,
) -> ExitCode {
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(io::stderr)
        .with_target(false)
        .without_time()
        .init();

    let outcome = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = outcome.map_err(Into::into).and_then(|runtime| {
        runtime.block_on(async {
            match Parent::attach()? {
                Some(parent) => parent.serve(child).await,
                None => until_interrupted(launcher()).await,
            }
        })
    });
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {}", describe(&error));
        ExitCode::FAILURE
    })
}

async fn until_interrupted(launcher: impl Future<Output = Result<()>>) -> Result<ExitCode> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut signalled = pin!(async {
        tokio::select! {
            _ = interrupt.recv() => libc::SIGINT,
            _ = terminate.recv() => libc::SIGTERM,
        }
    });
    let number = tokio::select! {
        biased;
        number = &mut signalled => number,
        result = launcher => match result {
            Ok(()) => return Ok(ExitCode::SUCCESS),
            // Ctrl-C reaches the children too, and their deaths can be heard of before it is.
            Err(error) => timeout(SIGNAL_DELAY, signalled).await.map_err(|_| error)?,
        },
    };
    eprintln!("interrupted");
    Ok(ExitCode::from(128 + number as u8))
}

/// The error and its causes, as far as the library's error, whose text already names its own.
pub fn describe(error: &anyhow::Error) -> String {
    let causes = error.chain().position(|cause| cause.is::<crate::Error>()).unwrap_or(usize::MAX);
    let texts = error.chain().take(causes.saturating_add(1)).map(ToString::to_string);
    texts.collect::<Vec<_>>().join(": ")
}
