//! Processes that talk all to all while some of them are killed, stopped and restarted.
//!
//! Two anchors are never disturbed, so nothing between them may fail or stall, and they must end
//! with the resources that they began with. `TEST_CHAOS_SEED` chooses the traffic and the faults.

mod node;
mod payload;
mod session;

use std::collections::{HashSet, VecDeque};
use std::env;
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::sleep;

use self::node::{Command, Event, Setup, Target};
use crate::support::{Flavor, Link, MIB, Peer, Role, Runner, eventually, patiently, within};
use crate::usage::{attached_segments, descriptors, listening_ports, resident, segment_creators};

#[test]
fn nothing_is_lost_while_peers_are_killed_and_stopped() {
    Chaos { kills: 8, messages: 5_000, spares: 0, device: false, minutes: 3 }.run();
}

mod soak {
    #[test]
    #[ignore = "takes minutes"]
    fn a_thousand_kills_and_a_million_messages() {
        super::Chaos { kills: 1_000, messages: 1_000_000, spares: 4, device: false, minutes: 120 }
            .run();
    }
}

mod rdma {
    #[test]
    #[ignore = "needs RDMA"]
    fn soak_for_a_short_while() {
        let packets = crate::support::Packets::from_now();
        super::Chaos { kills: 6, messages: 1_000, spares: 0, device: false, minutes: 5 }.run();
        packets.assert_carried(super::MIB as u64);
    }
}

#[cfg(feature = "cuda")]
mod gpu {
    #[test]
    #[ignore = "needs a GPU"]
    fn device_frames_are_not_lost_either() {
        super::Chaos { kills: 12, messages: 10_000, spares: 1, device: true, minutes: 5 }.run();
    }
}

/// A run goes on until it has had this many kills and verified this many messages.
#[derive(Clone, Copy)]
struct Chaos {
    kills: u64,
    messages: u64,
    /// How many replacements for each victim start ahead of time, so that kills come faster.
    spares: usize,
    device: bool,
    minutes: u64,
}

const ANCHORS: usize = 2;
const NODES: usize = 5;
/// Anything that takes longer has hung.
static PATIENCE: LazyLock<Duration> = LazyLock::new(|| patiently(Duration::from_secs(60)));

/// The last node does without shared memory, and on RDMA all do.
fn link_of(slot: usize) -> Link {
    let all = Link::all();
    if slot + 1 < NODES { all[0] } else { all[all.len() - 1] }
}

impl Chaos {
    fn run(self) {
        let roles =
            [Role::on(Flavor::MultiThread, node::run), Role::on(Flavor::CurrentThread, node::run)];
        let seed = env::var("TEST_CHAOS_SEED").map_or(1, |seed| seed.parse().unwrap());
        eprintln!("TEST_CHAOS_SEED={seed}");
        Runner::new().deadline(Duration::from_secs(60 * self.minutes)).run(async {
            let mut cluster = Cluster::start(roles, Rng::with_seed(seed), self).await;
            let base = cluster.calm_round().await;

            cluster.introduce_all(false);
            let (mut kills, mut stops) = (0, 0);
            while kills < self.kills || cluster.ledger.messages < self.messages {
                sleep(Duration::from_millis(cluster.rng.u64(0..60))).await;
                let victim = cluster.rng.usize(ANCHORS..NODES);
                if cluster.rng.u8(0..4) == 0 {
                    cluster.stop(victim).await;
                    stops += 1;
                } else {
                    cluster.kill(victim).await;
                    kills += 1;
                    if kills % 50 == 0 {
                        eprintln!("{kills} kills, {} messages", cluster.ledger.messages);
                    }
                }
            }
            cluster.settle().await;

            cluster.calm_round().await;
            for (anchor, base) in cluster.nodes.iter().zip(base) {
                base.assert_regained(anchor.peer.id()).await;
            }
            let ledger = cluster.finish().await;
            eprintln!(
                "{kills} kills, {stops} stops, {} messages verified, {} connections closed, {} cut short",
                ledger.messages,
                ledger.closed.len(),
                ledger.cut_short.len(),
            );
        });
    }
}

struct Cluster {
    roles: [Role<Setup>; 2],
    rng: Rng,
    chaos: Chaos,
    nodes: Vec<Node>,
    starting: [VecDeque<Peer>; NODES],
    ledger: Ledger,
}

struct Node {
    peer: Peer,
    address: SocketAddr,
}

impl Cluster {
    async fn start(roles: [Role<Setup>; 2], rng: Rng, chaos: Chaos) -> Self {
        let mut cluster = Self {
            roles,
            rng,
            chaos,
            nodes: Vec::new(),
            starting: Default::default(),
            ledger: Ledger::default(),
        };
        for slot in 0..NODES {
            let node = cluster.spawn(slot).await;
            cluster.nodes.push(node);
        }
        cluster
    }

    /// Has every node talk to every other with no faults, and returns the anchors' usage after it.
    async fn calm_round(&mut self) -> Vec<Usage> {
        self.introduce_all(true);
        for slot in 0..NODES {
            self.ask(slot, Command::AwaitProgress).await;
        }
        self.settle().await;
        self.nodes[..ANCHORS].iter().map(|anchor| Usage::of(anchor.peer.id())).collect()
    }

