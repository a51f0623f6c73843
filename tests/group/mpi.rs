//! Real launchers, from Debian's `openmpi-bin` and `mpich`.

use std::process::Stdio;
use std::{env, thread};

use tempfile::TempDir;
use tokio::process::Command;
use ucx_comm::{Group, GroupBuilder};

use crate::network::Network;
use crate::ranks::run;
use crate::support::{Flavor, QUICK_START};
use crate::work;

/// Set in the processes that a launcher starts, which run the same test.
const LAUNCHED: &str = "TEST_GROUP_LAUNCHED";

#[test]
#[ignore = "needs Open MPI's mpirun"]
fn open_mpi() {
    two_jobs_at_once(
        "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --timeout 200 \
         --mca oob_tcp_if_include lo",
    );
}

#[test]
#[ignore = "needs MPICH's mpiexec"]
fn mpich() {
    two_jobs_at_once("mpiexec.hydra -launcher fork -localhost 127.0.0.1 -hosts 127.0.0.1");
}

fn two_jobs_at_once(launcher: &str) {
    if env::var_os(LAUNCHED).is_some() {
        return Flavor::CurrentThread.block_on(play());
    }
    let (test, folder) = (thread::current().name().unwrap().to_owned(), TempDir::new().unwrap());
    let job = async |size: usize| {
        let mut words = launcher.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args(["-n", &size.to_string()]).arg(env::current_exe().unwrap());
        command.args([&test, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
        command.env(LAUNCHED, "1").envs([QUICK_START]).env("MPIEXEC_TIMEOUT", "200");
        // The jobs meet in one folder. Open MPI's own files, which race, go to one each.
        let own = TempDir::new().unwrap();
        command.env("TMPDIR", folder.path()).env("OMPI_MCA_orte_tmpdir_base", own.path());
        let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await.unwrap();
        let (out, errors) =
            (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert!(output.status.success(), "{out}{errors}");
        for rank in 0..size {
            assert!(out.contains(&format!("rank {rank} of {size} is done")), "{out}{errors}");
        }
    };
    run(async { futures::join!(job(3), job(2)) });
}

async fn play() {
    let group = Group::from_env(&Network::SharedMemory.context()).await.unwrap();
    assert_eq!(GroupBuilder::from_env().unwrap().local_rank(), Some(group.rank()));
    work::everything(&group).await;
    group.close().await.unwrap();
    println!("rank {} of {} is done", group.rank(), group.size());
}
