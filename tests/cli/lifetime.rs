//! However a run ends, it leaves no process behind.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use rustix::pty::{self, OpenptFlags};
use tokio::process::Child;

use crate::program::{finish, read_through, send_recv};

/// A run that is in its rounds, as its progress bar on a terminal shows, and would go on for hours.
struct LongRun {
    launcher: Child,
    pid: Pid,
    /// The server and the client.
    children: Vec<Pid>,
    terminal: tokio::fs::File,
}

impl LongRun {
    async fn start() -> Self {
        let terminal = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC);
        let terminal = terminal.unwrap();
        pty::unlockpt(&terminal).unwrap();
        let name = pty::ptsname(&terminal, Vec::new()).unwrap();
        let stderr = File::options().write(true).open(name.to_str().unwrap()).unwrap();

        let launcher = send_recv("-n 1MB --n-warmup-iter 999999990")
            .env("TERM", "xterm")
            .stderr(stderr)
            .process_group(0)
            .spawn()
            .unwrap();
        let mut terminal = File::from(terminal).into();
        read_through(&mut terminal, "/1000000000, ").await;

        let id = launcher.id().unwrap();
        let pid = |text: &str| Pid::from_raw(text.parse().unwrap()).unwrap();
        let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
        let children: Vec<_> = children.split_whitespace().map(pid).collect();
        assert_eq!(children.len(), 2);
        Self { launcher, pid: pid(&id.to_string()), children, terminal }
    }

    async fn ends_with(mut self, code: i32, words: &str) {
        read_through(&mut self.terminal, words).await;
        assert_eq!(finish(self.launcher).await.status.code(), Some(code));
        for child in self.children {
            assert!(!fs::exists(format!("/proc/{child}")).unwrap(), "{child} was left behind");
        }
    }
}

#[tokio::test]
async fn ctrl_c_ends_all_three_processes() {
    let run = LongRun::start().await;
    kill_process_group(run.pid, Signal::INT).unwrap();
    run.ends_with(130, "interrupted").await;
}

#[tokio::test]
async fn a_signal_to_the_launcher_alone_ends_its_children() {
    let run = LongRun::start().await;
    kill_process(run.pid, Signal::TERM).unwrap();
    run.ends_with(143, "interrupted").await;
}

#[tokio::test]
async fn a_child_that_dies_is_named_rather_than_its_peer() {
    for (index, name) in ["server", "client"].into_iter().enumerate() {
        let run = LongRun::start().await;
        let victim = run.children[index];
        kill_process(victim, Signal::KILL).unwrap();
        run.ends_with(1, &format!("error: {name} (pid {victim}) died")).await;
    }
}

#[tokio::test]
async fn the_children_die_with_a_killed_launcher() {
    let mut run = LongRun::start().await;
    kill_process(run.pid, Signal::KILL).unwrap();
    assert_eq!(finish(run.launcher).await.status.signal(), Some(9));
    // Reading a terminal fails once the last process that holds it has gone.
    let mut nowhere = tokio::io::sink();
    let rest = crate::program::in_time(tokio::io::copy(&mut run.terminal, &mut nowhere)).await;
    assert_eq!(rest.unwrap_err().raw_os_error(), Some(libc::EIO));
}
