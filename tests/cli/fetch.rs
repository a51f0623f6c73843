//! `--fetch-ucx`, short of a download.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use tokio::process::Command;

use crate::program::{run, send_recv};

/// A run with `home` as its cache and its `PATH`, which finds no UCX of its own accord.
fn without_ucx(home: &Path) -> Command {
    let mut command = send_recv("--fetch-ucx -n 8 --json");
    command.env("LIBUCX_DIR", home).env("XDG_CACHE_HOME", home).env("PATH", home);
    command
}

#[tokio::test]
async fn nothing_is_fetched_when_ucx_is_usable() {
    let output = run(send_recv("--fetch-ucx -n 8").env("PATH", "")).await;
    assert_eq!(output.succeeded().stderr, "");
}

#[tokio::test]
async fn a_failed_fetch_says_why_and_leaves_nothing() {
    let home = tempfile::tempdir().unwrap();
    run(&mut without_ucx(home.path())).await.failed_with("install Python 3 and pip");
    symlink("/bin/false", home.path().join("python3")).unwrap();
    run(&mut without_ucx(home.path())).await.failed_with("pip failed");
    assert_eq!(fs::read_dir(home.path().join("ucx-comm")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_damaged_copy_is_reported_rather_than_retried() {
    let home = tempfile::tempdir().unwrap();
    fs::create_dir_all(home.path().join("ucx-comm/libucx-1.21.0")).unwrap();
    run(&mut without_ucx(home.path())).await.failed_with("the fetched UCX is unusable; delete");
}
