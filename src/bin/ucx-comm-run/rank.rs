//! One rank's process, and those that it starts.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::{fmt, io};

use anyhow::{Context, Result, anyhow};
use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpid, getppid, kill_process_group,
    set_parent_process_death_signal, waitid,
};

use crate::output::Output;

/// It leads a process group, so that a signal also reaches what a wrapper script has started. Dropping
/// it kills that group. Only then is it reaped, so until then its id cannot be another process's.
pub struct Rank(Child);

impl Rank {
    /// Call this on the main thread: the kernel ties a child to the thread that started it.
    pub fn start(rank: usize, mut command: Command, output: &Output) -> Result<Self> {
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        die_with_launcher(&mut command);
        let mut started = Self(command.spawn().map_err(|cause| {
            let remedy = match cause.kind() {
                io::ErrorKind::NotFound => "give its path, or add its folder to PATH",
                io::ErrorKind::PermissionDenied => "check that it is an executable file",
                _ => "check the program, and the limits on open files and processes",
            };
            anyhow!("cannot start {:?} as rank {rank}: {cause}; {remedy}", command.get_program())
        })?);
        output
            .relay(rank, &mut started.0)
            .with_context(|| format!("cannot read the output of rank {rank}; start fewer ranks"))?;
        Ok(started)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// `None` while it runs.
    pub fn end(&self) -> Result<Option<End>> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::Pid(Pid::from_child(&self.0)), options)?;
        Ok(status.and_then(|status| {
            status.exit_status().map(End::Exited).or(status.terminating_signal().map(End::Killed))
        }))
    }

    pub fn signal(&self, signal: Signal) {
        // It fails only if nothing is left that we may signal.
        let _ = kill_process_group(Pid::from_child(&self.0), signal);
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        // It may have moved to another group.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[allow(unsafe_code)]
fn die_with_launcher(command: &mut Command) {
    let launcher = getpid();
    let bind = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // A launcher that died before that call sent no signal.
        if getppid() == Some(launcher) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: between fork and exec, the closure makes two system calls. It neither allocates nor
    // takes a lock.
    unsafe { command.pre_exec(bind) };
}

/// How a process ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Exited(i32),
    Killed(i32),
}

impl End {
    /// As a shell gives it.
    pub fn status(self) -> u8 {
        match self {
            Self::Exited(code) => code as u8,
            Self::Killed(signal) => 128 + signal as u8,
        }
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exited(code) => write!(f, "exited with status {code}"),
            Self::Killed(signal) => write!(f, "died: {}", ExitStatus::from_raw(signal)),
        }
    }
}
