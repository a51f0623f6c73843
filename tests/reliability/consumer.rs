//! `tests/consumer`, as a program and as a plug-in, with each way of installing UCX and with none.
//!
//! To run these by hand, call `prepare_consumer` from `scripts/test-env` first.

use std::env;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use tempfile::tempdir;
use tokio::process::Command;

use crate::common::{ANY_PORT, echo_server};
use crate::support::{Link, run};

const WHAT_TO_INSTALL: [&str; 4] = ["--fetch-ucx", "pip install", "conda install", "LIBUCX_DIR"];

#[test]
#[ignore = "needs tests/consumer built; run scripts/test"]
fn the_wheel_of_an_active_virtual_environment_works() {
    assert_works("VIRTUAL_ENV", &virtual_environment(), "1.21.0");
}

mod conda {
    use super::*;

    #[test]
    #[ignore = "needs conda-forge's UCX; run scripts/test"]
    fn the_ucx_of_an_active_environment_works() {
        assert_works("CONDA_PREFIX", &path_in("UCX_COMM_TEST_CONDA"), "1.22.0");
    }
}

mod debian_12 {
    use super::*;

    #[test]
    #[ignore = "needs Debian 12's UCX; run scripts/test"]
    fn the_systems_ucx_is_too_old_and_the_error_says_what_to_install() {
        let libraries = path_in("UCX_COMM_TEST_DEBIAN_12");
        let found = format!("UcxUnavailable: UCX 1.13.1 at {:?}", libraries.join("libucp.so.0"));
        for outcome in run_every_way("host", Some(("LD_LIBRARY_PATH", &libraries))) {
            outcome.assert(1, &[&found, "older than 1.18"]);
            outcome.assert(1, &WHAT_TO_INSTALL);
        }
    }
}

mod no_system_ucx {
    use super::*;

    #[test]
    #[ignore = "needs a machine without UCX; run scripts/test"]
    fn the_error_says_what_to_install() {
        for outcome in run_every_way("host", None) {
            outcome.assert(1, &["UcxUnavailable: UCX is not installed"]);
            outcome.assert(1, &WHAT_TO_INSTALL);
        }
    }
}

mod no_libcuda {
    use super::*;

    #[test]
    #[ignore = "needs a machine without libcuda; run scripts/test"]
    fn asking_for_a_device_pool_is_an_error_and_not_an_abort() {
        for outcome in run_every_way("gpu", Some(("VIRTUAL_ENV", &virtual_environment()))) {
            outcome.assert(1, &["panic = abort", "echoed", "Cuda: ", "libcuda.so.1", "install it"]);
        }
    }
}

fn assert_works(variable: &str, prefix: &Path, version: &str) {
    let found = format!("UCX {version} at \"{}/lib/", prefix.display());
    for outcome in run_every_way("host", Some((variable, prefix))) {
        outcome.assert(0, &[&found, "libucp.so.0", "echoed over SharedMemory"]);
    }
}

/// Runs the program, and the plug-in in a host that keeps, unloads or reloads it. `installed` is the
/// only variable that leads to a UCX.
fn run_every_way(task: &str, installed: Option<(&str, &Path)>) -> Vec<Outcome> {
    let mut server = echo_server();
    // Peers need the same release. With a consumer that finds none that works, any will do.
    if let Some((variable @ ("CONDA_PREFIX" | "VIRTUAL_ENV"), prefix)) = installed {
        server = server.env_remove("LIBUCX_DIR").env_remove("CONDA_PREFIX").env(variable, prefix);
    }
    let built = path_in("UCX_COMM_TEST_CONSUMER");
    let hosts = ["keep", "unload", "reload"].map(|mode| {
        let mut host = Command::new(path_in("UCX_COMM_TEST_PYTHON"));
        host.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/consumer/host.py"));
        host.arg(built.join("libplugin.so")).arg(mode);
        (host, if mode == "reload" { 2 } else { 1 })
    });
    let home = tempdir().unwrap();
    run(async {
        let server = server.spawn((Link::SharedMemory, ANY_PORT));
        let address: SocketAddr = server.hear().await;
        let mut outcomes = Vec::new();
        for (mut command, runs) in
            [(Command::new(built.join("consumer")), 1)].into_iter().chain(hosts)
        {
            command.args([task, &address.to_string()]).kill_on_drop(true);
            command.env_clear().envs(installed).env("HOME", home.path());
            // At this level UCX is sure to call, after a reload, the first load's log handler.
            command.env("UCX_NET_DEVICES", "lo").env("UCX_LOG_LEVEL", "debug");
            eprintln!("{:?}", command.as_std());
            let output = command.output().await.unwrap();
            let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
            let name = format!("{:?} ({})", command.as_std(), output.status);
            outcomes.push(Outcome { name, code: output.status.code(), text, runs });
        }
        outcomes
    })
}

struct Outcome {
    name: String,
    code: Option<i32>,
    text: String,
    /// How many times the process ran the consumer.
    runs: usize,
}

impl Outcome {
    /// Asserts the exit code, and that each run printed each of `words`.
    #[track_caller]
    fn assert(&self, code: i32, words: &[&str]) {
        let Self { name, text, runs, .. } = self;
        assert_eq!(self.code, Some(code), "{name} printed:\n{text}");
        for word in words {
            assert!(text.matches(word).count() >= *runs, "{name} left `{word}` out of:\n{text}");
        }
    }
}

fn virtual_environment() -> PathBuf {
    path_in("UCX_COMM_TEST_PYTHON").ancestors().nth(2).unwrap().into()
}

fn path_in(variable: &str) -> PathBuf {
    env::var_os(variable)
        .unwrap_or_else(|| panic!("{variable} is not set; run scripts/test"))
        .into()
}
