//! Compiles Open MPI's program, and runs it.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use tokio::process::Command;
use tokio::time::timeout;

use crate::job::{Outcome, Pattern, Peer, Work};
use crate::machine::{Machine, loopback};
use crate::team::spawn_bound;

/// How long compiling or starting may take.
const START: Duration = Duration::from_secs(30);

/// Open MPI ignores the variables that its version does not know, but refuses unknown flags.
const SETTINGS: [(&str, &str); 8] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_pml", "ucx"),
    // Otherwise it declines UCX on a machine with no RDMA card.
    ("OMPI_MCA_opal_common_ucx_tls", "any"),
    ("OMPI_MCA_opal_common_ucx_devices", "any"),
    ("OMPI_MCA_btl", "self"),
    ("OMPI_MCA_coll_hcoll_enable", "0"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
];

/// Gives an outcome for each turn.
pub async fn measure(
    work: &Work,
    machine: &Machine,
    turn: Duration,
    turns: u32,
) -> Result<Vec<Outcome>> {
    let operation = match work.pattern {
        Pattern::AllToAll => "all-to-all",
        Pattern::Barrier => "barrier",
        Pattern::Broadcast => "broadcast",
        pattern => bail!("{pattern:?} is not measured with Open MPI"),
    };
    let folder = tempfile::tempdir()?;
    let program = folder.path().join("collectives");
    compile(&program).await?;

    let (ranks, cores) = (work.followers + 1, machine.cores_for(work.cores, Peer::Mpi, 0));
    let mut command = Command::new("mpirun");
    command
        .args([
            "--oversubscribe",
            "--bind-to",
            "none",
            "--host",
            "localhost",
            "-n",
            &ranks.to_string(),
        ])
        .arg(program)
        .arg(operation)
        .args([work.size.to_string(), turns.to_string(), turn.as_secs_f64().to_string()])
        .args(cores.iter().map(usize::to_string))
        .envs(SETTINGS)
        .envs(loopback())
        // It cannot tell how many cores the ranks will confine themselves to.
        .env("OMPI_MCA_mpi_yield_when_idle", if ranks > cores.len() { "1" } else { "0" });
    let printed = output(&mut command, START + 2 * turns * turn).await?;
    let lines = printed.lines().filter(|line| line.starts_with('{'));
    lines
        .map(|line| Ok(Outcome { bytes: Some(work.bytes()), ..serde_json::from_str(line)? }))
        .collect()
}

async fn compile(program: &Path) -> Result<String> {
    let source = program.with_extension("c");
    std::fs::write(&source, include_str!("peers/collectives.c"))?;
    output(Command::new("mpicc").args(["-O2", "-o"]).args([program, &source]), START).await
}

async fn output(command: &mut Command, limit: Duration) -> Result<String> {
    let name = command.as_std().get_program().display().to_string();
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::inherit());
    let output = timeout(limit, spawn_bound(command)?.wait_with_output()).await;
    let output = output.map_err(|_| anyhow!("no answer from {name} in {limit:.0?}"))??;
    ensure!(output.status.success(), "{name} ended with {}", output.status);
    String::from_utf8(output.stdout).with_context(|| format!("{name} did not print text"))
}
