//! Answering one peer's requests about our grants.
//!
//! Data that is served passes through staging memory, and only this process copies between that and
//! the grant. So no peer can hold up a revocation here.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use super::attachments::Attachments;
use super::control_link::{ControlLink, Counted};
use super::grants::{Exposure, Grants};
use super::walk::Walk;
use crate::memory::{Layout, Ranges, Region, Stage};
use crate::protocol::Malformed;
use crate::protocol::descriptor::bulk_tag;
use crate::protocol::direct::REPLY;
use crate::protocol::one_sided::{self, Attachment, Control, MOST_NOTES, Refusal, Reply, Request};
use crate::protocol::ticket::{Access, GrantId};
use crate::transfer::{Chunks, Direction};
use crate::{Error, Result};

pub(super) struct Owner {
    link: Arc<dyn ControlLink>,
    grants: Arc<Grants>,
    attachments: Arc<Attachments>,
    unread_notes: AtomicUsize,
}

impl Owner {
    pub(super) fn new(
        link: Arc<dyn ControlLink>,
        grants: Arc<Grants>,
        attachments: Arc<Attachments>,
    ) -> Arc<Self> {
        Arc::new(Self { link, grants, attachments, unread_notes: AtomicUsize::new(0) })
    }

    /// This and the next two fail only with the connection.
    pub(super) async fn attach(&self, number: u32, grant: GrantId) -> Result<()> {
        let described = self.describe(grant).await;
        let (reply, pages) = described.unwrap_or_else(|refusal| (Reply::Refused(refusal), None));
        self.link.tell(&Control::Reply { number, reply })?;
        let Some(pages) = pages else { return Ok(()) };
        self.send(number, pages.into()).await
    }

    async fn describe(&self, grant: GrantId) -> Result<(Reply, Option<Vec<u8>>), Refusal> {
        let exposure = self.grants.find(grant)?;
        let memory = exposure.memory()?;
        memory.ready().await.map_err(failed)?;
        let Some(way) = self.attachments.attach(&exposure, &memory).await? else {
            return Ok((Reply::Served, None));
        };
        let (access, span, pages) =
            (exposure.ticket().access(), memory.region().span(), exposure.pages());
        let attachment = Attachment {
            readable: access.allows(Access::Read),
            writable: access.allows(Access::Write),
            address: span.address,
            len: span.len,
            pages: pages.map(|pages| pages.len()),
            way,
        };
        Ok((Reply::Attached(attachment), pages.map(|pages| one_sided::encode_pages(pages))))
    }

    pub(super) async fn get(&self, request: Request) -> Result<()> {
        let gathered = async {
            let (exposure, staging) = self.stage(&request, Access::Read)?;
            let layout = select(&exposure, &request).await?;
            let _reading = exposure.copying().read().await;
            layout.gather(0..staging.len(), &staging).await.map_err(failed)?;
            Ok(staging)
        };
        let gathered = gathered.await;
        self.reply(&request, gathered.as_ref().map(drop).map_err(Refusal::clone))?;
        let Ok(staging) = gathered else { return Ok(()) };
        self.send(request.number, staging).await
    }

    pub(super) async fn put(&self, request: Request) -> Result<()> {
        let (route, len) = (self.link.route(), request.total());
        let staged = self.stage(&request, Access::Write);
        // What is refused is received into nothing.
        let into = Layout::new(len, staged.iter().map(|(_, staging)| (0, staging.clone().into())));
        let tag = bulk_tag(route.our_id, request.number);
        Chunks::single(route, Direction::Receive, tag, into)?.finish(&*self.link).await?;
        let scattered = async {
            let (exposure, staging) = staged?;
            let layout = select(&exposure, &request).await?;
            let _writing = exposure.copying().write().await;
            layout.scatter(0..len, &staging).await.map_err(failed)
        };
        self.reply(&request, scattered.await)
    }

    fn stage(&self, request: &Request, access: Access) -> Result<(Arc<Exposure>, Region), Refusal> {
        let exposure = self.grants.find(request.grant)?;
        if !exposure.ticket().access().allows(access) {
            return Err(Refusal::Denied);
        }
        let stage = exposure.device().map_or(Stage::Host, Stage::Pinned);
        let staging = self.link.route().staging.alloc(stage, request.total()).map_err(failed)?;
        Ok((exposure, staging))
    }

    fn reply(&self, request: &Request, outcome: Result<(), Refusal>) -> Result<()> {
        self.link.count(Counted::Served(if outcome.is_ok() { request.total() } else { 0 }));
        let reply = outcome.map_or_else(Reply::Refused, |()| Reply::Done);
        self.link.tell(&Control::Reply { number: request.number, reply })
    }

    async fn send(&self, number: u32, bytes: Region) -> Result<()> {
        let (route, from) = (self.link.route(), Layout::whole(bytes.into()));
        let tag = bulk_tag(route.their_id, number | REPLY);
        Chunks::single(route, Direction::Send, tag, from)?.finish(&*self.link).await
    }

    pub(super) fn note(self: &Arc<Self>, grant: GrantId, bytes: Vec<u8>) -> Result<(), Malformed> {
        if self.unread_notes.fetch_add(1, Ordering::Relaxed) >= MOST_NOTES {
            return Err(Malformed("it sent more notes than it may"));
        }
        let receipt = Arc::new(Receipt(Arc::downgrade(self)));
        if let Ok(exposure) = self.grants.find(grant) {
            exposure.add_note(self.link.route().our_id.into(), bytes, receipt);
        }
        Ok(())
    }
}

/// The memory that `request` names, once the GPU work on it has finished. It is a share in the grant.
async fn select(exposure: &Exposure, request: &Request) -> Result<Layout, Refusal> {
    let ranges = Ranges::from(&request.ranges[..]).walk(exposure.ticket().len());
    let ranges = ranges.map_err(|_| Refusal::OutOfBounds)?;
    let mut walk = Walk::new(ranges, exposure.index());
    let pages = std::iter::from_fn(|| walk.next(usize::MAX)).collect();
    let layout = Layout::whole(exposure.memory()?.with_pages(pages));
    layout.ready().await.map_err(failed)?;
    Ok(layout)
}

fn failed(error: Error) -> Refusal {
    Refusal::Failed(error.to_string())
}

/// Dropping it lets the peer send one more note.
struct Receipt(Weak<Owner>);

impl Drop for Receipt {
    fn drop(&mut self) {
        if let Some(owner) = self.0.upgrade() {
            owner.unread_notes.fetch_sub(1, Ordering::Relaxed);
            let _ = owner.link.tell(&Control::Noted);
        }
    }
}
