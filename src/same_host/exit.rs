//! Waiting for another process to be gone, with all that it had queued on a GPU.

use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use tokio::time::sleep;

const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Waits until a process has exited, or `is_over`. If its id passes to another, this only waits longer.
pub(crate) async fn exited_or(process: u32, is_over: impl Fn() -> bool) {
    let mut pause = Duration::from_millis(1);
    while !is_over() && !has_exited(process) {
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// A dying process closes its sockets and its GPU's files in no order. Once all of its threads have
/// ended, it has closed them all.
fn has_exited(process: u32) -> bool {
    let Some(id) = process.try_into().ok().and_then(Pid::from_raw) else { return false };
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let is_zombie = field("State:").is_some_and(|state| state.starts_with('Z'));
    (is_zombie && matches!(field("Threads:"), Some("0" | "1")))
        || test_kill_process(id) == Err(Errno::SRCH)
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn a_process_has_exited_whether_or_not_it_has_been_reaped() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        assert!(!has_exited(child.id()) && !has_exited(0) && !has_exited(u32::MAX));
        child.kill().unwrap();
        timeout(Duration::from_secs(20), exited_or(child.id(), || false)).await.unwrap();
        child.wait().unwrap();
        assert!(has_exited(child.id()));
    }
}
