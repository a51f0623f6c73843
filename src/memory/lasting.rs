//! Memory that lives long enough to be registered for RDMA once: pools' slabs, and registered
//! [`Foreign`](super::Foreign) memory.
//!
//! A frame such as `Bytes` does not say where it came from, so this is found by its address.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;

use super::{Region, Span};
use crate::process::fork::ProcessBound;

/// How many ranges that start below an address are searched. Only `Foreign` ones overlap, and a miss
/// costs no more than a registration.
const SEARCHED: usize = 8;

static TABLE: LazyLock<ProcessBound<Mutex<Table>>> = LazyLock::new(ProcessBound::default);
/// Some memory has been added since all was last registered.
static HAS_GROWN: AtomicBool = AtomicBool::new(false);

/// Keeps memory registered until it is dropped.
pub(crate) type Handle = Arc<dyn Any + Send + Sync>;

/// A set of RDMA devices.
pub(crate) trait Registrar: Send + Sync {
    /// `None` if the memory cannot be registered. The caller keeps it alive.
    fn register(&self, region: &Region) -> Option<Handle>;
}

#[derive(Default)]
struct Table {
    /// By the address of the memory, and that of the entry.
    entries: BTreeMap<(usize, usize), Arc<Entry>>,
    registrars: Vec<Weak<dyn Registrar>>,
}

/// Lists memory for as long as it lives. It must be dropped before that memory is freed.
pub(super) struct Lasting(ProcessBound<Listed>);

struct Listed(Arc<Entry>);

impl Lasting {
    pub(super) fn new(span: Span) -> Self {
        let entry = Arc::new(Entry { span, handles: Mutex::new(Some(Vec::new())) });
        with_table(|table| table.entries.insert(entry.key(), entry.clone()));
        HAS_GROWN.store(true, Ordering::Relaxed);
        Self(ProcessBound::new(Listed(entry)))
    }

    /// Registers it with every registrar, which may take long.
    pub(super) fn register(&self) {
        registrars().iter().for_each(|registrar| drop(self.0.0.handle(&**registrar)));
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        with_table(|table| table.entries.remove(&self.0.key()));
        let _handles = self.0.handles.lock().take();
    }
}

/// One range of lasting memory.
pub(crate) struct Entry {
    span: Span,
    /// What each registrar, known by its address, has made of it. `None` once the memory may be freed.
    /// It is locked during a registration, so that the memory outlives that.
    handles: Mutex<Option<Vec<(usize, Option<Handle>)>>>,
}

impl Entry {
    /// The one that holds all of `region`.
    pub(crate) fn around(region: &Region) -> Option<Arc<Self>> {
        let Span { address, len, device, .. } = region.span;
        with_table(|table| {
            let below = table.entries.range(..=(address, usize::MAX)).rev().take(SEARCHED);
            let holds =
                |span: Span| span.device == device && address + len <= span.address + span.len;
            below.map(|(_, entry)| entry).find(|entry| holds(entry.span)).cloned()
        })?
    }

    /// What [`handle`](Self::handle) gives, if that is known and takes no waiting.
    pub(crate) fn known_handle(&self, registrar: &dyn Registrar) -> Option<Option<Handle>> {
        let handles = self.handles.try_lock()?;
        let (_, handle) = handles.as_ref()?.iter().find(|(owner, _)| *owner == id(registrar))?;
        Some(handle.clone())
    }

    /// The first call for a registrar registers the memory, which may take long.
    pub(crate) fn handle(&self, registrar: &dyn Registrar) -> Option<Handle> {
        let mut handles = self.handles.lock();
        let handles = handles.as_mut()?;
        if let Some((_, handle)) = handles.iter().find(|(owner, _)| *owner == id(registrar)) {
            return handle.clone();
        }
        let handle = registrar.register(&Region { span: self.span, ..Region::empty() });
        handles.push((id(registrar), handle.clone()));
        handle
    }

    fn key(self: &Arc<Self>) -> (usize, usize) {
        (self.span.address, Arc::as_ptr(self).addr())
    }
}

/// Registers all lasting memory with `registrar`, which may take long, and has what is added from now
/// on registered as well.
pub(crate) fn add_registrar(registrar: &Arc<impl Registrar + 'static>) {
    with_table(|table| table.registrars.push(Arc::downgrade(registrar) as _));
    entries().iter().for_each(|entry| drop(entry.handle(&**registrar)));
}

/// Lets go of all that `registrar` has registered. It must call this when it is dropped.
pub(crate) fn remove_registrar(registrar: &dyn Registrar) {
    with_table(|table| table.registrars.retain(|other| other.strong_count() > 0));
    for entry in entries() {
        if let Some(handles) = &mut *entry.handles.lock() {
            handles.retain(|(owner, _)| *owner != id(registrar));
        }
    }
}

/// Registers the slabs that pools have gained, which may take long.
#[inline]
pub(super) fn register_new() {
    if HAS_GROWN.load(Ordering::Relaxed) && HAS_GROWN.swap(false, Ordering::Relaxed) {
        for registrar in registrars() {
            entries().iter().for_each(|entry| drop(entry.handle(&*registrar)));
        }
    }
}

fn entries() -> Vec<Arc<Entry>> {
    with_table(|table| table.entries.values().cloned().collect()).unwrap_or_default()
}

fn registrars() -> Vec<Arc<dyn Registrar>> {
    with_table(|table| table.registrars.iter().filter_map(Weak::upgrade).collect())
        .unwrap_or_default()
}

/// A forked child has no table, and registers memory transfer by transfer.
fn with_table<T>(action: impl FnOnce(&mut Table) -> T) -> Option<T> {
    TABLE.own().map(|table| action(&mut table.lock()))
}

fn id(registrar: &dyn Registrar) -> usize {
    std::ptr::from_ref(registrar).addr()
}
