//! One send and its receive, with both ends on one thread, so that no time goes to waiting.

#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::time::Instant;

use bytes::Bytes;
use criterion::{Criterion, criterion_group, criterion_main};
use tokio::runtime::{Builder, Runtime};
use ucx_comm::{Context, Endpoint, Message, Result, Tag};

criterion_main!(benches);
criterion_group!(benches, submit);

fn submit(criterion: &mut Criterion) {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let (sender, receiver) = runtime.block_on(connect()).unwrap();

    for size in [8, 4096] {
        let mut buffers = Some((vec![1; size], vec![0; size]));
        time(criterion, &runtime, &format!("send and recv_into/{size}"), async || {
            let (from, into) = buffers.take().unwrap();
            let from = sender.send(Tag(1), from).await?;
            buffers = Some((from, receiver.recv_into(Tag(1), into).await?.0));
            Ok(())
        });
    }

    let frame = Bytes::from(vec![1; 64]);
    time(criterion, &runtime, "send and recv/64", async || {
        sender.send(Tag(1), frame.clone()).await?;
        receiver.recv(Tag(1)).await.map(drop)
    });
    for count in [1, 256] {
        time(criterion, &runtime, &format!("message of 64 B frames/{count}"), async || {
            let frames = (0..count).map(|_| frame.clone());
            sender.send_message(Message::new(&("put", 7))?.with_frames(frames)).await?;
            receiver.recv_message().await.map(drop)
        });
    }
}

async fn connect() -> Result<(Endpoint, Endpoint)> {
    let (ours, theirs) = (Context::new()?, Context::new()?);
    let listener = theirs.listen("127.0.0.1:0").await?;
    tokio::try_join!(ours.connect(listener.local_addr()), listener.accept())
}

fn time(
    criterion: &mut Criterion,
    runtime: &Runtime,
    name: &str,
    mut operation: impl AsyncFnMut() -> Result<()>,
) {
    criterion.bench_function(name, |bencher| {
        bencher.iter_custom(|iterations| {
            runtime.block_on(async {
                let start = Instant::now();
                for _ in 0..iterations {
                    operation().await.unwrap();
                }
                start.elapsed()
            })
        });
    });
}
