//! Each operation, with a check of its result. Every rank calls these.

use futures::{TryStreamExt, stream};
use ucx_comm::{Group, Message, Result};

use crate::support::{KIB, MIB, assert_pattern, pattern};

/// In a record, mid-size, and waiting for its receiver.
pub const LENGTHS: [usize; 4] = [0, 100, 200 * KIB, MIB + 3];

pub fn message(seed: usize, len: usize) -> Message {
    let message = Message::new(&seed).unwrap();
    message.with_frame(pattern(seed as u64, len)).with_frame("and a small frame")
}

#[track_caller]
pub fn check(message: &Message, seed: usize, len: usize) {
    assert_eq!(message.header::<usize>().unwrap(), seed);
    let [large, small] = message.frames() else { panic!("{message:?}") };
    assert_pattern(large.as_host().unwrap(), seed as u64, len);
    assert_eq!(small.as_host().unwrap(), "and a small frame");
}

#[track_caller]
fn check_all(group: &Group, messages: &[Message], seed: impl Fn(usize) -> usize, len: usize) {
    assert_eq!(messages.len(), group.size());
    for (rank, message) in messages.iter().enumerate() {
        check(message, seed(rank), len);
    }
}

pub async fn broadcast(group: &Group, root: usize, len: usize) {
    let own = (group.rank() == root).then(|| message(root, len));
    check(&group.broadcast(root, own).await.unwrap(), root, len);
}

pub async fn gather(group: &Group, root: usize, len: usize) {
    let gathered = group.gather(root, message(group.rank(), len)).await.unwrap();
    assert_eq!(gathered.is_some(), group.rank() == root);
    gathered.inspect(|gathered| check_all(group, gathered, |rank| rank, len));
}

pub async fn all_gather(group: &Group, len: usize) {
    let gathered = group.all_gather(message(group.rank(), len)).await.unwrap();
    check_all(group, &gathered, |rank| rank, len);
}

pub async fn all_to_all(group: &Group, len: usize) {
    let messages = (0..group.size()).map(|to| message(100 * group.rank() + to, len)).collect();
    let received = group.all_to_all(messages).await.unwrap();
    check_all(group, &received, |from| 100 * from + group.rank(), len);
}

/// Shuffles `count` messages from each rank, of all lengths, and checks each one's place and order.
pub async fn shuffle(group: &Group, count: usize) {
    let (rank, size) = (group.rank(), group.size());
    let partitions = 2 * size + 1;
    let len = |index: usize| LENGTHS[index / 3 % LENGTHS.len()];
    let input = (0..count).map(|index| {
        Result::<_>::Ok((index % partitions, message(rank * count + index, len(index))))
    });
    let mut output = group.shuffle_stream(partitions, 5 * MIB, stream::iter(input)).await.unwrap();
    let mut seen = vec![Vec::new(); size];
    while let Some((partition, message)) = output.try_next().await.unwrap() {
        let seed: usize = message.header().unwrap();
        assert_eq!(partition, seed % count % partitions);
        check(&message, seed, len(seed % count));
        seen[seed / count].push(seed % count);
    }
    let ours = Vec::from_iter((0..count).filter(|index| index % partitions % size == rank));
    assert_eq!(seen, vec![ours; size]);
}

pub async fn everything(group: &Group) {
    let last = group.size() - 1;
    group.barrier().await.unwrap();
    broadcast(group, last, MIB).await;
    gather(group, last, MIB).await;
    all_gather(group, 100).await;
    all_to_all(group, 100 * KIB).await;
    shuffle(group, 24).await;
}
