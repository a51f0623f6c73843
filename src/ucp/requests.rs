//! Posting operations. Until UCX reports the end of one, its worker owns its memory.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;

use futures::channel::oneshot;
use slab::Slab;
use ucx_sys as sys;

use super::callbacks::{self, Notes, RECORD_ID, Token};
use super::context::Registration;
use super::endpoints::{EndpointId, OpenEndpoint};
use super::request::{Completion, Outcome, Request};
use super::rma::{RemoteKey, RemoteMemory};
use super::{Context, Payload, Status};
use crate::memory::{Keep, Piece, Region};

/// A worker's operations. It lives only within that worker.
pub(super) struct Requests {
    worker: sys::ucp_worker_h,
    api: &'static sys::Api,
    context: Arc<Context>,
    notes: NonNull<Notes>,
    pending: Slab<Pending>,
    /// Made before it is known to be needed, so that an immediate send allocates nothing.
    next_token: Option<Token>,
    /// How many of those pending have been given up on.
    abandoned: usize,
    /// The device memory of requests that failed, until [`take_exposed`](Self::take_exposed).
    still_exposed: Vec<(EndpointId, Exposed)>,
    activity: Activity,
    used_device: bool,
}

/// What has been asked of a worker since this was last taken.
#[derive(Clone, Copy, Default)]
pub(crate) struct Activity {
    /// Something needs progress, and an armed worker would sleep through it.
    pub(crate) posted: bool,
    /// Something was sent, so a reply may follow soon.
    pub(crate) sent: bool,
}

impl Requests {
    /// # Safety
    ///
    /// The worker and its notes are live whenever a method is called, and calls are serialized.
    pub(super) unsafe fn new(
        context: Arc<Context>,
        worker: sys::ucp_worker_h,
        notes: NonNull<Notes>,
    ) -> Self {
        Self {
            worker,
            api: context.api(),
            context,
            notes,
            pending: Slab::new(),
            next_token: None,
            abandoned: 0,
            still_exposed: Vec::new(),
            activity: Activity::default(),
            used_device: false,
        }
    }

    /// Says whether UCX had to queue the record, in which case this has taken the vector.
    #[inline(always)]
    pub(super) fn send_record(
        &mut self,
        to: &OpenEndpoint,
        record: &mut Vec<u8>,
    ) -> Result<bool, Status> {
        let mut params = self.params(Kind::Record, None);
        params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
        params.flags = sys::UCP_AM_SEND_FLAG_EAGER;
        let (header, data) = (std::ptr::null(), record.as_ptr().cast());
        self.activity.sent = true;
        // SAFETY: the endpoint is open. If the send is left pending, the vector is kept until it ends.
        let result = unsafe {
            (self.api.ucp_am_send_nbx)(to.raw(), RECORD_ID, header, 0, data, record.len(), &params)
        };
        match Posted::decode(result) {
            Posted::Done => Ok(false),
            Posted::Failed(status) => Err(status),
            Posted::Pending(raw) => {
                self.keep_record(raw, to.id(), std::mem::take(record));
                Ok(true)
            }
        }
    }

    #[cold]
    fn keep_record(&mut self, raw: *mut c_void, id: EndpointId, record: Vec<u8>) {
        self.track(raw, Kind::Record, id).memory = Some(Arc::new(record));
    }

    pub(super) fn send_tag(&mut self, to: &OpenEndpoint, tag: u64, from: &Payload) -> Request {
        self.post(to.id(), Kind::Send, Some(from), |api, params| {
            let (start, count) = from.describe(api, params);
            // SAFETY: the endpoint is open, and `post` keeps the payload's memory.
            (unsafe { (api.ucp_tag_send_nbx)(to.raw(), start, count, tag, params) }, 0)
        })
    }

    pub(super) fn recv_tag(&mut self, id: EndpointId, tag: u64, into: &Payload) -> Request {
        let worker = self.worker;
        self.post(id, Kind::TagReceive, Some(into), |api, params| {
            let (start, count) = into.describe(api, params);
            let mut info = sys::ucp_tag_recv_info_t::default();
            params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_RECV_INFO;
            params.recv_info.tag_info = &mut info;
            // SAFETY: `post` keeps the payload's memory, and UCX writes `info` only during the call.
            let result =
                unsafe { (api.ucp_tag_recv_nbx)(worker, start, count, tag, u64::MAX, params) };
            (result, info.length)
        })
    }

    pub(super) fn send_stream(&mut self, to: &OpenEndpoint, from: &Region) -> Request {
        let (start, len) = (from.as_ptr().cast(), from.len());
        self.post(to.id(), Kind::Send, Some(&from.clone().into()), |api, params| {
            // SAFETY: the endpoint is open, and `post` keeps the region.
            (unsafe { (api.ucp_stream_send_nbx)(to.raw(), start, len, params) }, 0)
        })
    }

