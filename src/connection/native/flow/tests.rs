//! Flow control between two honest sides, whatever the order of events, and against a wrong one.

use std::collections::VecDeque;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const FLOWS: usize = 4;
const WINDOW: usize = 1_000;
const UNREAD: usize = 2_500;
const LARGEST: usize = 1_500;

fn flows() -> Flows {
    let limits = Limits { window: WINDOW, unread: UNREAD, ..Limits::default() };
    let mut flows = Flows::new(limits, limits);
    (1..FLOWS as u32).for_each(|channel| flows.open(channel));
    flows
}

#[test]
fn a_full_window_holds_up_only_its_own_flow() {
    let mut flows = flows();
    assert_eq!(flows.spend(1, WINDOW), Ok(()));
    assert_eq!(flows.spend(1, 1), Err(None));
    assert_eq!(flows.spend(TAGS, WINDOW), Ok(()));
    flows.refund(1, 1, 1, &mut Deferred::default()).unwrap();
    assert_eq!(flows.spend(1, 1), Ok(()));
}

#[test]
fn a_record_larger_than_the_window_waits_for_an_empty_flow_and_says_so_once() {
    let mut flows = flows();
    assert_eq!(flows.spend(0, 1), Ok(()));
    assert_eq!(flows.spend(0, LARGEST), Err(Some(Record::Blocked { flow: 0 })));
    assert_eq!(flows.spend(0, LARGEST), Err(None));
    flows.refund(0, 1, 1, &mut Deferred::default()).unwrap();
    assert_eq!(flows.spend(0, LARGEST), Ok(()));
}

#[test]
fn credit_goes_back_by_the_quarter_window_or_when_a_blocked_flow_is_empty() {
    let credit = |amount| Some(Record::Credit { flow: 0, window: amount, connection: amount });
    let mut flows = flows();
    flows.arrived(0, 300).unwrap();
    assert_eq!(flows.read(0, 249), None);
    assert_eq!(flows.read(0, 1), credit(250));
    assert_eq!(flows.blocked(0), None);
    assert_eq!(flows.read(0, 50), credit(50));
}

#[test]
fn a_peer_that_overspends_or_overpays_is_caught() {
    let mut flows = flows();
    assert_eq!(flows.arrived(0, WINDOW), Ok(()));
    assert!(flows.arrived(0, 1).is_err());
    assert!(flows.refund(1, 1, 0, &mut Deferred::default()).is_err());
}

#[test]
fn a_wanted_tag_goes_once_without_credit() {
    let mut flows = flows();
    assert_eq!(flows.spend(TAGS, WINDOW), Ok(()));
    flows.want(7, &mut Deferred::default()).unwrap();
    assert!(!flows.could_spend(Source::Tag(8), 1) && !flows.overdraw(8, 1));
    assert!(flows.could_spend(Source::Tag(7), 1) && flows.overdraw(7, 1));
    assert!(!flows.overdraw(7, 1));
    flows.refund(TAGS, WINDOW as u64 + 1, WINDOW as u64 + 1, &mut Deferred::default()).unwrap();
}

#[test]
fn eager_messages_have_a_budget_beside_the_window() {
    let (mut sender, mut receiver) = (flows(), flows());
    assert!(sender.reserve_eager(WINDOW) && !sender.reserve_eager(1));
    assert_eq!(sender.spend(0, WINDOW), Ok(()));
    assert_eq!(receiver.eager_arrived(WINDOW), Ok(()));
    assert_eq!(receiver.eager_read(249), None);
    assert_eq!(receiver.eager_read(1), Some(Record::Room { bytes: 250 }));
    assert_eq!(sender.release_eager(250), Ok(()));
    assert!(sender.reserve_eager(250) && sender.release_eager(WINDOW + 1).is_err());
    assert!(receiver.eager_arrived(251).is_err());
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_flow_that_is_read_can_always_send_and_no_sender_is_accused(
        steps in vec((0..4, 0..FLOWS as u32, 1..=LARGEST), 0..300),
        (flow, charge) in (0..FLOWS as u32, 1..=LARGEST),
    ) {
        let mut link = Link::new();
        for (step, flow, charge) in steps {
            match step {
                0 => link.send(flow, charge),
                1 => link.deliver(),
                2 => link.read(flow),
                _ => link.refund(),
            };
            let unread: usize = link.unread.iter().flatten().sum();
            assert!(unread <= UNREAD + FLOWS * LARGEST);
        }

        // The other flows stay stalled.
        while !link.send(flow, charge) {
            assert!(link.deliver() || link.read(flow) || link.refund(), "deadlock");
        }
    }
}

/// A sender, a receiver and what is on the way. Each step says whether it could be taken.
struct Link {
    sender: Flows,
    receiver: Flows,
    /// A flow, and a record's charge or the news that the flow is blocked.
    records: VecDeque<(u32, Option<usize>)>,
    unread: [VecDeque<usize>; FLOWS],
    refunds: VecDeque<Record<'static>>,
}

impl Link {
    fn new() -> Self {
        let (records, unread, refunds) = Default::default();
        Self { sender: flows(), receiver: flows(), records, unread, refunds }
    }

    fn send(&mut self, flow: u32, charge: usize) -> bool {
        let spent = self.sender.spend(flow, charge);
        match spent {
            Ok(()) => self.records.push_back((flow, Some(charge))),
            Err(blocked) => self.records.extend(blocked.map(|_| (flow, None))),
        }
        spent.is_ok()
    }

    fn deliver(&mut self) -> bool {
        let Some((flow, charge)) = self.records.pop_front() else { return false };
        match charge {
            Some(charge) => {
                self.receiver.arrived(flow, charge).unwrap();
                self.unread[flow as usize].push_back(charge);
            }
            None => self.refunds.extend(self.receiver.blocked(flow)),
        }
        true
    }

    fn read(&mut self, flow: u32) -> bool {
        let Some(charge) = self.unread[flow as usize].pop_front() else { return false };
        self.refunds.extend(self.receiver.read(flow, charge));
        true
    }

    fn refund(&mut self) -> bool {
        let Some(Record::Credit { flow, window, connection }) = self.refunds.pop_front() else {
            return false;
        };
        self.sender.refund(flow, window, connection, &mut Deferred::default()).unwrap();
        true
    }
}
