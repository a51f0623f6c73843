//! The application's handle on a group.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::task::coop::unconstrained;

use super::arrivals::Arrivals;
use super::collective::{self, Round};
use super::mesh::Mesh;
use super::roster::Roster;
use super::wire::{Call, Operation};
use super::{GroupBuilder, ShuffleReader, ShuffleWriter, close, connect, shuffle};
use crate::process::fork::{self, ProcessBound};
use crate::progress::pace;
use crate::{Channel, Context, Endpoint, Error, Listener, Message, Result, error};

/// The processes of one job, numbered from 0. Clones name the same, and any task can use them.
///
/// ```no_run
/// use ucx_comm::{Context, Group, Message};
///
/// #[tokio::main]
/// async fn main() -> ucx_comm::Result<()> {
///     let group = Group::from_env(&Context::new()?).await?;
///     let all = group.all_gather(Message::new(&std::process::id())?).await?;
///     println!("rank {} knows {} processes", group.rank(), all.len());
///     group.close().await
/// }
/// ```
///
/// Its tasks run where the context's driver does. They answer dials and pass on failures, so a
/// program that computes for long without yielding needs a
/// [`dedicated_thread`](crate::ContextBuilder::dedicated_thread).
///
/// # Collectives
///
/// Every rank must call the same collectives in the same order; starting a shuffle and closing count
/// too. On one rank they run one at a time, in the order in which they were first polled.
///
/// A collective fails with `InvalidInput` before it begins if an argument is wrong, and with `Closed`
/// after [`close`](Self::close). Any other error, and **dropping one that has begun**,
/// [fails the group](Self::failed) on every rank, since the others would wait for ever.
///
/// Ranks that differ fail the group once one receives the other's message. If all only wait, as when
/// each names another as the root, nothing is noticed: a collective has no time-out of its own.
#[derive(Clone)]
pub struct Group(Arc<ProcessBound<Inner>>);

/// What only the application holds, so that dropping it can stop the tasks that hold the mesh.
struct Inner {
    mesh: Arc<Mesh>,
    turn: tokio::sync::Mutex<()>,
    messages: Arrivals,
    channels: Arrivals,
    /// On rank 0, the task that refuses latecomers.
    meeting: Mutex<JoinSet<()>>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.mesh.stop_tasks();
    }
}

impl Group {
    /// Joins the group that this process's launcher has started; see [`GroupBuilder::from_env`].
    ///
    /// # Errors
    ///
    /// As for that, and for [`GroupBuilder::join`].
    ///
    /// # Cancel safety
    ///
    /// As for [`GroupBuilder::join`].
    pub async fn from_env(context: &Context) -> Result<Self> {
        GroupBuilder::from_env()?.join(context).await
    }

    /// Options for joining as `rank` of `size`, with no launcher.
    pub fn builder(rank: usize, size: usize) -> GroupBuilder {
        GroupBuilder::new(rank, size)
    }

    /// This process's number.
    pub fn rank(&self) -> usize {
        self.mesh().roster().rank()
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.mesh().roster().size()
    }

    /// The context of its links.
    pub fn context(&self) -> &Context {
        self.mesh().context()
    }

    /// The connection to `rank`, which is made on first use; that rank need not call anything. Its tags,
    /// messages and channels are all yours. Leave its end to [`close`](Self::close): a link that is
    /// closed or aborted counts as a lost rank.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for this rank or one that does not exist. If
    /// there is no link yet, [`ConnectionLost`](crate::ErrorKind::ConnectionLost) if the rank is lost or
    /// cannot be reached, which fails the group, or `Closed` after `close`.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the link is made in the background.
    pub async fn peer(&self, rank: usize) -> Result<Endpoint> {
        fork::check()?;
        self.check_rank(rank)?;
        if rank == self.rank() {
            return Err(error!(
                InvalidInput,
                "rank {rank} is this process, which has no link to itself; keep the data, or use a collective"
            ));
        }
        Ok(connect::link(self.mesh(), rank).await?.endpoint().clone())
    }

    /// The links that have been made, by either side, in the order of their ranks.
    pub fn links(&self) -> Vec<(usize, Endpoint)> {
        let links = self.0.own().into_iter().flat_map(|inner| inner.mesh.links());
        let mut links = Vec::from_iter(links.map(|link| (link.rank(), link.endpoint().clone())));
        links.sort_by_key(|&(rank, _)| rank);
        links
    }

    /// Receives the next message that any rank has sent with [`Endpoint::send_message`], and says which
    /// rank. Senders take turns, and idle ones cost nothing.
    ///
    /// # Errors
    ///
    /// A link that has ended gives one error that names its rank, after its last message. So does the
    /// loss that failed the group, if that rank had no link. Later calls go on with the survivors, and
    /// fail once none is left or the group is closed. [`OutOfMemory`](crate::ErrorKind::OutOfMemory)
    /// leaves the message queued.
    ///
    /// A rank that waits in [`close`](Self::close) has not ended, so tell the receiver by a message
    /// when there are no more. In a group of one, this waits until the group is closed.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the message goes to the next receive, here or on its endpoint.
    pub async fn recv_any(&self) -> Result<(usize, Message)> {
        let mesh = self.mesh();
        unconstrained(self.0.messages.next(mesh, || mesh.endpoints().recv_any())).await
    }