    pub(super) fn recv_stream(&mut self, from: &OpenEndpoint, into: &Region) -> Request {
        let (start, room) = (into.as_ptr().cast(), into.len());
        self.post(from.id(), Kind::StreamReceive, Some(&into.clone().into()), |api, params| {
            let mut len = 0;
            params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
            params.flags = sys::UCP_STREAM_RECV_FLAG_WAITALL;
            // SAFETY: the endpoint is open, `post` keeps the region, and UCX writes `len` only
            // during the call.
            let result =
                unsafe { (api.ucp_stream_recv_nbx)(from.raw(), start, room, &mut len, params) };
            (result, len)
        })
    }

    /// Gets or `puts` each piece, whose offsets are in `ours`, which is registered, and in `theirs`.
    pub(super) fn copy_remote(
        &mut self,
        peer: &OpenEndpoint,
        puts: bool,
        ours: &Payload,
        theirs: RemoteMemory<'_>,
        pieces: &[Piece],
    ) -> Vec<Request> {
        assert!(ours.registration().is_some(), "UCX would register it under the lock");
        // SAFETY: only this call and pending requests hold the key, and `detach` takes theirs.
        let key = match unsafe { RemoteKey::unpack(self.api, peer, theirs.key) } {
            Ok(key) => Rc::new(key),
            Err(status) => return vec![Request::Done(Err(status))],
        };
        let post = |&Piece { from, to, len }: &Piece| {
            let (here, there, kind) =
                if puts { (from, to, Kind::Send) } else { (to, from, Kind::Get) };
            let start = ours.owner().span().slice(here..here + len).as_ptr().cast::<c_void>();
            let (address, slot) = ((theirs.address + there) as u64, self.pending.vacant_key());
            // SAFETY: the endpoint is open, `post` keeps our memory, and the key is kept just below. For a
            // get, our memory is a destination. The peer keeps its own until it is told or disconnected.
            let request = self.post(peer.id(), kind, Some(ours), |api, params| unsafe {
                match puts {
                    true => {
                        ((api.ucp_put_nbx)(peer.raw(), start, len, address, key.raw(), params), 0)
                    }
                    false => {
                        ((api.ucp_get_nbx)(peer.raw(), start, len, address, key.raw(), params), 0)
                    }
                }
            });
            self.pending
                .get_mut(slot)
                .into_iter()
                .for_each(|pending| pending.key = Some(key.clone()));
            request
        };
        pieces.iter().map(post).collect()
    }

    pub(super) fn flush(&mut self, endpoint: &OpenEndpoint) -> Request {
        self.post(endpoint.id(), Kind::Send, None, |api, params| {
            // SAFETY: the endpoint is open.
            (unsafe { (api.ucp_ep_flush_nbx)(endpoint.raw(), params) }, 0)
        })
    }

    pub(super) fn flush_worker(&mut self) -> Request {
        let worker = self.worker;
        self.post(EndpointId::ALL, Kind::Send, None, |api, params| {
            // SAFETY: the worker is live.
            (unsafe { (api.ucp_worker_flush_nbx)(worker, params) }, 0)
        })
    }

    pub(super) fn close(&mut self, endpoint: OpenEndpoint) -> Request {
        let mut close = |flags| {
            self.post(endpoint.id(), Kind::Close, None, |api, params| {
                params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
                params.flags = flags;
                // SAFETY: the endpoint is open, and nothing names it any more.
                (unsafe { (api.ucp_ep_close_nbx)(endpoint.raw(), params) }, 0)
            })
        };
        match close(sys::UCP_EP_CLOSE_FLAG_FORCE) {
            // Without failure detection UCX refuses force, and leaves the endpoint open.
            Request::Done(Err(Status(sys::UCS_ERR_INVALID_PARAM))) => close(0),
            request => request,
        }
    }

    pub(super) fn probe(&mut self, tag: u64) -> Option<usize> {
        let mut info = sys::ucp_tag_recv_info_t::default();
        // SAFETY: the worker is live, and the message stays where it is.
        let message =
            unsafe { (self.api.ucp_tag_probe_nb)(self.worker, tag, u64::MAX, 0, &mut info) };
        (!message.is_null()).then_some(info.length)
    }

    /// Drops the oldest message that waits under `tag` and `mask`, and says whether there was one.
    pub(super) fn discard(&mut self, tag: u64, mask: u64) -> bool {
        let (worker, nowhere) = (self.worker, Region::empty());
        // SAFETY: the worker is live, and the removed message is received once, just below.
        let message =
            unsafe { (self.api.ucp_tag_probe_nb)(worker, tag, mask, 1, &mut Default::default()) };
        if !message.is_null() {
            self.post(
                EndpointId::NONE,
                Kind::TagReceive,
                Some(&nowhere.clone().into()),
                |api, params| {
                    let start = nowhere.as_ptr().cast();
                    // SAFETY: a receive of no bytes touches no memory.
                    (unsafe { (api.ucp_tag_msg_recv_nbx)(worker, start, 0, message, params) }, 0)
                },
            );
        }
        !message.is_null()
    }

