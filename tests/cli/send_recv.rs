//! Runs that should work, and what they report.

use serde_json::Value;
use ucx_comm::{Context, Tag};

use crate::program::{client_of, finish, in_time, run, send_recv, serve};

async fn verified(flags: &str) -> Value {
    let json = run(send_recv(flags).arg("--json")).await.succeeded().json();
    assert_eq!(json["verified"], true, "{flags}");
    json
}

#[tokio::test]
async fn with_no_flags_the_report_is_that_of_ucx_py() {
    let output = run(&mut send_recv("")).await;
    assert_eq!(output.succeeded().stderr, "");
    assert!(output.stdout.contains(&format!("Roundtrip benchmark\n{}\n", "=".repeat(80))));
    assert_eq!(output.row("Iterations"), "10");
    assert_eq!(output.row("Bytes"), "9.54 MiB");
    assert_eq!(output.row("Reuse allocation"), "False");
    assert_eq!(output.row("Device(s)"), "CPU-only");
    assert_eq!(output.row("Server CPU"), "affinity not set");
    assert_eq!(output.row("Verified"), "yes, every byte");
    assert!(output.row("UCX version").starts_with("1."));
    assert!(output.row("Transports").starts_with("shared memory"));
    assert!(output.row("Bandwidth (median)").ends_with("iB/s"));
    assert!(output.row("Latency (average)").ends_with(" ns"));
    assert!(output.stdout.lines().last().unwrap().starts_with("9   "));
}

#[tokio::test]
async fn the_iterations_can_be_left_out_and_the_settings_added() {
    let output = run(&mut send_recv("-n 8 --no-detailed-report -v")).await;
    assert!(output.succeeded().stdout.lines().last().unwrap().starts_with("Latency (median)"));
    assert!(output.row("UCX_TCP_TX_SEG_SIZE").contains("set by the library"));
}

#[tokio::test]
async fn json_has_consistent_figures() {
    let json = verified("-n 1.5kB -x 3 --n-iter 5").await;
    assert_eq!((&json["n_bytes"], &json["n_buffers"]), (&1500.into(), &3.into()));
    assert_eq!(json["transports"], "shared memory");
    assert_eq!(json["lent_bytes"], 0);
    let seconds = json["latency_median_ns"].as_f64().unwrap() / 1e9;
    let bytes = json["bandwidth_median"].as_f64().unwrap() * seconds;
    assert!((bytes / 4500.0 - 1.0).abs() < 0.01, "{json}");
    assert!(json["build"]["compiler"].as_str().unwrap().starts_with("rustc "));
}

#[tokio::test]
async fn every_host_workload_verifies_from_empty_to_bulk() {
    for object in ["numpy", "shared"] {
        for flags in
            ["", "--reuse-alloc", "--touch", "--touch --reuse-alloc", "-x 3", "-x 3 --touch"]
        {
            verified(&format!(
                "-o {object} {flags} --sweep 0..300001 --n-iter 2 --n-warmup-iter 0"
            ))
            .await;
        }
    }
    verified("-n 100 -x 70000 --n-iter 1 --n-warmup-iter 0").await;
    verified("-n 1MB --no-error-handling").await;
}

#[tokio::test]
async fn tcp_is_named_when_it_is_used() {
    let json = run(send_recv("-n 1MB --json").env("UCX_TLS", "tcp")).await.succeeded().json();
    assert_eq!((&json["transports"], &json["verified"]), (&"TCP".into(), &true.into()));
}

#[tokio::test]
async fn a_loan_has_a_bandwidth_only_if_it_is_touched() {
    let output = run(&mut send_recv("-o shared -n 1MB")).await;
    assert_eq!(output.succeeded().row("Delivery"), "lent, not copied");
    assert!(!output.stdout.contains("Bandwidth") && !output.stdout.contains("B/s"));

    let json = verified("-o shared -n 1MB").await;
    assert_eq!(
        (&json["lent_bytes"], &json["bandwidth_median"]),
        (&10_000_000.into(), &Value::Null)
    );
    let json = verified("-o shared -n 1MB --touch").await;
    assert_eq!(json["lent_bytes"], 10_000_000);
    assert!(json["bandwidth_median"].is_f64());
}

#[tokio::test]
async fn shared_memory_that_was_copied_is_not_called_lent() {
    let output = run(send_recv("-o shared -n 1MB").env("UCX_TLS", "tcp")).await;
    assert!(output.succeeded().row("Delivery").starts_with("copied"));
    assert!(output.row("Bandwidth (median)").ends_with("/s"));

    let output = run(&mut send_recv("-o shared --sweep 16KiB..256KiB")).await;
    assert_eq!(output.succeeded().row("Delivery"), "lent, but for the smaller sizes");
    assert!(output.row("16.00 KiB").contains("B/s, "));
    assert!(output.row("256.00 KiB").starts_with("lent, "));
}

#[tokio::test]
async fn a_sweep_ends_at_the_size_given() {
    let json = verified("--sweep -n 1000").await;
    let sizes: Vec<_> = json["sweep"].as_array().unwrap().iter().map(|s| &s["n_bytes"]).collect();
    assert_eq!(sizes, [8, 32, 128, 512, 1000]);
    assert_eq!(json["n_bytes"], 1000);
}

#[tokio::test]
async fn the_two_sides_can_be_started_apart() {
    let flags = "-n 100kB -x 4";
    let (server, port) = serve(&mut send_recv(flags)).await;
    let client = run(client_of(port, &mut send_recv(flags))).await;
    assert_eq!(client.succeeded().row("Verified"), "yes, every byte");
    assert_eq!(finish(server).await.succeeded().row("Verified"), "by the client");
}

#[tokio::test]
async fn sides_with_different_flags_both_say_so() {
    let (server, port) = serve(&mut send_recv("--n-iter 3")).await;
    run(client_of(port, &mut send_recv("--n-iter 4"))).await.failed_with("--n-iter 3");
    finish(server).await.failed_with("--n-iter 4");
}

#[tokio::test]
async fn a_stale_or_damaged_echo_fails_the_run() {
    // Rounds 0 and 3 are the checks, and 2 is the last timed one.
    for (bad_round, stale) in [(0, false), (2, false), (3, false), (3, true)] {
        let context = Context::builder().ucx_option("NET_DEVICES", "lo").build().unwrap();
        let listener = context.listen("127.0.0.1:0").await.unwrap();
        let mut client = send_recv("-n 5000 --n-iter 2 --n-warmup-iter 0 --reuse-alloc --json");
        let client = client_of(listener.local_addr().port(), &mut client).spawn().unwrap();
        let output = in_time(async {
            let endpoint = listener.accept().await.unwrap();
            endpoint.send_message(endpoint.recv_message().await.unwrap()).await.unwrap();
            let mut echo = Vec::new();
            for round in 0..=bad_round {
                let received = endpoint.recv(Tag(0)).await.unwrap().into_host().unwrap();
                if !(stale && round == bad_round) {
                    echo = received.to_vec();
                    echo[4999] ^= u8::from(round == bad_round);
                }
                echo = endpoint.send(Tag(0), echo).await.unwrap();
            }
            finish(client).await
        })
        .await;
        output.failed_with(if stale { "byte 0 is" } else { "byte 4999 is" });
        assert_eq!(output.stdout, "");
    }
}
