//! Passes on what the ranks print, in whole lines that start with the rank.
//!
//! Threads do the writing, so that a reader who stops cannot keep the launcher from stopping the ranks.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::process::Child;
use std::sync::Arc;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::ioctl_fionread;
use tokio::sync::mpsc::{Receiver, Sender, channel};

/// A longer line is passed on as several.
const LONGEST_LINE: u64 = 1 << 20;

pub struct Output {
    /// The digits in the highest rank.
    width: usize,
    /// The writer is dropped once the ranks have ended.
    ended: (Arc<PipeReader>, PipeWriter),
    /// Each thread holds a sender, and sends nothing.
    threads: (Sender<()>, Receiver<()>),
}

impl Output {
    pub fn new(ranks: usize) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let width = (ranks - 1).to_string().len();
        Ok(Self { width, ended: (Arc::new(reader), writer), threads: channel(1) })
    }

    /// Takes the pipes of `child`.
    pub fn relay(&self, rank: usize, child: &mut Child) -> io::Result<()> {
        let prefix = format!("[{rank:>0$}] ", self.width);
        child
            .stdout
            .take()
            .map_or(Ok(()), |from| self.spawn(from.into(), &prefix, io::stdout()))?;
        child.stderr.take().map_or(Ok(()), |from| self.spawn(from.into(), &prefix, io::stderr()))
    }

    fn spawn(
        &self,
        from: OwnedFd,
        prefix: &str,
        to: impl Write + Send + 'static,
    ) -> io::Result<()> {
        let from = RankPipe { pipe: from.into(), ended: self.ended.0.clone(), left: None };
        let (prefix, running) = (prefix.to_owned(), self.threads.0.clone());
        let relay = move || {
            // If our reader has gone, closing the pipe tells the rank so.
            let _ = copy_lines(from, &prefix, to);
            drop(running);
        };
        thread::Builder::new().spawn(relay).map(drop)
    }

    /// Passes on what is left, once the ranks have ended, and then a line of our own on stderr.
    pub async fn finish(self, last_words: Option<String>) {
        let Self { ended, threads: (running, mut threads), .. } = self;
        drop((ended, running));
        threads.recv().await;
        if let Some(words) = last_words {
            let _ = writeln!(io::stderr(), "{words}");
        }
    }
}

fn copy_lines(from: impl Read, prefix: &str, mut to: impl Write) -> io::Result<()> {
    let (mut from, mut line) = (BufReader::new(from), Vec::from(prefix));
    while from.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        to.write_all(&line)?;
        line.truncate(prefix.len());
    }
    Ok(())
}

/// It ends with the ranks, even if a daemon that one of them started keeps it open.
struct RankPipe {
    pipe: File,
    ended: Arc<PipeReader>,
    /// How much of what it held when the ranks ended is still to be read.
    left: Option<u64>,
}

impl Read for RankPipe {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.left.is_none() {
            let mut both =
                [PollFd::new(&self.pipe, PollFlags::IN), PollFd::new(&self.ended, PollFlags::IN)];
            poll(&mut both, None)?;
            if !both[1].revents().is_empty() {
                self.left = Some(ioctl_fionread(&self.pipe)?);
            }
        }
        let len = (&self.pipe).take(self.left.unwrap_or(u64::MAX)).read(into)?;
        self.left = self.left.map(|left| left - len as u64);
        Ok(len)
    }
}
