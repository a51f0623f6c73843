//! Against `python -m ucxx.benchmarks.send_recv` in both roles, and with the real pip.

use std::env;
use std::process::Stdio;

use tokio::process::Command;

use crate::program::{client_of, finish, program, run, send_recv, serve};

const WORKLOADS: [&str; 5] = [
    "",
    "-n 8 --reuse-alloc --n-iter 100",
    "-n 10kB -x 130",
    "-n 1MB -x 2 --reuse-alloc --n-warmup-iter 1",
    "-n 1MB --n-iter 1 --n-warmup-iter 0",
];

fn python(flags: &str) -> Command {
    let path = env::var_os("UCX_COMM_TEST_PYTHON").expect("scripts/test sets UCX_COMM_TEST_PYTHON");
    let mut command = program(path);
    command.args(["-m", "ucxx.benchmarks.send_recv"]).args(flags.split_whitespace());
    command.env("PYTHONUNBUFFERED", "1").env("UCXPY_IFNAME", "lo");
    command
}

#[tokio::test]
#[ignore = "needs Python ucxx; run scripts/test"]
async fn our_server_serves_pythons_client() {
    for flags in WORKLOADS {
        let (server, port) = serve(&mut send_recv(flags)).await;
        let client = run(client_of(port, &mut python(flags))).await;
        assert!(client.succeeded().row("Latency (median)").ends_with(" ns"));
        let server = finish(server).await;
        assert_eq!(server.succeeded().row("Peer"), "Python");
        assert_eq!(server.row("Verified"), "yes, every byte", "{flags}");
    }
}

#[tokio::test]
#[ignore = "needs Python ucxx; run scripts/test"]
async fn our_client_verifies_pythons_echo() {
    for flags in WORKLOADS {
        eprintln!("flags: {flags}");
        let (server, port) = serve(python(flags).stderr(Stdio::inherit())).await;
        let json = run(client_of(port, send_recv(flags).arg("--json"))).await.succeeded().json();
        assert_eq!((&json["peer"], &json["verified"]), (&"Python".into(), &true.into()), "{flags}");
        finish(server).await.succeeded();
    }
}

#[tokio::test]
#[ignore = "needs Python ucxx; run scripts/test"]
async fn a_python_client_that_stops_early_is_an_error() {
    let (server, port) = serve(&mut send_recv("-n 8 --n-iter 20")).await;
    run(client_of(port, &mut python("-n 8 --n-iter 10"))).await.succeeded();
    finish(server).await.failed_with("needs the same flags");
}

#[tokio::test]
#[ignore = "downloads UCX with pip; run scripts/test"]
async fn ucx_is_fetched_once_and_used() {
    let home = tempfile::tempdir().unwrap();
    for fetches in [true, false] {
        let mut command = send_recv("--fetch-ucx -n 8 --json");
        let output =
            run(command.env("LIBUCX_DIR", home.path()).env("XDG_CACHE_HOME", home.path())).await;
        let ucx = &output.succeeded().json()["ucx"];
        assert_eq!(output.stderr.contains("Fetching UCX"), fetches);
        assert_eq!(ucx["version"], "1.21.0");
        assert!(ucx["path"].as_str().unwrap().starts_with(home.path().to_str().unwrap()));
    }
}
