//! Getting a chunk's memory ready for RDMA, outside the worker's lock.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::plan;
use crate::memory::{AnyBuffer, Region};
use crate::progress::spawn_blocking;
use crate::ucp::{Lookup, Payload, Registrar};

/// A connection's way to the RDMA devices of its worker.
pub(crate) struct Rdma {
    registrar: Arc<Registrar>,
    runtime: Handle,
    /// Closing the endpoint ends the peer's access to our memory.
    is_revocable: bool,
}

impl Rdma {
    pub(crate) fn new(registrar: Arc<Registrar>, runtime: Handle, is_revocable: bool) -> Self {
        Self { registrar, runtime, is_revocable }
    }

    /// Registers the pools' memory and the caller's, so that no transfer has to.
    pub(crate) async fn register_lasting(&self) {
        if self.is_revocable && !self.registrar.has_taken_on_lasting() {
            let registrar = self.registrar.clone();
            // If no thread can be had, each is registered when it is first sent.
            let _ = spawn_blocking(&self.runtime, move || registrar.take_on_lasting()).await;
        }
    }

    /// Host memory that cannot be registered is copied. Such device memory gives `None`.
    pub(super) async fn payload(&self, region: Region) -> Option<Payload> {
        let on_host = region.device().is_none();
        if on_host && !(self.is_revocable && plan::is_worth_registering(region.len())) {
            return Some(Payload::copied(region));
        }
        let registered = self.registered(&region).await;
        registered.or_else(|| on_host.then(|| Payload::copied(region)))
    }

    pub(crate) fn is_revocable(&self) -> bool {
        self.is_revocable
    }

    /// Whether one transfer of all of `buffer` is reason enough to register what it is selected from.
    pub(crate) fn is_worth_registering(&self, buffer: &AnyBuffer) -> bool {
        let is_lasting = !matches!(self.registrar.look_up(buffer.region()), Lookup::Unregistered);
        is_lasting || buffer.pages().is_none() && plan::is_worth_registering(buffer.len())
    }

    /// `None` if it cannot be registered.
    pub(crate) async fn registered(&self, region: &Region) -> Option<Payload> {
        let registration = match self.registrar.look_up(region) {
            Lookup::Found(registration) => Some(registration),
            Lookup::Unregistered if plan::registers_quickly(region.len()) => {
                self.registrar.pin(region)
            }
            Lookup::Unregistered | Lookup::Lasting => {
                let (registrar, region) = (self.registrar.clone(), region.clone());
                // The region goes along, so that it outlives a registration that nobody awaits.
                let covering = move || (registrar.cover(&region), region);
                spawn_blocking(&self.runtime, covering).await.ok().and_then(|(cover, _)| cover)
            }
        };
        Some(Payload::registered(region.clone(), registration?))
    }
}
