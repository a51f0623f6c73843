//! The programs on a host with an RDMA device. `scripts/test-rdma` runs these.

use std::env;

use crate::device::{Packets, Rdma};
use crate::program::{info, run, send_recv};

#[tokio::test]
#[ignore = "needs RDMA"]
async fn the_benchmark_runs_on_rdma_alone() {
    for transports in ["rc,ud", "all"] {
        let (mut command, packets) = (send_recv("-n 2MiB --n-iter 2 --json"), Packets::from_now());
        command.env("UCX_NET_DEVICES", Rdma::get().port).env("UCX_TLS", transports);
        command.env("UCX_MM_ERROR_HANDLING", "n");
        let json = run(&mut command).await.succeeded().json();
        assert_eq!((&json["transports"], &json["verified"]), (&"RDMA".into(), &true.into()));
        packets.assert_carried(8 << 20);
    }
}

#[tokio::test]
#[ignore = "needs RDMA"]
async fn a_ucx_without_verbs_gets_the_command_that_installs_one() {
    const COMMAND: &str = "micromamba create -p ~/ucx -c conda-forge ucx";
    let devices = format!("lo,{}", Rdma::get().port);
    let mut with_verbs = info("");
    let healthy = run(with_verbs.env("UCX_NET_DEVICES", devices)).await;
    assert!(!healthy.succeeded().stdout.contains("reached by TCP"), "{healthy:#?}");

    let without = env::var("TEST_UCX_WITHOUT_VERBS").unwrap();
    let report = run(info("").env("LIBUCX_DIR", &without)).await;
    assert!(report.stdout.contains(COMMAND), "{report:#?}");
    let benchmark = run(send_recv("-n 8").env("LIBUCX_DIR", &without)).await;
    assert!(benchmark.succeeded().stderr.contains(COMMAND), "{benchmark:#?}");
}
