//! Making links, and the tasks that listen on them.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use super::link::{Inputs, Link};
use super::mesh::Mesh;
use super::shuffle;
use super::wire::{Control, Hello};
use crate::{ChannelReceiver, Endpoint, ErrorKind, Listener, Result, error};

/// A handshake can break off under load, so a dial that fails is tried this often.
const ATTEMPTS: usize = 3;
/// After each. The rank may have left because of another, and news of that needs time.
const PAUSE: Duration = Duration::from_millis(400);
/// After this long a dial makes way for the next, so that slow ranks do not hold up links to others.
const LONGEST_TURN: Duration = Duration::from_secs(10);

/// The link to `rank`, which is dialled if need be.
pub(super) async fn link(mesh: &Arc<Mesh>, rank: usize) -> Result<&Link> {
    if !mesh.is_decided(rank) && mesh.claim_to_dial(rank)? {
        mesh.spawn(dial_or_lose(mesh.clone(), rank));
    }
    mesh.linked(rank).await
}

async fn dial_or_lose(mesh: Arc<Mesh>, rank: usize) {
    let (limit, mut failures) = (mesh.timeout(), 0);
    let mut last = error!(TimedOut, "it did not answer in {limit:?}; raise the group's `timeout`");
    let attempts = async {
        while failures < ATTEMPTS && !mesh.is_decided(rank) {
            let Err(error) = dial(&mesh, rank).await else { return };
            // A rank that computes without yielding is slow to answer, but not dead.
            if error.kind() == ErrorKind::TimedOut {
                tracing::warn!("rank {rank} has not answered, and is dialled again: {error}");
            } else {
                failures += 1;
            }
            last = error;
            sleep(PAUSE).await;
        }
    };
    let _ = timeout(limit, attempts).await;
    if !mesh.is_decided(rank) {
        mesh.lose(rank, format_args!("rank {} cannot link to it: {last}", mesh.roster().rank()));
    }
}

async fn dial(mesh: &Arc<Mesh>, rank: usize) -> Result<()> {
    let roster = mesh.roster();
    let turn = mesh.dials().acquire().await;
    if mesh.is_decided(rank) {
        return Ok(());
    }
    let mut connecting = pin!(mesh.context().connect(roster.address(rank)));
    let early = timeout(LONGEST_TURN, &mut connecting).await;
    drop(turn);
    let endpoint = match early {
        Ok(connected) => connected?,
        Err(_) => connecting.await?,
    };
    let hello = Hello { group: roster.id(), from: roster.rank(), to: rank };
    let open = || endpoint.open_channel(&hello);
    let channels = [open().await?, open().await?, open().await?];
    let (link, mut inputs) = Link::new(rank, endpoint, channels, mesh.context().runtime().clone());
    match inputs.control.recv_message().await?.map(|answer| answer.header()).transpose()? {
        Some(Control::Accepted) => start_link(mesh, link, inputs),
        Some(Control::Crossed) => {
            drop((link, inputs));
            mesh.linked(rank).await?;
        }
        _ => {
            return Err(error!(
                Protocol,
                "it answered out of turn; run the same program on every rank"
            ));
        }
    }
    Ok(())
}

/// Accepts links until the group is closed.
pub(super) fn listen(mesh: &Arc<Mesh>, listener: Listener) {
    /// Dropped with the task, even if that never runs.
    struct Running(Arc<Mesh>);

    impl Drop for Running {
        fn drop(&mut self) {
            if !self.0.closed().initialized() {
                self.0.note_shutdown();
            }
        }
    }

    let running = Running(mesh.clone());
    mesh.spawn(async move {
        let (running, mut callers) = (&running, FuturesUnordered::new());
        let mesh = &running.0;
        loop {
            tokio::select! {
                _ = mesh.closed().wait() => return,
                accepted = listener.accept() => match accepted {
                    Ok(endpoint) => callers.push(timeout(mesh.timeout(), accept(mesh, endpoint))),
                    Err(_) => return,
                },
                Some(outcome) = callers.next() => if let Ok(Err(error)) = outcome {
                    tracing::debug!("a connection did not become a link of the group: {error}");
                },
            }
        }
    });
}

async fn accept(mesh: &Arc<Mesh>, endpoint: Endpoint) -> Result<()> {
    let (roster, control) = (mesh.roster(), endpoint.accept_channel().await?);
    let is_ours = |hello: &Hello| {
        (hello.group, hello.to) == (roster.id(), roster.rank())
            && hello.from < roster.size()
            && hello.from != hello.to
    };
    let Some(Hello { from, .. }) = control.header().ok().filter(is_ours) else {
        let reason = format!("this is rank {} of a group that you are not in", roster.rank());
        control.reset(&reason);
        return Err(error!(InvalidInput, "{reason}"));
    };
    let channels = [control, endpoint.accept_channel().await?, endpoint.accept_channel().await?];
    let (link, inputs) = Link::new(from, endpoint, channels, mesh.context().runtime().clone());
    if mesh.claim_to_accept(from) {
        link.tell(&Control::Accepted);
        start_link(mesh, link, inputs);
    } else if mesh.is_decided(from) && mesh.link(from).is_none() {
        // After `Crossed` it would wait for a link that will never be.
        inputs.control.reset("it has closed, or has taken this rank for lost");
    } else {
        link.tell(&Control::Crossed);
    }
    Ok(())
}

fn start_link(mesh: &Arc<Mesh>, link: Link, inputs: Inputs) {
    let rank = link.rank();
    if mesh.add(link) {
        mesh.spawn(read_control(mesh.clone(), rank, inputs.control));
        mesh.spawn(shuffle::receive(mesh.clone(), rank, inputs.shuffles));
    }
}

async fn read_control(mesh: Arc<Mesh>, rank: usize, mut channel: ChannelReceiver) {
    loop {
        match channel.recv_message().await.map(|said| said.map(|said| said.header())) {
            Ok(Some(Ok(control))) => act_on(&mesh, rank, control),
            Ok(Some(Err(_))) => mesh.reject(rank, "a control message that makes no sense"),
            Ok(None) => break,
            Err(error) => {
                match error.kind() {
                    ErrorKind::Closed if mesh.link(rank).is_some_and(Link::is_closing) => {}
                    ErrorKind::Shutdown => mesh.note_shutdown(),
                    ErrorKind::Reset => mesh.lose(rank, "it dropped its group without `close`"),
                    _ => mesh.lose(rank, error),
                }
                break;
            }
        }
    }
    mesh.link(rank).into_iter().for_each(Link::note_silent);
}

fn act_on(mesh: &Mesh, rank: usize, control: Control) {
    // A shuffle that is unknown has failed here, and what was on its way is of no use.
    match control {
        Control::Failed(failure) if failure.rank < mesh.roster().size() => mesh.fail(failure),
        Control::Closing { after } => mesh.note_closer(rank, after),
        Control::Request { shuffle, units } => {
            if mesh.shuffle(shuffle).is_some_and(|exchange| !exchange.request(rank, units)) {
                mesh.reject(rank, "a request for more than a shuffle's budget");
            }
        }
        Control::Grant { shuffle } => {
            mesh.shuffle(shuffle).into_iter().for_each(|exchange| exchange.note_grant(rank));
        }
        Control::Abort { shuffle, reason } => {
            if let Some(exchange) = mesh.shuffle(shuffle) {
                exchange.fail(shuffle::cut_short(rank, &reason));
            }
        }
        Control::Accepted | Control::Crossed | Control::Failed(_) => {
            mesh.reject(rank, "a control message that makes no sense");
        }
    }
}
