//! `Group::from_env`, with the variables that each launcher sets.

use std::net::TcpListener;
use std::process;

use futures::future::join_all;
use tempfile::TempDir;
use ucx_comm::{Group, GroupBuilder};

use crate::network::Network;
use crate::ranks::run;
use crate::support::{LOOPBACK, Peer, Role};
use crate::work;

/// Starts `size` ranks with `variables`, in which `{rank}` stands for each one's. `{job}` is this run's.
#[track_caller]
fn launch(size: usize, variables: &str) {
    let role = Role::new(async |_, (rank, size, folder): (usize, usize, std::path::PathBuf)| {
        std::env::set_current_dir(folder).unwrap();
        assert_eq!(GroupBuilder::from_env().unwrap().local_rank(), Some(rank));
        let group = Group::from_env(&Network::SharedMemory.context()).await.unwrap();
        assert_eq!((group.rank(), group.size()), (rank, size));
        work::all_to_all(&group, 100).await;
        assert!(group.links().iter().all(|(_, link)| link.peer_addr().ip().is_loopback()));
        group.close().await.unwrap();
    });
    run(async {
        // As torchrun holds its port.
        let (folder, held) = (TempDir::new().unwrap(), TcpListener::bind(LOOPBACK).unwrap());
        let variables = variables.replace("{port}", &held.local_addr().unwrap().port().to_string());
        let variables = variables.replace("{job}", &process::id().to_string());
        let peers = Vec::from_iter((0..size).map(|rank| {
            let variables = variables.replace("{rank}", &rank.to_string());
            let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
            let role = role.env("TMPDIR", folder.path());
            let role = pairs.fold(role, |role, (name, value)| role.env(name, value));
            role.spawn((rank, size, folder.path().into()))
        }));
        join_all(peers.iter().map(Peer::join)).await;
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
    });
}

#[test]
fn none() {
    launch(1, "");
}

#[test]
fn torchrun_on_one_host() {
    launch(
        3,
        "RANK={rank} WORLD_SIZE=3 LOCAL_RANK={rank} LOCAL_WORLD_SIZE=3 MASTER_ADDR=localhost \
         MASTER_PORT={port} TORCHELASTIC_RUN_ID=none",
    );
}

#[test]
fn torchrun_on_several_hosts() {
    launch(
        3,
        "RANK={rank} WORLD_SIZE=3 LOCAL_RANK={rank} LOCAL_WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 \
         MASTER_PORT={port} TORCHELASTIC_RUN_ID={job}",
    );
}

#[test]
fn open_mpi_on_several_hosts() {
    launch(
        3,
        "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK={rank} \
         OMPI_COMM_WORLD_LOCAL_SIZE=1 PMIX_NAMESPACE={job} UCXCOMM_IP=127.0.0.1",
    );
}

#[test]
fn mpich_on_one_host() {
    launch(3, "PMI_RANK={rank} PMI_SIZE=3 MPI_LOCALRANKID={rank} MPI_LOCALNRANKS=3");
}

#[test]
fn slurm_on_several_hosts() {
    launch(
        3,
        "SLURM_JOB_ID={job} SLURM_STEP_ID=0 SLURM_PROCID={rank} SLURM_LOCALID={rank} \
         SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=localhost,other",
    );
}
