//! Python processes, and connections to them.

use std::fs::File;
use std::io::{self, BufRead};
use std::net::SocketAddr;
use std::process::Stdio;
use std::time::Duration;
use std::{env, thread};

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use ucx_comm::dask::Comm;
use ucx_comm::{Address, Context, Endpoint, MemoryKind};

use crate::support::{LOOPBACK, QUICK_START, Runner};

/// Runs a test, with time for Python to start several times on a busy machine.
pub fn run(body: impl Future<Output = ()>) {
    Runner::new().deadline(Duration::from_secs(240)).run(body);
}

/// Plays `body` against a scenario that uses ucxx, once with each side listening.
pub fn with_ucxx(scenario: &str, memory: MemoryKind, body: impl AsyncFn(&Context, &Endpoint)) {
    run(async {
        for listening in Listening::BOTH {
            let context = Context::new().unwrap();
            let mut command = peer(scenario);
            command.args((memory == MemoryKind::Device).then_some("--cupy"));
            let (python, endpoint) = listening.connect(&context, command).await;
            body(&context, &endpoint).await;
            python.finish().await;
        }
    });
}

/// The same for a scenario that uses a Dask comm.
pub fn with_dask(scenario: &str, memory: MemoryKind, body: impl AsyncFn(&mut Comm)) {
    with_ucxx(scenario, memory, async |_, endpoint| {
        body(&mut Comm::handshake(endpoint.clone()).await.unwrap()).await;
    });
}

/// Which side listens.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Listening {
    Rust,
    Python,
}

impl Listening {
    pub const BOTH: [Self; 2] = [Self::Rust, Self::Python];

    pub async fn connect(self, context: &Context, command: Command) -> (Python, Endpoint) {
        eprintln!("{self:?} listens");
        match self {
            Self::Rust => {
                let listener = context.listen(LOOPBACK).await.unwrap();
                let mut python = Python::dial(command, listener.local_addr());
                let endpoint = tokio::select! {
                    biased;
                    endpoint = listener.accept() => endpoint.unwrap(),
                    status = python.child.wait() => panic!("Python never connected: {status:?}"),
                };
                (python, endpoint)
            }
            Self::Python => {
                let mut python = Python::start(command);
                let address = python.hear().await.parse::<Address>().unwrap();
                (python, context.connect(address.as_str()).await.unwrap())
            }
        }
    }
}

/// The command that plays `module.scenario` of `peers/`.
pub fn peer(scenario: &str) -> Command {
    peer_in("UCX_COMM_TEST_PYTHON", scenario)
}

/// The same, with the interpreter that `variable` names.
pub fn peer_in(variable: &str, scenario: &str) -> Command {
    let mut command = Command::new(required(variable));
    command.args(["tests/python/peers/peer.py", scenario]);
    command
}

/// The value of one of the variables that `scripts/test-env` sets.
pub fn required(variable: &str) -> String {
    env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set; run scripts/test"))
}

/// A Python process, which is killed when this is dropped. Its errors go to the test's output.
pub struct Python {
    child: Child,
    input: ChildStdin,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Python {
    /// Starts a peer that connects to `listener`.
    pub fn dial(mut command: Command, listener: SocketAddr) -> Self {
        command.arg(format!("--port={}", listener.port()));
        Self::start(command)
    }

    pub fn start(mut command: Command) -> Self {
        command.env("UCX_LOG_FILE", "stderr").env("UCX_WARN_UNUSED_ENV_VARS", "n");
        command.env("UCX_NET_DEVICES", "lo").env("PYTHONDONTWRITEBYTECODE", "1");
        command.envs([QUICK_START]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().expect("cannot start Python");

        let errors = child.stderr.take().unwrap().into_owned_fd().unwrap();
        thread::spawn(move || {
            for line in io::BufReader::new(File::from(errors)).lines().map_while(Result::ok) {
                eprintln!("[python] {line}");
            }
        });
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { input: child.stdin.take().unwrap(), child, lines }
    }

    pub async fn tell(&mut self, line: &str) {
        self.input.write_all(format!("{line}\n").as_bytes()).await.unwrap();
    }

    pub async fn hear(&mut self) -> String {
        self.lines.next_line().await.unwrap().expect("Python has exited")
    }

    /// Waits for the scenario to pass. The process stays up.
    pub async fn done(&mut self) {
        assert_eq!(self.hear().await, "done");
    }

    /// Waits for the scenario to pass, and then for a clean exit.
    pub async fn finish(mut self) {
        self.done().await;
        self.exit().await;
    }

    /// Ends the process's input, and waits for a clean exit.
    pub async fn exit(mut self) {
        drop(self.input);
        let status = self.child.wait().await.unwrap();
        assert!(status.success(), "Python failed ({status})");
    }

    pub async fn kill(mut self) {
        self.child.kill().await.unwrap();
    }
}
