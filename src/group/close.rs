//! Closing a group.

use futures::future::{join_all, try_join_all};

use super::collective::{Round, tree_barrier};
use super::link::Link;
use super::mesh::{self, Mesh};
use super::shuffle;
use super::wire::Control;
use crate::Result;

pub(super) async fn close(mesh: &Mesh, round: &Round<'_>) -> Result<()> {
    let delivered = round.run(deliver(mesh, round)).await;
    // After a failure a dial may be under way, whose link nothing would close.
    mesh.refuse_links(&mesh::closed());
    // Also after a failure, so that what the survivors have sent each other arrives.
    let closed = join_all(Vec::from_iter(mesh.links().into_iter().map(Link::close))).await;
    closed.into_iter().fold(delivered, Result::and)
}

async fn deliver(mesh: &Mesh, round: &Round<'_>) -> Result<()> {
    mesh.error().map_or(Ok(()), Err)?;
    mesh.tell_all(&Control::Closing { after: round.number() });
    for exchange in mesh.shuffles() {
        shuffle::flush(mesh, &exchange).await;
    }
    for rank in mesh.claimed() {
        mesh.linked(rank).await?;
    }
    // After this no rank sends anything, and both ends know of every link.
    tree_barrier(round).await?;
    let roster = mesh.roster();
    let mut closes = Vec::new();
    for link in mesh.links() {
        if roster.parent() != Some(link.rank()) && !roster.children().contains(&link.rank()) {
            closes.push(close_link(mesh, link));
        }
    }
    try_join_all(closes).await?;
    // Its messages follow all others on the links that are left.
    tree_barrier(round).await
}

async fn close_link(mesh: &Mesh, link: &Link) -> Result<()> {
    let Err(error) = link.close().await else { return Ok(()) };
    link.hear_out(&error).await;
    Err(mesh.error().unwrap_or(error))
}
