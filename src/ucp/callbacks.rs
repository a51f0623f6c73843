//! What UCX calls back into. These run inside calls on a [`Worker`](super::Worker), on the calling
//! thread, and only take notes; the worker acts on them after UCX has returned.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr::NonNull;

use ucx_sys as sys;

use super::Status;

/// Our records' active-message id. ucxx uses 0.
pub(super) const RECORD_ID: u32 = 1;

/// Takes the records that arrive.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(&[u8]);

/// A worker's notebook. It stays in one place until the worker has been destroyed.
#[derive(Default)]
pub(super) struct Notes {
    pub(super) events: RefCell<Vec<Event>>,
    /// Points at a [`Sink`] during progress.
    pub(super) sink: Cell<Option<NonNull<c_void>>>,
    /// Records that arrived at any other time.
    pub(super) early: RefCell<Vec<Vec<u8>>>,
}

pub(super) enum Event {
    Completed { key: usize, outcome: Result<usize, Status> },
    Failed { endpoint: sys::ucp_ep_h, status: Status },
    Requested { key: usize, request: sys::ucp_conn_request_h },
}

/// The argument of a request's or a listener's callback.
pub(super) struct Token(NonNull<(NonNull<Notes>, usize)>);

impl Token {
    pub(super) fn new(notes: NonNull<Notes>, key: usize) -> Self {
        Self(NonNull::from(Box::leak(Box::new((notes, key)))))
    }

    /// Reuses a token that UCX did not keep.
    #[inline]
    pub(super) fn rename(&mut self, key: usize) -> &mut Self {
        // SAFETY: the box is ours, and nothing else points at it.
        unsafe { self.0.as_mut().1 = key };
        self
    }

    pub(super) fn as_ptr(&self) -> *mut c_void {
        self.0.as_ptr().cast()
    }

    /// # Safety
    ///
    /// `token` is from `as_ptr`, and both the token and its notes are live.
    unsafe fn note(token: *mut c_void, event: impl FnOnce(usize) -> Event) {
        // SAFETY: the caller's promise.
        let (notes, key) = unsafe {
            let (notes, key) = *token.cast::<(NonNull<Notes>, usize)>();
            (notes.as_ref(), key)
        };
        notes.events.borrow_mut().push(event(key));
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        // SAFETY: the pointer is the box from `new`.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

pub(super) unsafe extern "C" fn sent(
    request: *mut c_void,
    status: sys::ucs_status_t,
    token: *mut c_void,
) {
    // SAFETY: the same contract.
    unsafe { stream_received(request, status, 0, token) }
}

pub(super) unsafe extern "C" fn tag_received(
    request: *mut c_void,
    status: sys::ucs_status_t,
    info: *const sys::ucp_tag_recv_info_t,
    token: *mut c_void,
) {
    // SAFETY: the information is valid on success, and the rest is the same contract.
    unsafe {
        let len = if status == sys::UCS_OK { (*info).length } else { 0 };
        stream_received(request, status, len, token);
    }
}

pub(super) unsafe extern "C" fn stream_received(
    _request: *mut c_void,
    status: sys::ucs_status_t,
    len: usize,
    token: *mut c_void,
) {
    let outcome = Status::check(status).map(|()| len);
    // SAFETY: a request's token lives until its completion has been noted.
    unsafe { Token::note(token, |key| Event::Completed { key, outcome }) }
}

pub(super) unsafe extern "C" fn connection_requested(
    request: sys::ucp_conn_request_h,
    token: *mut c_void,
) {
    // SAFETY: a listener's token outlives the listener.
    unsafe { Token::note(token, |key| Event::Requested { key, request }) }
}

pub(super) unsafe extern "C" fn failed(
    notes: *mut c_void,
    endpoint: sys::ucp_ep_h,
    status: sys::ucs_status_t,
) {
    // SAFETY: the notes outlive the worker.
    let notes = unsafe { &*notes.cast::<Notes>() };
    notes.events.borrow_mut().push(Event::Failed { endpoint, status: Status(status) });
}

pub(super) unsafe extern "C" fn record_arrived(
    notes: *mut c_void,
    _header: *const c_void,
    _header_len: usize,
    data: *mut c_void,
    len: usize,
    param: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    // SAFETY: the notes outlive the worker, and the parameters are valid during the call.
    let (notes, attributes) = unsafe { (&*notes.cast::<Notes>(), (*param).recv_attr) };
    // Records are eager. For anything else `data` is a descriptor, and returning drops it.
    if len == 0 || attributes & u64::from(sys::UCP_AM_RECV_ATTR_FLAG_RNDV) != 0 {
        return sys::UCS_OK;
    }
    // SAFETY: an eager message's data is valid during the call.
    let record = unsafe { std::slice::from_raw_parts(data.cast::<u8>(), len) };
    match notes.sink.get() {
        // SAFETY: `Worker::progress` lends the sink for as long as the pointer is set. The sink
        // cannot call UCX, so this is not re-entered, and a panic aborts rather than unwinds.
        Some(sink) => unsafe { sink.cast::<Sink<'_>>().as_mut()(record) },
        None => notes.early.borrow_mut().push(record.to_vec()),
    }
    sys::UCS_OK
}
