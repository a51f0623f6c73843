//! Machines where UCX or CUDA is missing, broken or too old.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::tempdir;
use ucx_comm::{Context, ErrorKind};

use crate::common::assert_mentions;
use crate::guest::handlers;
use crate::support::{Link, Role, run};

#[test]
fn the_loaded_release_and_its_file_are_reported() {
    let context = Link::Tcp.context();
    assert!(context.ucx().version() >= (1, 18, 0));
    assert!(context.ucx().path().is_file());
}

#[test]
fn a_prefix_without_ucx_is_named() {
    assert_refused(&["LIBUCX_DIR"], |_| {});
}

#[test]
fn a_library_that_does_not_load_says_what_to_install() {
    assert_refused(&["does not load", "--fetch-ucx"], |library| {
        fs::write(library, "an interrupted download").unwrap();
    });
}

#[test]
fn a_release_that_is_too_old_says_what_to_install() {
    assert_refused(&["1.13.1", "1.18", "--fetch-ucx"], |library| {
        let source = library.with_extension("c");
        let old = "#include <signal.h>
            __attribute__((constructor)) static void load(void) { signal(SIGHUP, SIG_IGN); }
            void ucp_get_version(unsigned *a, unsigned *b, unsigned *c) { *a = 1; *b = 13; *c = 1; }";
        fs::write(&source, old).unwrap();
        let compiled = Command::new("cc").args(["-shared", "-o"]).args([library, &source]).status();
        assert!(compiled.unwrap().success());
    });
}

/// Has `install` make a `libucp`, and asserts that the error names its prefix and each of `words`.
fn assert_refused(words: &[&str], install: impl FnOnce(&Path)) {
    let subject = Role::new(async |_, prefix: String| {
        let before = handlers();
        let error = Context::new().unwrap_err();
        assert_eq!(handlers(), before);
        assert_eq!(error.kind(), ErrorKind::UcxUnavailable);
        assert_mentions(&error, words);
        assert_mentions(&error, &[&prefix]);
    });
    let prefix = tempdir().unwrap();
    fs::create_dir(prefix.path().join("lib")).unwrap();
    install(&prefix.path().join("lib/libucp.so.0"));
    let subject = subject.env("LIBUCX_DIR", prefix.path());
    run(async { subject.spawn(prefix.path().display().to_string()).join().await });
}

/// A child exits at its first panic, caught or not, as a program built with `panic = "abort"` does.
#[cfg(feature = "cuda")]
#[test]
fn asking_for_a_gpu_where_there_is_none_does_not_panic() {
    let subject = Role::new(async |_, ()| {
        assert_eq!(ucx_comm::cuda_device_count().unwrap_or(0), 0);
        assert_mentions(&Link::Tcp.context().device_pool().unwrap_err(), &["CUDA"]);
    });
    run(async { subject.env("CUDA_VISIBLE_DEVICES", "").spawn(()).join().await });
}
