//! The options for joining a group.

use std::net::{IpAddr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::task::coop::unconstrained;

use super::Group;
use super::launcher::{self, Environment, Launch};
use super::meeting::{self, Place, Terms};
use crate::process::fork;
use crate::progress::shutdown;
use crate::{Address, Context, Result, error};

const MOST_RANKS: usize = 1 << 20;

/// Who this process is in a [`Group`], and how it finds rank 0. See [`Group::builder`].
#[derive(Debug)]
#[must_use]
pub struct GroupBuilder {
    launch: Launch,
    listener: Option<TcpListener>,
    timeout: Duration,
}

impl GroupBuilder {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        Self::launched(Launch { rank, size, ..Launch::default() })
    }

    /// Reads the variables of `ucx-comm-run`, torchrun, Open MPI, MPICH or Slurm's `srun`. With none of
    /// them, this process is a group of one.
    ///
    /// `UCXCOMM_ADDRESS`, `UCXCOMM_FOLDER`, `UCXCOMM_JOB` and `UCXCOMM_IP` stand for the methods of the
    /// same names. They override what the launcher implies, and the methods override them.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a variable is malformed, or lacks its partner.
    pub fn from_env() -> Result<Self> {
        launcher::detect(&Environment::of_process()).map(Self::launched)
    }

    fn launched(launch: Launch) -> Self {
        Self { launch, listener: None, timeout: Duration::from_secs(300) }
    }

    /// This process's number.
    pub fn rank(&self) -> usize {
        self.launch.rank
    }

    /// How many ranks there are to be.
    pub fn size(&self) -> usize {
        self.launch.size
    }

    /// This process's number on its host, if the launcher gives it. Use it to choose a GPU.
    pub fn local_rank(&self) -> Option<usize> {
        self.launch.local_rank
    }

    /// Has rank 0 listen on `address`, by plain TCP, and the others call it there.
    pub fn address(mut self, address: Address) -> Self {
        self.launch.place = Some(Place::Address(address));
        self.launch.is_one_host = false;
        self
    }

    /// Has rank 0 leave its address in a folder that all ranks share. Jobs of different
    /// [names](Self::job) can use one folder at once.
    pub fn folder(mut self, path: impl Into<PathBuf>) -> Self {
        self.launch.place = Some(Place::Folder(path.into()));
        self
    }

    /// Gives rank 0 a socket that is already bound, for example to port 0. The other ranks need its
    /// [`address`](Self::address).
    pub fn listener(mut self, socket: TcpListener) -> Self {
        self.listener = Some(socket);
        self
    }

    /// Names the job. A process that gives another name is refused. Empty by default.
    pub fn job(mut self, name: impl Into<String>) -> Self {
        self.launch.job = name.into();
        self
    }

    /// Where this rank listens for links. By default that is the address by which it reaches rank 0.
    /// With a folder, rank 0 takes loopback if the launcher says that all ranks are on this host, and
    /// otherwise [`default_ip`](crate::default_ip). If UCX's settings leave only RDMA, an RDMA port's
    /// address takes the place of loopback.
    pub fn ip(mut self, ip: IpAddr) -> Self {
        self.launch.ip = Some(ip);
        self
    }

    /// How long to wait for the other ranks, and later for one to answer a dial. 5 minutes by default.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = limit;
        self
    }

    /// Waits until every rank has joined. They may come in any order.
    ///
    /// # Errors
    ///
    /// - [`TimedOut`](crate::ErrorKind::TimedOut), naming the ranks that never came.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for a wrong option, or if rank 0 refuses this
    ///   process: its rank is taken, or its size or job differs. That harms no other rank.
    /// - [`ConnectionLost`](crate::ErrorKind::ConnectionLost) if rank 0 is lost, or any rank after all
    ///   have come.
    /// - [`Protocol`](crate::ErrorKind::Protocol) if rank 0's version differs, or something else
    ///   listens at its address.
    /// - As for [`Context::listen`].
    ///
    /// # Cancel safety
    ///
    /// Dropping it withdraws this process. Until all have come, any rank but 0 can then join again.
    pub async fn join(self, context: &Context) -> Result<Group> {
        fork::check()?;
        let Launch { rank, size, job, place, ip, is_one_host, .. } = self.launch;
        if !(1..=MOST_RANKS).contains(&size) {
            return Err(error!(
                InvalidInput,
                "a group cannot have {size} ranks; give between 1 and {MOST_RANKS}"
            ));
        }
        if rank >= size {
            return Err(error!(
                InvalidInput,
                "there is no rank {rank} in a group of {size}; count from 0"
            ));
        }
        if rank != 0 && self.listener.is_some() {
            return Err(error!(
                InvalidInput,
                "rank {rank} was given a `listener`, which is for rank 0; give it the `address` of that"
            ));
        }
        let terms = Terms { rank, size, job, ip, is_one_host, timeout: self.timeout };
        // On the context's runtime, which has sockets and timers. The set aborts the task if dropped.
        let mut task = JoinSet::new();
        let forming = meeting::form(context.clone(), terms, place, self.listener);
        task.spawn_on(fork::task(forming), context.runtime());
        unconstrained(task.join_next()).await.and_then(Result::ok).ok_or_else(shutdown)?
    }
}