    /// Waits for the next channel that any rank opens, and says which rank.
    ///
    /// # Errors
    ///
    /// As for [`recv_any`](Self::recv_any).
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: no channel is lost.
    pub async fn accept_any(&self) -> Result<(usize, Channel)> {
        let mesh = self.mesh();
        unconstrained(self.0.channels.next(mesh, || mesh.endpoints().accept_any())).await
    }

    /// Returns once every rank has called it.
    ///
    /// # Errors
    ///
    /// As for all [collectives](Self#collectives).
    ///
    /// # Cancel safety
    ///
    /// Not cancel-safe: dropping it fails the group.
    pub async fn barrier(&self) -> Result<()> {
        let round = self.begin(Operation::Barrier, 0).await?;
        round.run(pace::for_one_peer(collective::barrier(&round))).await
    }

    /// Gives every rank the message of `root`. The others' `message` is ignored.
    ///
    /// It crosses to each host once. There its host frames of 64 KiB or more are lent from the
    /// [shared pool](Context::shared_pool), into which the root copies those that are not in it.
    ///
    /// # Errors
    ///
    /// As for all [collectives](Self#collectives). The root must give a message.
    ///
    /// # Cancel safety
    ///
    /// Not cancel-safe: dropping it fails the group.
    pub async fn broadcast(&self, root: usize, message: Option<Message>) -> Result<Message> {
        let message = message.filter(|_| self.rank() == root);
        if self.rank() == root && message.is_none() {
            return Err(error!(
                InvalidInput,
                "rank {root} is the root of the broadcast; give it a message"
            ));
        }
        let round = self.begin(Operation::Broadcast, root).await?;
        round.run(collective::broadcast(&round, root, message)).await
    }

    /// Gives `root` every rank's message, in the order of the ranks. The others get `None`.
    ///
    /// # Errors
    ///
    /// As for all [collectives](Self#collectives).
    ///
    /// # Cancel safety
    ///
    /// Not cancel-safe: dropping it fails the group.
    pub async fn gather(&self, root: usize, message: Message) -> Result<Option<Vec<Message>>> {
        let round = self.begin(Operation::Gather, root).await?;
        round.run(collective::gather(&round, root, message)).await
    }

    /// Gives every rank every rank's message, in the order of the ranks.
    ///
    /// # Errors
    ///
    /// As for all [collectives](Self#collectives).
    ///
    /// # Cancel safety
    ///
    /// Not cancel-safe: dropping it fails the group.
    pub async fn all_gather(&self, message: Message) -> Result<Vec<Message>> {
        let round = self.begin(Operation::AllGather, 0).await?;
        round.run(collective::all_gather(&round, message)).await
    }

    /// Sends `messages[n]` to rank `n`, and returns what each rank had for this one. This rank's own
    /// comes back as it is.
    ///
    /// # Errors
    ///
    /// As for all [collectives](Self#collectives). There must be a message for each rank.
    ///
    /// # Cancel safety
    ///
    /// Not cancel-safe: dropping it fails the group.
    pub async fn all_to_all(&self, messages: Vec<Message>) -> Result<Vec<Message>> {
        let (count, size) = (messages.len(), self.size());
        if count != size {
            return Err(error!(
                InvalidInput,
                "all_to_all got {count} messages for {size} ranks; give one for each, with this one"
            ));
        }
        let round = self.begin(Operation::AllToAll, 0).await?;
        round.run(collective::all_to_all(&round, messages)).await
    }

    /// Starts a shuffle, in which partition `p` goes to rank `p % size`. Starting is a collective; after
    /// that, shuffles run beside each other and beside other collectives.
    ///
    /// On this rank it holds at most `budget` bytes of messages: half for those that have been inserted
    /// and not sent, and half for those that have not been read. Each must fit the smallest half of any
    /// rank. It cannot deadlock while every rank's reader is being read, so **read while you insert**,
    /// or let [`shuffle_stream`](Self::shuffle_stream) do that.
    ///
    /// # Errors
    ///
    /// As for all [collectives](Self#collectives). If the ranks disagree on `partitions`, or a budget
    /// is under 1 KiB, all get [`InvalidInput`](crate::ErrorKind::InvalidInput) and the group goes on.
    ///
    /// # Cancel safety
    ///
    /// Not cancel-safe: dropping it fails the group.
    pub async fn shuffle(
        &self,
        partitions: usize,
        budget: usize,
    ) -> Result<(ShuffleWriter, ShuffleReader)> {
        let round = self.begin(Operation::Shuffle, 0).await?;
        shuffle::start(self, &round, partitions, budget).await
    }

