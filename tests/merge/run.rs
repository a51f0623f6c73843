//! Starts `local-merge` and watches its processes.

use std::fs;
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::time::{sleep, timeout};

use crate::quick_start::QUICK_START;

pub const BINARY: &str = env!("CARGO_BIN_EXE_local-merge");

/// The line with which ucx-py's CI ends.
pub const CI_LINE: &str = "--chunks-per-dev 4 --chunk-size 10000 --rmm-init-pool-size 2097152";

/// A job that runs until something stops it.
pub const ENDLESS: &str = "--chunk-size 200000 --warmup-iter 1000000000";

const DEADLINE: Duration = Duration::from_secs(120);

/// `local-merge` with these flags, confined to loopback.
pub fn command(flags: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(flags.split_whitespace()).env("UCX_NET_DEVICES", "lo").envs([QUICK_START]);
    command
}

/// The JSON report of a run that must succeed.
pub async fn report(flags: &str) -> Value {
    Run::start(command(flags).arg("--json")).finish().await.report()
}

/// A running launcher. Dropping it kills it, and with it its workers.
pub struct Run {
    child: Child,
    stderr: BufReader<ChildStderr>,
    pub pid: i32,
}

impl Run {
    pub fn start(command: &mut Command) -> Self {
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().unwrap();
        let (stderr, pid) = (child.stderr.take().unwrap(), child.id().unwrap() as i32);
        Self { child, stderr: BufReader::new(stderr), pid }
    }

    /// The address that a server announces.
    pub async fn address(&mut self) -> String {
        let mut seen = String::new();
        while within(self.stderr.read_line(&mut seen)).await.unwrap() > 0 {
            if let Some((_, address)) = seen.split_once(" workers at ") {
                return address.trim().into();
            }
        }
        panic!("the server announced no address: {seen}");
    }

    /// Its workers' process ids, once there are `count` and all are well into the job.
    pub async fn busy_workers(&self, count: usize) -> Vec<i32> {
        let busy = |pid: &i32| user_ticks(*pid) >= Some(50);
        until(|| workers_of(self.pid).into_iter().filter(busy).count() == count).await;
        workers_of(self.pid)
    }

    /// Waits for it to exit, and checks that no worker is left.
    pub async fn finish(mut self) -> Finished {
        let mut stderr = String::new();
        let both = async {
            tokio::join!(self.child.wait_with_output(), self.stderr.read_to_string(&mut stderr))
        };
        let output = within(both).await.0.unwrap();
        assert_eq!(workers_of(self.pid), [0; 0], "workers outlived their launcher");
        assert!(!stderr.contains("panicked"), "{stderr}");
        Finished {
            status: output.status,
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr,
        }
    }
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn succeeded(self) -> String {
        assert!(self.status.success(), "{self:?}");
        self.stdout
    }

    /// The report, which must say that the join was right.
    #[track_caller]
    pub fn report(self) -> Value {
        let report: Value = serde_json::from_str(&self.succeeded()).unwrap();
        assert_eq!(report["verified"], true, "{report}");
        assert_eq!(report["rows_joined"], report["rows_expected"]);
        assert_eq!(report["checksum"], report["checksum_expected"]);
        report
    }

    /// Checks that it failed with one error, which says `words`, and reported nothing.
    #[track_caller]
    pub fn failed_with(&self, words: &str) {
        assert!(matches!(self.status.code(), Some(1 | 2)) && self.stdout.is_empty(), "{self:?}");
        let errors = self.stderr.lines().filter(|line| line.starts_with("error: "));
        assert!(errors.count() == 1 && self.stderr.contains(words), "no {words:?} in {self:?}");
    }
}

pub fn kill(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

/// The live processes that were started as workers by `launcher`, oldest first.
fn workers_of(launcher: i32) -> Vec<i32> {
    let arguments = format!("\0--child-of\0{launcher}\0");
    let pids = fs::read_dir("/proc").unwrap().flatten();
    pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|pid| {
            fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|c| c.ends_with(&arguments))
        })
        .collect()
}

pub async fn until(mut condition: impl FnMut() -> bool) {
    within(async {
        while !condition() {
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}

pub async fn within<T>(future: impl Future<Output = T>) -> T {
    timeout(DEADLINE, future).await.expect("the deadline passed")
}

/// Waits until none of these processes has computed for a while.
pub async fn until_idle(pids: &[i32]) {
    let ticks = || pids.iter().map(|&pid| user_ticks(pid)).collect::<Vec<_>>();
    let (mut last, mut since) = (ticks(), Instant::now());
    until(|| {
        let now = ticks();
        if now != last {
            (last, since) = (now, Instant::now());
        }
        since.elapsed() > Duration::from_millis(300)
    })
    .await;
}

fn user_ticks(pid: i32) -> Option<u64> {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.split(' ').nth(13)?.parse().ok()
}
