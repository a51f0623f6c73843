//! The block store, with a thread and a worker for each client. Each block is one send.

use std::sync::{Arc, mpsc};

use anyhow::Result;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::worker::Worker;
use crate::member::Member;
use crate::payload;
use crate::peers::blocks::{self, Requests, Store};

/// A request for no blocks, which stops a thread's polling until the next work.
const REST: [u8; 2] = [0; 2];

pub async fn serve(mut member: Member) -> Result<()> {
    if !member.role.leads {
        return fetch(member).await;
    }
    let store = Arc::new(Store::new());
    let (mut servers, mut ports, mut alarms) = (JoinSet::new(), Vec::new(), Vec::new());
    for _ in 0..member.role.followers {
        let ((tell, port), (alarm, works)) = (oneshot::channel(), mpsc::channel());
        let store = store.clone();
        servers.spawn_blocking(move || answer(tell, &works, &store));
        ports.extend(port.await?.to_be_bytes());
        alarms.push(alarm);
    }
    member.swap_addresses(ports).await?;
    // A thread that has ended says why through `servers`.
    let wake = || alarms.iter().for_each(|alarm| alarm.send(()).unwrap_or_default());
    blocks::attend(member, servers, wake).await
}

fn answer(port: oneshot::Sender<u16>, works: &mpsc::Receiver<()>, store: &Store) -> Result<()> {
    let mut worker = Worker::new(false)?;
    let _ = port.send(worker.listen()?);
    worker.accept(true)?;
    worker.greet()?;
    let mut request = vec![0; blocks::LONGEST];
    for () in works {
        loop {
            // SAFETY: nothing else uses the buffer until the wait ends. If the wait fails, the
            // worker is never polled again.
            unsafe { worker.recv(request.as_mut_ptr() as u64, request.len()) };
            worker.wait()?;
            if request.starts_with(&REST) {
                break;
            }
            for block in store.find(&request) {
                // SAFETY: the store never changes, and outlives the worker.
                unsafe { worker.send(block.as_ptr() as u64, block.len()) };
            }
            worker.wait()?;
        }
    }
    Ok(())
}

async fn fetch(mut member: Member) -> Result<()> {
    let mut worker = Worker::new(false)?;
    let ports = member.swap_addresses([]).await?;
    worker.connect(u16::from_be_bytes(ports.as_chunks().0[member.role.rank - 1]), true)?;
    worker.greet()?;

    while let Some(work) = member.next_work().await? {
        let mut requests = Requests::new(&member.role, &work)?;
        let mut reply = payload::blank(work.count * work.size);
        while member.again_polling(|| worker.progress()).await? {
            ask(&mut worker, requests.next(), reply.chunks_mut(work.size))?;
            requests.glance(reply.chunks(work.size))?;
        }
        ask(&mut worker, &REST, std::iter::empty())?;
        requests.check(reply.chunks(work.size))?;
        member.outcome.path = worker.lanes().ok();
    }
    Ok(())
}

fn ask<'a>(
    worker: &mut Worker,
    request: &[u8],
    reply: impl Iterator<Item = &'a mut [u8]>,
) -> Result<()> {
    // SAFETY: the buffers are borrowed until the wait ends. If the wait fails, the worker is never
    // polled again.
    unsafe {
        worker.send(request.as_ptr() as u64, request.len());
        reply.for_each(|block| worker.recv(block.as_mut_ptr() as u64, block.len()));
    }
    worker.wait()
}
