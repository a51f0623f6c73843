//! Registering memory with a context's RDMA devices, so that UCX never has to.
//!
//! UCX would do it under the worker's lock, and would end the connection if it failed.

use std::sync::{Arc, Once};

use super::context::Registration;
use super::rdma::LockedMemory;
use super::{Complaints, Context, quietly};
use crate::memory::Region;
use crate::memory::lasting::{self, Entry, Handle};

/// What is left under `ulimit -l` for UCX, whose own buffers grow with its connections.
const LEFT_TO_UCX: u64 = 16 << 20;

pub(crate) struct Registrar {
    context: Arc<Context>,
    limit: Option<LockedMemory>,
    added: Once,
}

impl Registrar {
    pub(crate) fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { context, limit: LockedMemory::limit(), added: Once::new() })
    }

    /// Registers all lasting memory, now and as it comes. The first call may take long.
    pub(crate) fn take_on_lasting(self: &Arc<Self>) {
        self.added.call_once(|| lasting::add_registrar(self));
    }

    pub(crate) fn has_taken_on_lasting(&self) -> bool {
        self.added.is_completed()
    }

    /// What covers `region`, and whether that is all that can be said without taking long.
    pub(crate) fn look_up(&self, region: &Region) -> Lookup {
        match Entry::around(region).map(|entry| entry.known_handle(self)) {
            Some(Some(handle)) => registration(handle).map_or(Lookup::Unregistered, Lookup::Found),
            Some(None) => Lookup::Lasting,
            None => Lookup::Unregistered,
        }
    }

    /// A registration that covers `region`, and must be dropped before that is. `None` if the memory is
    /// read-only, since UCX registers only for writing, or if there is no room to pin it.
    pub(crate) fn cover(&self, region: &Region) -> Option<Arc<Registration>> {
        let lasting = Entry::around(region).and_then(|entry| registration(entry.handle(self)));
        lasting.or_else(|| self.pin(region))
    }

    /// Like [`cover`](Self::cover), for `region` alone.
    pub(crate) fn pin(&self, region: &Region) -> Option<Arc<Registration>> {
        let len = region.len();
        // GPU memory does not count against the limit.
        if let Some(limit) = self.limit.filter(|_| region.device().is_none())
            && !limit.has_room(len as u64 + LEFT_TO_UCX)
        {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                tracing::warn!(
                    "{limit}, which leaves no room to register {len} bytes for RDMA, so such data is \
                     copied; {}",
                    LockedMemory::REMEDY
                );
            });
            return None;
        }
        let _context = region.device().map(|device| device.enter()).transpose().ok()?;
        let complaints = Complaints::from_now();
        let outcome = quietly(|| self.context.map(region)).inspect_err(|status| {
            let cause = complaints.on_this_thread().unwrap_or_else(|| status.to_string());
            tracing::debug!("{len} bytes cannot be registered for RDMA, and are copied: {cause}");
        });
        outcome.ok().map(Arc::new)
    }
}

/// What [`Registrar::look_up`] finds.
pub(crate) enum Lookup {
    Found(Arc<Registration>),
    /// It is part of lasting memory, all of which is yet to be registered.
    Lasting,
    Unregistered,
}

impl lasting::Registrar for Registrar {
    fn register(&self, region: &Region) -> Option<Handle> {
        self.pin(region).map(|registration| registration as _)
    }
}

impl Drop for Registrar {
    fn drop(&mut self) {
        lasting::remove_registrar(self);
    }
}

fn registration(handle: Option<Handle>) -> Option<Arc<Registration>> {
    handle?.downcast().ok()
}
