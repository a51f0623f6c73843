//! `ucx-comm-info`.

use std::path::Path;

use serde_json::{Value, json};

use crate::program::{Output, finish, info, program, read_through, run};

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

#[tokio::test]
async fn a_setting_from_a_file_is_shown_with_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().canonicalize().unwrap().join("ucx.conf");
    std::fs::write(&file, "UCX_TLS=tcp\n").unwrap();
    let output = run(info("").env("UCX_CONFIG_DIR", folder.path())).await;
    let (file, stdout) = (file.display(), &output.succeeded().stdout);
    assert!(stdout.contains(&format!("tcp (set by the file {file})")), "{stdout}");
    assert!(stdout.contains(&format!("remove UCX_TLS from {file}")), "{stdout}");
}

#[tokio::test]
async fn a_ucx_that_cannot_start_is_not_said_to_be_missing() {
    let report = run(info("--json").env("UCX_TLS", "^tcp")).await.json();
    assert_eq!(problem(&report, "no network transport").unwrap()["remedy"], "allow `tcp` in it");
}

/// The client's output and the listener's, each side with its own variables.
async fn two_sided(client: &[(&str, &str)], listener: &[(&str, &str)]) -> [Output; 2] {
    let mut listening =
        info("--listen 127.0.0.1:0").envs(listener.iter().copied()).spawn().unwrap();
    let stderr = listening.stderr.as_mut().unwrap();
    read_through(stderr, "Listening at ").await;
    let flags = format!("--connect {}", read_through(stderr, "\n").await);
    [run(info(&flags).envs(client.iter().copied())).await, finish(listening).await]
}

#[tokio::test]
async fn both_sides_of_a_test_show_the_path_its_speed_and_what_differs() {
    for output in two_sided(&[("UCX_TLS", "tcp")], &[]).await {
        assert_eq!(output.succeeded().row("Path"), "TCP (tcp/lo), verified");
        assert!(output.row("UCX_TLS").starts_with("tcp on the client"));
        assert!(output.row("Latency").contains(" us") && output.row("Bandwidth").ends_with("/s"));
    }
}

#[tokio::test]
async fn both_sides_of_a_test_show_the_step_that_failed() {
    for output in two_sided(&[], &[("UCX_UNIFIED_MODE", "y")]).await {
        output.failed_with("do not work");
        assert!(output.row("Failed step").starts_with("connecting with UCX"));
        assert_eq!(output.row("UCX_UNIFIED_MODE"), "unset on the client, y on the listener");
        assert!(output.row("Listener's log").contains("UCX_UNIFIED_MODE is y here and n at"));
    }
    for output in two_sided(&[], &[("UCX_TLS", "^tcp")]).await {
        output.failed_with("do not work");
        assert_eq!(output.row("Failed step"), "starting UCX on the listener");
        assert_eq!(output.row("Remedy"), "allow `tcp` in it");
    }
}

mod netns {
    use super::*;

    #[tokio::test]
    #[ignore = "needs root and ip"]
    async fn a_host_with_many_interfaces_is_healthy() {
        let script = r#"mount -t sysfs sysfs /sys && ip link set lo up && for i in $(seq 70); do
        echo "link add a$i up type veth peer name b$i"; echo "link set b$i up"
        echo "address add 198.18.$i.1/24 dev a$i"; echo "address add 198.19.$i.1/24 dev b$i"
    done | ip -batch - && until ip link show a70 | grep -q 'state UP'; do :; done && exec "$0" --json"#;
        let mut command = program("unshare");
        command.args(["--net", "--mount", "sh", "-c", script, env!("CARGO_BIN_EXE_ucx-comm-info")]);
        let report = run(command.env_remove("UCX_NET_DEVICES")).await.succeeded().json();
        assert_eq!(report["self_test"]["host"]["transport"], "shared memory");
    }
}
