//! A UCP worker and all that lives on it. `&mut Worker` is the proof that calls are serialized.

use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use ucx_sys as sys;

use super::callbacks::{self, Event, Notes, Sink, Token};
use super::endpoint::OpenEndpoint;
use super::listener::OpenListener;
use super::process::{quietly, unless_exiting};
use super::records::RECORD_ID;
use super::request::{Completion, Pending};
use super::{Context, EndpointId, Exposed, Status};
use crate::{ErrorKind, Result, error};

/// How long a dying worker waits for its endpoints to finish closing.
const CLOSE_WAIT: Duration = Duration::from_millis(10);
/// How many turns it takes after the last event.
const DRY_TURNS: u32 = 8;

pub(crate) struct Worker {
    pub(super) raw: sys::ucp_worker_h,
    pub(super) api: &'static sys::Api,
    pub(super) notes: NonNull<Notes>,
    pub(super) requests: Slab<Pending>,
    /// Made before it is known to be needed, so that an immediate send allocates nothing.
    pub(super) next_token: Option<Token>,
    /// How many of the requests have been given up on.
    pub(super) abandoned: usize,
    /// How many of them are records.
    pub(super) queued_records: usize,
    /// The device memory of requests that failed, until [`take_exposed`](Self::take_exposed).
    pub(super) still_exposed: Vec<(EndpointId, Exposed)>,
    pub(super) endpoints: Slab<OpenEndpoint>,
    pub(super) handles_made: u64,
    pub(super) listeners: Slab<OpenListener>,
    /// To be run once the worker's lock is released.
    pub(super) completions: Vec<Completion>,
    /// Something was posted that needs progress, and that an armed worker would sleep through.
    pub(super) posted: bool,
    /// Something was sent, so a reply may follow soon.
    pub(super) sent: bool,
    /// Device memory was posted, and GPUs answer slowly.
    pub(super) used_device: bool,
    pub(super) context: Arc<Context>,
}

// SAFETY: the worker is `SERIALIZED`, and its callbacks run only within calls on `&mut self`.
unsafe impl Send for Worker {}

impl Worker {
    /// This takes milliseconds.
    pub(crate) fn new(context: Arc<Context>) -> Result<Self> {
        unless_exiting(|| Self::create(context))
            .ok_or_else(|| error!(Shutdown, "the process is exiting"))?
            .map_err(|status| {
                let remedy = "check the limit on open files (`ulimit -n`) and free memory";
                status.explain(ErrorKind::Other, "cannot create a UCX worker", remedy)
            })
    }

