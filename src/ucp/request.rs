//! Posting operations. Until UCX reports the end of one, the worker owns its memory.

use std::ffi::c_void;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::channel::oneshot;
use tokio::sync::SetOnce;
use ucx_sys as sys;

use super::callbacks::{self, Token};
use super::context::Registration;
use super::listener::ConnectionRequest;
use super::{EndpointId, Payload, Status, Worker};
use crate::memory::{Keep, Region};

/// The bytes received, or zero for other operations.
type Outcome = Result<usize, Status>;

/// Observes an operation. Dropping it changes nothing.
pub(crate) enum Request {
    Done(Outcome),
    Pending(oneshot::Receiver<Outcome>),
}

impl Future for Request {
    type Output = Outcome;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        match self.get_mut() {
            Self::Done(outcome) => Poll::Ready(*outcome),
            Self::Pending(end) => {
                Pin::new(end).poll(cx).map(|end| end.unwrap_or(Err(Status::CANCELED)))
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Record,
    Send,
    TagReceive,
    StreamReceive,
    Close,
}

/// An operation that UCX has not finished.
pub(super) struct Pending {
    pub(super) raw: *mut c_void,
    _token: Token,
    kind: Kind,
    endpoint: EndpointId,
    /// Declared before the memory, so that it is dropped first.
    registration: Option<Registration>,
    pub(super) memory: Option<Keep>,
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
    pub(crate) writable: bool,
}

/// What must wait until the worker's lock is released, because it runs wakers or destructors.
pub(super) enum Completion {
    Request(Option<Keep>, Option<oneshot::Sender<Outcome>>, Outcome),
    Failure(Arc<SetOnce<Status>>, Status),
    ConnectionRequest(async_channel::Sender<ConnectionRequest>, ConnectionRequest),
}

impl Completion {
    pub(super) fn run(self) {
        match self {
            Self::Request(memory, observer, outcome) => {
                // First, so that the observer finds itself the buffer's only owner.
                drop(memory);
                let _ = observer.map(|observer| observer.send(outcome));
            }
            Self::Failure(failure, status) => drop(failure.set(status)),
            Self::ConnectionRequest(listener, pending) => drop(listener.try_send(pending)),
        }
    }
}

/// The three things that posting can return.
pub(super) enum Posted {
    Done,
    Failed(Status),
    Pending(*mut c_void),
}

impl Posted {
    #[inline]
    pub(super) fn decode(result: sys::ucs_status_ptr_t) -> Self {
        match result.addr() as isize {
            0 => Self::Done,
            status if (sys::UCS_ERR_LAST as isize..0).contains(&status) => {
                Self::Failed(Status(status as _))
            }
            _ => Self::Pending(result),
        }
    }
}

impl Worker {
    pub(crate) fn send_tag(&mut self, id: EndpointId, tag: u64, from: &Payload) -> Request {
        let Some(endpoint) = self.endpoint(id) else { return Request::Done(Err(Status::CANCELED)) };
        self.post(id, Kind::Send, Some(&from.owner), |api, params| {
            let (start, count) = from.describe(params);
            // SAFETY: the endpoint is open, and `post` keeps the payload's memory.
            (unsafe { (api.ucp_tag_send_nbx)(endpoint, start, count, tag, params) }, 0)
        })
    }

    /// Receives on behalf of endpoint `id`. After that has closed, only what has arrived is received.
    pub(crate) fn recv_tag(&mut self, id: EndpointId, tag: u64, into: &Payload) -> Request {
        let worker = self.raw;
        let request = self.post(id, Kind::TagReceive, Some(&into.owner), |api, params| {
            let (start, count) = into.describe(params);
            let mut info = sys::ucp_tag_recv_info_t::default();
            params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_RECV_INFO;
            params.recv_info.tag_info = &mut info;
            // SAFETY: `post` keeps the payload's memory, and UCX writes `info` only during the call.
            let result =
                unsafe { (api.ucp_tag_recv_nbx)(worker, start, count, tag, u64::MAX, params) };
            (result, info.length)
        });
        if self.endpoint(id).is_none() {
            self.cancel_receives(id);
            self.abandon(id);
        }
        request
    }

    pub(crate) fn send_stream(&mut self, id: EndpointId, from: &Region) -> Request {
        let Some(endpoint) = self.endpoint(id) else { return Request::Done(Err(Status::CANCELED)) };
        self.post(id, Kind::Send, Some(from), |api, params| {
            // SAFETY: the endpoint is open, and `post` keeps the region.
            (
                unsafe {
                    (api.ucp_stream_send_nbx)(endpoint, from.as_ptr().cast(), from.len(), params)
                },
                0,
            )
        })
    }

    /// Fills all of `into`.
    pub(crate) fn recv_stream(&mut self, id: EndpointId, into: &Region) -> Request {
        let Some(endpoint) = self.endpoint(id) else { return Request::Done(Err(Status::CANCELED)) };
        self.post(id, Kind::StreamReceive, Some(into), |api, params| {
            let mut len = 0;
            params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
            params.flags = sys::UCP_STREAM_RECV_FLAG_WAITALL;
            // SAFETY: the endpoint is open, `post` keeps the region, and UCX writes `len` only
            // during the call.
            let result = unsafe {
                (api.ucp_stream_recv_nbx)(
                    endpoint,
                    into.as_ptr().cast(),
                    into.len(),
                    &mut len,
                    params,
                )
            };
            (result, len)
        })
    }

    /// Ends when all that was sent so far is out of this process's hands.
    pub(crate) fn flush(&mut self, id: EndpointId) -> Request {
        self.send_backlog(id);
        let Some(endpoint) = self.endpoint(id) else { return Request::Done(Err(Status::CANCELED)) };
        self.post(id, Kind::Send, None, |api, params| {
            // SAFETY: the endpoint is open.
            (unsafe { (api.ucp_ep_flush_nbx)(endpoint, params) }, 0)
        })
    }

    /// The size of the oldest message that waits under `tag`.
    pub(crate) fn probe(&mut self, tag: u64) -> Option<usize> {
        let mut info = sys::ucp_tag_recv_info_t::default();
        // SAFETY: the worker is live, and the message stays where it is.
        let message = unsafe { (self.api.ucp_tag_probe_nb)(self.raw, tag, u64::MAX, 0, &mut info) };
        (!message.is_null()).then_some(info.length)
    }

    /// Drops the messages that wait under `tag` and `mask`.
    pub(crate) fn discard_unexpected(&mut self, tag: u64, mask: u64) {
        let (worker, nowhere) = (self.raw, Region::empty());
        loop {
            // SAFETY: the worker is live, and the removed message is received once, just below.
            let message = unsafe {
                (self.api.ucp_tag_probe_nb)(worker, tag, mask, 1, &mut Default::default())
            };
            if message.is_null() {
                return;
            }
            self.post(EndpointId::NONE, Kind::TagReceive, Some(&nowhere), |api, params| {
                // SAFETY: a receive of no bytes touches no memory.
                (
                    unsafe {
                        (api.ucp_tag_msg_recv_nbx)(
                            worker,
                            nowhere.as_ptr().cast(),
                            0,
                            message,
                            params,
                        )
                    },
                    0,
                )
            });
            self.abandon(EndpointId::NONE);
        }
    }

    /// `call` posts with the given parameters, and also returns the length of an immediate receive.
    pub(super) fn post(
        &mut self,
        id: EndpointId,
        kind: Kind,
        region: Option<&Region>,
        call: impl FnOnce(&sys::Api, &mut sys::ucp_request_param_t) -> (sys::ucs_status_ptr_t, usize),
    ) -> Request {
        let device = region.and_then(Region::device);
        let context = device.map(|device| device.enter());
        if device.is_some() && (!self.context.supports_cuda() || matches!(context, Some(Err(_)))) {
            return Request::Done(Err(Status(sys::UCS_ERR_UNSUPPORTED)));
        }
        let mut params = self.params(kind, region);
        // When a request fails, UCX defers the end of a registration that it made itself, possibly
        // past the worker's destruction, and then uses the worker. It leaves ours alone.
        let on_device = region.filter(|region| device.is_some() && region.len() > 0);
        let registration = match on_device.map(|region| self.context.map(region)).transpose() {
            Ok(registration) => registration,
            Err(status) => return Request::Done(Err(status)),
        };
        if let Some(registration) = &registration {
            params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_MEMH;
            params.memh = registration.raw;
        }
        let (result, len) = call(self.api, &mut params);
        // Even a receive that is over at once can leave a reply queued.
        self.posted = true;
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
    pub(super) fn params(
        &mut self,
        kind: Kind,
        region: Option<&Region>,
    ) -> sys::ucp_request_param_t {
        let (notes, key) = (self.notes, self.requests.vacant_key());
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
            Kind::Record | Kind::Send | Kind::Close => params.cb.send = Some(callbacks::sent),
        }
        // Saying so spares UCX a look-up, and keeps its inline sends once a GPU is in use.
        if region.is_none_or(|region| region.device().is_none()) {
            params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE;
            params.memory_type = sys::UCS_MEMORY_TYPE_HOST;
        }
        params
    }

    pub(super) fn track(
        &mut self,
        raw: *mut c_void,
        kind: Kind,
        endpoint: EndpointId,
    ) -> &mut Pending {
        self.posted = true;
        let _token = self.next_token.take().expect("`params` made the token");
        let (memory, observer) = (None, None);
        let pending = Pending {
            raw,
            _token,
            kind,
            endpoint,
            registration: None,
            memory,
            exposed: false,
            abandoned: false,
            observer,
        };
        self.requests.vacant_entry().insert(pending)
    }

    pub(super) fn complete(&mut self, key: usize, outcome: Outcome) {
        let pending = self.requests.remove(key);
        // SAFETY: the request has ended, and is freed once.
        unsafe { (self.api.ucp_request_free)(pending.raw) };
        self.abandoned -= usize::from(pending.abandoned);
        let cut_short = outcome.is_err_and(|status| status != Status::TRUNCATED);
        if pending.exposed && cut_short && self.endpoint(pending.endpoint).is_some() {
            self.still_exposed
                .extend(pending.exposure().map(|exposed| (pending.endpoint, exposed)));
        }
        if pending.kind == Kind::Record {
            self.record_left(pending.endpoint, outcome.map(drop));
        }
        self.completions.push(Completion::Request(pending.memory, pending.observer, outcome));
    }

    /// Cancels the endpoint's receives that are unmatched, which is all that UCX can cancel.
    pub(super) fn cancel_receives(&mut self, id: EndpointId) {
        self.settle();
        for (_, pending) in &self.requests {
            if pending.endpoint == id && pending.kind == Kind::TagReceive {
                // SAFETY: the request has not been freed.
                unsafe { (self.api.ucp_request_cancel)(self.raw, pending.raw) };
            }
        }
        self.settle();
    }

    /// Fails the observers of the endpoint's requests, some of which UCX may never end. Their
    /// memory is kept until it does, or until the worker is destroyed.
    pub(crate) fn abandon(&mut self, id: EndpointId) {
        for (_, pending) in &mut self.requests {
            if pending.endpoint == id && !pending.abandoned {
                pending.abandoned = true;
                self.abandoned += 1;
                self.completions.push(Completion::Request(
                    None,
                    pending.observer.take(),
                    Err(Status::CANCELED),
                ));
            }
        }
    }

    /// The device memory of the endpoint's requests, or of all, which a peer may yet copy to or from
    /// whatever becomes of the requests. The caller decides when that has stopped.
    pub(crate) fn take_exposed(&mut self, id: Option<EndpointId>) -> Vec<Exposed> {
        self.settle();
        let failed =
            self.still_exposed.extract_if(.., |(owner, _)| id.is_none_or(|id| id == *owner));
        let mut exposed: Vec<_> = failed.map(|(_, memory)| memory).collect();
        for (_, pending) in &mut self.requests {
            if id.is_none_or(|id| id == pending.endpoint) && std::mem::take(&mut pending.exposed) {
                exposed.extend(pending.exposure());
            }
        }
        exposed
    }

    pub(super) fn has_requests(&self) -> bool {
        self.requests.len() > self.abandoned
    }

    pub(super) fn is_closing_endpoints(&self) -> bool {
        self.requests.iter().any(|(_, pending)| pending.kind == Kind::Close)
    }
}
