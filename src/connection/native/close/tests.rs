//! Two sides, driven through every order in which their events can happen.

use std::collections::{HashSet, VecDeque};

use super::*;

/// How many bulk messages each side may send.
const MESSAGES: usize = 2;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum OnWire {
    Bulk,
    Goodbye,
    Settled(bool),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Side {
    close: Close,
    /// What is on its way here.
    wire: VecDeque<OnWire>,
    sent: usize,
    received: usize,
}

/// Every state that one event at side `us` leads to.
fn steps(sides: &[Side; 2], us: usize) -> Vec<[Side; 2]> {
    let (side, peer) = (&sides[us], &sides[1 - us]);
    let mut next = Vec::new();
    let mut step = |possible: bool, action: &dyn Fn(&mut Side, &mut VecDeque<OnWire>)| {
        if !possible {
            return;
        }
        let mut sides = sides.clone();
        let [side, peer] = sides.get_disjoint_mut([us, 1 - us]).unwrap();
        action(side, &mut peer.wire);
        while let Some(record) = side.close.poll_transmit() {
            peer.wire.push_back(match record {
                Record::Settled { complete } => OnWire::Settled(complete),
                _ => OnWire::Goodbye,
            });
        }
        next.push(sides);
    };
    let close = &side.close;
    step(!close.requested, &|side, _| side.close.handle(Event::Close));
    step(close.may_send() && side.sent < MESSAGES, &|side, wire| {
        side.close.handle(Event::SendStarted);
        side.sent += 1;
        wire.push_back(OnWire::Bulk);
    });
    step(side.sent - close.sending < peer.received, &|side, _| side.close.handle(Event::SendEnded));
    step(close.announced > 0 && close.is_unsettled(), &|side, _| {
        side.close.handle(Event::ReceiveStarted)
    });
    step(close.receiving > 0, &|side, _| {
        side.close.handle(Event::ReceiveEnded);
        side.received += 1;
    });
    step(!side.wire.is_empty(), &|side, _| match side.wire.pop_front().unwrap() {
        OnWire::Bulk => {
            assert!(side.close.may_receive(), "data came after a goodbye");
            side.close.handle(Event::Announced);
        }
        OnWire::Goodbye => side.close.handle(Event::Goodbye),
        OnWire::Settled(complete) => side.close.handle_settled(complete).unwrap(),
    });
    next
}

#[test]
fn in_every_order_both_sides_finish_and_learn_the_truth() {
    let (mut seen, mut todo) = (HashSet::new(), vec![<[Side; 2]>::default()]);
    let mut outcomes = HashSet::new();
    while let Some(sides) = todo.pop() {
        if !seen.insert(sides.clone()) {
            continue;
        }
        for (side, peer) in [(&sides[0], &sides[1]), (&sides[1], &sides[0])] {
            if let Some(complete) = side.close.outcome() {
                assert_eq!(complete, peer.received == side.sent, "{sides:#?}");
                assert!(complete || peer.close.requested, "data was left unasked: {sides:#?}");
                assert_eq!(side.close.receiving, 0, "{sides:#?}");
            }
        }
        let next = [steps(&sides, 0), steps(&sides, 1)].concat();
        if next.is_empty() {
            assert!(sides.iter().all(|side| side.close.is_over()), "stuck: {sides:#?}");
            outcomes.insert(sides.each_ref().map(|side| side.close.outcome()));
        }
        todo.extend(next);
    }
    assert_eq!(outcomes.len(), 4, "each side's data can be taken or left");
}

fn after(events: &[Event]) -> (Close, Vec<Record<'static>>) {
    let (mut close, mut sent) = (Close::default(), Vec::new());
    for &event in events {
        close.handle(event);
        sent.extend(std::iter::from_fn(|| close.poll_transmit()));
    }
    (close, sent)
}

#[test]
fn a_side_that_has_not_closed_answers_by_itself_once_its_application_has_the_data() {
    use Event::*;
    let settled = Record::Settled { complete: true };
    assert_eq!(after(&[Goodbye]).1, [Record::Goodbye, settled]);
    assert_eq!(after(&[Announced, Goodbye, ReceiveStarted]).1, [Record::Goodbye]);
    let (_, sent) = after(&[Announced, Goodbye, ReceiveStarted, ReceiveEnded]);
    assert_eq!(sent, [Record::Goodbye, settled]);
}

#[test]
fn nothing_is_sent_after_a_failure() {
    let (close, sent) = after(&[Event::Ended, Event::Close, Event::Goodbye]);
    assert_eq!((sent.len(), close.is_unsettled(), close.outcome()), (0, false, None));
}

#[test]
fn a_peer_cannot_settle_before_its_goodbye() {
    assert!(after(&[Event::Close]).0.handle_settled(true).is_err());
}
