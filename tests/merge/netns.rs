//! Two hosts, played by network namespaces with a veth pair between them.

#[path = "../support/netns.rs"]
mod hosts;

use serde_json::json;
use tokio::process::Command;

use self::hosts::{Hosts, ip};
use crate::run::{BINARY, ENDLESS, Run};

#[tokio::test]
#[ignore = "needs root, ip and nft; run scripts/test"]
async fn two_hosts_join_over_the_network() {
    let hosts = Hosts::new();
    for (backend, transports) in
        [("ucx", json!(["TCP", "shared memory"])), ("tcp", json!(["tokio TCP"]))]
    {
        let before = hosts.bytes_received();
        let job = format!("-c 100000 --warmup-iter 0 --backend {backend}");
        let (server, nodes) = hosts.start(&job).await;
        let report = server.finish().await.report();
        for node in nodes {
            node.finish().await.succeeded();
        }
        assert_eq!(report["rows_joined"], 120_000);
        assert_eq!(report["transports"], transports);
        // Half of the second host's 400,000 rows of 16 bytes belong to the first.
        assert!(hosts.bytes_received() - before > 3_100_000);
    }
}

#[tokio::test]
#[ignore = "needs root, ip and nft; run scripts/test"]
async fn a_host_that_falls_silent_ends_the_run_everywhere() {
    let hosts = Hosts::new();
    let (server, nodes) = hosts.start(ENDLESS).await;
    for node in &nodes {
        node.busy_workers(2).await;
    }
    ip(&format!("netns exec {} nft {DROP_ALL}", hosts.0[1]));
    assert_eq!(server.finish().await.status.code(), Some(1));
    for node in nodes {
        assert_eq!(node.finish().await.status.code(), Some(1));
    }
}

const DROP_ALL: &str = "add table inet cut ; \
    add chain inet cut in { type filter hook input priority 0 ; policy drop ; } ; \
    add chain inet cut out { type filter hook output priority 0 ; policy drop ; }";

impl Hosts {
    /// Starts a server on the first host, and a node of two workers on each.
    async fn start(&self, job: &str) -> (Run, [Run; 2]) {
        let mut server =
            self.run(0, &format!("--server -l 192.0.2.1 --num-workers 4 --json {job}"));
        let node =
            format!("-o host --chunks-per-dev 2 --server-address {}", server.address().await);
        (server, [0, 1].map(|host| self.run(host, &format!("{node} --node-idx {host}"))))
    }

    /// An IPC namespace of its own keeps each node from sharing memory with the other.
    fn run(&self, host: usize, flags: &str) -> Run {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.0[host], "unshare", "--ipc", BINARY]);
        Run::start(command.args(flags.split_whitespace()).env("UCX_NET_DEVICES", "wire"))
    }

    /// What the first host has received from the second.
    fn bytes_received(&self) -> u64 {
        let counter = "/sys/class/net/wire/statistics/rx_bytes";
        ip(&format!("netns exec {} cat {counter}", self.0[0])).trim().parse().unwrap()
    }
}
