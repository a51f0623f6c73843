//! The report as tables, ready for `docs/performance.md`.

use super::units::{binary_size, bytes, figure, number};
use super::{CellReport, Report, RowReport};
use crate::runner::Missing;

pub fn render(report: &Report) -> String {
    let (sweeps, rows): (Vec<_>, Vec<_>) = report.rows.iter().partition(|row| row.sweep);
    let mut sections = vec![conditions(report)];
    if report.rows.iter().any(|row| !row.targets.is_empty()) {
        sections.push(format!("### Targets\n\n{}", targets(&report.rows)));
    }
    if !rows.is_empty() {
        sections.push(format!("### Figures\n\n{}", figures(&rows)));
    }
    sections
        .extend(sweeps.iter().map(|row| format!("### {}, by size\n\n{}", row.title, sweep(row))));
    sections.join("\n\n")
}

fn conditions(report: &Report) -> String {
    let Report { machine, rounds, turn_seconds, .. } = report;
    format!(
        "{}, {} cores, {}, UCX {}. Rounds: {rounds}, of {} ms a turn.{}",
        machine.cpu,
        machine.cores.len(),
        machine.gpu.as_deref().unwrap_or("no GPU"),
        machine.ucx,
        number(turn_seconds * 1e3),
        if report.optimized { "" } else { " **This is a debug build: use `--release`.**" },
    )
}

fn targets(rows: &[RowReport]) -> String {
    let lines = rows.iter().flat_map(|row| {
        row.targets.iter().enumerate().map(|(i, verdict)| {
            vec![
                match verdict.size {
                    Some(size) => format!("{}, {}", row.title, binary_size(size)),
                    None if i == 0 => row.title.clone(),
                    None => String::new(),
                },
                verdict.cell.into(),
                verdict.target.clone(),
                verdict.measured.clone().unwrap_or_default(),
                match verdict.status {
                    status @ ("missed" | "failed") => format!("**{status}**"),
                    status => status.into(),
                },
            ]
        })
    });
    table(["Work", "Figure", "Target", "Measured", "Verdict"], lines)
}

fn figures(rows: &[&RowReport]) -> String {
    let mut lines = Vec::new();
    for row in rows {
        let reasons: Option<Vec<_>> =
            row.cells.iter().map(|c| c.figures().err().map(reason)).collect();
        if let Some(reasons) = reasons.filter(|all| all.iter().all(|reason| *reason == all[0])) {
            lines.push(line(&row.title, "all", vec![String::new(); 4], &reasons[0]));
            continue;
        }
        for (i, cell) in row.cells.iter().enumerate() {
            let mut alike = row.cells.iter().filter(|other| other.metric == cell.metric);
            let base = alike.next().filter(|_| alike.next().is_some());
            lines.push(figure_line(if i == 0 { &row.title } else { "" }, cell, base));
        }
    }
    table(["Work", "Figure", "Median", "Spread", "Rate", "Ratio", "Path or reason"], lines)
}

fn figure_line(title: &str, cell: &CellReport, base: Option<&CellReport>) -> Vec<String> {
    let figures = match cell.figures() {
        Ok(figures) => figures,
        Err(missing) => return line(title, cell.label, vec![String::new(); 4], &reason(missing)),
    };
    let show = |value| figure(cell.metric, value);
    let spread = match figures.turns[..] {
        [least, .., most] => format!("{} to {}", show(least), show(most)),
        _ => "one turn".into(),
    };
    let rate = figures.bytes_per_second.map(|rate| format!("{}/s", bytes(rate)));
    let base = base.and_then(|base| base.figures().ok()).filter(|base| base.median > 0.0);
    let ratio = base.map(|base| format!("{}x", number(figures.median / base.median)));
    let columns =
        vec![show(figures.median), spread, rate.unwrap_or_default(), ratio.unwrap_or_default()];
    line(title, cell.label, columns, figures.path.as_deref().unwrap_or_default())
}

fn line(title: &str, label: &str, columns: Vec<String>, note: &str) -> Vec<String> {
    [vec![title.into(), label.into()], columns, vec![note.into()]].concat()
}

fn sweep(row: &RowReport) -> String {
    let reasons = row.cells.iter().map(|cell| cell.figures().err().map(reason));
    if let Some(reasons) = reasons.collect::<Option<Vec<_>>>() {
        return format!("All {}.", reasons[0]);
    }
    let lines = row.cells.chunks(row.series().count()).map(|cells| {
        let times = cells.iter().map(|cell| match cell.figures() {
            Ok(figures) if figures.bytes_per_second.is_some() => {
                figure(cell.metric, figures.median)
            }
            Ok(figures) => format!("{}, lent", figure(cell.metric, figures.median)),
            Err(Missing::Skipped(_)) => "skipped".into(),
            Err(Missing::Failed(_)) => "**failed**".into(),
        });
        cells[0].size.map(binary_size).into_iter().chain(times).collect()
    });
    table(["Size"].into_iter().chain(row.series()), lines)
}

/// Another program's words stay text, whatever they contain.
fn reason(missing: &Missing) -> String {
    let (status, text) = match missing {
        Missing::Skipped(text) => ("skipped", text),
        Missing::Failed(text) => ("**failed**", text),
    };
    let mut escaped = format!("{status}: ");
    for character in text.chars().map(|c| if c.is_control() { ' ' } else { c }) {
        escaped.extend("\\`*_[]<>|&".contains(character).then_some('\\'));
        escaped.push(character);
    }
    escaped
}

/// Pads the columns, so that the table reads well in a terminal too.
fn table<'a>(
    headings: impl IntoIterator<Item = &'a str>,
    lines: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let headings: Vec<String> = headings.into_iter().map(Into::into).collect();
    let mut lines: Vec<_> = [headings].into_iter().chain(lines).collect();
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: Vec<_> = (0..lines[0].len()).filter_map(width).map(|width| width.min(48)).collect();
    lines.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    let lines = lines.iter().map(|line| {
        let padded = line.iter().zip(&widths).map(|(text, &width)| format!("| {text:width$} "));
        padded.collect::<String>() + "|"
    });
    lines.collect::<Vec<_>>().join("\n")
}
