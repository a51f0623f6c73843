//! Receiving from whichever of many endpoints has something.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::future::{poll_fn, ready};
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures::FutureExt;
use futures::future::BoxFuture;
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::task::coop::unconstrained;

use crate::process::yielding;
use crate::{Channel, Endpoint, Error, ErrorKind, Message, Result};

/// Endpoints under keys of your choice, such as a listener's clients, to receive from all at once.
///
/// Senders take turns, and a call costs the same however many endpoints are idle. Between calls the
/// set takes nothing, so you can also receive from a member directly.
///
/// ```no_run
/// # async fn serve(listener: ucx_comm::Listener) -> ucx_comm::Result<()> {
/// let clients = ucx_comm::EndpointSet::new();
/// loop {
///     tokio::select! {
///         client = listener.accept() => {
///             let client = client?;
///             clients.insert(client.id(), client);
///         }
///         (id, received) = clients.recv_any() => match received {
///             Ok(message) => println!("{message:?} from {id}"),
///             Err(_) => drop(clients.remove(&id)),
///         },
///     }
/// }
/// # }
/// ```
pub struct EndpointSet<K> {
    /// Each member has a number that is never reused.
    members: Mutex<HashMap<K, (u64, Endpoint)>>,
    numbers: AtomicU64,
    messages: Turns<K, Message>,
    channels: Turns<K, Channel>,
}

impl<K: Clone + Eq + Hash> EndpointSet<K> {
    /// An empty set.
    pub fn new() -> Self {
        let messages = Turns::new(|endpoint| {
            let arrived = async move {
                endpoint.message_ready().await;
                endpoint
            };
            arrived.map(|endpoint| async move { endpoint.recv_message().await }.boxed()).boxed()
        });
        let channels = Turns::new(|endpoint| {
            let accepted = async move { endpoint.accept_channel().await };
            accepted.map(|accepted| ready(accepted).boxed()).boxed()
        });
        Self { members: Mutex::default(), numbers: AtomicU64::new(0), messages, channels }
    }

    /// Adds an endpoint, also for calls that are waiting. Returns the one that had this key.
    pub fn insert(&self, key: K, endpoint: Endpoint) -> Option<Endpoint> {
        let (mut members, number) =
            (self.members.lock(), self.numbers.fetch_add(1, Ordering::Relaxed));
        self.messages.add(number, key.clone(), endpoint.clone());
        self.channels.add(number, key.clone(), endpoint.clone());
        members.insert(key, (number, endpoint)).map(|member| self.forget(member))
    }

    /// Takes an endpoint out, with all that has not been received from it.
    pub fn remove(&self, key: &K) -> Option<Endpoint> {
        let member = self.members.lock().remove(key);
        member.map(|member| self.forget(member))
    }

    /// The endpoint that has this key.
    pub fn get(&self, key: &K) -> Option<Endpoint> {
        self.members.lock().get(key).map(|(_, endpoint)| endpoint.clone())
    }

    /// How many endpoints there are, with those that have ended.
    pub fn len(&self) -> usize {
        self.members.lock().len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Does [`Endpoint::recv_message`] on whichever member has a message, and gives its key. An empty
    /// set waits for a member.
    ///
    /// # Errors
    ///
    /// A member that has ended gives its error once, after its last message, and stays in the set until
    /// you remove it. [`OutOfMemory`](ErrorKind::OutOfMemory) leaves the message for its next turn.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the message goes to the next receive.
    pub async fn recv_any(&self) -> (K, Result<Message>) {
        self.messages.next().await
    }

    /// Does [`Endpoint::accept_channel`] on whichever member has a channel, and gives its key.
    ///
    /// # Errors
    ///
    /// A member that has ended, or is a Python peer, gives its error once.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: no channel is lost.
    pub async fn accept_any(&self) -> (K, Result<Channel>) {
        self.channels.next().await
    }

    fn forget(&self, (number, endpoint): (u64, Endpoint)) -> Endpoint {
        self.messages.remove(number);
        self.channels.remove(number);
        endpoint
    }
}

impl<K: Clone + Eq + Hash> Default for EndpointSet<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: fmt::Debug> fmt::Debug for EndpointSet<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.members.lock().keys()).finish()
    }
}

/// Waits for an endpoint to have something. It holds nothing meanwhile, and so can outlive a call.
type Watch<T> = BoxFuture<'static, Receive<T>>;
/// Takes it. It is dropped at the end of a call, which puts back what it had taken.
type Receive<T> = BoxFuture<'static, Result<T>>;

/// One kind of receive, on all members in turn.
struct Turns<K, T> {
    watch: fn(Endpoint) -> Watch<T>,
    /// One call at a time, in the order in which they came.
    caller: tokio::sync::Mutex<()>,
    state: Mutex<State<K, T>>,
    line: Arc<Line>,
}

struct State<K, T> {
    members: FxHashMap<u64, Member<K, T>>,
    /// The members whose receives have begun, oldest first.
    receiving: Vec<(u64, Receive<T>)>,
    /// The member that was served last. It joins the line at the next call, behind all who came since.
    served: Option<u64>,
}

