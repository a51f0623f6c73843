//! A UCP worker and all that lives on it. `&mut Worker` is the proof that calls are serialized.

use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::SetOnce;
use ucx_sys as sys;

use super::callbacks::{self, Event, Notes, RECORD_ID, Sink};
use super::endpoints::{Destination, EndpointId, Endpoints, Lane, OpenEndpoint};
use super::listeners::{ConnectionRequest, Listeners};
use super::process::{quietly, unless_exiting};
use super::records::Backlogs;
use super::request::{Completion, Outcome, Request};
use super::requests::{Activity, Exposed, Requests};
use super::sockets::UcxSocket;
use super::{Complaints, Context, DataPort, Payload, RemoteMemory, Status};
use crate::memory::{Piece, Region};
use crate::{ErrorKind, Result, error};

/// How long a dying worker waits for its endpoints to finish closing.
const CLOSE_WAIT: Duration = Duration::from_millis(10);
/// How many turns it takes after the last event.
const DRY_TURNS: u32 = 8;

pub(crate) struct Worker {
    raw: sys::ucp_worker_h,
    api: &'static sys::Api,
    notes: NonNull<Notes>,
    requests: Requests,
    endpoints: Endpoints,
    listeners: Listeners,
    backlogs: Backlogs,
    /// Those that UCX has open, or has closed and still has a handler for.
    ports: Vec<DataPort>,
    /// To be run once the worker's lock is released.
    completions: Vec<Completion>,
    held: bool,
    may_use_rdma: bool,
}

// SAFETY: the worker is `SERIALIZED`, and its callbacks run only within calls on `&mut self`.
unsafe impl Send for Worker {}

impl Worker {
    /// This takes milliseconds.
    pub(crate) fn new(context: Arc<Context>) -> Result<Self> {
        Self::with_client_id(context, 0)
    }

    /// The listeners that it dials are told `client_id`.
    pub(crate) fn with_client_id(context: Arc<Context>, client_id: u64) -> Result<Self> {
        let complaints = Complaints::from_now();
        unless_exiting(|| Self::create(context, client_id))
            .ok_or_else(|| error!(Shutdown, "the process is exiting"))?
            .map_err(|status| {
                let remedy = match complaints.on_this_thread() {
                    Some(logged) if status == Status::INVALID => {
                        format!("{logged}; correct that setting, in the environment or in ucx.conf")
                    }
                    Some(logged) => logged,
                    None => "check the limit on open files (`ulimit -n`) and free memory".into(),
                };
                status.explain(ErrorKind::Other, "cannot create a UCX worker", &remedy)
            })
    }

