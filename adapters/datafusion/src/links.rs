//! One connection to each peer, whichever of the two dialled it. Both open channels on it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use datafusion::common::config_err;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use ucx_comm::{Context, Endpoint, Listener, Message};
use uuid::Uuid;

use crate::produce::Producers;
use crate::wire::{Hello, WIRE_VERSION, Welcome};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a process that could not be reached is left alone. That doubles with each failure.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A process that nobody has dialled again for so long has probably gone.
const FORGET_AFTER: Duration = Duration::from_secs(3600);

pub(crate) struct Links {
    /// Tells this process from every other, also from one that replaces it at the same URL.
    id: Uuid,
    context: Context,
    table: watch::Sender<HashMap<Uuid, Link>>,
    producers: Mutex<Weak<Producers>>,
    released: CancellationToken,
}

#[derive(Clone)]
enum Link {
    /// With how the last dial ended, if it failed.
    Dialling(Option<FailedDial>),
    Up {
        endpoint: Endpoint,
        we_dialled: bool,
    },
    Failed(FailedDial),
}

#[derive(Clone)]
struct FailedDial {
    reason: String,
    at: Instant,
    pause: Duration,
}

impl Link {
    fn is_current(&self) -> bool {
        match self {
            Self::Dialling(_) => true,
            Self::Up { endpoint, .. } => !endpoint.is_closed(),
            Self::Failed(last) => last.at.elapsed() < FORGET_AFTER,
        }
    }

    /// `None` while that depends on a first dial.
    fn outcome(&self) -> Option<Result<Endpoint, String>> {
        match self {
            Self::Dialling(None) => None,
            Self::Up { endpoint, .. } => Some(Ok(endpoint.clone())),
            Self::Dialling(Some(last)) | Self::Failed(last) => Some(Err(last.reason.clone())),
        }
    }
}

impl Links {
    pub fn new(context: Context) -> Self {
        let (table, producers, released) = Default::default();
        Self { id: Uuid::new_v4(), context, table, producers, released }
    }

    pub fn id(&self) -> Uuid {
        self.id
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    pub fn endpoints(&self) -> Vec<Endpoint> {
        let table = self.table.borrow();
        let open = table.values().filter_map(|link| match link {
            Link::Up { endpoint, .. } if !endpoint.is_closed() => Some(endpoint.clone()),
            _ => None,
        });
        open.collect()
    }

    /// Has `producers` answer the channels that peers open, for as long as it lives.
    pub fn set_producers(&self, producers: &Arc<Producers>) -> datafusion::error::Result<()> {
        let mut current = self.producers.lock();
        if current.strong_count() > 0 {
            return config_err!(
                "this UcxResolver serves a worker already; make one for each worker"
            );
        }
        *current = Arc::downgrade(producers);
        Ok(())
    }

    /// Ends the tasks that hold connections. Each closes once its streams have ended.
    pub fn release(&self) {
        self.released.cancel();
    }

    /// The connection to `peer`, which is dialled at `address` if there is none, or why that failed.
    /// Once a dial has failed, nobody waits for the next.
    pub async fn to(self: &Arc<Self>, peer: Uuid, address: String) -> Result<Endpoint, String> {
        let mut known = None;
        let is_due = self.table.send_if_modified(|table| {
            table.retain(|_, link| link.is_current());
            known = table.get(&peer).and_then(Link::outcome);
            let last = match table.get(&peer) {
                None => None,
                Some(Link::Failed(last)) if last.at.elapsed() >= last.pause => Some(last.clone()),
                Some(_) => return false,
            };
            table.insert(peer, Link::Dialling(last));
            true
        });
        if is_due {
            // In a task, since other queries need it even if this one is cancelled.
            let entry = Entry { links: self.clone(), peer, connection: None };
            self.spawn(self.clone().dial(entry, address));
        }
        if known.is_none() {
            known = self.settled(peer).await.and_then(|link| link.outcome());
        }
        known.unwrap_or_else(|| {
            Err("its connection ended as soon as it was made; see its log".into())
        })
    }

    pub async fn accept(self: Arc<Self>, listener: Listener) {
        while let Ok(endpoint) = listener.accept().await {
            self.spawn(self.clone().welcome(endpoint));
        }
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.released.clone().run_until_cancelled_owned(task));
    }

    async fn settled(&self, peer: Uuid) -> Option<Link> {
        let mut table = self.table.subscribe();
        let table =
            table.wait_for(|table| !matches!(table.get(&peer), Some(Link::Dialling(_)))).await;
        table.ok()?.get(&peer).cloned()
    }

