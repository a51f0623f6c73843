//! Holding back records that would only wait in UCX, so that they can share an active message.

use rustc_hash::FxHashMap;

use super::Status;
use super::endpoints::{EndpointId, OpenEndpoint};
use super::requests::Requests;

/// The endpoints for which UCX has records queued.
#[derive(Default)]
pub(super) struct Backlogs(FxHashMap<EndpointId, Backlog>);

#[derive(Default)]
struct Backlog {
    /// How many records UCX has queued.
    queued: usize,
    /// The one that follows them, if it is not empty.
    next: Vec<u8>,
}

impl Backlogs {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Sends `record` after all earlier ones.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        requests: &mut Requests,
        to: &OpenEndpoint,
        record: &mut Vec<u8>,
    ) -> Result<(), Status> {
        if !self.is_empty() {
            self.flush(requests, to)?;
        }
        if requests.send_record(to, record)? {
            self.0.entry(to.id()).or_default().queued += 1;
        }
        Ok(())
    }

    /// The record that is held back for the endpoint, which may be empty.
    pub(super) fn next(&mut self, id: EndpointId) -> Option<&mut Vec<u8>> {
        self.0.get_mut(&id).map(|backlog| &mut backlog.next)
    }

    /// Gives UCX the record that is held back.
    pub(super) fn flush(
        &mut self,
        requests: &mut Requests,
        to: &OpenEndpoint,
    ) -> Result<(), Status> {
        let Some(backlog) = self.0.get_mut(&to.id()) else { return Ok(()) };
        if !backlog.next.is_empty() {
            let queued = requests.send_record(to, &mut backlog.next);
            backlog.next.clear();
            backlog.queued += usize::from(queued?);
        }
        if backlog.queued == 0 {
            self.remove(to.id());
        }
        Ok(())
    }

    /// Notes that one of the queued records has left, and says whether that was the last.
    pub(super) fn count_sent(&mut self, id: EndpointId) -> bool {
        self.0.get_mut(&id).is_some_and(|backlog| {
            backlog.queued -= 1;
            backlog.queued == 0
        })
    }

    pub(super) fn remove(&mut self, id: EndpointId) {
        self.0.remove(&id);
    }
}
