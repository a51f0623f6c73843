//! The side channel between a test and one child, which does not depend on the code under test.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Carries values, in order, to and from the other process. It works under any executor.
#[derive(Clone, Debug)]
pub struct Control {
    socket: Arc<Mutex<UnixStream>>,
    lines: async_channel::Receiver<String>,
}

impl Control {
    pub(super) fn new(socket: UnixStream) -> Self {
        let reader = BufReader::new(socket.try_clone().unwrap());
        let (sender, lines) = async_channel::unbounded();
        thread::spawn(move || {
            reader.lines().map_while(io::Result::ok).try_for_each(|line| sender.send_blocking(line))
        });
        Self { socket: Arc::new(Mutex::new(socket)), lines }
    }

    /// Returns once the other process has reached its matching `meet`.
    pub async fn meet(&self) {
        self.tell(());
        self.hear().await
    }

    /// Sends a value. If the other process has gone, its exit status tells the story.
    pub fn tell(&self, value: impl Serialize) {
        let line = serde_json::to_string(&value).unwrap() + "\n";
        let _ = self.socket.lock().unwrap().write_all(line.as_bytes());
    }

    /// Receives the next value. This is cancel-safe.
    pub async fn hear<T: DeserializeOwned>(&self) -> T {
        self.try_hear().await.expect("the other process exited without answering")
    }

    /// Receives the next value, or `None` once the other process has exited.
    pub async fn try_hear<T: DeserializeOwned>(&self) -> Option<T> {
        let line = self.lines.recv().await.ok()?;
        Some(serde_json::from_str(&line).unwrap_or_else(|e| panic!("out of step at {line}: {e}")))
    }
}
