//! What launchers tell their processes.

use std::collections::HashMap;
use std::fmt::Display;
use std::net::IpAddr;
use std::str::FromStr;
use std::{env, fs};

use super::meeting::Place;
use crate::{Result, error};

#[derive(Debug, Default, PartialEq)]
pub(super) struct Launch {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) local_rank: Option<usize>,
    pub(super) job: String,
    pub(super) place: Option<Place>,
    pub(super) ip: Option<IpAddr>,
    pub(super) is_one_host: bool,
}

pub(super) fn detect(env: &Environment) -> Result<Launch> {
    // The innermost launcher first: torchrun and both MPIs may themselves run under Slurm, which also
    // sets MPICH's rank and size.
    let is_srun = env.has("SLURM_STEP_NUM_TASKS");
    let mut launch = if env.has("RANK") || env.has("WORLD_SIZE") {
        torchrun(env)?
    } else if env.has("OMPI_COMM_WORLD_RANK") {
        open_mpi(env)?
    } else if env.has("PMI_RANK") && (env.has("MPI_LOCALNRANKS") || !is_srun) {
        mpich(env)?
    } else if is_srun {
        slurm(env)?
    } else {
        Launch { size: 1, local_rank: Some(0), is_one_host: true, ..Launch::default() }
    };
    if let Some(address) = env.parse("UCXCOMM_ADDRESS")? {
        launch.place = Some(Place::Address(address));
        launch.is_one_host = false;
    } else if let Some(folder) = env.parse("UCXCOMM_FOLDER")? {
        launch.place = Some(Place::Folder(folder));
    } else if launch.is_one_host {
        launch.place = Some(Place::Folder(env::temp_dir()));
    }
    launch.job = env.parse("UCXCOMM_JOB")?.unwrap_or(launch.job);
    launch.ip = env.parse("UCXCOMM_IP")?;
    Ok(launch)
}