    fn create(context: Arc<Context>, client_id: u64) -> Result<Self, Status> {
        let (api, may_use_rdma) = (context.api(), context.is_for_rdma());
        let params = sys::ucp_worker_params_t {
            field_mask: (sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE
                | sys::UCP_WORKER_PARAM_FIELD_CLIENT_ID)
                .into(),
            client_id,
            thread_mode: sys::UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let mut raw = null_mut();
        // SAFETY: the context is live, and the worker keeps it so.
        Status::check(unsafe { (api.ucp_worker_create)(context.raw(), &params, &mut raw) })?;
        let notes = NonNull::from(Box::leak(Box::default()));
        // SAFETY: the three live only within the worker, which serializes calls.
        let (requests, endpoints, listeners) = unsafe {
            let requests = Requests::new(context, raw, notes);
            (requests, Endpoints::new(api, raw, notes), Listeners::new(api, raw, notes))
        };
        let (backlogs, ports, completions, held) = Default::default();
        let worker = Self {
            raw,
            api,
            notes,
            requests,
            endpoints,
            listeners,
            backlogs,
            ports,
            completions,
            held,
            may_use_rdma,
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
    pub(crate) fn progress(&mut self, mut sink: Sink<'_>) -> bool {
        let notes = self.notes();
        if !notes.early.borrow().is_empty() {
            notes.early.take().iter().for_each(|record| sink(record));
        }
        notes.sink.set(Some(NonNull::from(&mut sink).cast()));
        // SAFETY: the worker is live, and we have it to ourselves.
        let events = unsafe { (self.api.ucp_worker_progress)(self.raw) };
        notes.sink.set(None);
        // Some callbacks run without being counted.
        self.handle_events() | (events > 0)
    }

    /// Marks a worker with no endpoint as one that is not to be progressed, even as it is destroyed.
    pub(crate) fn hold(&mut self, on: bool) {
        self.held = on;
    }

    pub(crate) fn is_held(&self) -> bool {
        self.held
    }

    /// Acts on what the callbacks noted, and says if there was anything.
    #[inline]
    pub(crate) fn handle_events(&mut self) -> bool {
        let noted = !self.notes().events.borrow().is_empty();
        if noted {
            self.handle_each_event();
        }
        noted
    }

    fn handle_each_event(&mut self) {
        let mut events = self.notes().events.take();
        for event in events.drain(..) {
            match event {
                Event::Completed { key, outcome } => self.complete(key, outcome),
                Event::Failed { endpoint, status } => {
                    let failed = self.endpoints.iter().find(|open| open.raw() == endpoint);
                    self.completions.extend(failed.map(|open| open.failure(status)));
                }
                Event::Requested { key, request } => {
                    match self.listeners.note_request(key, request) {
                        Some((to, request)) => {
                            self.completions.push(Completion::Connection(to, request))
                        }
                        None => self.requests.note_posted(),
                    }
                }
            }
        }
        // The list goes back for its room, unless acting on it has given rise to more.
        let mut noted = self.notes().events.borrow_mut();
        if noted.is_empty() {
            *noted = events;
        }
    }

    fn complete(&mut self, key: usize, outcome: Outcome) {
        let (completion, record_of) =
            self.requests.complete(key, outcome, |id| self.endpoints.get(id).is_some());
        if let Some(id) = record_of {
            self.with_records(id, |backlogs, requests, to| {
                let was_last = backlogs.count_sent(id);
                outcome?;
                if was_last { backlogs.flush(requests, to) } else { Ok(()) }
            });
        }
        self.completions.push(completion);
    }

    #[inline]
    pub(crate) fn has_completions(&self) -> bool {
        !self.completions.is_empty()
    }

    /// What must be run once the worker's lock is released.
    pub(crate) fn take_completions(&mut self) -> impl Iterator<Item = Completion> {
        self.completions.drain(..)
    }

    #[inline]
    pub(crate) fn take_activity(&mut self) -> Activity {
        self.requests.take_activity()
    }

    /// Whether device memory has been posted since the last call. GPUs answer slowly.
    pub(crate) fn take_used_device(&mut self) -> bool {
        self.requests.take_used_device()
    }

    /// Counts GPU work that UCX knows nothing of.
    pub(crate) fn note_used_device(&mut self) {
        self.requests.note_used_device();
    }

    pub(crate) fn has_requests(&self) -> bool {
        self.requests.any_in_flight()
    }

    /// Asks for the descriptor to become readable at the next event. False if one is already due.
    pub(crate) fn arm(&mut self) -> bool {
        // SAFETY: the worker is live and has the wake-up feature.
        let status = unsafe { (self.api.ucp_worker_arm)(self.raw) };
        !self.handle_events() && status == sys::UCS_OK && self.notes().early.borrow().is_empty()
    }

    pub(crate) fn may_use_rdma(&self) -> bool {
        self.may_use_rdma
    }

    /// A duplicate, so that its registration with a runtime can outlive the worker.
    pub(crate) fn descriptor(&mut self) -> std::io::Result<OwnedFd> {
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

    /// Returns the listener's key, and the address that it is bound to.
    pub(crate) fn listen(
        &mut self,
        address: SocketAddr,
        requests: async_channel::Sender<ConnectionRequest>,
    ) -> Result<(usize, SocketAddr), Status> {
        self.listeners.open(address, requests)
    }

    pub(crate) fn reject(&mut self, request: &ConnectionRequest) {
        if self.listeners.reject(request) {
            self.requests.note_posted();
        }
    }

    /// Makes the endpoint for a request that came to this worker, or else to `other`. That one must
    /// stand still meanwhile, or it could handle an event of the socket that is being moved.
    pub(crate) fn accept(
        &mut self,
        request: &ConnectionRequest,
        other: Option<&mut Self>,
        detect: bool,
        failure: Arc<SetOnce<Status>>,
    ) -> Result<EndpointId, Status> {
        self.requests.note_posted();
        let listeners = other.map_or(&mut self.listeners, |other| &mut other.listeners);
        self.endpoints.accept(listeners, request, detect, failure)
    }

    /// Tells the worker of its data ports, so that it can clean up after them when it ends.
    pub(crate) fn adopt_ports(&mut self, ports: &[DataPort]) {
        self.ports = ports.into();
    }

    /// Cleans up after a `port` of this worker's that UCX has closed. False if it cannot yet.
    pub(crate) fn forget_port(&mut self, port: &DataPort) -> bool {
        let forgotten = port.remove_handler(self.api);
        self.ports.retain(|other| !forgotten || other.address() != port.address());
        forgotten
    }

    pub(crate) fn close_listener(&mut self, key: usize) {
        self.handle_events();
        self.requests.note_posted();
        if let Some(requests) = self.listeners.close(key) {
            self.completions.push(Completion::Request(Some(Arc::new(requests)), None, Ok(0)));
        }
    }

    /// Starts to connect. With `detect`, UCX reports the peer's death, which sets `failure`.
    pub(crate) fn open_endpoint(
        &mut self,
        to: Destination<'_>,
        detect: bool,
        failure: Arc<SetOnce<Status>>,
    ) -> Result<EndpointId, Status> {
        self.requests.note_posted();
        self.endpoints.open(to, detect, failure)
    }

    /// Closes at once, dropping whatever has not been sent.
    pub(crate) fn close_endpoint(&mut self, id: EndpointId) -> Request {
        if self.endpoints.get(id).is_some() {
            self.cancel_receives(id);
        }
        let Some(open) = self.endpoints.remove(id) else { return Request::Done(Ok(0)) };
        self.backlogs.remove(id);
        self.completions.push(open.failure(Status::CANCELED));
        self.requests.close(open)
    }

    pub(crate) fn has_endpoints(&self) -> bool {
        self.endpoints.iter().next().is_some()
    }

    pub(crate) fn lanes(&mut self, id: EndpointId) -> Result<Vec<Lane>, Status> {
        self.endpoints.lanes(id)
    }

    /// The local and the remote address of the socket that made the endpoint.
    pub(crate) fn addresses(&mut self, id: EndpointId) -> Result<(SocketAddr, SocketAddr), Status> {
        self.endpoints.addresses(id)
    }

    /// Has UCX notice, or not, that the socket which made a connection is readable. It hears of
    /// errors, such as a cut link, either way.
    pub(crate) fn watch_socket(&mut self, socket: &UcxSocket, on: bool) {
        let events = if on { sys::UCS_EVENT_SET_EVREAD as _ } else { 0 };
        if let Some(descriptor) = socket.original() {
            // SAFETY: UCX looks the descriptor up under its own lock, and refuses one that it no
            // longer watches. It then uses its async thread, which the worker's TCP interface keeps
            // alive. Having the worker also shows that the process is not exiting.
            unsafe { (self.api.ucs_async_modify_handler)(descriptor, events) };
        }
    }

    /// Sends `record` after all earlier ones. If UCX cannot take it at once, the worker takes the
    /// vector. A failure becomes the endpoint's.
    #[inline]
    pub(crate) fn send_record(&mut self, id: EndpointId, record: &mut Vec<u8>) {
        self.with_records(id, |backlogs, requests, to| backlogs.send(requests, to, record));
    }

    /// Whether any endpoint has records queued.
    #[inline]
    pub(crate) fn is_backed_up(&self) -> bool {
        !self.backlogs.is_empty()
    }

    /// If the endpoint has records queued: one of at most `longest` bytes, perhaps none, for the
    /// caller to add to. It is sent once they have left, or before any other.
    pub(crate) fn backlog(&mut self, id: EndpointId, longest: usize) -> Option<&mut Vec<u8>> {
        if self.backlogs.next(id)?.len() > longest {
            self.with_records(id, Backlogs::flush);
        }
        self.backlogs.next(id)
    }

    #[inline(always)]
    fn with_records(
        &mut self,
        id: EndpointId,
        action: impl FnOnce(&mut Backlogs, &mut Requests, &OpenEndpoint) -> Result<(), Status>,
    ) {
        if let Some(open) = self.endpoints.get(id)
            && let Err(status) = action(&mut self.backlogs, &mut self.requests, open)
        {
            self.completions.push(open.failure(status));
        }
    }

    pub(crate) fn send_tag(&mut self, id: EndpointId, tag: u64, from: &Payload) -> Request {
        self.post(id, |requests, to| requests.send_tag(to, tag, from))
    }

    /// Receives on behalf of endpoint `id`. After that has closed, only what has arrived is received.
    pub(crate) fn recv_tag(&mut self, id: EndpointId, tag: u64, into: &Payload) -> Request {
        let request = self.requests.recv_tag(id, tag, into);
        if self.endpoints.get(id).is_none() {
            self.cancel_receives(id);
            self.abandon(id);
        }
        request
    }

    /// Gets or `puts` each piece, whose offsets are in `ours`, which is registered, and in `theirs`. A put
    /// has arrived only after a [`flush`](Self::flush).
    pub(crate) fn copy_remote(
        &mut self,
        id: EndpointId,
        puts: bool,
        ours: &Payload,
        theirs: RemoteMemory<'_>,
        pieces: &[Piece],
    ) -> Vec<Request> {
        match self.endpoints.get(id) {
            Some(open) => self.requests.copy_remote(open, puts, ours, theirs, pieces),
            None => vec![Request::Done(Err(Status::CANCELED))],
        }
    }

    pub(crate) fn send_stream(&mut self, id: EndpointId, from: &Region) -> Request {
        self.post(id, |requests, to| requests.send_stream(to, from))
    }

    /// Fills all of `into`.
    pub(crate) fn recv_stream(&mut self, id: EndpointId, into: &Region) -> Request {
        self.post(id, |requests, from| requests.recv_stream(from, into))
    }

    /// Ends when all that was sent so far is out of this process's hands.
    pub(crate) fn flush(&mut self, id: EndpointId) -> Request {
        self.with_records(id, Backlogs::flush);
        self.post(id, Requests::flush)
    }

    /// Flushes every endpoint. It also waits until those that have been closed have lost their queue
    /// pairs, which a forced close does not.
    pub(crate) fn flush_all(&mut self) -> Request {
        self.requests.flush_worker()
    }

    fn post(
        &mut self,
        id: EndpointId,
        operation: impl FnOnce(&mut Requests, &OpenEndpoint) -> Request,
    ) -> Request {
        match self.endpoints.get(id) {
            Some(open) => operation(&mut self.requests, open),
            None => Request::Done(Err(Status::CANCELED)),
        }
    }

    /// The size of the oldest message that waits under `tag`.
    pub(crate) fn probe(&mut self, tag: u64) -> Option<usize> {
        self.requests.probe(tag)
    }

    /// Drops the messages that wait under `tag` and `mask`.
    pub(crate) fn discard_unexpected(&mut self, tag: u64, mask: u64) {
        while self.requests.discard(tag, mask) {
            self.abandon(EndpointId::NONE);
        }
    }

    fn cancel_receives(&mut self, id: EndpointId) {
        self.handle_events();
        self.requests.cancel_receives(id);
        self.handle_events();
    }

    /// Fails the observers of the endpoint's requests, some of which UCX may never end. Their
    /// memory is kept until it does, or until the worker is destroyed.
    pub(crate) fn abandon(&mut self, id: EndpointId) {
        self.requests.abandon(id, &mut self.completions);
    }

    /// The device memory of the endpoint's requests, or of all, which a peer may yet copy to or from
    /// whatever becomes of the requests. The caller decides when that has stopped.
    pub(crate) fn take_exposed(&mut self, id: Option<EndpointId>) -> Vec<Exposed> {
        self.handle_events();
        self.requests.take_exposed(id)
    }

    #[inline]
    fn notes(&self) -> &Notes {
        // SAFETY: the notes are freed only with the worker, and are only ever shared.
        unsafe { self.notes.as_ref() }
    }

    /// Lets UCX finish its closes and run what it has put off. It frees memory twice if it is
    /// destroyed with such a callback still queued, and some of those do not count as progress.
    fn run_dry(&mut self) {
        let (start, mut idle_turns) = (Instant::now(), 0);
        while idle_turns < DRY_TURNS && !self.held {
            let busy = self.progress(&mut |_| {}) || self.requests.any_closing();
            idle_turns = if busy && start.elapsed() < CLOSE_WAIT { 0 } else { idle_turns + 1 };
        }
    }

    /// Says whether it could. For lack of descriptors, UCX's thread may keep a handler that points at
    /// the worker, which must then stay for good.
    fn destroy(&mut self) -> bool {
        self.listeners.keys().into_iter().for_each(|key| self.close_listener(key));
        // A peer's first message must find its endpoint still open; see `LocalWorkers::start`.
        if self.has_endpoints() {
            (0..DRY_TURNS).for_each(|_| _ = self.progress(&mut |_| {}));
        }
        for id in self.endpoints.iter().map(OpenEndpoint::id).collect::<Vec<_>>() {
            self.close_endpoint(id);
        }
        self.run_dry();
        // The endpoints have given back their descriptors.
        self.listeners.keys().into_iter().for_each(|key| self.close_listener(key));
        self.discard_unexpected(0, 0);
        self.run_dry();
        let is_tidy = |port: &DataPort| port.is_open() || port.remove_handler(self.api);
        if !self.listeners.keys().is_empty() || !self.ports.iter().all(is_tidy) {
            return false;
        }
        // SAFETY: no listener and no stale handler is left, so nothing uses the worker after this, nor
        // therefore its requests and its notes.
        unsafe {
            self.requests.detach();
            (self.api.ucp_worker_destroy)(self.raw);
            drop(Box::from_raw(self.notes.as_ptr()));
        }
        true
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        crate::memory::bind_thread();
        // A peer's CUDA IPC copy outlives our worker, and now nothing can tell us when it ends.
        let _leaked = ManuallyDrop::new(self.take_exposed(None));
        // UCX warns of the requests that a dead peer left it, which is no news to the user.
        if unless_exiting(|| quietly(|| self.destroy())) != Some(true) {
            self.requests.leak();
            self.listeners.leak();
        }
        self.completions.drain(..).for_each(Completion::run);
    }
}
