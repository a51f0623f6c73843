//! Child processes.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, PipeReader};
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::panic::{self, Location};
use std::process::{self, Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, thread};

use async_channel::Sender;
use futures::channel::oneshot;
use futures::future::{FutureExt, Shared};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::runner::failure_report;
use super::{Control, Flavor, QUICK_START};

/// Holds, in a child, the source location of the role that it plays.
const ROLE: &str = "TEST_PEER_ROLE";
/// Holds, in a child, the id of the test's process.
const PARENT: &str = "TEST_PEER_PARENT";

/// What a child process does, given an argument of type `A`.
#[derive(Debug)]
pub struct Role<A> {
    test: String,
    location: String,
    env: Vec<(OsString, Option<OsString>)>,
    wrapper: Vec<OsString>,
    report: Sender<String>,
    argument: PhantomData<fn(A)>,
}

impl<A: Serialize + DeserializeOwned> Role<A> {
    /// Declares a role that runs on a current-thread runtime. In its child, this never returns.
    #[track_caller]
    pub fn new(body: impl AsyncFnOnce(Control, A)) -> Self {
        Self::on(Flavor::CurrentThread, body)
    }

    /// Declares a role that runs on the given executor.
    #[track_caller]
    pub fn on(flavor: Flavor, body: impl AsyncFnOnce(Control, A)) -> Self {
        let location = Location::caller().to_string();
        if env::var(ROLE).is_ok_and(|role| role == location) {
            play(flavor, body);
        }
        Self {
            test: test_name(),
            location,
            env: Vec::new(),
            wrapper: Vec::new(),
            report: failure_report(),
            argument: PhantomData,
        }
    }

    /// The same role, with a variable set in its environment.
    pub fn env(&self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        let mut role = self.clone();
        role.env.push((name.as_ref().into(), Some(value.as_ref().into())));
        role
    }

    /// The same role, with a variable missing from its environment.
    pub fn env_remove(&self, name: impl AsRef<OsStr>) -> Self {
        let mut role = self.clone();
        role.env.push((name.as_ref().into(), None));
        role
    }

    /// The same role, started by a command that ends in `exec`, such as `prlimit --nofile=256`.
    pub fn under(&self, wrapper: impl IntoIterator<Item: Into<OsString>>) -> Self {
        Self { wrapper: wrapper.into_iter().map(Into::into).collect(), ..self.clone() }
    }

    /// Starts a child. It is killed when the `Peer` is dropped, or the calling thread ends.
    pub fn spawn(&self, argument: A) -> Peer {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (output, output_writer) = io::pipe().unwrap();
        let child = self
            .command()
            .stdin(OwnedFd::from(theirs))
            .stdout(output_writer.try_clone().unwrap())
            .stderr(output_writer)
            .spawn()
            .expect("cannot start a peer");
        let control = Control::new(ours);
        control.tell(argument);
        Peer::watch(child, control, output, self.report.clone())
    }

    fn command(&self) -> Command {
        let mut words = self.wrapper.iter().cloned().chain([env::current_exe().unwrap().into()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).arg(&self.test);
        command.args(["--exact", "--include-ignored", "--nocapture", "--quiet"]);
        command.env(ROLE, &self.location).env(PARENT, process::id().to_string());
        command.envs([QUICK_START]);
        for (name, value) in &self.env {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }
}

impl<A> Clone for Role<A> {
    fn clone(&self) -> Self {
        Self {
            test: self.test.clone(),
            location: self.location.clone(),
            env: self.env.clone(),
            wrapper: self.wrapper.clone(),
            report: self.report.clone(),
            argument: PhantomData,
        }
    }
}

/// The whole life of a child.
fn play<A: DeserializeOwned>(flavor: Flavor, body: impl AsyncFnOnce(Control, A)) -> ! {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    // A parent in another PID namespace has no id.
    if parent_id() != 0 && env::var(PARENT) != Ok(parent_id().to_string()) {
        process::exit(1); // The test ended before the signal was asked for.
    }
    // Most of UCX's descriptors are inherited, and those of other tests would count against this one.
    #[expect(unsafe_code)]
    // SAFETY: nothing in this process has opened a descriptor yet.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0)
    };
    // A panic in any task or thread is a failure, even if something would have caught it.
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        print(info);
        process::exit(101);
    }));

    let parent = Control::new(io::stdin().as_fd().try_clone_to_owned().unwrap().into());
    flavor.block_on(async {
        let argument = parent.hear().await;
        body(parent.clone(), argument).await;
    });
    process::exit(0)
}

