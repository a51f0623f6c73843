//! A server and its nodes, all on loopback.

use std::path::Path;

use rustix::process::Signal;

use crate::run::{ENDLESS, Run, command, kill, report, until, until_idle};

#[tokio::test]
async fn uneven_nodes_give_the_result_of_one_host() {
    let (server, address) = server("--num-workers 3 -c 5000").await;
    let nodes = [
        node(&address, "--node-idx 1 --chunks-per-dev 2"),
        node(&address, "--node-idx 0 -c 5000 --num-workers 3"),
    ];
    let spread = server.finish().await.report();
    for node in nodes {
        assert_eq!(node.finish().await.succeeded(), "");
    }
    assert_eq!([&spread["nodes"][0]["workers"], &spread["nodes"][1]["workers"]], [1, 2]);
    assert_eq!(spread["checksum"], report("-o host --chunks-per-dev 3 -c 5000").await["checksum"]);
}

#[tokio::test]
async fn a_mistaken_node_is_refused_and_the_server_waits_on() {
    let (server, address) = server("--num-workers 2 -c 100").await;
    for (flags, words) in [
        ("-c 200", "leave these flags to the server"),
        ("--backend tcp", "leave these flags to the server"),
        ("--num-workers 4", "not the server's 2"),
        ("--chunks-per-dev 3", "leaves room for 2"),
    ] {
        node(&address, &format!("--node-idx 0 {flags}")).finish().await.failed_with(words);
    }

    let twins = [0, 0].map(|_| Box::pin(node(&address, "--node-idx 0").finish()));
    let (refused, _, mut admitted) = futures::future::select_all(twins).await;
    refused.failed_with("--node-idx 0 is taken");
    node(&address, "--node-idx 1").finish().await.succeeded();
    admitted.remove(0).await.succeeded();
    assert_eq!(server.finish().await.report()["rows_joined"], 60);
}

#[tokio::test]
async fn a_killed_worker_is_named_on_the_server() {
    let (server, [first, second]) = endless().await;
    let victim = second.busy_workers(2).await[0];
    kill(victim, Signal::KILL);
    let words = format!("worker 2 (pid {victim}) died");
    server.finish().await.failed_with(&words);
    second.finish().await.failed_with(&words);
    first.finish().await.failed_with(&words);
}

#[tokio::test]
async fn a_death_is_named_even_if_its_peers_report_first() {
    let (server, [first, second]) = endless().await;
    let victim = second.busy_workers(2).await[0];
    let peers = first.busy_workers(2).await;
    kill(second.pid, Signal::STOP);
    kill(victim, Signal::KILL);
    until(|| peers.iter().all(|pid| !Path::new(&format!("/proc/{pid}")).exists())).await;
    kill(second.pid, Signal::CONT);
    for run in [server, first, second] {
        run.finish().await.failed_with(&format!("worker 2 (pid {victim}) died"));
    }
}

#[tokio::test]
async fn a_death_is_named_even_if_a_report_crosses_the_next_order() {
    let (server, [first, second]) = endless().await;
    let (peers, others) = (first.busy_workers(2).await, second.busy_workers(2).await);
    let victim = others[0];
    kill(server.pid, Signal::STOP);
    until_idle(&[peers.as_slice(), &others].concat()).await;
    kill(victim, Signal::KILL);
    until(|| peers.iter().all(|pid| !Path::new(&format!("/proc/{pid}")).exists())).await;
    kill(server.pid, Signal::CONT);
    for run in [server, first, second] {
        run.finish().await.failed_with(&format!("worker 2 (pid {victim}) died"));
    }
}

#[tokio::test]
async fn a_killed_node_is_named_on_the_server() {
    let (server, [first, second]) = endless().await;
    kill(second.pid, Signal::KILL);
    server.finish().await.failed_with("lost node 1");
    first.finish().await.failed_with("lost node 1");
    second.finish().await;
}

#[tokio::test]
async fn nodes_end_with_their_server() {
    let (server, nodes) = endless().await;
    kill(server.pid, Signal::KILL);
    for node in nodes {
        node.finish().await.failed_with("lost the server");
    }
}

async fn endless() -> (Run, [Run; 2]) {
    let (server, address) = server(&format!("--num-workers 4 {ENDLESS}")).await;
    let nodes = [0, 1].map(|idx| node(&address, &format!("--node-idx {idx} --chunks-per-dev 2")));
    for node in &nodes {
        node.busy_workers(2).await;
    }
    (server, nodes)
}

async fn server(flags: &str) -> (Run, String) {
    let mut server = Run::start(&mut command(&format!("--server -l 127.0.0.1 --json {flags}")));
    let address = server.address().await;
    (server, address)
}

fn node(address: &str, flags: &str) -> Run {
    Run::start(&mut command(&format!("-o host --server-address {address} {flags}")))
}