    async fn stop(&mut self, victim: usize) {
        self.nodes[victim].peer.stop();
        self.anchors_progress().await;
        self.nodes[victim].peer.resume();
    }

    async fn kill(&mut self, victim: usize) {
        self.end(victim).await;
        self.anchors_progress().await;
        self.nodes[victim] = self.spawn(victim).await;
        for other in (0..NODES).filter(|&other| other != victim) {
            self.introduce(victim, other, false);
            self.introduce(other, victim, false);
        }
    }

    async fn anchors_progress(&mut self) {
        for anchor in 0..ANCHORS {
            self.ask(anchor, Command::AwaitProgress).await;
        }
    }

    /// Lets every connection run to its end, and every buffer return to its pool.
    async fn settle(&mut self) {
        self.nodes.iter().for_each(|node| node.peer.tell(Command::StopDialling));
        for slot in 0..NODES {
            self.ask(slot, Command::AwaitDials).await;
        }
        for slot in 0..NODES {
            self.ask(slot, Command::AwaitIdle).await;
        }
    }

    async fn finish(mut self) -> Ledger {
        for slot in 0..NODES {
            self.end(slot).await;
        }
        let Ledger { closed, cut_short, processes, .. } = &self.ledger;
        assert_eq!(
            closed.intersection(cut_short).next(),
            None,
            "a close succeeded and data was lost"
        );
        let left = segment_creators().into_iter().filter(|pid| processes.contains(pid)).count();
        assert_eq!(left, 0, "shared-memory segments were left behind");
        self.ledger
    }

    async fn spawn(&mut self, slot: usize) -> Node {
        let spares = if slot < ANCHORS { 0 } else { self.chaos.spares };
        while self.starting[slot].len() <= spares {
            let setup =
                Setup { link: link_of(slot), seed: self.rng.u64(..), device: self.chaos.device };
            self.starting[slot].push_back(self.roles[slot % 2].spawn(setup));
        }
        let peer = self.starting[slot].pop_front().unwrap();
        self.ledger.processes.insert(peer.id());
        Node { address: within(*PATIENCE, peer.hear()).await, peer }
    }

    async fn end(&mut self, slot: usize) {
        let peer = &self.nodes[slot].peer;
        assert!(peer.is_running(), "node {slot} died by itself");
        peer.kill().await;
        while let Some(event) = peer.try_hear().await {
            self.ledger.record(event);
        }
    }

    fn introduce_all(&self, calm: bool) {
        for from in 0..NODES {
            for to in (0..NODES).filter(|&to| to != from) {
                self.introduce(from, to, calm || from.max(to) < ANCHORS);
            }
        }
    }

    fn introduce(&self, from: usize, to: usize, steady: bool) {
        let target = Target { address: self.nodes[to].address, steady };
        self.nodes[from].peer.tell(Command::Dial { slot: to, target });
    }

    async fn ask(&mut self, slot: usize, command: Command) {
        let peer = &self.nodes[slot].peer;
        peer.tell(command);
        let done = async {
            loop {
                match peer.hear().await {
                    Event::Done => return,
                    event => self.ledger.record(event),
                }
            }
        };
        let answered = tokio::time::timeout(*PATIENCE, done).await;
        assert!(answered.is_ok(), "node {slot}, process {}, hung in {command:?}", peer.id());
    }
}

/// What the nodes have reported. Connections go by their session's seed.
#[derive(Default)]
struct Ledger {
    messages: u64,
    closed: HashSet<u64>,
    cut_short: HashSet<u64>,
    processes: HashSet<u32>,
}

impl Ledger {
    fn record(&mut self, event: Event) {
        match event {
            Event::Verified(messages) => self.messages += messages,
            Event::Closed(seed) => assert!(self.closed.insert(seed)),
            Event::CutShort(seed) => assert!(self.cut_short.insert(seed)),
            Event::Done => unreachable!("an answer that nobody asked for"),
        }
    }
}

#[derive(Debug)]
struct Usage {
    descriptors: usize,
    ports: usize,
    segments: usize,
    resident: usize,
}

impl Usage {
    fn of(pid: u32) -> Self {
        Self {
            descriptors: descriptors(pid),
            ports: listening_ports(pid).len(),
            segments: attached_segments(pid),
            resident: resident(pid),
        }
    }

    async fn assert_regained(&self, pid: u32) {
        // The allocator and UCX's own pools keep some of what the busiest moment needed.
        const KEPT: usize = 96 * MIB;
        eprintln!("process {pid} went from {self:?} to {:?}", Self::of(pid));
        // A busy moment may also have added a network worker, which stays, with a port of its own.
        // One of its descriptors is for CUDA.
        const OF_A_WORKER: usize = 7;
        let workers = listening_ports(pid).len() - self.ports;
        eventually(|| descriptors(pid) <= self.descriptors + workers * OF_A_WORKER).await;
        eventually(|| attached_segments(pid) <= self.segments).await;
        // On RDMA a worker has two such ports, and pins 48 MiB.
        let pinned = if link_of(0) == Link::Rdma { workers * 24 * MIB } else { 0 };
        assert!(resident(pid) < self.resident + KEPT + pinned);
    }
}
