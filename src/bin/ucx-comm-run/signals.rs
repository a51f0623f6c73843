//! The signals that the launcher acts on.

use std::future::poll_fn;
use std::task::Poll;
use std::{fs, io};

use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

pub enum Event {
    Interrupted(Signal),
    /// A rank may have ended.
    Child,
}

pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub fn listen() -> io::Result<Self> {
        let all = [Signal::INT, Signal::TERM, Signal::QUIT, Signal::HUP, Signal::CHILD];
        // `nohup` has that one ignored.
        let wanted = all.into_iter().filter(|&signal| signal != Signal::HUP || !is_ignored(signal));
        let listen = |one: Signal| Ok((one, unix::signal(SignalKind::from_raw(one.as_raw()))?));
        wanted.map(listen).collect::<io::Result<_>>().map(Self)
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Event {
        let signal = poll_fn(|cx| {
            let mut all = self.0.iter_mut();
            let came =
                all.find_map(|(one, stream)| stream.poll_recv(cx).is_ready().then_some(*one));
            came.map_or(Poll::Pending, Poll::Ready)
        });
        match signal.await {
            Signal::CHILD => Event::Child,
            signal => Event::Interrupted(signal),
        }
    }

    pub async fn interruption(&mut self) -> Signal {
        loop {
            if let Event::Interrupted(signal) = self.next().await {
                return signal;
            }
        }
    }
}

fn is_ignored(signal: Signal) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal.as_raw() - 1) & 1 == 1)
}