    /// `call` posts with the given parameters, and also returns the length of an immediate receive.
    fn post(
        &mut self,
        id: EndpointId,
        kind: Kind,
        payload: Option<&Payload>,
        call: impl FnOnce(&sys::Api, &mut sys::ucp_request_param_t) -> (sys::ucs_status_ptr_t, usize),
    ) -> Request {
        let region = payload.map(Payload::owner);
        let device = region.and_then(Region::device);
        let context = device.map(|device| device.enter());
        if device.is_some() && (!self.context.supports_cuda() || matches!(context, Some(Err(_)))) {
            return Request::Done(Err(Status(sys::UCS_ERR_UNSUPPORTED)));
        }
        let mut params = self.params(kind, region);
        // When a request fails, UCX defers the end of a registration that it made itself, possibly
        // past the worker's destruction, and then uses the worker. It leaves ours alone.
        let on_device = region.filter(|region| device.is_some() && region.len() > 0);
        let registration = match (payload.and_then(Payload::registration), on_device) {
            (Some(made), _) => {
                assert!(made.is_of(&self.context), "a connection registers with its own worker");
                Some(made.clone())
            }
            (None, Some(region)) => match self.context.map(region) {
                Ok(registration) => Some(Arc::new(registration)),
                Err(status) => return Request::Done(Err(status)),
            },
            (None, None) => None,
        };
        if let Some(registration) = &registration {
            params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_MEMH;
            params.memh = registration.raw();
        }
        let (result, len) = call(self.api, &mut params);
        // Even a receive that is over at once can leave a reply queued.
        self.activity.posted = true;
        self.used_device |= device.is_some();
        match Posted::decode(result) {
            Posted::Done => Request::Done(Ok(len)),
            Posted::Failed(status) => Request::Done(Err(status)),
            Posted::Pending(raw) => {
                let (observer, end) = oneshot::channel();
                let pending = self.track(raw, kind, id);
                pending.memory = region.map(Region::keep);
                pending.exposed = device.is_some();
                pending.registration = registration;
                pending.observer = Some(observer);
                Request::Pending(end)
            }
        }
    }

