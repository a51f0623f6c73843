//! The computation, which is the same on any kind of stream.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Error, Result};
use serde::{Deserialize, Serialize};
use timely::WorkerConfig;
use timely::communication::Hooks;
use timely::communication::allocator::zero_copy::initialize::initialize_networking_from_sockets;
use timely::communication::allocator::zero_copy::stream::Stream;
use timely::communication::allocator::{AllocatorBuilder, ProcessBuilder};
use timely::dataflow::InputHandleVec;
use timely::dataflow::operators::{Exchange, Inspect, Probe};
use timely::execute::execute_from;
use timely::worker::Worker;

/// A worker lets the dataflow run after it has put in this many records.
const RECORDS_PER_STEP: u64 = 8192;

/// In each round every worker puts in `records` numbers, which are exchanged by their value. A round
/// starts once the one before has ended everywhere.
#[derive(Clone, Copy)]
pub struct Job {
    pub rounds: u64,
    pub records: u64,
}

/// What one worker received.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Digest {
    pub records: u64,
    checksum: u64,
}

/// Runs `threads` workers in this process, and gives each one's digest and seconds.
pub fn run(
    job: Job,
    sockets: Vec<Option<impl Stream + 'static>>,
    rank: usize,
    threads: usize,
) -> Result<Vec<(Digest, f64)>> {
    let hooks = Hooks::default();
    let local = ProcessBuilder::new_typed_vector(threads, hooks.refill.clone(), None);
    let (builders, network) =
        initialize_networking_from_sockets(local, sockets, rank, threads, hooks)?;
    let builders = builders.into_iter().map(AllocatorBuilder::Tcp).collect();
    let workers =
        execute_from(builders, Box::new(network), WorkerConfig::default(), move |w| work(job, w));
    workers.and_then(|workers| workers.join().into_iter().collect()).map_err(Error::msg)
}

fn work(job: Job, worker: &mut Worker) -> (Digest, f64) {
    let (digest, mut input) = (Rc::new(Cell::new(Digest::default())), InputHandleVec::new());
    let probe = worker.dataflow::<u64, _, _>(|scope| {
        let digest = digest.clone();
        let note = move |&record: &u64| {
            let Digest { records, checksum } = digest.get();
            digest.set(Digest { records: records + 1, checksum: checksum.wrapping_add(record) });
        };
        input.to_stream(scope).exchange(|&record: &u64| record).inspect(note).probe().0
    });

    // An empty round is the start for all.
    input.advance_to(1);
    worker.step_or_park_while(None, || probe.less_than(&1));
    let (start, first) = (Instant::now(), worker.index() as u64 * job.rounds * job.records);
    for round in 1..=job.rounds {
        for index in 1..=job.records {
            input.send(scatter(first + (round - 1) * job.records + index));
            if index % RECORDS_PER_STEP == 0 {
                worker.step();
            }
        }
        input.advance_to(round + 1);
        worker.step_or_park_while(None, || probe.less_than(input.time()));
    }
    (digest.get(), start.elapsed().as_secs_f64())
}

/// Spreads neighbouring numbers over all 64 bits.
fn scatter(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)
}
