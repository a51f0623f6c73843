//! Charts of a job that several workers share.

use plotly::common::{ColorBar, ColorScale, ColorScalePalette, Marker, Orientation};
use plotly::layout::{Axis, AxisType, BarMode};
use plotly::{Bar, HeatMap, Layout, Trace};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Chart, axis, label};

const GIB: f64 = (1u64 << 30) as f64;

/// One row of the timeline.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Worker {
    /// What the charts call it. No two workers may share a name.
    pub name: String,
    /// What it did. Spans should not overlap.
    pub spans: Vec<Span>,
}

/// A stretch of one worker's time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    /// What the worker was doing.
    pub phase: Phase,
    /// Seconds from the start of the run.
    pub start: f64,
    /// Seconds from the start of the run.
    pub end: f64,
    /// More to show on hover, such as the iteration or the table.
    pub note: String,
}

/// What a worker can be doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// Splitting its rows by destination.
    Partition,
    /// Sending and receiving.
    Transfer,
    /// Waiting for other workers.
    Wait,
    /// Joining what it received.
    Join,
}

impl Phase {
    const ALL: [Self; 4] = [Self::Partition, Self::Transfer, Self::Wait, Self::Join];

    fn bars(self, milliseconds: Vec<f64>, workers: Vec<String>) -> Box<Bar<f64, String>> {
        let (name, colour) = match self {
            Self::Partition => ("partition", "#0072b2"),
            Self::Transfer => ("transfer", "#d55e00"),
            Self::Wait => ("wait", "#c4c9d0"),
            Self::Join => ("join", "#009e73"),
        };
        Bar::new(milliseconds, workers)
            .name(name)
            .orientation(Orientation::Horizontal)
            .marker(Marker::new().color(colour))
    }
}

impl Chart {
    /// What each worker was doing, and when.
    pub fn timeline(workers: &[Worker]) -> Self {
        let spans_of = |phase| {
            let all = workers.iter().flat_map(|w| w.spans.iter().map(move |span| (w, span)));
            all.filter(move |(_, span)| span.phase == phase)
        };
        let traces = Phase::ALL.map(|phase| -> Box<dyn Trace> {
            let lengths = spans_of(phase).map(|(_, span)| span.milliseconds());
            let rows = spans_of(phase).map(|(worker, _)| label(&worker.name));
            let notes = spans_of(phase)
                .map(|(_, span)| format!("{:.3} ms<br>{}", span.milliseconds(), label(&span.note)));
            phase
                .bars(lengths.collect(), rows.collect())
                .hover_text_array(notes.collect())
                .hover_template("%{y}<br>%{hovertext}")
        });
        let layout = by_worker(workers, "ms from the start").bar_mode(BarMode::Overlay);
        let mut chart = Self { wide: true, ..Self::new("Timeline", traces.into(), layout) };
        // The crate's bars cannot be given a starting point, though plotly.js's can.
        for (index, phase) in Phase::ALL.into_iter().enumerate() {
            let starts: Vec<_> = spans_of(phase).map(|(_, span)| span.start * 1e3).collect();
            chart.figure["data"][index]["base"] = json!(starts);
        }
        chart
    }

    /// Each worker's total time in each phase.
    pub fn time_by_phase(workers: &[Worker]) -> Self {
        let traces = Phase::ALL.map(|phase| -> Box<dyn Trace> {
            let totals = workers.iter().map(|worker| {
                worker.spans.iter().filter(|span| span.phase == phase).map(Span::milliseconds).sum()
            });
            phase.bars(totals.collect(), names(workers)).hover_template("%{y}<br>%{x:.3f} ms")
        });
        let layout = by_worker(workers, "ms").bar_mode(BarMode::Stack);
        Self { wide: true, ..Self::new("Where the time went", traces.into(), layout) }
    }

    /// A heat map of `rates[sender][receiver]`, in bytes a second; `None` where nothing was sent.
    pub fn bandwidth_matrix(workers: &[Worker], rates: &[Vec<Option<f64>>]) -> Self {
        let in_gib = |row: &Vec<Option<f64>>| row.iter().map(|rate| Some((*rate)? / GIB)).collect();
        let cells: Vec<Vec<Option<f64>>> = rates.iter().map(in_gib).collect();
        let map = HeatMap::new(names(workers), names(workers), cells)
            .color_scale(ColorScale::Palette(ColorScalePalette::Viridis))
            .color_bar(ColorBar::new().title("GiB/s"))
            .hover_on_gaps(false)
            .hover_template("%{y} to %{x}<br>%{z:.3f} GiB/s<extra></extra>");
        let layout = Layout::new()
            .x_axis(axis("receiver").type_(AxisType::Category).show_grid(false))
            .y_axis(rows(workers).title("sender").show_grid(false));
        Self::new("Bandwidth between workers", vec![map], layout)
    }

    /// A bar for each kind of memory, from its name and its bandwidth in bytes a second.
    pub fn bandwidth_by_memory(rates: &[(&str, f64)]) -> Self {
        let (kinds, rates): (Vec<_>, Vec<_>) =
            rates.iter().map(|(kind, rate)| (label(kind), rate / GIB)).unzip();
        let bars = Bar::new(kinds, rates)
            .width(0.4)
            .text_template("%{y:.3f} GiB/s")
            .hover_template("%{x}<br>%{y:.3f} GiB/s<extra></extra>");
        let layout = Layout::new().x_axis(axis("memory")).y_axis(axis("GiB/s"));
        Self::new("Bandwidth by memory kind", vec![bars], layout)
    }
}

impl Span {
    fn milliseconds(&self) -> f64 {
        (self.end - self.start) * 1e3
    }
}

fn by_worker(workers: &[Worker], x_title: &str) -> Layout {
    let height = (150 + 24 * workers.len()).max(320);
    Layout::new().x_axis(axis(x_title)).y_axis(rows(workers).fixed_range(true)).height(height)
}

/// An axis with the first worker at the top.
fn rows(workers: &[Worker]) -> Axis {
    axis("").type_(AxisType::Category).range(vec![workers.len() as f64 - 0.5, -0.5])
}

fn names(workers: &[Worker]) -> Vec<String> {
    workers.iter().map(|worker| label(&worker.name)).collect()
}