    /// A [shuffle](Self::shuffle) of `input`, which is pulled as the result is read. Both are streams of
    /// partitions and messages.
    ///
    /// # Errors
    ///
    /// As for [`shuffle`](Self::shuffle). The result ends after the first error of `input`, the writer or
    /// the reader. If it fails or is dropped before `input` has ended, the shuffle fails on every rank.
    ///
    /// # Cancel safety
    ///
    /// As for [`shuffle`](Self::shuffle). Waiting for the result's next item is cancel-safe.
    pub async fn shuffle_stream<S, E>(
        &self,
        partitions: usize,
        budget: usize,
        input: S,
    ) -> Result<impl Stream<Item = Result<(usize, Message), E>> + Unpin + use<S, E>>
    where
        S: Stream<Item = Result<(usize, Message), E>>,
        E: From<Error>,
    {
        let (writer, reader) = self.shuffle(partitions, budget).await?;
        Ok(shuffle::stream(writer, reader, input))
    }

    /// Waits for the group to fail, and gives the error with which its collectives and shuffles then do.
    /// It names the rank. Links between the survivors go on working. For a group that closes well, this
    /// never returns.
    ///
    /// | Kind | The rank |
    /// |---|---|
    /// | `ConnectionLost` | died, cannot be reached, or dropped its group without closing it |
    /// | `Reset` | dropped a collective, or had an error of its own in one |
    /// | `InvalidInput` | called another collective than the others |
    /// | `Protocol` | sent something that makes no sense |
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: it only observes.
    pub async fn failed(&self) -> Error {
        match fork::check() {
            Ok(()) => self.mesh().failed().await,
            Err(refusal) => refusal,
        }
    }

    /// The rank that [`failed`](Self::failed) names, if the group has failed.
    pub fn failed_rank(&self) -> Option<usize> {
        self.mesh().failure().map(|failure| failure.rank)
    }

    /// Waits until every rank has called it and all that any rank sent has arrived, so that each may
    /// exit. Await your own sends first. What has arrived can still be received, and a shuffle whose
    /// writer has not finished is cut short. One whose writer has finished still needs room, so **drop
    /// each [`ShuffleReader`] that you have stopped reading**, or this may wait for ever.
    ///
    /// To the others, a rank that exits or drops its last clone without this is lost.
    ///
    /// # Errors
    ///
    /// The group's [failure](Self::failed), after this rank's links have been closed all the same, or as
    /// for [`Endpoint::close`]. Later calls give the same outcome.
    ///
    /// # Cancel safety
    ///
    /// Not cancel-safe: dropping it fails the group.
    pub async fn close(&self) -> Result<()> {
        fork::check()?;
        let (mesh, turn) = (self.mesh(), unconstrained(self.0.turn.lock()).await);
        if let Some(outcome) = mesh.closed().get() {
            return outcome.clone();
        }
        let call = Call { operation: Operation::Close, root: 0, number: mesh.begin_closing() };
        let round = Round::new(mesh, call, turn);
        // So that a rank that has closed can form another group in the same place.
        let mut meeting = std::mem::take(&mut *self.0.meeting.lock());
        unconstrained(meeting.shutdown()).await;
        let outcome = close::close(mesh, &round).await;
        let _ = mesh.closed().set(outcome.clone());
        outcome
    }

    /// A group of one needs no `listener`.
    pub(super) fn start(
        context: &Context,
        roster: Roster,
        listener: Option<Listener>,
        timeout: Duration,
    ) -> Self {
        let mesh = Arc::new(Mesh::new(context.clone(), roster, timeout));
        listener.into_iter().for_each(|listener| connect::listen(&mesh, listener));
        let (turn, messages, channels, meeting) = Default::default();
        Self(Arc::new(ProcessBound::new(Inner { mesh, turn, messages, channels, meeting })))
    }

    pub(super) fn mesh(&self) -> &Arc<Mesh> {
        &self.0.mesh
    }

    /// Runs `task` until the group is closed or dropped.
    pub(super) fn keep_meeting(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.meeting.lock().spawn_on(fork::task(task), self.context().runtime());
    }

    async fn begin(&self, operation: Operation, root: usize) -> Result<Round<'_>> {
        fork::check()?;
        self.check_rank(root)?;
        let turn = unconstrained(self.0.turn.lock()).await;
        let call = Call { operation, root: root as u32, number: self.mesh().begin_collective()? };
        Ok(Round::new(self.mesh(), call, turn))
    }

    fn check_rank(&self, rank: usize) -> Result<()> {
        match self.size() {
            size if rank < size => Ok(()),
            size => Err(error!(
                InvalidInput,
                "there is no rank {rank}: the group has {size}, counted from 0"
            )),
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
