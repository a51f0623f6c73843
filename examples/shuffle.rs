//! A distributed sort: each rank makes random keys, and ends up with one range of them all, in order.
//!
//! ```sh
//! ucx-comm-run -n 4 -- target/debug/examples/shuffle
//! mpirun -n 4 target/debug/examples/shuffle
//! ```

use futures::{TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use ucx_comm::{Context, Group, Message, Result};

const BATCHES: usize = 16;
const KEYS_PER_BATCH: usize = 1 << 14;
const BUDGET: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Summary {
    made_sum: u64,
    sorted_sum: u64,
    count: usize,
    ends: Option<(u64, u64)>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let group = Group::from_env(&Context::new()?).await?;
    let mut random = fastrand::Rng::with_seed(group.rank() as u64);

    // A batch is made only when the budget has room for it.
    let mut made_sum = 0;
    let input = (0..BATCHES).flat_map(|_| {
        let keys: Vec<_> = (0..KEYS_PER_BATCH).map(|_| random.u64(..)).collect();
        made_sum = sum(&keys).wrapping_add(made_sum);
        split(&keys, group.size())
    });
    let input = stream::iter(input.map(Result::<_>::Ok));
    let mut output = group.shuffle_stream(group.size(), BUDGET, input).await?;

    let mut keys = Vec::new();
    while let Some((_partition, message)) = output.try_next().await? {
        let bytes = message.frames()[0].as_host().expect("it was sent from the host");
        keys.extend(bytes.as_chunks().0.iter().map(|&key| u64::from_le_bytes(key)));
    }
    drop(output);
    keys.sort_unstable();

    let ends = keys.first().copied().zip(keys.last().copied());
    let summary = Summary { made_sum, sorted_sum: sum(&keys), count: keys.len(), ends };
    if let Some(all) = group.gather(0, Message::new(&summary)?).await? {
        check(&all.iter().map(Message::header).collect::<Result<Vec<_>>>()?);
    }
    group.close().await
}

/// A message for each of `ranks` equal ranges of keys.
fn split(keys: &[u64], ranks: usize) -> impl Iterator<Item = (usize, Message)> + use<> {
    let mut parts = vec![Vec::new(); ranks];
    for &key in keys {
        parts[((u128::from(key) * ranks as u128) >> 64) as usize].extend(key.to_le_bytes());
    }
    parts.into_iter().map(|part: Vec<u8>| Message::default().with_frame(part)).enumerate()
}

fn check(ranks: &[Summary]) {
    let total = |field: fn(&Summary) -> u64| sum(&ranks.iter().map(field).collect::<Vec<_>>());
    let count: usize = ranks.iter().map(|rank| rank.count).sum();
    assert_eq!(count, ranks.len() * BATCHES * KEYS_PER_BATCH, "keys were lost or repeated");
    assert_eq!(total(|rank| rank.sorted_sum), total(|rank| rank.made_sum), "keys were changed");
    let ends = ranks.iter().filter_map(|rank| rank.ends).flat_map(|(first, last)| [first, last]);
    assert!(ends.is_sorted(), "the ranks' keys overlap");
    println!("sorted {count} keys on {} ranks", ranks.len());
}

fn sum(keys: &[u64]) -> u64 {
    keys.iter().fold(0, |sum, &key| sum.wrapping_add(key))
}
