//! Starts copies of this program as workers.

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context as _, Result, ensure};
use url::Url;

use crate::options::{Mode, Options};

/// Dropping it ends the workers, and so does the end of this process, which closes their input.
#[derive(Debug, Default)]
pub struct Cluster(Vec<Process>);

impl Cluster {
    /// Returns the workers' URLs.
    pub fn start(&mut self, options: &Options, mode: Mode) -> Result<Vec<Url>> {
        for _ in 0..options.workers {
            let mut child = Command::new(env::current_exe()?)
                .args(env::args_os().skip(1))
                .arg(format!("--serve={mode}"))
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?;
            let output = BufReader::new(child.stdout.take().expect("it is piped"));
            self.0.push(Process { child, output });
        }
        self.0.iter_mut().map(|process| Ok(process.line()?.parse()?)).collect()
    }

    /// All the workers' together.
    pub fn cpu_seconds(&mut self) -> Result<f64> {
        let ask = |process: &mut Process| {
            writeln!(process.child.stdin.as_ref().expect("it is piped"))
                .context("a worker has ended")?;
            Ok(process.line()?.parse::<f64>()?)
        };
        self.0.iter_mut().map(ask).sum()
    }
}

#[derive(Debug)]
struct Process {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Process {
    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(
            self.output.read_line(&mut line)? > 0,
            "a worker has ended: {}",
            self.child.wait()?
        );
        Ok(line.trim().into())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
