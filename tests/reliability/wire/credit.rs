//! Flow control between two honest sides, whatever the order of events.

use std::collections::VecDeque;

use proptest::collection::vec;
use proptest::prelude::*;
use ucx_comm::protocol::credit::{Credits, Window};
use ucx_comm::protocol::limits::Limits;

use super::seeded;

const FLOWS: usize = 4;
const WINDOW: usize = 1_000;
const UNREAD: usize = 2_500;
const LARGEST: usize = 1_500;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_lane_that_is_read_can_always_send_and_no_sender_is_accused(
        steps in vec((0..4, 0..FLOWS, 1..=LARGEST), 0..300),
        (flow, charge) in (0..FLOWS, 1..=LARGEST),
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
    sender: (Credits, [Window; FLOWS]),
    receiver: (Credits, [Window; FLOWS]),
    /// A flow, and a record's charge or the news that the flow is blocked.
    records: VecDeque<(usize, Option<usize>)>,
    unread: [VecDeque<usize>; FLOWS],
    refunds: VecDeque<(usize, (u64, u64))>,
}

impl Link {
    fn new() -> Self {
        let limits = Limits { window: WINDOW, unread: UNREAD, ..Limits::default() };
        Self {
            sender: (Credits::new(limits, limits), Default::default()),
            receiver: (Credits::new(limits, limits), Default::default()),
            records: VecDeque::new(),
            unread: Default::default(),
            refunds: VecDeque::new(),
        }
    }

    fn send(&mut self, flow: usize, charge: usize) -> bool {
        let spent = self.sender.0.spend(&mut self.sender.1[flow], charge);
        match spent {
            Ok(()) => self.records.push_back((flow, Some(charge))),
            Err(refusal) => self.records.extend(refusal.tell_peer.then_some((flow, None))),
        }
        spent.is_ok()
    }

    fn deliver(&mut self) -> bool {
        let Some((flow, charge)) = self.records.pop_front() else { return false };
        let (credits, windows) = &mut self.receiver;
        match charge {
            Some(charge) => {
                credits.arrived(&mut windows[flow], charge).unwrap();
                self.unread[flow].push_back(charge);
            }
            None => self.refunds.extend(credits.blocked(&mut windows[flow]).map(|due| (flow, due))),
        }
        true
    }

    fn read(&mut self, flow: usize) -> bool {
        let Some(charge) = self.unread[flow].pop_front() else { return false };
        let due = self.receiver.0.read(&mut self.receiver.1[flow], charge);
        self.refunds.extend(due.map(|due| (flow, due)));
        true
    }

    fn refund(&mut self) -> bool {
        let Some((flow, (window, connection))) = self.refunds.pop_front() else { return false };
        self.sender.0.refund(Some(&mut self.sender.1[flow]), window, connection).unwrap();
        true
    }
}