    async fn dial(self: Arc<Self>, mut entry: Entry, address: String) {
        let peer = entry.peer;
        let reason = match self.greet(peer, &address).await {
            Ok((endpoint, Welcome::Accepted)) => {
                entry.connection = Some(endpoint.id());
                let link = Link::Up { endpoint: endpoint.clone(), we_dialled: true };
                self.table.send_modify(|table| drop(table.insert(peer, link)));
                return self.answer(&endpoint).await;
            }
            Ok((endpoint, Welcome::Duplicate)) => {
                drop(endpoint);
                let _ = timeout(HELLO_TIMEOUT, self.settled(peer)).await;
                "it was dialling this process, and did not get through; see its log".into()
            }
            Ok((_, Welcome::Refused(reason))) => format!("{address} refused: {reason}"),
            Err(reason) => reason,
        };
        self.table.send_modify(|table| {
            if let Some(Link::Dialling(last)) = table.get(&peer) {
                let pause =
                    last.as_ref().map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(2 * last.pause));
                table.insert(peer, Link::Failed(FailedDial { reason, at: Instant::now(), pause }));
            }
        });
    }

    async fn greet(&self, peer: Uuid, address: &str) -> Result<(Endpoint, Welcome), String> {
        let endpoint = self.context.connect(address).await.map_err(|error| error.to_string())?;
        let hello = Hello {
            version: WIRE_VERSION,
            batch_version: ucx_comm_arrow::WIRE_VERSION.into(),
            from: self.id.to_string(),
            to: peer.to_string(),
        };
        let exchange = async {
            endpoint.send_message(Message::new(&hello)?).await?;
            endpoint.recv_message().await?.header()
        };
        match timeout(HELLO_TIMEOUT, exchange).await {
            Ok(Ok(welcome)) => Ok((endpoint, welcome)),
            Ok(Err(error)) => Err(format!("greeting {address} failed: {error}")),
            Err(_) => Err(format!("{address} did not answer a greeting; check what listens there")),
        }
    }

    async fn welcome(self: Arc<Self>, endpoint: Endpoint) {
        let Ok(Ok(hello)) = timeout(HELLO_TIMEOUT, endpoint.recv_message()).await else { return };
        let (welcome, entry) = match self.check(&hello) {
            Ok(peer) if self.admit(peer, &endpoint) => {
                let entry = Entry { links: self.clone(), peer, connection: Some(endpoint.id()) };
                (Welcome::Accepted, Some(entry))
            }
            Ok(_) => (Welcome::Duplicate, None),
            Err(reason) => (Welcome::Refused(reason), None),
        };
        let sent = async { endpoint.send_message(Message::new(&welcome)?).await }.await;
        if sent.is_ok() && entry.is_some() {
            self.answer(&endpoint).await;
        }
    }

    fn check(&self, hello: &Message) -> Result<Uuid, String> {
        let hello: Hello = hello.header().map_err(|error| error.to_string())?;
        let ours = (WIRE_VERSION, u32::from(ucx_comm_arrow::WIRE_VERSION));
        if (hello.version, hello.batch_version) != ours {
            return Err(format!("it speaks only versions {ours:?}; upgrade the older of the two"));
        }
        if hello.to != self.id.to_string() {
            return Err(
                "another worker listens there; give each an address that its peers reach".into()
            );
        }
        Uuid::parse_str(&hello.from).map_err(|_| format!("{:?} is not an id", hello.from))
    }

    /// Enters a connection that `peer` has dialled. When both dial at once, the lower id's is kept.
    /// Otherwise a peer dials only if it has lost the last one, which may still look open from here.
    fn admit(&self, peer: Uuid, endpoint: &Endpoint) -> bool {
        self.table.send_if_modified(|table| {
            let is_wanted = match table.get(&peer) {
                Some(Link::Up { endpoint, .. }) if endpoint.is_closed() => true,
                Some(Link::Dialling(_) | Link::Up { we_dialled: true, .. }) => peer <= self.id,
                Some(Link::Up { .. } | Link::Failed(_)) | None => true,
            };
            if is_wanted {
                table.insert(peer, Link::Up { endpoint: endpoint.clone(), we_dialled: false });
            }
            is_wanted
        })
    }

    async fn answer(&self, endpoint: &Endpoint) {
        while let Ok(channel) = endpoint.accept_channel().await {
            let producers = self.producers.lock().upgrade();
            match producers {
                Some(producers) => producers.start(channel, &self.context, endpoint),
                None => channel.reset("the worker has stopped serving; run the query again"),
            }
        }
    }
}

/// A task's entry in the table, which goes when the task does, however it ends.
struct Entry {
    links: Arc<Links>,
    peer: Uuid,
    /// `None` while dialling.
    connection: Option<u64>,
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.links.table.send_if_modified(|table| {
            let is_ours = match table.get(&self.peer) {
                Some(Link::Dialling(_)) => self.connection.is_none(),
                Some(Link::Up { endpoint, .. }) => self.connection == Some(endpoint.id()),
                Some(Link::Failed(_)) | None => false,
            };
            is_ours && table.remove(&self.peer).is_some()
        });
    }
}
