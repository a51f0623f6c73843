//! Flow control between two honest sides, whatever the order of events.

use std::collections::VecDeque;

use proptest::collection::vec;
use proptest::prelude::*;
use ucx_comm::protocol::credit::{Credits, Window};
use ucx_comm::protocol::limits::Limits;

use super::seeded;

const LANES: usize = 4;
const WINDOW: usize = 1_000;
const UNREAD: usize = 2_500;
const LARGEST: usize = 1_500;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_lane_that_is_read_can_always_send_and_no_sender_is_accused(
        steps in vec((0..4, 0..LANES, 1..=LARGEST), 0..300),
        (lane, charge) in (0..LANES, 1..=LARGEST),
    ) {
        let mut link = Link::new();
        for (step, lane, charge) in steps {
            match step {
                0 => link.send(lane, charge),
                1 => link.deliver(),
                2 => link.read(lane),
                _ => link.refund(),
            };
            let unread: usize = link.unread.iter().flatten().sum();
            assert!(unread <= UNREAD + LANES * LARGEST);
        }

        // The other lanes stay stalled.
        while !link.send(lane, charge) {
            assert!(link.deliver() || link.read(lane) || link.refund(), "deadlock");
        }
    }
}

/// A sender, a receiver and what is on the way. Each step says whether it could be taken.
struct Link {
    sender: (Credits, [Window; LANES]),
    receiver: (Credits, [Window; LANES]),
    /// A lane, and a record's charge or the news that the lane is blocked.
    records: VecDeque<(usize, Option<usize>)>,
    unread: [VecDeque<usize>; LANES],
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

    fn send(&mut self, lane: usize, charge: usize) -> bool {
        let spent = self.sender.0.spend(&mut self.sender.1[lane], charge);
        match spent {
            Ok(()) => self.records.push_back((lane, Some(charge))),
            Err(refusal) => self.records.extend(refusal.tell_peer.then_some((lane, None))),
        }
        spent.is_ok()
    }

    fn deliver(&mut self) -> bool {
        let Some((lane, charge)) = self.records.pop_front() else { return false };
        let (credits, windows) = &mut self.receiver;
        match charge {
            Some(charge) => {
                credits.arrived(&mut windows[lane], charge).unwrap();
                self.unread[lane].push_back(charge);
            }
            None => self.refunds.extend(credits.blocked(&mut windows[lane]).map(|due| (lane, due))),
        }
        true
    }

    fn read(&mut self, lane: usize) -> bool {
        let Some(charge) = self.unread[lane].pop_front() else { return false };
        let due = self.receiver.0.read(&mut self.receiver.1[lane], charge);
        self.refunds.extend(due.map(|due| (lane, due)));
        true
    }

    fn refund(&mut self) -> bool {
        let Some((lane, (window, connection))) = self.refunds.pop_front() else { return false };
        self.sender.0.refund(Some(&mut self.sender.1[lane]), window, connection).unwrap();
        true
    }
}