fn torchrun(env: &Environment) -> Result<Launch> {
    let launch = ranks(env, ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"])?;
    // Not the count of restarts, on which the agents of different hosts can disagree.
    let job = env.join(&["TORCHELASTIC_RUN_ID", "MASTER_PORT"]);
    Ok(Launch { job, place: env.parse("MASTER_ADDR")?.map(Place::Host), ..launch })
}

fn open_mpi(env: &Environment) -> Result<Launch> {
    let names = [
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ];
    // Before Open MPI 5 the namespace has only 16 bits that differ between jobs.
    let job = env.join(&["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]);
    Ok(Launch { job, place: Some(Place::Folder(".".into())), ..ranks(env, names)? })
}

fn mpich(env: &Environment) -> Result<Launch> {
    let names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"];
    let job = (env.hydra_job)().unwrap_or_else(|| env.join(&["PMI_JOBID", "PMI_KVSNAME"]));
    Ok(Launch { job, place: Some(Place::Folder(".".into())), ..ranks(env, names)? })
}

fn slurm(env: &Environment) -> Result<Launch> {
    let (rank, size) = (env.require("SLURM_PROCID")?, env.require("SLURM_STEP_NUM_TASKS")?);
    let nodes: String = env.require("SLURM_STEP_NODELIST")?;
    Ok(Launch {
        rank,
        size,
        local_rank: env.parse("SLURM_LOCALID")?,
        job: env.join(&["SLURM_JOB_ID", "SLURM_STEP_ID"]),
        place: Some(Place::Host(first_node(&nodes))),
        ip: None,
        is_one_host: env.parse("SLURM_STEP_NUM_NODES")? == Some(1),
    })
}

fn ranks(env: &Environment, [rank, size, local_rank, local_size]: [&str; 4]) -> Result<Launch> {
    let (rank, size) = (env.require(rank)?, env.require(size)?);
    let is_one_host = env.parse(local_size)? == Some(size);
    Ok(Launch { rank, size, local_rank: env.parse(local_rank)?, is_one_host, ..Launch::default() })
}

/// The first name of a list such as `rack[1-2]-gpu[07-09,12],login`.
fn first_node(list: &str) -> String {
    let (mut name, mut in_brackets, mut skips) = (String::new(), false, false);
    for letter in list.chars() {
        match letter {
            '[' => in_brackets = true,
            ']' => (in_brackets, skips) = (false, false),
            ',' | '-' if in_brackets => skips = true,
            ',' => break,
            _ if skips => {}
            _ => name.push(letter),
        }
    }
    name
}

pub(super) struct Environment {
    /// But for those that are empty.
    variables: HashMap<String, String>,
    hydra_job: fn() -> Option<String>,
}

impl Environment {
    pub(super) fn of_process() -> Self {
        let variables = env::vars_os().filter(|(_, value)| !value.is_empty());
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Self { variables: variables.map(|(a, b)| (text(a), text(b))).collect(), hydra_job }
    }

    fn has(&self, name: &str) -> bool {
        self.variables.contains_key(name)
    }

    fn parse<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        let Some(text) = self.variables.get(name) else { return Ok(None) };
        text.parse().map(Some).map_err(|cause| {
            error!(
                InvalidInput,
                "{name} is {text:?}, which cannot be used: {cause}; correct or unset it"
            )
        })
    }

    fn require<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T> {
        self.parse(name)?.ok_or_else(|| {
            error!(InvalidInput, "{name} is not set, though other variables of its launcher are; set it, or unset those")
        })
    }

    fn join(&self, names: &[&str]) -> String {
        let values = names.iter().filter_map(|&name| self.variables.get(name));
        Vec::from_iter(values.map(String::as_str)).join("/")
    }
}

/// MPICH's launcher puts no name for the job in the environment. But on every host its processes descend
/// from a proxy whose command line has the launcher's address.
fn hydra_job() -> Option<String> {
    let mut process = std::os::unix::process::parent_id();
    while process > 1 {
        let command = fs::read(format!("/proc/{process}/cmdline")).ok()?;
        let mut words = command.split(|&byte| byte == 0);
        if words.next()?.ends_with(b"hydra_pmi_proxy") {
            let address = words.skip_while(|word| *word != b"--control-port").nth(1)?;
            return String::from_utf8(address.to_vec()).ok();
        }
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        process =
            status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launch(variables: &str) -> Result<Launch> {
        let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        let variables = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        detect(&Environment { variables, hydra_job: || Some("login:4000".into()) })
    }

    #[test]
    fn each_launchers_variables_are_read() {
        const SRUN: &str = "SLURM_JOB_ID=81 SLURM_STEP_ID=2 SLURM_PROCID=5 SLURM_LOCALID=1 \
            SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[07-08]";
        const TORCHRUN: &str = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 \
            MASTER_ADDR=head MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none";
        const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=6 \
            OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=77";
        const MPICH: &str = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1";
        let host = |name: &str| Place::Host(name.into());
        let (here, temporary) = (|| Place::Folder(".".into()), || Place::Folder(env::temp_dir()));
        let given = Place::Address("head:7000".parse().unwrap());

        for (variables, ranks, job, place) in [
            (vec![], (0, 1, 0), "", temporary()),
            (vec![SRUN], (5, 8, 1), "81/2", host("gpu07")),
            (vec![SRUN, "PMI_RANK=5 PMI_SIZE=8"], (5, 8, 1), "81/2", host("gpu07")),
            (vec![SRUN, "SLURM_STEP_NUM_NODES=1"], (5, 8, 1), "81/2", temporary()),
            // A batch script that calls no `srun`.
            (vec!["SLURM_JOB_ID=81 SLURM_PROCID=0 SLURM_NTASKS=8"], (0, 1, 0), "", temporary()),
            (vec![SRUN, TORCHRUN], (3, 4, 1), "none/29500", host("head")),
            (vec![TORCHRUN, "LOCAL_WORLD_SIZE=4"], (3, 4, 1), "none/29500", temporary()),
            (vec![SRUN, OPEN_MPI], (2, 6, 2), "77", here()),
            (vec![SRUN, MPICH], (1, 2, 0), "login:4000", here()),
            (
                vec![MPICH, "UCXCOMM_FOLDER=/f UCXCOMM_JOB=j"],
                (1, 2, 0),
                "j",
                Place::Folder("/f".into()),
            ),
            (vec![OPEN_MPI, "UCXCOMM_FOLDER=/f UCXCOMM_ADDRESS=head:7000"], (2, 6, 2), "77", given),
        ] {
            let found = launch(&variables.join(" ")).unwrap();
            assert_eq!((found.rank, found.size, found.local_rank.unwrap()), ranks, "{variables:?}");
            assert_eq!((&*found.job, found.place), (job, Some(place)), "{variables:?}");
        }
    }

    #[test]
    fn a_wrong_variable_is_named() {
        for (variables, name) in [
            ("RANK=1", "WORLD_SIZE"),
            ("RANK=-1 WORLD_SIZE=2", "RANK"),
            ("SLURM_STEP_NUM_TASKS=2", "SLURM_PROCID"),
            ("UCXCOMM_ADDRESS=head", "UCXCOMM_ADDRESS"),
            ("UCXCOMM_IP=eth0", "UCXCOMM_IP"),
        ] {
            assert!(launch(variables).unwrap_err().to_string().starts_with(name), "{variables}");
        }
    }

    #[test]
    fn slurms_lists_of_nodes_give_their_first() {
        for (list, first) in [
            ("a-1", "a-1"),
            ("a,b", "a"),
            ("n[009-012,20],login", "n009"),
            ("rack[1-2]-gpu[3,5]", "rack1-gpu3"),
        ] {
            assert_eq!(first_node(list), first);
        }
    }
}
