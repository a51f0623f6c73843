//! `--report`: one HTML page that needs no network.

mod curves;
mod workers;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotly::layout::{Axis, Margin};
use plotly::{Layout, Plot, Trace};
use serde_json::{Value, json};

pub use curves::Series;
pub use workers::{Phase, Span, Worker};

use super::Table;

/// Lets the page run its own scripts and load nothing.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
    img-src data: blob:";

/// A report's results, charts and settings. Every string given to it is shown as plain text.
#[derive(Debug)]
pub struct Page {
    /// The heading.
    pub title: String,
    /// The figures above the charts.
    pub results: Table,
    /// The charts, in order.
    pub charts: Vec<Chart>,
    /// The table below the charts.
    pub settings: Table,
}

impl Page {
    fn render(&self) -> Markup {
        // The crate follows plotly.js with MathJax, which would typeset labels that hold a `$`.
        let scripts = Plot::offline_js_sources();
        let plotly = scripts.split_inclusive("</script>").next().unwrap_or_default();
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    title { (self.title) }
                    style { (PreEscaped(include_str!("page.css"))) }
                    (PreEscaped(plotly))
                }
                body {
                    h1 { (self.title) }
                    main {
                        (section("Results", &self.results))
                        @for chart in &self.charts {
                            section.wide[chart.wide] {
                                h2 { (chart.title) }
                                div.chart data-figure=(chart.figure) {}
                            }
                        }
                        (section("Settings", &self.settings))
                    }
                    script { (PreEscaped(include_str!("page.js"))) }
                }
            }
        }
    }
}

fn section(title: &str, table: &Table) -> Markup {
    html! {
        section.wide {
            h2 { (title) }
            dl { @for (key, value) in &table.0 { div { dt { (key) } dd { (value) } } } }
        }
    }
}

/// One interactive chart.
#[derive(Debug)]
pub struct Chart {
    title: &'static str,
    /// Its traces and layout, as plotly.js takes them.
    figure: Value,
    wide: bool,
}

impl Chart {
    fn new(title: &'static str, traces: Vec<Box<dyn Trace>>, layout: Layout) -> Self {
        let layout = layout.margin(Margin::new().top(30).bottom(45).left(60).right(20));
        Self { title, figure: json!({ "data": traces, "layout": layout }), wide: false }
    }
}

fn axis(title: &str) -> Axis {
    Axis::new().title(title).auto_margin(true)
}

/// Escapes a label, in which plotly.js would otherwise honour links and other tags.
fn label(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// Where a page will go. An earlier report there survives a run that fails.
#[derive(Debug)]
pub struct Destination(PathBuf);

impl Destination {
    /// Checks, before the run, that `path` can be written.
    pub fn new(path: &Path) -> Result<Self> {
        let probe = || -> Result<()> {
            let existed = fs::symlink_metadata(path).is_ok();
            fs::OpenOptions::new().append(true).create(true).open(path)?;
            if !existed {
                fs::remove_file(path)?;
            }
            Ok(())
        };
        probe().with_context(|| cannot_write(path))?;
        Ok(Self(path.into()))
    }

    /// Writes the page.
    pub fn write(self, page: &Page) -> Result<()> {
        fs::write(&self.0, page.render().into_string()).with_context(|| cannot_write(&self.0))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the report to {}", path.display())
}
