//! Stamps benchmark reports with the commit, the profile and the compiler.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CLI").is_none() {
        return;
    }
    let rustc = env::var("RUSTC").expect("cargo sets RUSTC");
    stamp("BUILD_COMMIT", commit());
    stamp("BUILD_PROFILE", env::var("PROFILE").ok());
    stamp("BUILD_COMPILER", output_of(&rustc, &["--version"]));
}

fn stamp(name: &str, value: Option<String>) {
    println!("cargo::rustc-env={name}={}", value.as_deref().unwrap_or("unknown"));
}

fn commit() -> Option<String> {
    // A vendored copy lies inside someone else's repository, whose commit is not ours.
    if !Path::new(".git").exists() {
        return None;
    }
    // The reflog grows whenever HEAD moves. Watching a missing file would rebuild every time.
    let reflog = output_of("git", &["rev-parse", "--git-path", "logs/HEAD"])?;
    if Path::new(&reflog).exists() {
        println!("cargo::rerun-if-changed={reflog}");
    }
    output_of("git", &["rev-parse", "--short=12", "HEAD"])
}

fn output_of(program: &str, arguments: &[&str]) -> Option<String> {
    let output = Command::new(program).args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
