//! Ranks on two hosts, played by network namespaces.

use std::time::Duration;

use futures::future::join_all;
use tempfile::TempDir;
use ucx_comm::{Context, ErrorKind, Group, Transport};

use crate::ranks::run;
use crate::support::netns::{Hosts, ip};
use crate::support::{MIB, Peer, Role, assert_error};
use crate::work;

const SIZE: usize = 5;

/// Even ranks are on the first host, and odd ones on the second.
fn seat(role: &Role<()>, hosts: &Hosts, rank: usize) -> Role<()> {
    let role = role.env("RANK", rank.to_string()).env("WORLD_SIZE", SIZE.to_string());
    role.env_remove("UCX_NET_DEVICES").under(["ip", "netns", "exec", &hosts.0[rank % 2]])
}

#[track_caller]
fn worker() -> Role<()> {
    Role::new(async |_, ()| {
        const LEN: usize = 3 * MIB;
        let group = Group::from_env(&Context::new().unwrap()).await.unwrap();
        // It crosses once, to rank 0, and is lent on both hosts.
        work::broadcast(&group, 3, LEN).await;
        let stats = group.context().stats();
        let (sent, lent) = [(2, 2), (0, 0), (0, 0), (2, 1), (0, 0)][group.rank()];
        assert_eq!(
            (stats.sent.host_bytes as usize / LEN, stats.lent_bytes as usize / LEN),
            (sent, lent)
        );

        work::everything(&group).await;
        for (rank, link) in group.links() {
            let is_near = rank % 2 == group.rank() % 2;
            let expected = if is_near { Transport::SharedMemory } else { Transport::Tcp };
            assert_eq!(link.transports().host(), expected);
        }
        group.close().await.unwrap();
    })
}

async fn run_ranks(role: impl Fn(usize) -> Role<()>) {
    let peers = Vec::from_iter((0..SIZE).map(|rank| role(rank).spawn(())));
    join_all(peers.iter().map(Peer::join)).await;
}

#[test]
#[ignore = "needs root and ip"]
fn by_address_and_by_folder() {
    let worker = worker();
    run(async {
        let (hosts, folder) = (Hosts::new(), TempDir::new().unwrap());
        run_ranks(|rank| seat(&worker, &hosts, rank).env("MASTER_ADDR", "192.0.2.1")).await;
        // Rank 0 finds its address by the name of an interface, and the others by their route to it.
        let worker = worker.env("UCXCOMM_FOLDER", folder.path()).env("UCXPY_IFNAME", "wire");
        run_ranks(|rank| seat(&worker, &hosts, rank)).await;
    });
}

#[test]
#[ignore = "needs root and ip"]
fn a_host_that_knows_its_own_name_as_loopback() {
    let worker = worker().env("MASTER_ADDR", "head");
    run(async {
        let (hosts, folder) = (Hosts::new(), TempDir::new().unwrap());
        let files = ["127.0.1.1", "192.0.2.1"].map(|ip| {
            let file = folder.path().join(ip);
            std::fs::write(&file, format!("{ip} head\n")).unwrap();
            file.to_str().unwrap().to_owned()
        });
        // `ip netns exec` gives its command mounts of its own.
        let script = r#"mount --bind "$0" /etc/hosts && exec "$@""#;
        run_ranks(|rank| {
            let (host, file) = (&hosts.0[rank % 2], &files[rank % 2]);
            seat(&worker, &hosts, rank)
                .under(["ip", "netns", "exec", host, "sh", "-c", script, file])
        })
        .await;
    });
}

#[test]
#[ignore = "needs root and ip"]
fn a_cut_cable_fails_both_hosts() {
    let role = Role::new(async |parent, ()| {
        let context = Context::builder().dead_peer_timeout(Duration::from_secs(5)).build().unwrap();
        let group = Group::from_env(&context).await.unwrap();
        work::all_to_all(&group, 100).await;
        parent.meet().await;
        assert_error(
            &group.barrier().await.unwrap_err(),
            ErrorKind::ConnectionLost,
            &["lost rank"],
        );
        assert_ne!(group.failed_rank().unwrap() % 2, group.rank() % 2);
    });
    run(async {
        let (hosts, role) = (Hosts::new(), role.env("MASTER_ADDR", "192.0.2.1"));
        let peers = Vec::from_iter((0..SIZE).map(|rank| seat(&role, &hosts, rank).spawn(())));
        join_all(peers.iter().map(|peer| peer.hear::<()>())).await;
        ip(&format!("-n {} link set wire down", hosts.0[1]));
        peers.iter().for_each(|peer| peer.tell(()));
        join_all(peers.iter().map(Peer::join)).await;
    });
}
