//! Python peers of other releases, which either work or are refused quickly and by name.

use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tracing::Level;
use ucx_comm::{Context, MemoryKind};

use super::memory::{check, pattern};
use super::process::{Listening, Python, peer, required, run};
use crate::support::{LOOPBACK, MIB, Role, within};

/// Less than our connect time-out, so that running into it is no pass.
const PROMPTLY: Duration = Duration::from_secs(20);

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn another_ucx_release_works_or_is_named() {
    let side = Role::new(async |_, listening| {
        let mut command = peer("failures.other_release");
        command.env("RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY", "true");
        command.env("LD_LIBRARY_PATH", required("UCX_COMM_TEST_UCX_1_22") + "/lib");
        if let Err(error) = echo(listening, command, "1.22.0").await {
            assert!(error.contains("UCX release"), "{error}");
        }
    });
    run(async {
        for listening in Listening::BOTH {
            side.spawn(listening).join().await;
        }
    });
}

mod ucxx_0_45 {
    use super::super::process::peer_in;
    use super::*;

    #[test]
    #[ignore = "needs Python ucxx; run scripts/test"]
    fn the_24_byte_handshake_is_refused_by_name() {
        let side = Role::new(async |_, listening| {
            let command = peer_in("UCX_COMM_TEST_PYTHON_UCXX_0_45", "failures.other_release");
            let error = echo(listening, command, "1.18.1").await.unwrap_err();
            assert!(error.contains("24") && error.contains("0.46"), "{error}");
        });
        run(async {
            // With its own UCX release, and with another.
            for side in [side.env("LIBUCX_DIR", required("UCX_COMM_TEST_UCX_1_18")), side] {
                for listening in Listening::BOTH {
                    side.spawn(listening).join().await;
                }
            }
        });
    }
}

/// Has a Python peer with release `ucx` echo a buffer, or returns what the user is told instead.
///
/// A listener only logs why it refused a client, so this takes over the process's log.
async fn echo(listening: Listening, command: Command, ucx: &str) -> Result<(), String> {
    eprintln!("{listening:?} listens");
    let (log, writer) = UnixStream::pair().unwrap();
    log.set_nonblocking(true).unwrap();
    let mut log = BufReader::new(tokio::net::UnixStream::from_std(log).unwrap()).lines();
    tracing_subscriber::fmt().with_max_level(Level::WARN).with_writer(Mutex::new(writer)).init();
    let refusal = async {
        loop {
            if let Some((_, cause)) =
                log.next_line().await.unwrap().unwrap().split_once("not accepted")
            {
                return cause.to_owned();
            }
        }
    };

    let context = Context::new().unwrap();
    let listener = context.listen(LOOPBACK).await.unwrap();
    let mut python = match listening {
        Listening::Rust => Python::dial(command, listener.local_addr()),
        Listening::Python => Python::start(command),
    };
    assert_eq!(python.hear().await, ucx);

    let exchange = async {
        let endpoint = match listening {
            Listening::Rust => listener.accept().await?,
            Listening::Python => context.connect(python.hear().await).await?,
        };
        let ucxx = endpoint.ucxx()?;
        ucxx.send_obj(None, pattern(1, MIB)).await?;
        check(&ucxx.recv_obj(None).await?, MemoryKind::Host, 1, MIB);
        Ok(())
    };
    let outcome = within(PROMPTLY, async {
        tokio::select! {
            outcome = exchange => outcome.map_err(|error: ucx_comm::Error| error.to_string()),
            cause = refusal => Err(cause),
        }
    });
    outcome.await.inspect_err(|error| eprintln!("refused: {error}"))
}
