//! Sending records, as eager active messages, and holding back those that would only wait in UCX.

use std::sync::Arc;

use ucx_sys as sys;

use super::request::{Kind, Posted};
use super::{EndpointId, Status, Worker};

/// Our records' active-message id. ucxx uses 0.
pub(super) const RECORD_ID: u32 = 1;

/// An endpoint's records that have not left.
#[derive(Default)]
pub(super) struct Backlog {
    /// How many UCX has queued.
    queued: usize,
    /// The one that follows them. It is empty unless there are some.
    next: Vec<u8>,
}

impl Worker {
    /// Sends `record` after all earlier ones. If UCX cannot take it at once, the worker takes the
    /// vector. A failure becomes the endpoint's.
    #[inline]
    pub(crate) fn send_record(&mut self, id: EndpointId, record: &mut Vec<u8>) {
        if self.is_backed_up() {
            self.send_backlog(id);
        }
        self.post_record(id, record);
    }

    /// Whether any endpoint has records queued.
    #[inline]
    pub(crate) fn is_backed_up(&self) -> bool {
        self.queued_records > 0
    }

    /// If the endpoint has records queued: one of at most `longest` bytes, perhaps none, for the
    /// caller to add to. It is sent once they have left, or before any other.
    pub(crate) fn backlog(&mut self, id: EndpointId, longest: usize) -> Option<&mut Vec<u8>> {
        if self.backlog_of(id)?.next.len() > longest {
            self.send_backlog(id);
        }
        self.backlog_of(id).filter(|backlog| backlog.queued > 0).map(|backlog| &mut backlog.next)
    }

    pub(super) fn send_backlog(&mut self, id: EndpointId) {
        if let Some(backlog) = self.backlog_of(id).filter(|backlog| !backlog.next.is_empty()) {
            let mut record = std::mem::take(&mut backlog.next);
            self.post_record(id, &mut record);
        }
    }

    /// Notes the end of a record that UCX had queued.
    pub(super) fn record_left(&mut self, id: EndpointId, outcome: Result<(), Status>) {
        self.queued_records -= 1;
        let Some((endpoint, backlog)) = self.endpoint(id).zip(self.backlog_of(id)) else { return };
        backlog.queued -= 1;
        match outcome {
            Ok(()) if backlog.queued == 0 => self.send_backlog(id),
            Ok(()) => {}
            Err(status) => self.note_failure(endpoint, status),
        }
    }

    #[inline(always)]
    fn post_record(&mut self, id: EndpointId, record: &mut Vec<u8>) {
        let Some(endpoint) = self.endpoint(id) else { return };
        let mut params = self.params(Kind::Record, None);
        params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
        params.flags = sys::UCP_AM_SEND_FLAG_EAGER;
        let (header, data) = (std::ptr::null(), record.as_ptr().cast());
        self.sent = true;
        // SAFETY: if the send is left pending, the vector is kept until it ends.
        let result = unsafe {
            (self.api.ucp_am_send_nbx)(endpoint, RECORD_ID, header, 0, data, record.len(), &params)
        };
        match Posted::decode(result) {
            Posted::Done => {}
            Posted::Failed(status) => self.note_failure(endpoint, status),
            Posted::Pending(raw) => self.keep_queued(id, raw, std::mem::take(record)),
        }
    }

    #[cold]
    fn keep_queued(&mut self, id: EndpointId, raw: *mut std::ffi::c_void, record: Vec<u8>) {
        self.track(raw, Kind::Record, id).memory = Some(Arc::new(record));
        self.queued_records += 1;
        if let Some(backlog) = self.backlog_of(id) {
            backlog.queued += 1;
        }
    }
}
