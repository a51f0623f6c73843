//! A group's collectives and its shuffle, with device frames.

use std::path::PathBuf;

use futures::future::join_all;
use futures::{TryStreamExt, stream};
use tempfile::TempDir;
use ucx_comm::{Error, Group};

use crate::*;

/// The fewest with which a rank passes a broadcast on.
const SIZE: usize = 4;
/// Frames that are packed, one that is staged, and one that moves where it lies, beside host frames.
const SHAPE: [(Kind, usize); 6] = [
    (Kind::Pool, 100),
    (Kind::Host, 300),
    (Kind::Slice, 20 * KIB),
    (Kind::Slice, 4 * MIB + 1),
    (Kind::Host, 200 * KIB),
    (Kind::Pool, 5 * MIB),
];

/// Runs `body` on each rank of a group, once on one host and once as between hosts.
#[track_caller]
fn on_each_rank(body: impl AsyncFnOnce(&Group, &Gpu)) {
    let role = Role::new(async |_, (rank, folder, link): (usize, PathBuf, Link)| {
        let context = link.context();
        let builder = Group::builder(rank, SIZE).folder(folder).ip([127, 0, 0, 1].into());
        let (gpu, group) = (Gpu::new(&context), builder.join(&context).await.unwrap());
        body(&group, &gpu).await;
        group.close().await.unwrap();
    });
    run(async {
        for link in [Link::SharedMemory, Link::Tcp] {
            let folder = TempDir::new().unwrap();
            let start = |rank| role.spawn((rank, folder.path().into(), link));
            join_all(Vec::from_iter((0..SIZE).map(start)).iter().map(Peer::join)).await;
        }
    });
}

/// Asserts that there is a message from each rank, with the seed that `seed` gives for that rank.
#[track_caller]
fn assert_all(gpu: &Gpu, messages: &[Message], seed: impl Fn(u64) -> u64) {
    assert_eq!(messages.len(), SIZE);
    for (from, message) in (0..).zip(messages) {
        gpu.assert_message(message, seed(from), &SHAPE);
    }
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn every_collective_carries_device_frames() {
    on_each_rank(async |group, gpu| {
        let rank = group.rank() as u64;
        for root in [0, SIZE - 1] {
            let own = (group.rank() == root).then(|| gpu.message(rank, &SHAPE));
            gpu.assert_message(&group.broadcast(root, own).await.unwrap(), root as u64, &SHAPE);

            let gathered = group.gather(root, gpu.message(10 + rank, &SHAPE)).await.unwrap();
            assert_eq!(gathered.is_some(), group.rank() == root);
            gathered.inspect(|gathered| assert_all(gpu, gathered, |from| 10 + from));
        }

        let gathered = group.all_gather(gpu.message(20 + rank, &SHAPE)).await.unwrap();
        assert_all(gpu, &gathered, |from| 20 + from);

        let messages = (0..SIZE as u64).map(|to| gpu.message(100 * rank + to, &SHAPE)).collect();
        assert_all(gpu, &group.all_to_all(messages).await.unwrap(), |from| 100 * from + rank);
    });
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_shuffle_of_device_frames_keeps_their_order_and_its_budget() {
    const LEN: usize = 4 * MIB;
    const BUDGET: usize = 5 * LEN;
    const COUNT: usize = 16;
    // Most go to rank 0, which would have to hold far more than its budget.
    let owner = |index: usize| [0, 0, 1, 0, 0, 2, 0, 3][index % 8];
    let shape = [(Kind::Pool, LEN), (Kind::Host, 100)];
    on_each_rank(async |group, gpu| {
        let input = (0..COUNT).map(|index| {
            let seed = group.rank() * COUNT + index;
            Ok::<_, Error>((owner(index), gpu.message(seed as u64, &shape)))
        });
        let mut output = group.shuffle_stream(SIZE, BUDGET, stream::iter(input)).await.unwrap();
        let mut seen = vec![Vec::new(); SIZE];
        while let Some((partition, message)) = output.try_next().await.unwrap() {
            let seed: usize = message.header().unwrap();
            assert_eq!(partition, group.rank());
            gpu.assert_message(&message, seed as u64, &shape);
            seen[seed / COUNT].push(seed % COUNT);
        }
        let ours = Vec::from_iter((0..COUNT).filter(|&index| owner(index) == group.rank()));
        assert_eq!(seen, vec![ours; SIZE]);
        // The input has made one message that waits to be inserted, and one is being read.
        let peak = gpu.pool.stats().peak_used;
        assert!(peak <= BUDGET + 2 * LEN, "rank {} held {peak} bytes", group.rank());
    });
}
