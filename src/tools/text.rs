//! Reports for a terminal, in the layout of ucx-py's benchmarks.

use std::fmt::{self, Display};
use std::io::{self, Write};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

/// A report: a title, then tables between rules.
#[derive(Debug)]
pub struct Text(String);

impl Text {
    /// Starts a report.
    pub fn new(title: &str) -> Self {
        Self(format!("{title}\n"))
    }

    /// Adds a rule of `=`, then the rows.
    pub fn block(self, table: &Table) -> Self {
        self.ruled("=", table)
    }

    /// Adds a block with a heading row.
    pub fn headed_block(self, key: &str, value: &str, table: &Table) -> Self {
        self.block(&Table::new().row(key, value)).ruled("-", table)
    }

    fn ruled(mut self, rule: &str, table: &Table) -> Self {
        self.0 += &format!("{}\n{table}", rule.repeat(80));
        self
    }
}

impl Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Keys and values, for a [`Text`] or a [`Page`](super::page::Page).
#[derive(Clone, Debug, Default)]
pub struct Table(pub(super) Vec<(String, String)>);

impl Table {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a row.
    pub fn row(mut self, key: impl Display, value: impl Display) -> Self {
        self.push(key, value);
        self
    }

    /// Adds a row in place.
    pub fn push(&mut self, key: impl Display, value: impl Display) {
        self.0.push((key.to_string(), value.to_string()));
    }

    /// Adds another table's rows.
    pub fn chain(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }
}

impl<K: Display, V: Display> FromIterator<(K, V)> for Table {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(rows: I) -> Self {
        rows.into_iter().fold(Self::new(), |table, (key, value)| table.row(key, value))
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(key, value)| writeln!(f, "{key:<25} | {value}"))
    }
}

/// A size in binary units with two decimals: `9.54 MiB`.
pub fn format_bytes(bytes: f64) -> String {
    let units = [("PiB", 50), ("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];
    units
        .into_iter()
        .map(|(unit, shift)| (unit, bytes / (1u64 << shift) as f64))
        .find(|(_, count)| *count >= 1.0)
        .map_or_else(|| format!("{bytes:.0} B"), |(unit, count)| format!("{count:.2} {unit}"))
}

/// A bandwidth in binary units: `4.20 GiB/s`.
pub fn format_rate(bytes_per_second: f64) -> String {
    format_bytes(bytes_per_second) + "/s"
}

/// Prints one JSON object on one line.
pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string(value)? + "\n")
}

/// Prints to stdout. Unlike `print!`, it lets a reader such as `head` leave early.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to stdout"),
    }
}

/// A bar on stderr, drawn only on a terminal, first when it advances, and cleared when dropped.
pub fn progress_bar(steps: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}, {eta} left");
    ProgressBar::new(steps)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_print_in_binary_units() {
        assert_eq!(format_bytes(0.0), "0 B");
        assert_eq!(format_bytes(1023.0), "1023 B");
        assert_eq!(format_bytes(1024.0), "1.00 KiB");
        assert_eq!(format_bytes(1e7), "9.54 MiB");
        assert_eq!(format_rate(2e11), "186.26 GiB/s");
    }
}
