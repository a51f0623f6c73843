//! What every contender's block store holds, what its clients ask for, and the checks on replies.

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use tokio::task::JoinSet;

use crate::job::Work;
use crate::link::Role;
use crate::member::Member;
use crate::payload::{self, PERIOD};

const BLOCKS: usize = 4096;
const BLOCK: usize = 32 << 10;

/// The bytes in the longest request.
pub const LONGEST: usize = 2 * (1 + BLOCKS);

/// Each block has an allocation of its own.
pub struct Store(Vec<Bytes>);

impl Store {
    pub fn new() -> Self {
        Self((0..BLOCKS).map(|block| payload::pattern(block, BLOCK).into()).collect())
    }

    pub fn find<'a>(&'a self, request: &[u8]) -> impl Iterator<Item = &'a Bytes> {
        numbers(request).map(|block| &self.0[block])
    }
}

/// Answers the coordinator, while `servers` answer the clients. They end only by failing.
pub async fn attend(
    mut member: Member,
    mut servers: JoinSet<Result<()>>,
    mut on_work: impl FnMut(),
) -> Result<()> {
    let orders = async {
        while member.next_work().await?.is_some() {
            on_work();
            while member.again().await? {}
        }
        Ok(())
    };
    tokio::select! {
        result = orders => result,
        result = servers.join_next() => result.context("the store has no clients")??,
    }
}

/// A client's walk through the store. A request is a count and that many block numbers, all `u16`.
pub struct Requests {
    count: usize,
    next: usize,
    last: Vec<u8>,
}

impl Requests {
    pub fn new(role: &Role, work: &Work) -> Result<Self> {
        ensure!(work.size == BLOCK && work.count <= BLOCKS, "the store has no such blocks");
        Ok(Self { count: work.count, next: role.rank * BLOCKS / 4, last: Vec::new() })
    }

    pub fn next(&mut self) -> &[u8] {
        self.last.clear();
        self.last.extend((self.count as u16).to_le_bytes());
        for _ in 0..self.count {
            // A prime step visits every block before any comes again.
            self.next = (self.next + 1021) % BLOCKS;
            self.last.extend((self.next as u16).to_le_bytes());
        }
        &self.last
    }

    /// Checks each block's size and first byte, which is cheap enough for every reply.
    pub fn glance<'a>(&self, reply: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        let expected = numbers(&self.last).map(|block| (BLOCK, Some((block % PERIOD) as u8)));
        let received = reply.map(|block| (block.len(), block.first().copied()));
        ensure!(received.eq(expected), "the blocks received are not those asked for");
        Ok(())
    }

    /// Checks every byte of the last reply.
    pub fn check<'a>(&self, reply: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        reply.zip(numbers(&self.last)).try_for_each(|(bytes, block)| payload::check(bytes, block))
    }
}

/// The length of the request that starts with these bytes.
pub fn request_len(request: &[u8]) -> usize {
    2 * (1 + number(request))
}

fn numbers(request: &[u8]) -> impl Iterator<Item = usize> {
    request[2..request_len(request)].chunks(2).map(number)
}

fn number(bytes: &[u8]) -> usize {
    u16::from_le_bytes([bytes[0], bytes[1]]).into()
}
