//! Runs a program under a deadline, and looks at what it printed.

use std::ffi::OsStr;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, Command};

use crate::quick_start::QUICK_START;

/// `local-send-recv` with flags that are split at spaces.
pub fn send_recv(flags: &str) -> Command {
    let mut command = program(env!("CARGO_BIN_EXE_local-send-recv"));
    command.args(flags.split_whitespace());
    command
}

/// `ucx-comm-info` with flags that are split at spaces.
pub fn info(flags: &str) -> Command {
    let mut command = program(env!("CARGO_BIN_EXE_ucx-comm-info"));
    command.args(flags.split_whitespace());
    command
}

/// A program that is confined to the loopback interface, sees no GPU, and dies with its handle.
pub fn program(path: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(path);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"UCX_"))
    {
        command.env_remove(name);
    }
    command.env("UCX_NET_DEVICES", "lo").env("CUDA_VISIBLE_DEVICES", "").envs([QUICK_START]);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

pub async fn run(command: &mut Command) -> Output {
    finish(command.spawn().unwrap()).await
}

pub async fn finish(child: Child) -> Output {
    let output = in_time(child.wait_with_output()).await.unwrap();
    Output {
        status: output.status,
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

/// Starts a server, Rust's or Python's, and returns it with the port that it prints.
pub async fn serve(command: &mut Command) -> (Child, u16) {
    let mut server = command.args(["--server-only", "-s", "127.0.0.1"]).spawn().unwrap();
    let stdout = server.stdout.as_mut().unwrap();
    read_through(stdout, "Server Running at 127.0.0.1:").await;
    let port = read_through(stdout, "\n").await.trim().parse().unwrap();
    (server, port)
}

/// Makes a client, Rust's or Python's, of `command`.
pub fn client_of(port: u16, command: &mut Command) -> &mut Command {
    command.args(["--client-only", "-s", "127.0.0.1", "-p", &port.to_string()])
}

/// Reads up to the end of `marker`, and no further.
pub async fn read_through(reader: &mut (impl AsyncRead + Unpin), marker: &str) -> String {
    let mut text = Vec::new();
    while !text.ends_with(marker.as_bytes()) {
        match in_time(reader.read_u8()).await {
            Ok(byte) => text.push(byte),
            Err(error) => panic!("no {marker:?} in {:?}: {error}", String::from_utf8_lossy(&text)),
        }
    }
    String::from_utf8_lossy(&text).into()
}

pub async fn in_time<F: Future>(future: F) -> F::Output {
    tokio::time::timeout(Duration::from_secs(180), future).await.expect("the deadline passed")
}

#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn succeeded(&self) -> &Self {
        assert!(self.status.success(), "{self:#?}");
        self
    }

    /// Stdout, which must be one JSON value and nothing else.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }

    /// The value of the report's first row with this key.
    #[track_caller]
    pub fn row(&self, key: &str) -> &str {
        let start = format!("{key:<25} | ");
        let value = self.stdout.lines().find_map(|line| line.strip_prefix(&start));
        value.unwrap_or_else(|| panic!("no row {key:?} in {self:#?}"))
    }

    /// Asserts an orderly failure with one error, which holds `words`.
    #[track_caller]
    pub fn failed_with(&self, words: &str) {
        assert!(matches!(self.status.code(), Some(1 | 2)), "{self:#?}");
        let errors: Vec<_> =
            self.stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        assert_eq!(errors.len(), 1, "{self:#?}");
        assert!(self.stderr.contains(words), "no {words:?} in {self:#?}");
        assert!(!self.stderr.contains("panicked"), "{self:#?}");
    }
}
