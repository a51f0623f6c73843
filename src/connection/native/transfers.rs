//! The bulk data that is under way, and how much of it its receiver still wants.

use rustc_hash::FxHashMap;

use crate::connection::delivery::Refusal;
use crate::transfer::{ByKind, Direction};

/// Keyed by a transfer's number, the lower half of its UCX tag. What the peer says of one that has
/// ended, or never was, is ignored.
#[derive(Default)]
pub(super) struct Transfers(FxHashMap<(Direction, u32), UnderWay>);

#[derive(Clone, Copy, Default)]
pub(super) struct UnderWay {
    /// The flow of a send.
    pub(super) flow: u32,
    pub(super) refusal: Option<Refusal>,
    /// The part of a send that is in frames which the receiver does not want.
    pub(super) declined: ByKind,
}

impl Transfers {
    pub(super) fn start(&mut self, direction: Direction, number: u32, flow: u32) {
        self.0.insert((direction, number), UnderWay { flow, ..UnderWay::default() });
    }

    pub(super) fn end(&mut self, direction: Direction, number: u32) -> UnderWay {
        self.0.remove(&(direction, number)).unwrap_or_default()
    }

    /// Says whether this is news.
    pub(super) fn cancel(&mut self, direction: Direction, number: u32, refusal: Refusal) -> bool {
        let transfer = self.0.get_mut(&(direction, number)).filter(|one| one.refusal.is_none());
        transfer.map(|transfer| transfer.refusal = Some(refusal)).is_some()
    }

    pub(super) fn decline(&mut self, number: u32, declined: ByKind) {
        self.0.entry((Direction::Send, number)).and_modify(|send| send.declined = declined);
    }

    pub(super) fn is_cancelled(&self, direction: Direction, number: u32) -> bool {
        self.0.get(&(direction, number)).is_some_and(|transfer| transfer.refusal.is_some())
    }

    pub(super) fn receives(&self) -> Vec<u32> {
        self.0.keys().filter(|key| key.0 == Direction::Receive).map(|key| key.1).collect()
    }
}
