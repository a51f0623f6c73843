//! Two hosts, played by network namespaces with a veth pair between them.

use std::process;

use serde_json::json;
use tokio::process::Command;

use crate::run::{BINARY, ENDLESS, Run};

#[tokio::test]
#[ignore = "needs root, ip and nft; run scripts/test"]
async fn two_hosts_join_over_the_network() {
    let hosts = Hosts::new("join");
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
    let hosts = Hosts::new("cut");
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

/// The names of two namespaces, which are deleted on drop.
struct Hosts([String; 2]);

impl Hosts {
    fn new(test: &str) -> Self {
        let hosts = Self([0, 1].map(|host| format!("merge-{}-{test}-{host}", process::id())));
        let [first, second] = &hosts.0;
        ip(&format!("netns add {first}"));
        ip(&format!("netns add {second}"));
        ip(&format!("-n {first} link add wire type veth peer name wire netns {second}"));
        for (name, number) in hosts.0.iter().zip(1..) {
            ip(&format!("-n {name} address add 10.77.0.{number}/24 dev wire"));
            ip(&format!("-n {name} link set wire up"));
            ip(&format!("-n {name} link set lo up"));
        }
        hosts.0.iter().for_each(|host| await_link(host, "wire"));
        hosts
    }

    /// Starts a server on the first host, and a node of two workers on each.
    async fn start(&self, job: &str) -> (Run, [Run; 2]) {
        let mut server =
            self.run(0, &format!("--server -l 10.77.0.1 --num-workers 4 --json {job}"));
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

impl Drop for Hosts {
    fn drop(&mut self) {
        for name in &self.0 {
            let _ = process::Command::new("ip").args(["netns", "delete", name]).status();
        }
    }
}

fn ip(arguments: &str) -> String {
    let output = process::Command::new("ip").args(arguments.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "ip {arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The kernel can take a second to report a link as running, and UCX ignores it until then.
fn await_link(host: &str, device: &str) {
    let start = std::time::Instant::now();
    while !ip(&format!("-n {host} link show {device}")).contains("state UP") {
        assert!(start.elapsed().as_secs() < 20, "{device} did not come up in {host}");
        std::thread::yield_now();
    }
}
