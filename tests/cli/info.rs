//! `ucx-comm-info`.

use std::path::Path;

use serde_json::{Value, json};

use crate::program::{info, run};

fn problem<'a>(report: &'a Value, words: &str) -> Option<&'a Value> {
    let problems = report["problems"].as_array().unwrap();
    problems.iter().find(|entry| entry["problem"].as_str().unwrap().contains(words))
}

#[tokio::test]
async fn a_healthy_host_uses_shared_memory() {
    let output = run(info("").env("UCXPY_IFNAME", "lo")).await;
    assert!(output.succeeded().row("Loaded from").contains("libucp.so"));
    assert!(output.row("Transports").contains("tcp/lo"));
    assert_eq!(output.row("Memory types"), "host");
    assert_eq!(output.row("GPUs"), "none visible");
    assert_eq!(output.row("Default address"), "127.0.0.1");
    assert!(output.row("Host data").starts_with("shared memory"));
    assert_eq!(output.row("Device data"), "skipped: no GPU is visible");
}

#[tokio::test]
async fn json_says_who_set_each_setting() {
    let report = run(&mut info("--json")).await.succeeded().json();
    assert!(Path::new(report["ucx"]["path"].as_str().unwrap()).exists());
    let settings = report["ucx"]["settings"].as_array().unwrap();
    let set_by =
        |name: &str| &settings.iter().find(|entry| entry["name"] == name).unwrap()["set_by"];
    assert_eq!(set_by("UCX_NET_DEVICES"), "environment");
    assert_eq!(set_by("UCX_TCP_TX_SEG_SIZE"), "library");
    assert_eq!(report["gpus"], json!([]));
    assert_eq!(report["self_test"]["host"]["result"], "verified");
    assert_eq!(problem(&report, "host data"), None);
}

#[tokio::test]
async fn a_slow_path_is_traced_to_its_setting() {
    for (name, value) in [("UCX_TLS", "tcp"), ("UCX_MM_ERROR_HANDLING", "n")] {
        let report = run(info("--json").env(name, value)).await.succeeded().json();
        assert_eq!(report["self_test"]["host"]["transport"], "TCP");
        let remedy = problem(&report, "not shared memory").unwrap()["remedy"].as_str().unwrap();
        assert!(remedy.starts_with(&format!("unset {name}={value}")), "{remedy}");
    }
}

#[tokio::test]
async fn a_missing_interface_is_a_problem_but_not_a_failure() {
    let report = run(info("--json").env("UCXPY_IFNAME", "missing0")).await.succeeded().json();
    assert_eq!(report["default_address"], Value::Null);
    assert!(problem(&report, "missing0").is_some(), "{report}");
}

#[tokio::test]
async fn without_ucx_it_still_reports_and_then_fails() {
    let empty = tempfile::tempdir().unwrap();
    let output = run(info("--json").env("LIBUCX_DIR", empty.path())).await;
    output.failed_with("transfers do not work");
    let report = output.json();
    assert_eq!(report["ucx"], Value::Null);
    assert_eq!(report["self_test"]["host"]["result"], "skipped");
    assert!(problem(&report, "LIBUCX_DIR").is_some(), "{report}");
}
