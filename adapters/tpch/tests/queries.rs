//! Runs the benchmark at a small scale factor. It compares each result with a single node's.

use std::process::{Command, Output};

use serde_json::Value;

/// Runs under a deadline, and keeps the tables in `folder` for the next time.
fn tpch(folder: &str, arguments: &str) -> Output {
    let mut command = Command::new("timeout");
    command.args(["900", env!("CARGO_BIN_EXE_tpch"), "--data"]);
    command.arg(format!("{}/{folder}", env!("CARGO_TARGET_TMPDIR")));
    command.args(arguments.split(' ')).output().unwrap()
}

fn succeed(folder: &str, arguments: &str) -> String {
    let output = tpch(folder, &format!("--scale-factor 0.01 --workers 3 --rounds 0 {arguments}"));
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{}\n{stdout}\n{stderr}", output.status);
    stdout.into()
}

fn all_queries_match(folder: &str, flags: &str, transport: &str) {
    let report: Value = serde_json::from_str(&succeed(folder, flags)).unwrap();
    let transports = report["ucx_transports"].as_array().unwrap();
    assert!(!transports.is_empty());
    assert!(
        transports.iter().all(|used| used.as_str().unwrap().starts_with(transport)),
        "{transports:?}"
    );

    let queries = report["queries"].as_array().unwrap();
    assert_eq!(queries.len(), 23);
    for query in queries {
        assert!(query["rows"].as_u64().unwrap() > 0, "{query}");
        assert_eq!(query["modes"]["ucx"]["differs"], false, "{query}");
        assert!(query["modes"]["ucx"]["bytes"].as_u64().unwrap() > 0, "{query}");
    }
    // Two thirds of 60,000 rows go to another worker, each with over 150 bytes.
    assert_eq!(queries[22]["query"], "repartition");
    assert!(queries[22]["modes"]["ucx"]["bytes"].as_u64().unwrap() > 6_000_000);
}

#[test]
fn all_queries_match_on_shared_memory() {
    all_queries_match("shared-memory", "--json --modes ucx", "shared memory");
}

#[test]
fn all_queries_match_on_tcp() {
    all_queries_match("tcp", "--json --modes ucx --tcp-only", "TCP");
}

#[test]
fn every_mode_is_reported() {
    let text = succeed("modes", "--queries 3,repartition");
    for part in ["grpc-lz4", "no-transport", "CPU seconds", "share", "\ntotal", "\nrepartition"] {
        assert!(text.contains(part), "{part} is missing from:\n{text}");
    }
    assert!(text.ends_with("Every result matches the single node's\n"));
}

#[test]
fn bad_arguments_are_explained() {
    for (arguments, remedy) in [
        ("--queries 23", "from 1 to 22"),
        ("--scale-factor 0", "from 0.001"),
        ("--workers 1", "2.."),
    ] {
        let output = tpch("none", arguments);
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(remedy), "{output:?}");
    }
}