/// A running child. It dereferences to the [`Control`] that talks to it.
///
/// If it exits with a failure that the test did not ask for, the test fails.
#[derive(Debug)]
pub struct Peer {
    control: Control,
    process: Arc<Process>,
    exit: Shared<oneshot::Receiver<ExitStatus>>,
}

#[derive(Debug)]
struct Process {
    pid: Pid,
    /// `None` once reaped, when the id may be another process's.
    child: Mutex<Option<Child>>,
    may_fail: AtomicBool,
    output: Mutex<String>,
}

impl Peer {
    fn watch(child: Child, control: Control, output: PipeReader, report: Sender<String>) -> Self {
        let process = Arc::new(Process {
            pid: Pid::from_child(&child),
            child: Mutex::new(Some(child)),
            may_fail: AtomicBool::new(false),
            output: Mutex::default(),
        });
        let (exited, exit) = oneshot::channel();
        let watched = process.clone();
        thread::spawn(move || {
            watched.relay(output);
            let status = watched.reap();
            if !status.success() && !watched.may_fail.load(Ordering::SeqCst) {
                let _ = report.try_send(format!("peer {} failed ({status})", watched.pid));
            }
            let _ = exited.send(status);
        });
        Self { control, process, exit: exit.shared() }
    }

    /// Waits for the child to finish its role.
    pub async fn join(&self) {
        let status = self.exit.clone().await.unwrap();
        assert!(status.success(), "peer {} failed ({status})", self.id());
    }

    /// Sends `SIGKILL`, and waits until the child is gone.
    pub async fn kill(&self) {
        self.allow_failure();
        self.signal(Signal::KILL);
        self.status().await;
    }

    /// Lets the child end in any way without failing the test.
    pub fn allow_failure(&self) {
        self.process.may_fail.store(true, Ordering::SeqCst);
    }

    /// Waits for the child to end, and says how it did.
    pub async fn status(&self) -> ExitStatus {
        self.exit.clone().await.unwrap()
    }

    /// Sends `SIGSTOP`, and returns once all the child's threads have stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        self.process.wait_for(WaitIdOptions::STOPPED | WaitIdOptions::EXITED);
    }

    /// Sends `SIGCONT`.
    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(child) = &*self.process.child.lock() {
            rustix::process::kill_process(Pid::from_child(child), signal).unwrap();
        }
    }

    pub fn is_running(&self) -> bool {
        self.process.child.lock().is_some()
    }

    pub fn id(&self) -> u32 {
        self.process.pid.as_raw_pid().cast_unsigned()
    }

    /// What the child has printed so far, on either stream. It is complete once the child has ended.
    pub fn output(&self) -> String {
        self.process.output.lock().clone()
    }
}

impl Deref for Peer {
    type Target = Control;

    fn deref(&self) -> &Control {
        &self.control
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.allow_failure();
        self.signal(Signal::KILL);
        self.process.wait_for(WaitIdOptions::EXITED);
    }
}

impl Process {
    /// Copies the child's output into the test's, which libtest shows if the test fails.
    fn relay(&self, output: PipeReader) {
        for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line);
            if !matches!(&*line, "" | "running 1 test") {
                eprintln!("[peer {}] {line}", self.pid);
                self.output.lock().extend([&*line, "\n"]);
            }
        }
    }

    fn reap(&self) -> ExitStatus {
        self.wait_for(WaitIdOptions::EXITED);
        self.child.lock().take().unwrap().wait().unwrap()
    }

    /// Blocks until the child is in one of `states`, or has been reaped.
    fn wait_for(&self, states: WaitIdOptions) {
        let _ = rustix::io::retry_on_intr(|| {
            rustix::process::waitid(WaitId::Pid(self.pid), states | WaitIdOptions::NOWAIT)
        });
    }
}

pub(super) fn is_child() -> bool {
    env::var_os(ROLE).is_some()
}

/// libtest names each test's thread after the test.
pub(super) fn test_name() -> String {
    thread::current().name().expect("not on a test's thread").to_owned()
}