struct Member<K, T> {
    key: K,
    endpoint: Endpoint,
    watch: Option<Watch<T>>,
    place: Arc<Place>,
}

/// The members that may have something.
#[derive(Default)]
struct Line {
    numbers: Mutex<VecDeque<u64>>,
    caller: AtomicWaker,
}

/// Puts a member in line when it is woken.
struct Place {
    number: u64,
    is_in_line: AtomicBool,
    line: Arc<Line>,
}

impl Place {
    fn join(&self) {
        if !self.is_in_line.swap(true, Ordering::AcqRel) {
            self.line.numbers.lock().push_back(self.number);
        }
    }

    fn join_at_head(&self) {
        if !self.is_in_line.swap(true, Ordering::AcqRel) {
            self.line.numbers.lock().push_front(self.number);
        }
    }
}

impl Wake for Place {
    fn wake(self: Arc<Self>) {
        self.join();
        self.line.caller.wake();
    }
}

impl<K: Clone, T> Turns<K, T> {
    fn new(watch: fn(Endpoint) -> Watch<T>) -> Self {
        let state = State { members: FxHashMap::default(), receiving: Vec::new(), served: None };
        Self { watch, caller: Default::default(), state: Mutex::new(state), line: Arc::default() }
    }

    fn add(&self, number: u64, key: K, endpoint: Endpoint) {
        let place = Arc::new(Place { number, is_in_line: false.into(), line: self.line.clone() });
        let member = Member { key, endpoint, watch: None, place: place.clone() };
        self.state.lock().members.insert(number, member);
        place.wake();
    }

    fn remove(&self, number: u64) {
        let mut state = self.state.lock();
        state.members.remove(&number);
        state.receiving.retain(|(other, _)| *other != number);
        // If nobody makes this kind of call, nothing else shortens the line.
        let mut line = self.line.numbers.lock();
        if line.len() > 2 * state.members.len() {
            line.retain(|number| state.members.contains_key(number));
        }
    }

    async fn next(&self) -> (K, Result<T>) {
        /// Ends the receives that have not won. Their members keep the head of the line.
        struct Call<'a, K, T>(&'a Turns<K, T>);

        impl<K, T> Drop for Call<'_, K, T> {
            fn drop(&mut self) {
                let State { members, receiving, .. } = &mut *self.0.state.lock();
                let unserved = receiving.drain(..).rev().filter_map(|(one, _)| members.get(&one));
                unserved.for_each(|member| member.place.join_at_head());
            }
        }

        let _turn = unconstrained(self.caller.lock()).await;
        let _call = Call(self);
        poll_fn(|cx| self.poll_next(cx)).await
    }

    fn poll_next(&self, cx: &mut Context<'_>) -> Poll<(K, Result<T>)> {
        let state = &mut *self.state.lock();
        if let Some(member) = state.served.take().and_then(|number| state.members.get(&number)) {
            member.place.join();
        }
        for index in 0..state.receiving.len() {
            if let Poll::Ready(received) = state.receiving[index].1.poll_unpin(cx) {
                let (number, _) = state.receiving.remove(index);
                return Poll::Ready((state.serve(number, &received), received));
            }
        }
        self.line.caller.register(cx.waker());
        // Those who join the line meanwhile have woken the caller.
        let waiting = self.line.numbers.lock().len();
        for _ in 0..waiting {
            let Some(number) = self.line.numbers.lock().pop_front() else { break };
            let Some(member) = state.members.get_mut(&number) else { continue };
            member.place.is_in_line.swap(false, Ordering::AcqRel);
            if state.receiving.iter().any(|(other, _)| *other == number) {
                continue;
            }
            let Some(mut receive) = member.look(self.watch) else { continue };
            if let Poll::Ready(received) = receive.poll_unpin(cx) {
                return Poll::Ready((state.serve(number, &received), received));
            }
            // Either it is time to yield, or a transfer has begun, for which the others need not wait.
            state.receiving.push((number, receive));
            if !self.line.numbers.lock().is_empty() {
                yielding::wake_soon(cx.waker());
            }
            break;
        }
        Poll::Pending
    }
}

impl<K: Clone, T> State<K, T> {
    fn serve(&mut self, number: u64, received: &Result<T>) -> K {
        let key = self.members[&number].key.clone();
        if received.as_ref().is_err_and(is_final) {
            self.members.remove(&number);
        } else {
            self.served = Some(number);
        }
        key
    }
}

impl<K, T> Member<K, T> {
    /// The receive, if there is something. Otherwise the member joins the line when there is.
    fn look(&mut self, watch: fn(Endpoint) -> Watch<T>) -> Option<Receive<T>> {
        let waker = Waker::from(self.place.clone());
        let watch = self.watch.get_or_insert_with(|| watch(self.endpoint.clone()));
        let Poll::Ready(receive) = watch.poll_unpin(&mut Context::from_waker(&waker)) else {
            return None;
        };
        self.watch = None;
        Some(receive)
    }
}

/// Whether a member that gave this error has no more to give.
pub(super) fn is_final(error: &Error) -> bool {
    !matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Cuda)
}