    fn create(context: Arc<Context>) -> Result<Self, Status> {
        let api = context.api;
        let params = sys::ucp_worker_params_t {
            field_mask: sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: sys::UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let mut raw = null_mut();
        // SAFETY: the context is live, and the worker keeps it so.
        Status::check(unsafe { (api.ucp_worker_create)(context.raw, &params, &mut raw) })?;
        let worker = Self {
            raw,
            api,
            notes: NonNull::from(Box::leak(Box::default())),
            requests: Slab::new(),
            next_token: None,
            abandoned: 0,
            queued_records: 0,
            still_exposed: Vec::new(),
            endpoints: Slab::new(),
            handles_made: 0,
            listeners: Slab::new(),
            completions: Vec::new(),
            posted: false,
            sent: false,
            used_device: false,
            context,
        };
        let fields = sys::UCP_AM_HANDLER_PARAM_FIELD_ID
            | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
            | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG;
        let handler = sys::ucp_am_handler_param_t {
            field_mask: fields.into(),
            id: RECORD_ID,
            cb: Some(callbacks::record_arrived),
            arg: worker.notes.as_ptr().cast(),
            ..Default::default()
        };
        // SAFETY: the notes outlive the worker.
        Status::check(unsafe { (api.ucp_worker_set_am_recv_handler)(raw, &handler) })?;
        Ok(worker)
    }

    /// Advances every transfer, and gives `sink` the records that arrive. Says if anything happened.
    #[inline]
    pub(super) fn progress(&mut self, mut sink: Sink<'_>) -> bool {
        let notes = self.notes();
        if !notes.early.borrow().is_empty() {
            notes.early.take().iter().for_each(|record| sink(record));
        }
        notes.sink.set(Some(NonNull::from(&mut sink).cast()));
        // SAFETY: the worker is live, and we have it to ourselves.
        let events = unsafe { (self.api.ucp_worker_progress)(self.raw) };
        notes.sink.set(None);
        // Some callbacks run without being counted.
        self.settle() | (events > 0)
    }

    /// Acts on what the callbacks noted, and says if there was anything.
    #[inline]
    pub(super) fn settle(&mut self) -> bool {
        let noted = !self.notes().events.borrow().is_empty();
        if noted {
            self.settle_events();
        }
        noted
    }

    fn settle_events(&mut self) {
        let mut events = self.notes().events.take();
        for event in events.drain(..) {
            match event {
                Event::Completed { key, outcome } => self.complete(key, outcome),
                Event::Failed { endpoint, status } => self.note_failure(endpoint, status),
                Event::Requested { key, request } => self.note_request(key, request),
            }
        }
        // The list goes back for its room, unless acting on it has given rise to more.
        let mut noted = self.notes().events.borrow_mut();
        if noted.is_empty() {
            *noted = events;
        }
    }

    /// Asks for the descriptor to become readable at the next event. False if one is already due.
    pub(super) fn arm(&mut self) -> bool {
        // SAFETY: the worker is live and has the wake-up feature.
        let status = unsafe { (self.api.ucp_worker_arm)(self.raw) };
        !self.settle() && status == sys::UCS_OK && self.notes().early.borrow().is_empty()
    }

    /// A duplicate, so that its registration with a runtime can outlive the worker.
    pub(super) fn descriptor(&mut self) -> std::io::Result<OwnedFd> {
        let mut raw = -1;
        // SAFETY: the worker is live and has the wake-up feature.
        let status =
            unless_exiting(|| unsafe { (self.api.ucp_worker_get_efd)(self.raw, &mut raw) });
        status
            .map_or(Err(Status::CANCELED), Status::check)
            .map_err(|status| std::io::Error::other(status.to_string()))?;
        // SAFETY: the descriptor is open for as long as the worker lives.
        unsafe { BorrowedFd::borrow_raw(raw) }.try_clone_to_owned()
    }

    /// What a peer needs in order to connect to this worker directly.
    pub(crate) fn address(&mut self) -> Result<Vec<u8>, Status> {
        let mut attributes = sys::ucp_worker_attr_t {
            field_mask: sys::UCP_WORKER_ATTR_FIELD_ADDRESS.into(),
            ..Default::default()
        };
        // SAFETY: on success UCX lends that many bytes until they are released.
        let query = || unsafe {
            Status::check((self.api.ucp_worker_query)(self.raw, &mut attributes))?;
            let address =
                std::slice::from_raw_parts(attributes.address.cast(), attributes.address_length)
                    .to_vec();
            (self.api.ucp_worker_release_address)(self.raw, attributes.address);
            Ok(address)
        };
        unless_exiting(query).unwrap_or(Err(Status::CANCELED))
    }

    #[inline]
    pub(super) fn notes(&self) -> &Notes {
        // SAFETY: the notes are freed only with the worker, and are only ever shared.
        unsafe { self.notes.as_ref() }
    }

    /// Lets UCX finish its closes and run what it has put off. It frees memory twice if it is
    /// destroyed with such a callback still queued, and some of those do not count as progress.
    fn run_dry(&mut self) {
        let (start, mut idle_turns) = (Instant::now(), 0);
        while idle_turns < DRY_TURNS {
            let busy = self.progress(&mut |_| {}) || self.is_closing_endpoints();
            idle_turns = if busy && start.elapsed() < CLOSE_WAIT { 0 } else { idle_turns + 1 };
        }
    }

    fn destroy(&mut self) {
        for key in self.listeners.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            self.close_listener(key);
        }
        for id in self.endpoints.iter().map(|(_, open)| open.id).collect::<Vec<_>>() {
            self.close_endpoint(id);
        }
        self.run_dry();
        self.discard_unexpected(0, 0);
        self.run_dry();
        *self.context.stranded.lock() |= !self.requests.is_empty();
        for (_, pending) in &self.requests {
            // SAFETY: this only suppresses the callback. The request's memory is kept until below.
            unsafe { (self.api.ucp_request_free)(pending.raw) };
        }
        // SAFETY: nothing uses the worker after this, nor therefore its notes.
        unsafe {
            (self.api.ucp_worker_destroy)(self.raw);
            drop(Box::from_raw(self.notes.as_ptr()));
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        crate::memory::bind_thread();
        // A peer's CUDA IPC copy outlives our worker, and now nothing can tell us when it ends.
        let _leaked = ManuallyDrop::new(self.take_exposed(None));
        // UCX warns of the requests that a dead peer left it, which is no news to the user.
        if unless_exiting(|| quietly(|| self.destroy())).is_none() {
            std::mem::forget((
                std::mem::take(&mut self.requests),
                std::mem::take(&mut self.listeners),
            ));
        }
        self.completions.drain(..).for_each(Completion::run);
    }
}
