//! Starts the other ranks, when no launcher has.

use std::env;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Result, ensure};
use ucx_comm::{Group, GroupBuilder};

/// Dropping this kills them.
#[derive(Default)]
pub struct Ranks(Vec<Child>);

impl Ranks {
    /// Starts copies of this process, which becomes rank 0 of `size`.
    pub fn start(&mut self, size: usize) -> Result<GroupBuilder> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        for rank in 1..size {
            let mut command = Command::new(env::current_exe()?);
            command
                .args(env::args_os().skip(1))
                .envs([("RANK", rank.to_string()), ("WORLD_SIZE", size.to_string())])
                .env("UCXCOMM_ADDRESS", listener.local_addr()?.to_string());
            self.0.push(command.spawn()?);
        }
        Ok(Group::builder(0, size).listener(listener).timeout(Duration::from_secs(60)))
    }

    pub fn wait(mut self) -> Result<()> {
        for (rank, child) in (1..).zip(&mut self.0) {
            let status = child.wait()?;
            ensure!(status.success(), "rank {rank} ended with {status}");
        }
        Ok(())
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
