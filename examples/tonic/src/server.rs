//! The server's process, and the client's handle to it.

use std::net::SocketAddr;
use std::process::Stdio;

use anyhow::{Context as _, Result, ensure};
use futures::FutureExt;
use tokio::io::{self, AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};
use tonic::transport::{self, server::TcpIncoming};
use ucx_comm::Context;

use crate::proto::store_server::StoreServer;
use crate::service::MemoryStore;
use crate::ucx;

const ANY_LOCAL_PORT: &str = "127.0.0.1:0";

/// A server in a child process.
pub struct Server {
    child: Child,
    pub address: SocketAddr,
}

impl Server {
    /// Runs this program again with `flag`, and waits for it to print its address.
    pub async fn spawn(flag: &str) -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .arg(flag)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let stdout = child.stdout.as_mut().expect("stdout is piped");
        let line = BufReader::new(stdout).lines().next_line().await?;
        let address = line.context("the server exited before it listened")?.parse()?;
        Ok(Self { child, address })
    }

    /// Closes the server's standard input, which tells it to exit, and waits until it has.
    pub async fn stop(mut self) -> Result<()> {
        drop(self.child.stdin.take());
        let status = self.child.wait().await?;
        ensure!(status.success(), "the server failed: {status}");
        Ok(())
    }
}

pub async fn serve_ucx() -> Result<()> {
    let context = Context::builder().strict_channels(true).build()?;
    let listener = context.listen(ANY_LOCAL_PORT).await?;
    println!("{}", listener.local_addr());
    let service = StoreServer::new(MemoryStore::default());
    let incoming = ucx::incoming(listener);
    let server = transport::Server::builder();
    Ok(server.serve_with_incoming_shutdown(service, incoming, stdin_closed()).await?)
}

pub async fn serve_tcp() -> Result<()> {
    let incoming = TcpIncoming::bind(ANY_LOCAL_PORT.parse()?)?.with_nodelay(Some(true));
    println!("{}", incoming.local_addr()?);
    let service = StoreServer::new(MemoryStore::default());
    let server = transport::Server::builder();
    Ok(server.serve_with_incoming_shutdown(service, incoming, stdin_closed()).await?)
}

async fn stdin_closed() {
    io::stdin().read_to_end(&mut Vec::new()).map(drop).await
}
