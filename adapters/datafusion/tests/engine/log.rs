//! Keeps this process's warnings.

use std::io::{self, Write};

use parking_lot::Mutex;

static TEXT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

pub fn capture() {
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    // Only the first test's call takes effect.
    let _ = subscriber.with_writer(|| Log).try_init();
}

pub fn lines() -> Vec<String> {
    String::from_utf8_lossy(&TEXT.lock()).lines().map(Into::into).collect()
}

struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        eprint!("{}", String::from_utf8_lossy(bytes));
        TEXT.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