    /// Parameters whose callback names the request that `track` adds next.
    #[inline]
    fn params(&mut self, kind: Kind, region: Option<&Region>) -> sys::ucp_request_param_t {
        let (notes, key) = (self.notes, self.pending.vacant_key());
        let token = match &mut self.next_token {
            Some(token) => token.rename(key),
            none => none.insert(Token::new(notes, key)),
        };
        let mut params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_CALLBACK | sys::UCP_OP_ATTR_FIELD_USER_DATA,
            user_data: token.as_ptr(),
            ..Default::default()
        };
        match kind {
            Kind::TagReceive => params.cb.recv = Some(callbacks::tag_received),
            Kind::StreamReceive => params.cb.recv_stream = Some(callbacks::stream_received),
            Kind::Record | Kind::Send | Kind::Get | Kind::Close => {
                params.cb.send = Some(callbacks::sent)
            }
        }
        // Saying so spares UCX a look-up, and keeps its inline sends once a GPU is in use.
        if region.is_none_or(|region| region.device().is_none()) {
            params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE;
            params.memory_type = sys::UCS_MEMORY_TYPE_HOST;
        }
        params
    }

    fn track(&mut self, raw: *mut c_void, kind: Kind, endpoint: EndpointId) -> &mut Pending {
        self.activity.posted = true;
        let _token = self.next_token.take().expect("`params` made the token");
        let (memory, observer) = (None, None);
        let pending = Pending {
            raw,
            _token,
            kind,
            endpoint,
            registration: None,
            key: None,
            memory,
            exposed: false,
            abandoned: false,
            observer,
        };
        self.pending.vacant_entry().insert(pending)
    }

    /// Ends the request that a callback has named. If it was a record, returns its endpoint.
    pub(super) fn complete(
        &mut self,
        key: usize,
        outcome: Outcome,
        is_open: impl FnOnce(EndpointId) -> bool,
    ) -> (Completion, Option<EndpointId>) {
        let pending = self.pending.remove(key);
        // SAFETY: the request has ended, and is freed once.
        unsafe { (self.api.ucp_request_free)(pending.raw) };
        self.abandoned -= usize::from(pending.abandoned);
        let cut_short = outcome.is_err_and(|status| status != Status::TRUNCATED);
        if pending.exposed && cut_short && is_open(pending.endpoint) {
            self.still_exposed
                .extend(pending.exposure().map(|exposed| (pending.endpoint, exposed)));
        }
        let record_of = (pending.kind == Kind::Record).then_some(pending.endpoint);
        // Ending a registration waits for any that another thread is making, so it is put off too.
        let memory = match pending.registration {
            Some(registration) => Some(Arc::new((registration, pending.memory)) as Keep),
            None => pending.memory,
        };
        (Completion::Request(memory, pending.observer, outcome), record_of)
    }

    /// Cancels the endpoint's receives that are unmatched, which is all that UCX can cancel.
    pub(super) fn cancel_receives(&mut self, id: EndpointId) {
        for (_, pending) in &self.pending {
            if pending.endpoint == id && pending.kind == Kind::TagReceive {
                // SAFETY: the request has not been freed.
                unsafe { (self.api.ucp_request_cancel)(self.worker, pending.raw) };
            }
        }
    }

    pub(super) fn abandon(&mut self, id: EndpointId, completions: &mut Vec<Completion>) {
        for (_, pending) in &mut self.pending {
            if pending.endpoint == id && !std::mem::replace(&mut pending.abandoned, true) {
                self.abandoned += 1;
                let observer = pending.observer.take();
                completions.push(Completion::Request(None, observer, Err(Status::CANCELED)));
            }
        }
    }

    pub(super) fn take_exposed(&mut self, id: Option<EndpointId>) -> Vec<Exposed> {
        let failed =
            self.still_exposed.extract_if(.., |(owner, _)| id.is_none_or(|id| id == *owner));
        let mut exposed: Vec<_> = failed.map(|(_, memory)| memory).collect();
        for (_, pending) in &mut self.pending {
            if id.is_none_or(|id| id == pending.endpoint) && std::mem::take(&mut pending.exposed) {
                exposed.extend(pending.exposure());
            }
        }
        exposed
    }

    /// Suppresses the callbacks of all that is pending. Its memory is kept until this is dropped.
    ///
    /// # Safety
    ///
    /// No other method is called afterwards.
    pub(super) unsafe fn detach(&mut self) {
        if !self.pending.is_empty() {
            self.context.note_stranded_requests();
        }
        for (_, pending) in &mut self.pending {
            // SAFETY: the request has not been freed, and is not used again.
            unsafe { (self.api.ucp_request_free)(pending.raw) };
            // UCX may use the key as it purges the request, and frees it with the worker.
            std::mem::forget(pending.key.take());
        }
    }

    /// Keeps the memory of all that is pending for good, and the context, since UCX cannot be stopped.
    pub(super) fn leak(&mut self) {
        std::mem::forget((std::mem::take(&mut self.pending), self.context.clone()));
    }

    #[inline]
    pub(super) fn take_activity(&mut self) -> Activity {
        std::mem::take(&mut self.activity)
    }

    /// Notes a call, made elsewhere, that needs progress.
    pub(super) fn note_posted(&mut self) {
        self.activity.posted = true;
    }

    pub(super) fn note_used_device(&mut self) {
        self.used_device = true;
    }

    pub(super) fn take_used_device(&mut self) -> bool {
        std::mem::take(&mut self.used_device)
    }

    pub(super) fn any_in_flight(&self) -> bool {
        self.pending.len() > self.abandoned
    }

    pub(super) fn any_closing(&self) -> bool {
        self.pending.iter().any(|(_, pending)| pending.kind == Kind::Close)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Record,
    Send,
    Get,
    TagReceive,
    StreamReceive,
    Close,
}

/// An operation that UCX has not finished.
struct Pending {
    raw: *mut c_void,
    _token: Token,
    kind: Kind,
    endpoint: EndpointId,
    /// Declared before the memory, so that it is dropped first.
    registration: Option<Arc<Registration>>,
    key: Option<Rc<RemoteKey>>,
    memory: Option<Keep>,
    /// Device memory, which a peer may copy by itself.
    exposed: bool,
    abandoned: bool,
    observer: Option<oneshot::Sender<Outcome>>,
}

impl Pending {
    fn exposure(&self) -> Option<Exposed> {
        Some(Exposed { _memory: self.memory.clone()?, writable: self.kind != Kind::Send })
    }
}

/// Keeps device memory that a peer may yet copy from or, if it is `writable`, to.
pub(crate) struct Exposed {
    _memory: Keep,
    writable: bool,
}

impl Exposed {
    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }
}

/// The three things that posting can return.
enum Posted {
    Done,
    Failed(Status),
    Pending(*mut c_void),
}

impl Posted {
    #[inline]
    fn decode(result: sys::ucs_status_ptr_t) -> Self {
        match result.addr() as isize {
            0 => Self::Done,
            status if (sys::UCS_ERR_LAST as isize..0).contains(&status) => {
                Self::Failed(Status(status as _))
            }
            _ => Self::Pending(result),
        }
    }
}
