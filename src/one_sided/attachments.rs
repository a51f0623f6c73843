//! The grants that one peer has attached to, and the proof that it has finished with each.
//!
//! | Way | The memory is let go once |
//! |---|---|
//! | A gate | it is closed and has no writer inside, or the peer's process has exited |
//! | RDMA | the peer has answered that it has finished, or our queue pair has gone |

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::control_link::ControlLink;
use super::grants::{Exposure, Holder};
use crate::memory::{AnyBuffer, Keep};
use crate::process::fork;
use crate::protocol::Allocation;
use crate::protocol::one_sided::{Control, Refusal, Way};
use crate::protocol::ticket::GrantId;
use crate::same_host::{Deadline, OwnGate, OwnGates, exited_or};
use crate::transfer::Transport;

/// A writer that is running comes out of its gate within this, which is less than a timer's tick.
const ONE_STEP: Duration = Duration::from_micros(500);

pub(super) struct Attachments {
    link: Arc<dyn ControlLink>,
    /// UCX notices a dead peer, and can close the endpoint by force.
    detects_failure: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` for a grant that is served, whose peer only has to be told to forget it.
    by_grant: FxHashMap<GrantId, Option<Hold>>,
    gates: Option<Arc<OwnGates>>,
    has_ended: bool,
}

enum Hold {
    Gate(Gated, Option<Allocation>),
    Rdma { share: Share, key: Vec<u8>, is_revoked: bool },
}

/// How the peer could reach some memory.
enum Reach {
    Gate(Option<Allocation>),
    /// With the registration.
    Rdma(Keep, Vec<u8>),
}

impl Attachments {
    pub(super) fn new(link: Arc<dyn ControlLink>, detects_failure: bool) -> Arc<Self> {
        Arc::new(Self { link, detects_failure, state: Mutex::default() })
    }

    /// Lets the peer at `memory`, which is the grant's. `None` if it has to be served.
    pub(super) async fn attach(
        self: &Arc<Self>,
        exposure: &Arc<Exposure>,
        memory: &AnyBuffer,
    ) -> Result<Option<Way>, Refusal> {
        let reach = self.reach(memory).await;
        let share = |keep: Keep| Share { memory: Some(keep), exposure: exposure.clone() };
        exposure.add_holder(Arc::<Self>::downgrade(self), |deadline| {
            let State { by_grant, gates, has_ended: false } = &mut *self.state.lock() else {
                return None;
            };
            let hold = by_grant.entry(exposure.ticket().id()).or_insert_with(|| match &reach {
                Some(Reach::Gate(allocation)) => {
                    *gates = gates.take().or_else(|| OwnGates::create().ok());
                    let gate = gates.as_ref()?.open(deadline)?;
                    Some(Hold::Gate(
                        Gated { gate, share: share(memory.region().keep()) },
                        *allocation,
                    ))
                }
                Some(Reach::Rdma(keep, key)) => Some(Hold::Rdma {
                    share: share(keep.clone()),
                    key: key.clone(),
                    is_revoked: false,
                }),
                None => None,
            });
            hold.as_ref().map(|hold| hold.way(deadline))
        })
    }

    async fn reach(&self, memory: &AnyBuffer) -> Option<Reach> {
        let (route, region) = (self.link.route(), memory.region());
        let too_many = |pages: &[_]| pages.len() > crate::protocol::one_sided::MOST_PAGES;
        if region.len() == 0 || memory.pages().is_some_and(|pages| too_many(pages)) {
            return None;
        }
        match (&route.rdma, region.device()) {
            (None, None) => route.link.direct.then_some(Reach::Gate(None)),
            (None, Some(_)) if route.device_link().maps_device => {
                region.span().export().map(Some).map(Reach::Gate)
            }
            (Some(rdma), device) if rdma.is_revocable() && self.detects_failure => {
                if device.is_some() && !route.adapter_reaches_device() {
                    return None;
                }
                let payload = rdma.registered(region).await?;
                let key = payload.key()?;
                Some(Reach::Rdma(Arc::new(payload), key))
            }
            _ => None,
        }
    }

    /// The peer's adapter has done with a grant.
    pub(super) fn released(&self, grant: GrantId) {
        let released = match self.state.lock().by_grant.entry(grant) {
            Entry::Occupied(hold)
                if matches!(hold.get(), Some(Hold::Rdma { is_revoked: true, .. })) =>
            {
                hold.remove()
            }
            _ => None,
        };
        if let Some(Hold::Rdma { mut share, .. }) = released {
            share.release();
        }
    }

    /// The connection has ended, so the gates close. Says whether any key is still out.
    pub(super) fn end(&self) -> bool {
        let mut state = self.state.lock();
        state.has_ended = true;
        state.gates.take().into_iter().for_each(|gates| gates.end());
        let is_rdma = |hold: &Option<Hold>| matches!(hold, Some(Hold::Rdma { .. }));
        let others = Vec::from_iter(state.by_grant.extract_if(|_, hold| !is_rdma(hold)));
        let has_keys = !state.by_grant.is_empty();
        drop(state);
        others.into_iter().for_each(|(_, hold)| self.close(hold));
        has_keys
    }

    /// Follows [`end`](Self::end). Unless the endpoint `is_closed`, what an adapter could reach is
    /// withheld.
    pub(super) fn give_up(&self, is_closed: bool) {
        let holds = std::mem::take(&mut self.state.lock().by_grant);
        for hold in holds.into_values().filter(|_| is_closed) {
            if let Some(Hold::Rdma { mut share, .. }) = hold {
                share.release();
            }
        }
    }

    fn close(&self, hold: Option<Hold>) {
        let Some(Hold::Gate(mut gated, _)) = hold else { return };
        let Some(process) = self.link.route().peer_process.filter(|_| !gated.gate.close()) else {
            return;
        };
        self.link.runtime().spawn(fork::task(async move {
            let start = Instant::now();
            while !gated.gate.close() && start.elapsed() < ONE_STEP {
                tokio::task::yield_now().await;
            }
            exited_or(process, || gated.gate.close()).await;
            gated.share.release();
        }));
    }
}

impl Holder for Attachments {
    fn set_deadline(&self, grant: GrantId, deadline: Deadline) {
        if let Some(Some(Hold::Gate(gated, _))) = self.state.lock().by_grant.get(&grant) {
            gated.gate.set_deadline(deadline);
        }
    }

    fn shortened(&self, grant: GrantId) {
        if self.link.route().transports.host() == Transport::Rdma {
            let _ = self.link.tell(&Control::Shortened(grant));
        }
    }

    fn revoke(&self, grant: GrantId) {
        let mut state = self.state.lock();
        let hold = match state.by_grant.get_mut(&grant) {
            None => return,
            Some(Some(Hold::Rdma { is_revoked, .. })) => {
                *is_revoked = true;
                None
            }
            Some(_) => state.by_grant.remove(&grant).flatten(),
        };
        drop(state);
        self.close(hold);
        // If the peer cannot be told, the connection has ended.
        let _ = self.link.tell(&Control::Revoked(grant));
    }
}

impl Hold {
    fn way(&self, deadline: Deadline) -> Way {
        match self {
            Self::Gate(Gated { gate, .. }, None) => Way::Host(gate.id()),
            Self::Gate(Gated { gate, .. }, Some(allocation)) => Way::Device(gate.id(), *allocation),
            Self::Rdma { key, .. } => {
                Way::Rdma(key.clone(), deadline.left().map(|left| left.as_micros() as u64))
            }
        }
    }
}

struct Gated {
    gate: OwnGate,
    share: Share,
}

impl Drop for Gated {
    fn drop(&mut self) {
        if self.gate.close() {
            self.share.release();
        }
    }
}

/// A peer's share in a grant's memory. Dropping it before it is released withholds that for good.
struct Share {
    memory: Option<Keep>,
    exposure: Arc<Exposure>,
}

impl Share {
    fn release(&mut self) {
        self.memory = None;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if let Some(memory) = self.memory.take() {
            std::mem::forget(memory);
            self.exposure.withhold();
        }
    }
}
