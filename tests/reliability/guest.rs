//! Loading UCX leaves the rest of the process as it was.

use std::future::pending;
use std::hint::black_box;
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::{env, mem, ptr};

use rustix::process::Signal;

use crate::common::{ANY_PORT, PROMPTLY, assert_echoes, echo_server, print_warnings};
use crate::support::{Link, Role, run, within};

#[test]
fn signal_handlers_and_the_environment_are_left_alone() {
    let server = echo_server();
    let subject = Role::new(async |_, address: SocketAddr| {
        let snapshot = || (handlers(), env::vars_os().collect::<Vec<_>>());
        let before = snapshot();
        let endpoint = Link::SharedMemory.context().connect(address).await.unwrap();
        assert_echoes(&endpoint).await;
        assert_eq!(snapshot(), before);
    });
    run(async {
        let server = server.spawn((Link::SharedMemory, ANY_PORT));
        subject.spawn(server.hear().await).join().await;
    });
}

#[expect(unsafe_code)]
pub fn handlers() -> Vec<(i32, libc::sighandler_t)> {
    let read = |signal| {
        // SAFETY: the structure is plain data, and without a new action the call only fills it in.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            assert_eq!(libc::sigaction(signal, ptr::null(), &mut action), 0);
            (signal, action.sa_sigaction)
        }
    };
    (libc::SIGHUP..=libc::SIGSYS).map(read).collect()
}

#[test]
fn a_hang_up_ends_the_process() {
    let subject = Role::new(async |parent, ()| {
        let _context = Link::Tcp.context();
        parent.tell(());
        pending().await
    });
    run(async {
        // The tests themselves may be running under `nohup`.
        let subject = subject.under(["env", "--default-signal=HUP"]).spawn(());
        subject.hear::<()>().await;
        subject.allow_failure();
        subject.signal(Signal::HUP);
        assert_eq!(within(PROMPTLY, subject.status()).await.signal(), Some(libc::SIGHUP));
    });
}

#[test]
fn a_stack_overflow_gives_rusts_message() {
    fn recurse(depth: u64) -> u64 {
        if black_box(true) { black_box(recurse(depth + 1)) + 1 } else { depth }
    }
    let subject = Role::new(async |parent, ()| {
        let _context = Link::Tcp.context();
        parent.hear::<()>().await;
        recurse(0);
    });
    run(async {
        let subject = subject.under(["prlimit", "--core=0"]).spawn(());
        subject.allow_failure();
        subject.tell(());
        assert_eq!(subject.status().await.signal(), Some(libc::SIGABRT));
        assert!(subject.output().contains("has overflowed its stack"));
    });
}

#[test]
fn ucx_prints_nothing_itself() {
    let output = output_of_a_warning(|| {});
    assert_eq!(output, "{\"done\":true}\n");
}

#[test]
fn ucx_logs_to_tracing() {
    let output = output_of_a_warning(print_warnings);
    assert!(output.lines().any(|line| line.contains("WARN") && line.contains("absent0")));
}

/// What a process prints, on either stream, when it gives UCX cause for a warning.
fn output_of_a_warning(set_up: fn()) -> String {
    let subject = Role::new(async |_, ()| {
        set_up();
        let _listener = Link::Tcp.context().listen(ANY_PORT).await.unwrap();
        println!("{}", serde_json::json!({ "done": true }));
    });
    run(async {
        let subject = subject.env("UCX_NET_DEVICES", "lo,absent0").spawn(());
        subject.join().await;
        subject.output()
    })
}
