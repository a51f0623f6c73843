//! Small messages with pauses between them, paced in the same way for every contender.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::sleep;

use crate::job::Work;
use crate::member::Member;
use crate::payload::{self, Stamp};

/// A connection that moves whole buffers, and gives them back.
pub trait Pipe {
    async fn give(&mut self, from: Vec<u8>) -> Result<Vec<u8>>;
    async fn take(&mut self, into: Vec<u8>) -> Result<Vec<u8>>;
}

pub async fn round_trips(member: &mut Member, work: &Work, mut pipe: impl Pipe) -> Result<()> {
    let (mut buffer, mut stamp) = (payload::blank(work.size), Stamp::new(true));
    while member.again().await? {
        if !member.role.leads {
            buffer = pipe.take(buffer).await?;
            buffer = pipe.give(buffer).await?;
            continue;
        }
        if !work.pause.is_zero() {
            sleep(work.pause).await;
        }
        stamp.write(&mut buffer);
        let start = Instant::now();
        buffer = pipe.give(buffer).await?;
        buffer.fill(payload::BLANK);
        buffer = pipe.take(buffer).await?;
        member.record(start.elapsed());
        stamp.read(&buffer)?;
    }
    Ok(())
}

pub async fn trickle(member: &mut Member, work: &Work, mut pipe: impl Pipe) -> Result<()> {
    let (mut buffer, mut stamp) = (payload::blank(work.size), Stamp::new(true));
    let mut timer = Timer::new()?;
    while member.again().await? {
        if !member.role.leads {
            buffer = pipe.take(buffer).await?;
            stamp.read(&buffer)?;
            continue;
        }
        if member.starts_run() {
            timer.restart(work.pause)?;
        }
        timer.tick().await?;
        stamp.write(&mut buffer);
        buffer = pipe.give(buffer).await?;
    }
    Ok(())
}

/// The kernel's timer, since tokio's cannot tick more often than every millisecond.
struct Timer {
    fd: AsyncFd<OwnedFd>,
    /// Ticks that have passed unused. They are made up, so that the rate holds.
    owed: u64,
}

impl Timer {
    fn new() -> Result<Self> {
        let fd = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC,
        )?;
        // SAFETY: an `OwnedFd` stays open until it is dropped, and nothing replaces this one.
        let fd = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?;
        Ok(Self { fd, owed: 0 })
    }

    fn restart(&mut self, period: Duration) -> Result<()> {
        let period = period.try_into()?;
        let times = Itimerspec { it_interval: period, it_value: period };
        timerfd_settime(&self.fd, TimerfdTimerFlags::empty(), &times)?;
        self.owed = 0;
        Ok(())
    }

    async fn tick(&mut self) -> Result<()> {
        if self.owed == 0 {
            let mut ticks = [0; 8];
            self.fd
                .async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut ticks)?))
                .await?;
            self.owed = u64::from_ne_bytes(ticks);
        }
        self.owed -= 1;
        Ok(())
    }
}
