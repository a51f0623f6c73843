//! Which parts of some foreign memory are in use, and waiting until they are not.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::watch;
use tokio::task::coop::unconstrained;

use super::region::{PageList, Span};
use crate::process::fork::{self, ProcessBound};

/// The uses of one region of memory. In a forked child it has none: they are the parent's.
#[derive(Default)]
pub(super) struct Uses {
    extents: Mutex<Slab<watch::Receiver<Extent>>>,
    /// Has a receiver for each use.
    any: watch::Sender<()>,
}

impl Uses {
    pub(super) fn begin(self: &Arc<Self>, span: Span) -> Use {
        if fork::has_inherited_ucx() {
            return Use(None);
        }
        let (extent, watcher) = watch::channel(Extent { span, pages: None });
        let key = self.extents.lock().insert(watcher);
        let listed = Listed { uses: self.clone(), key, extent, _counted: self.any.subscribe() };
        Use(Some(ProcessBound::new(listed)))
    }

    /// Waits for a moment at which there is no use.
    pub(super) async fn none(&self) {
        if !fork::has_inherited_ucx() {
            unconstrained(self.any.closed()).await;
        }
    }

    /// Waits for the end of the uses that touch any of `addresses` at this call.
    pub(super) fn ended(&self, addresses: Vec<Range<usize>>) -> impl Future<Output = ()> + use<> {
        let wanted = merged(addresses);
        let mut present: Vec<_> = match fork::has_inherited_ucx() {
            true => Vec::new(),
            false => self.extents.lock().iter().map(|(_, one)| one.clone()).collect(),
        };
        present.retain(|extent| extent.borrow().touches(&wanted));
        async move {
            for mut extent in present {
                // Another thread may be about to narrow it. An error means that it has ended.
                let _ = unconstrained(extent.wait_for(|extent| !extent.touches(&wanted))).await;
            }
        }
    }
}

/// One use, which lasts until this is dropped.
pub(super) struct Use(Option<ProcessBound<Listed>>);

struct Listed {
    uses: Arc<Uses>,
    key: usize,
    extent: watch::Sender<Extent>,
    _counted: watch::Receiver<()>,
}

impl Use {
    pub(super) fn narrow(&self, span: Span, pages: Option<PageList>) {
        if let Some(listed) = self.0.as_ref().and_then(ProcessBound::own) {
            listed.extent.send_replace(Extent { span, pages });
        }
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.uses.extents.lock().remove(self.key);
    }
}

/// A span, or some pages of it.
struct Extent {
    span: Span,
    pages: Option<PageList>,
}

impl Extent {
    /// `addresses` are from [`merged`].
    fn touches(&self, addresses: &[Range<usize>]) -> bool {
        let whole = [(0, self.span.len)];
        self.pages.as_deref().unwrap_or(&whole).iter().any(|&(offset, len)| {
            let start = self.span.address + offset;
            let next = addresses.get(addresses.partition_point(|range| range.end <= start));
            len > 0 && next.is_some_and(|range| range.start < start + len)
        })
    }
}

/// The same addresses, as ascending ranges that neither overlap nor are empty.
fn merged(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let joins = next.start <= last.end;
        if joins {
            last.end = last.end.max(next.end);
        }
        joins
    });
    ranges
}
