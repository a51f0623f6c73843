//! A tonic gRPC service and its client, in two processes, over ucx-comm.
//!
//! `cargo run -p example-tonic` makes each kind of call and checks the answers. With `--release`
//! and `-- --bench`, it times a unary call against the same call over TCP.
//!
//! The `ucx` module is the part to copy.

use anyhow::{Result, bail, ensure};
use futures::{TryStreamExt, channel::mpsc, stream};
use tonic::{Code, transport::Channel};
use ucx_comm::Context;

use crate::proto::store_client::StoreClient;
use crate::proto::{Entry, Key, Prefix};
use crate::server::Server;

mod bench;
mod server;
mod service;
mod ucx;

mod proto {
    tonic::include_proto!("store");
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    match args.as_slice() {
        [] => demonstrate().await,
        [flag] if flag == "--bench" => bench::run().await,
        [flag] if flag == "--serve-ucx" => server::serve_ucx().await,
        [flag] if flag == "--serve-tcp" => server::serve_tcp().await,
        _ => bail!("unexpected arguments {args:?}: pass none, or --bench"),
    }
}

async fn demonstrate() -> Result<()> {
    let server = Server::spawn("--serve-ucx").await?;
    let context = Context::builder().strict_channels(true).build()?;
    let endpoint = context.connect(server.address).await?;
    println!("connected over {}", endpoint.transports().host());

    check_calls(StoreClient::new(ucx::connect(endpoint.clone()).await?)).await?;

    endpoint.close().await?;
    server.stop().await
}

async fn check_calls(mut client: StoreClient<Channel>) -> Result<()> {
    // From one byte to 2 MiB, which is more than HTTP/2's window.
    let entries: Vec<_> = (0..=21)
        .map(|power| Entry {
            key: format!("blob/{power:02}"),
            value: (0..1 << power).map(|i| (i % 251) as u8).collect(),
        })
        .collect();

    let loaded = client.load(stream::iter(entries.clone())).await?.into_inner();
    ensure!(loaded.entries == entries.len() as u64, "the server loaded {}", loaded.entries);
    println!("client streaming: loaded {} entries", loaded.entries);

    let entry = client.get(Key { key: "blob/10".into() }).await?.into_inner();
    ensure!(entry == entries[10], "Get returned the wrong entry");
    let missing = client.get(Key { key: "absent".into() }).await;
    ensure!(missing.is_err_and(|status| status.code() == Code::NotFound), "Get found a stray key");
    println!("unary: got one entry, and NotFound for another");

    let scan = client.scan(Prefix { prefix: "blob/1".into() }).await?.into_inner();
    let scanned: Vec<_> = scan.try_collect().await?;
    ensure!(scanned == entries[10..20], "Scan returned the wrong entries");
    println!("server streaming: scanned {} entries", scanned.len());

    // Each key is sent only after the answer to the one before, so both directions are live.
    let (keys, requests) = mpsc::unbounded();
    let mut answers = client.get_each(requests).await?.into_inner();
    for entry in &entries {
        keys.unbounded_send(Key { key: entry.key.clone() })?;
        ensure!(answers.message().await?.as_ref() == Some(entry), "{} differs", entry.key);
    }
    drop(keys);
    ensure!(answers.message().await?.is_none(), "GetEach answered more than it was asked");
    println!("bidirectional streaming: got {} entries in turn", entries.len());
    Ok(())
}
