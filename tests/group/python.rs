//! A set of endpoints with a Python peer in it.

use std::env;

use tokio::process::Command;
use ucx_comm::{EndpointSet, ErrorKind};

use crate::network::Network;
use crate::ranks::run;
use crate::support::{LOOPBACK, QUICK_START, assert_pending};

/// Dask's comm starts with a message, and then waits for ours.
const CLIENT: &str = "
import asyncio, sys
from distributed.comm import connect

async def main():
    await connect(sys.argv[1], timeout=200)

asyncio.run(main())
";

#[test]
#[ignore = "needs the Python peers of scripts/test-env"]
fn a_set_receives_from_dask() {
    run(async {
        let listener = Network::SharedMemory.context().listen(LOOPBACK).await.unwrap();
        let mut command = Command::new(env::var("UCX_COMM_TEST_PYTHON").unwrap());
        command.args(["-c", CLIENT, &format!("ucx://{}", listener.local_addr())]);
        command.envs([QUICK_START, ("UCXPY_PROGRESS_MODE", "blocking")]).kill_on_drop(true);
        let (mut python, set) = (command.spawn().unwrap(), EndpointSet::new());
        set.insert("dask", listener.accept().await.unwrap());

        assert!(!set.recv_any().await.1.unwrap().raw_header().is_empty());
        assert_eq!(set.accept_any().await.1.unwrap_err().kind(), ErrorKind::Unsupported);
        assert_pending(set.recv_any()).await;
        python.kill().await.unwrap();
        assert!(matches!(set.recv_any().await, ("dask", Err(_))));
    });
}
