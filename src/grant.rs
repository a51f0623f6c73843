//! Memory that peers may get from and put to, until it is taken back.

use std::fmt;
use std::time::Duration;

use crate::memory::Lease;
use crate::one_sided::Exposed;
use crate::{Note, Result, Ticket, error};

/// A buffer that has been [exposed](crate::Context::expose) to peers. It owns the buffer until it is
/// [revoked](Self::revoke).
///
/// A peer that has its [`ticket`](Self::ticket) can [`get`](crate::Endpoint::get) and
/// [`put`](crate::Endpoint::put) with no call on this side. The context's runtime has to run for a
/// peer's first use of a ticket, and for this type's own waits. Later transfers need it only where they
/// are *served*:
///
/// | Peer | Memory | The data moves by | A revocation waits for |
/// |---|---|---|---|
/// | On this host | Host | The peer's own copy | A write that has begun |
/// | On this host | From a [`DevicePool`](crate::DevicePool), or `cuMemAlloc` | One kernel of the peer's | A write that has begun |
/// | By RDMA | What can be registered | The peer's adapter | The answer of each peer that has used the ticket |
/// | Any other | Any | This side's library, on request | No peer |
///
/// Dropping a grant revokes it, and frees the buffer once that is safe. Forgetting one leaves the
/// buffer exposed.
#[must_use = "dropping a grant revokes it"]
pub struct Grant<B> {
    exposed: Exposed,
    lease: Lease<B>,
}

impl<B: Send + 'static> Grant<B> {
    pub(crate) fn new(exposed: Exposed, lease: Lease<B>) -> Self {
        Self { exposed, lease }
    }

    /// What a peer needs in order to use the grant.
    pub fn ticket(&self) -> Ticket {
        self.exposed.ticket().clone()
    }

    /// Has the grant expire `ttl` from now, unless it is [renewed](Self::renew). Transfers then fail with
    /// [`Expired`](crate::ErrorKind::Expired), but only [`revoke`](Self::revoke) gives the buffer back.
    pub fn with_ttl(self, ttl: Duration) -> Self {
        let _ = self.renew(ttl);
        self
    }

    /// Has the grant expire `ttl` from now, be that later or sooner than before.
    ///
    /// # Errors
    ///
    /// [`Expired`](crate::ErrorKind::Expired) if it is too late.
    pub fn renew(&self, ttl: Duration) -> Result<()> {
        self.exposed.renew(ttl)
    }

    /// Waits for the next transfer [with a note](crate::Endpoint::put_with_note). By then all of its data
    /// is in place, on a GPU too. One peer's notes come in the order in which its transfers ended.
    ///
    /// A peer that dies or gives up sends none, so give the grant a [time to live](Self::with_ttl), or
    /// await [`Endpoint::closed`](crate::Endpoint::closed) as well.
    ///
    /// # Errors
    ///
    /// [`Expired`](crate::ErrorKind::Expired) once the grant has expired and no note is left.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the note goes to the next call.
    pub async fn completed(&self) -> Result<Note> {
        self.exposed.completed().await
    }

    /// Shuts peers out, from this call on, and gives the buffer back once none can touch it.
    ///
    /// No peer writes another byte after that, and a get that succeeds holds nothing that you write to it
    /// then. A put that was under way may have been made in part. On a GPU, every peer's write has finished,
    /// so no stream need wait for one. Notes that have not been read are dropped.
    ///
    /// It waits for a peer that is stopped in mid-write, and on RDMA for any stopped peer that has used
    /// the ticket, until that resumes or dies, or on RDMA until its connection ends. To bound the wait, use
    /// [`revoke_within`](Self::revoke_within).
    ///
    /// # Errors
    ///
    /// [`Withheld`](crate::ErrorKind::Withheld) if it can never be shown that a peer has finished, because
    /// the context's runtime has shut down meanwhile.
    ///
    /// # Cancel safety
    ///
    /// The grant is revoked all the same, and the buffer is dropped once that is safe.
    pub fn revoke(self) -> impl Future<Output = Result<B>> + Send {
        self.take_back(None)
    }

    /// Like [`revoke`](Self::revoke), but waits no longer than `limit`.
    ///
    /// # Errors
    ///
    /// [`Withheld`](crate::ErrorKind::Withheld) if a peer may still touch the buffer by then. It is dropped
    /// later, once that is safe. For [`Foreign`](crate::Foreign) memory,
    /// [`ranges_released`](crate::Foreign::ranges_released) tells when.
    ///
    /// # Cancel safety
    ///
    /// As for [`revoke`](Self::revoke).
    pub fn revoke_within(self, limit: Duration) -> impl Future<Output = Result<B>> + Send {
        self.take_back(Some(limit))
    }

    fn take_back(self, limit: Option<Duration>) -> impl Future<Output = Result<B>> + Send {
        let (released, lease) = (self.exposed.revoke(limit), self.lease);
        async move {
            released.await?;
            lease.into_inner().map_err(|_| error!(Withheld, "a transfer still has the buffer"))
        }
    }
}

impl<B> fmt::Debug for Grant<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Grant").field(self.exposed.ticket()).finish()
    }
}
