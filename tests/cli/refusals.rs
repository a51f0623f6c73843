//! Bad input ends in one clear message.

use std::fs;
use std::net::TcpListener;

use crate::program::{client_of, run, send_recv};

#[tokio::test]
async fn bad_values_are_named() {
    let no_gpu = if cfg!(feature = "cuda") { "no GPU is visible" } else { "`cuda` feature" };
    for (flags, words) in [
        ("-n ten", "ten"),
        ("-n 1,000", "1,000"),
        ("-n -1", "--n-bytes"),
        ("-n 900PB", "lower --n-bytes"),
        ("-n 1GB -x 1000000", "lower --n-bytes"),
        ("-x 0", "--n-buffers"),
        ("--n-iter 0", "--n-iter"),
        ("--n-warmup-iter -1", "--n-warmup-iter"),
        ("-b 9999", "CPU 9999"),
        ("-c 1023", "CPU 1023"),
        ("-b -2", "--server-cpu-affinity"),
        ("-o torch", "possible values"),
        ("-o cupy", no_gpu),
        ("-o rmm", no_gpu),
        ("-o cupy --touch", "--touch needs host memory"),
        ("--cuda-profile", "--cuda-profile needs a GPU"),
        ("--client-only", "--port"),
        ("--client-only --server-only", "cannot be used with"),
        ("-p 70000", "--port"),
        ("--sweep 1MB", "range"),
        ("--sweep 1MB..8", "smaller size first"),
    ] {
        run(&mut send_recv(flags)).await.failed_with(words);
    }
}

#[tokio::test]
async fn pythons_own_flags_are_refused_by_name() {
    for flags in [
        "--backend ucxx-core",
        "--progress-mode polling",
        "--max-outstanding 4",
        "--delay-progress",
        "--asyncio-wait",
        "--report-gil-contention",
        "--enable-am",
        "--rmm-managed-memory",
    ] {
        let name = flags.split(' ').next().unwrap();
        run(&mut send_recv(flags)).await.failed_with(&format!("{name} belongs to the Python"));
    }
}

#[tokio::test]
async fn a_taken_port_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    run(&mut send_recv(&format!("-p {port}"))).await.failed_with(&port.to_string());
}

#[tokio::test]
async fn a_missing_server_is_named() {
    // Bound but not listening, so the port stays ours and refuses connections.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port();
    run(client_of(port, &mut send_recv(""))).await.failed_with(&format!("127.0.0.1:{port}"));
}

#[tokio::test]
async fn a_report_that_cannot_be_written_is_refused_before_the_run() {
    let folder = tempfile::tempdir().unwrap();
    for path in [folder.path().join("missing/report.html"), folder.path().into()] {
        let output = run(send_recv("--report").arg(path)).await;
        output.failed_with("cannot write the report");
        assert_eq!(output.stdout, "");
    }
}

#[tokio::test]
async fn a_failed_run_leaves_the_reports_path_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let (old, new) = (folder.path().join("old.html"), folder.path().join("new.html"));
    fs::write(&old, "earlier").unwrap();
    for path in [&old, &new] {
        run(send_recv("-b 9999 --report").arg(path)).await.failed_with("CPU 9999");
    }
    assert_eq!(fs::read_to_string(old).unwrap(), "earlier");
    assert!(!new.exists());
}
