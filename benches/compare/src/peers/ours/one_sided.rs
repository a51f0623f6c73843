//! Gets, puts and grants, on a registered cache.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use ucx_comm::{Access, Error, Foreign, Pages, Ranges, Ticket};

use super::{Side, TAG};
use crate::cuda::Gpu;
use crate::job::{Pattern, Piece, Work};
use crate::peers::cache::Cache;

pub struct Registered {
    cache: Arc<Cache>,
    foreign: Foreign,
}

impl Registered {
    pub fn new(side: &Side, gpu: Option<&Gpu>) -> Result<Self> {
        let cache = Arc::new(Cache::new(side.member.role.leads, gpu)?);
        // SAFETY: the cache owns these bytes, and `run` touches them only between its operations.
        let foreign = unsafe {
            match gpu {
                Some(_) => Foreign::device(cache.address, cache.len, 0, cache.clone())?,
                None => Foreign::host(cache.address as *mut u8, cache.len, cache.clone()),
            }
        };
        foreign.register(&side.context)?;
        Ok(Self { cache, foreign })
    }

    pub async fn run(&self, side: &mut Side, work: &Work) -> Result<()> {
        if let Pattern::Expose { writable } = work.pattern {
            let access = if writable { Access::Write } else { Access::Read };
            return self.expose_pages(side, work, access).await;
        }
        // SAFETY: every earlier transfer has returned, and every earlier grant has been revoked.
        unsafe { self.cache.prepare(work) }?;
        match side.member.role.leads {
            true => self.initiate(side, work).await?,
            false => self.own(side).await?,
        }
        // SAFETY: that holds again.
        unsafe { self.cache.check(work) }
    }

    async fn initiate(&self, side: &mut Side, work: &Work) -> Result<()> {
        let frame = side.endpoint.recv(TAG).await?;
        let ticket = Ticket::from_bytes(frame.as_host().context("no ticket arrived")?)?;
        let (from, to) = (list(work, |piece| piece.source), list(work, |piece| piece.destination));
        let (ours, theirs) = if work.pattern == Pattern::Put { (from, to) } else { (to, from) };
        while side.member.again().await? {
            let ranges = Ranges::from(theirs.clone());
            let pages = Pages::new(self.foreign.clone(), ours.clone()).map_err(Error::from)?;
            match work.pattern {
                Pattern::Put => side.endpoint.put(&ticket, ranges, pages).await,
                _ => side.endpoint.get(&ticket, ranges, pages).await,
            }
            .map_err(Error::from)?;
        }
        Ok(())
    }

    /// Exposes the whole cache, and idles. Only this side can tell whether it had to serve.
    async fn own(&self, side: &mut Side) -> Result<()> {
        let served = side.endpoint.stats().served_bytes;
        let grant = side.context.expose(self.foreign.clone(), Access::ReadWrite);
        let grant = grant.map_err(Error::from)?;
        side.endpoint.send(TAG, grant.ticket().to_bytes()).await?;
        while side.member.again().await? {}
        grant.revoke().await?;
        let path = if side.endpoint.stats().served_bytes > served { "served" } else { "direct" };
        side.member.outcome.path = Some(path.into());
        Ok(())
    }

    async fn expose_pages(&self, side: &mut Side, work: &Work, access: Access) -> Result<()> {
        let list = list(work, |piece| piece.source);
        while side.member.again().await? {
            if side.member.role.leads {
                let pages = Pages::new(self.foreign.clone(), list.clone()).map_err(Error::from)?;
                side.context.expose(pages, access).map_err(Error::from)?.revoke().await?;
            }
        }
        Ok(())
    }
}

/// The offset and length of each page, at one end of the transfer.
fn list(work: &Work, end: fn(Piece) -> Range<usize>) -> Arc<[(usize, usize)]> {
    work.pieces().into_iter().map(end).map(|page| (page.start, page.len())).collect()
}
