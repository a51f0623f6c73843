//! The side that echoes.

use anyhow::Result;
use ucx_comm::{Frame, PeerKind};

use crate::memory::{Memory, Payload};
use crate::peer::Peer;
use crate::workload::{Object, Workload};

/// Echoes every round, and says whether it could verify the last.
///
/// That is for a Python client, which checks nothing. A Rust client checks the echo itself.
pub async fn run<M: Memory>(workload: &Workload, peer: &Peer<'_>, memory: &M) -> Result<bool> {
    let rounds = workload.schedule(peer.kind()).rounds();
    let python = peer.kind() != PeerKind::Rust;
    // A loan cannot be lent on, so the answer to one is a copy in our own shared pool. It is made
    // again only when the client's contents change.
    let lends = workload.object_type == Object::Shared && !python;

    let mut last = None;
    for &n_bytes in &workload.sizes {
        last = None;
        let mut copy = Vec::new();
        for round in 1..=rounds {
            let spare = last.take().and_then(Payload::into_buffer);
            let payload = peer.recv(memory, n_bytes, spare).await?;
            if workload.touch || (lends && (round == 1 || round == rounds)) {
                copy_into(&mut copy, &payload, memory)?;
            }
            last = match payload {
                Payload::Frames(loans) if lends => {
                    drop(loans);
                    peer.send_frames(&copy).await.map(|()| None)?
                }
                _ if workload.touch => peer.send_frames(&copy).await.map(|()| Some(payload))?,
                Payload::Frames(ref frames) => {
                    peer.send_frames(frames).await?;
                    Some(payload)
                }
                Payload::Buffer(buffer) => Some(Payload::Buffer(peer.send(buffer).await?)),
            };
        }
    }
    match last {
        Some(payload) if python => is_arange(&payload, memory),
        _ => Ok(false),
    }
}

fn copy_into<M: Memory>(
    copy: &mut Vec<Frame>,
    payload: &Payload<M::Buffer>,
    memory: &M,
) -> Result<()> {
    copy.clear();
    payload.read(memory, |_, received| {
        copy.push(memory.frame(received.len(), |bytes| bytes.copy_from_slice(received))?);
        Ok(())
    })
}

/// Python's benchmark sends `arange(n, dtype="u1")`. Another client may send what it likes.
fn is_arange<M: Memory>(payload: &Payload<M::Buffer>, memory: &M) -> Result<bool> {
    let mut matches = true;
    payload.read(memory, |_, bytes| {
        matches &= bytes.iter().enumerate().all(|(offset, &byte)| byte == offset as u8);
        Ok(())
    })?;
    Ok(matches)
}
