//! A connection's two sides, the owner and the initiator, and what each record means to them.

use std::sync::Arc;

use super::attachments::Attachments;
use super::control_link::ControlLink;
use super::grants::Grants;
use super::initiator::Initiator;
use super::operation::Operation;
use super::owner::Owner;
use crate::Result;
use crate::progress::Job;
use crate::protocol::Malformed;
use crate::protocol::one_sided::{Control, MOST_REQUESTS};

/// A peer may see the end of a request, and make the next, before its job here has ended.
const MOST_JOBS: usize = 16 * MOST_REQUESTS;

pub(crate) struct OneSided {
    link: Arc<dyn ControlLink>,
    owner: Arc<Owner>,
    attachments: Arc<Attachments>,
    initiator: Arc<Initiator>,
}

impl OneSided {
    pub(crate) fn new(
        link: Arc<dyn ControlLink>,
        grants: Arc<Grants>,
        detects_failure: bool,
    ) -> Self {
        let attachments = Attachments::new(link.clone(), detects_failure);
        let owner = Owner::new(link.clone(), grants, attachments.clone());
        Self { initiator: Initiator::new(link.clone()), link, owner, attachments }
    }

    pub(crate) fn start(&self, operation: Operation) -> Job<Result<()>> {
        let initiator = self.initiator.clone();
        self.link.engine().spawn(async move { initiator.run(operation).await })
    }

    /// Acts on the peer's records, which come in order.
    pub(crate) fn handle(&self, record: &[u8]) -> Result<(), Malformed> {
        match Control::decode(record)? {
            Control::Attach { number, grant } => {
                self.serve(|owner| async move { owner.attach(number, grant).await })?
            }
            Control::Get(request) => self.serve(|owner| async move { owner.get(request).await })?,
            Control::Put(request) => self.serve(|owner| async move { owner.put(request).await })?,
            Control::Note { grant, bytes } => self.owner.note(grant, bytes)?,
            Control::Released(grant) => self.attachments.released(grant),
            Control::Reply { number, reply } => self.initiator.requests().replied(number, reply),
            Control::Noted => self.initiator.noted(),
            Control::Shortened(grant) => self.initiator.shortened(grant),
            Control::Revoked(grant) => self.initiator.revoked(grant),
        }
        Ok(())
    }

    fn serve<F>(&self, answer: impl FnOnce(Arc<Owner>) -> F) -> Result<(), Malformed>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        // Each job holds the owner.
        if Arc::strong_count(&self.owner) > MOST_JOBS {
            return Err(Malformed("it made more requests than it may"));
        }
        drop(self.link.engine().spawn(answer(self.owner.clone())));
        Ok(())
    }

    /// The connection has ended. Says whether the peer's adapter may still reach some memory.
    pub(crate) fn end(&self) -> bool {
        self.initiator.end();
        self.attachments.end()
    }

    /// Nothing more will be learnt of the endpoint. Unless it `is_closed` for certain, that memory is withheld.
    pub(crate) fn give_up(&self, is_closed: bool) {
        self.end();
        self.attachments.give_up(is_closed);
    }
}
