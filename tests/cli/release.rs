//! Against the `local-send-recv` of the last release, in both roles.

use std::env;

use tokio::process::Command;

use crate::program::{client_of, finish, program, run, send_recv, serve};

/// Tags of each size class, many frames, and loans alone and as frames.
const WORKLOADS: [&str; 9] = [
    "-n 8",
    "-n 20kB --reuse-alloc",
    "-n 100kB",
    "-n 10MB --reuse-alloc",
    "-n 64 -x 256",
    "-n 4KiB -x 100",
    "-n 8KiB -x 2000",
    "-n 1MB -o shared",
    "-n 100kB -x 20 -o shared --touch",
];

fn released(flags: &str) -> Command {
    let path = env::var_os("TEST_RELEASED_SEND_RECV").expect("scripts/test-release sets this");
    let mut command = program(path);
    command.args(flags.split_whitespace());
    command
}

#[tokio::test]
#[ignore = "needs the last release built; run scripts/test-release"]
async fn the_released_client_talks_to_our_server() {
    exchange(send_recv, released).await;
}

#[tokio::test]
#[ignore = "needs the last release built; run scripts/test-release"]
async fn our_client_talks_to_the_released_server() {
    exchange(released, send_recv).await;
}

async fn exchange(server: fn(&str) -> Command, client: fn(&str) -> Command) {
    for (allowed, transport) in [("all", "shared memory"), ("tcp", "TCP")] {
        for workload in WORKLOADS {
            eprintln!("{workload}, over {transport}");
            let flags = format!("{workload} --n-iter 3 --n-warmup-iter 1");
            let (server, port) = serve(server(&flags).env("UCX_TLS", allowed)).await;
            let mut client = client(&flags);
            client_of(port, client.env("UCX_TLS", allowed).arg("--json"));
            let json = run(&mut client).await.succeeded().json();
            assert_eq!(json["verified"], true);
            assert_eq!(json["transports"], transport);
            let lends = workload.contains("shared") && transport != "TCP";
            assert_eq!(json["lent_bytes"] != 0, lends, "{json}");
            finish(server).await.succeeded();
        }
    }
}
