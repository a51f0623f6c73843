//! The result as text, JSON and a page.

use std::env;

use serde::Serialize;
use ucx_comm::tools::page::{Chart, Page};
use ucx_comm::tools::{Build, Installation, Table, Text, format_bytes, format_rate};

use crate::args::Args;
use crate::job::{Outcome, Timing};
use crate::peer::Connection;
use crate::summary::Summary;
use crate::workload::{Object, Workload};

const TITLE: &str = "Roundtrip benchmark";

#[derive(Debug)]
pub struct Report<'a> {
    args: &'a Args,
    workload: &'a Workload,
    outcome: Outcome,
    /// One for each size; none from a server on its own.
    summaries: Vec<Summary>,
}

#[derive(Serialize)]
struct Json<'a> {
    /// The largest size's.
    #[serde(flatten)]
    figures: Option<&'a Summary>,
    n_buffers: usize,
    n_iter: u64,
    n_warmup_iter: u64,
    object_type: Object,
    reuse_alloc: bool,
    touch: bool,
    verified: bool,
    #[serde(flatten)]
    connection: &'a Connection,
    #[serde(skip_serializing_if = "Option::is_none")]
    sweep: Option<&'a [Summary]>,
    ucx: &'a Installation,
    build: Build,
}

impl<'a> Report<'a> {
    pub fn new(
        args: &'a Args,
        workload: &'a Workload,
        outcome: Outcome,
        timings: Vec<Timing>,
    ) -> Self {
        let summaries = timings.into_iter().map(|timing| Summary::new(timing, workload)).collect();
        Self { args, workload, outcome, summaries }
    }

    pub fn json(&self) -> impl Serialize {
        let Workload { n_buffers, n_iter, n_warmup_iter, object_type, reuse_alloc, touch, .. } =
            *self.workload;
        Json {
            figures: self.summaries.last(),
            n_buffers,
            n_iter,
            n_warmup_iter,
            object_type,
            reuse_alloc,
            touch,
            verified: self.outcome.verified,
            connection: &self.outcome.connection,
            sweep: self.args.is_sweep().then_some(&self.summaries),
            ucx: &self.outcome.ucx,
            build: Build::CURRENT,
        }
    }

    pub fn text(&self) -> Text {
        let mut text = Text::new(TITLE).block(&self.settings().chain(self.delivery()));
        if self.args.verbose {
            text = text.block(&self.outcome.ucx.settings_table());
        }
        let Some(largest) = self.summaries.last() else { return text };
        text = text.block(&self.devices());
        if self.args.is_sweep() {
            return text.headed_block(
                "Bytes",
                &(columns(&self.summaries[0]) + " (median)"),
                &self.by_size(),
            );
        }
        text = text.block(&figures(largest));
        if self.args.no_detailed_report {
            return text;
        }
        let rows = largest.iterations().map(|(rate, ns)| cells(rate, ns)).enumerate().collect();
        text.headed_block("Iterations", &columns(largest), &rows)
    }

    pub fn page(&self) -> Page {
        let series: Vec<_> = self.summaries.iter().map(Summary::series).collect();
        let mut charts = vec![Chart::latency_by_size(&series)];
        if series.iter().any(|series| series.bandwidth.is_some()) {
            charts.push(Chart::bandwidth_by_size(&series));
        }
        charts.push(Chart::spread(&series));
        let figures = match &self.summaries[..] {
            [only] => figures(only),
            _ => self.by_size(),
        };
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let command: Vec<_> = env::args_os().map(|word| word.display().to_string()).collect();
        let settings = Table::new().row("Host", host).row("Command", command.join(" "));
        Page {
            title: TITLE.into(),
            results: self.delivery().chain(figures),
            charts,
            settings: [self.settings(), self.devices(), self.outcome.ucx.settings_table()]
                .into_iter()
                .fold(settings, Table::chain),
        }
    }

    fn settings(&self) -> Table {
        let workload = self.workload;
        let size = |index: usize| format_bytes(workload.sizes[index] as f64);
        let bytes = match workload.sizes.len() {
            1 => size(0),
            count => format!("{} to {}", size(0), size(count - 1)),
        };
        let truth = |value| if value { "True" } else { "False" };
        let variable = |name| env::var(name).unwrap_or_else(|_| "all".into());
        Table::new()
            .row("Iterations", workload.n_iter)
            .row("Bytes", bytes)
            .row("Number of buffers", workload.n_buffers)
            .row("Object type", workload.object_type)
            .row("Reuse allocation", truth(workload.reuse_alloc))
            .row("Touch every byte", truth(workload.touch))
            .row("Backend", format_args!("ucx-comm {}", Build::CURRENT))
            .row("Transfer API", if workload.n_buffers == 1 { "TAG" } else { "MESSAGE" })
            .row("Peer", &self.outcome.connection.peer)
            .row("UCX version", &self.outcome.ucx.version)
            .row("UCX_TLS", variable("UCX_TLS"))
            .row("UCX_NET_DEVICES", variable("UCX_NET_DEVICES"))
    }

    fn delivery(&self) -> Table {
        let Connection { peer, transports, lanes } = &self.outcome.connection;
        let mut table =
            Table::new().row("Transports", format!("{transports} ({})", lanes.join(", ")));
        if let (Object::Shared, Some(largest)) = (self.workload.object_type, self.summaries.last())
        {
            let delivery = match largest.lent_bytes {
                0 => "copied: loans need a Rust peer on this host, large buffers and shared memory",
                lent if lent < largest.sent_bytes => "partly lent, partly copied",
                _ if self.summaries[0].lent_bytes == 0 => "lent, but for the smaller sizes",
                _ => "lent, not copied",
            };
            table.push("Delivery", delivery);
        }
        let verified = match (self.outcome.verified, peer.as_str()) {
            (true, _) => "yes, every byte",
            (false, "Rust") => "by the client",
            (false, _) => "no: these are not the bytes that Python's benchmark sends",
        };
        table.row("Verified", verified)
    }

    fn devices(&self) -> Table {
        let args = self.args;
        if self.workload.object_type.is_device() {
            return Table::new()
                .row("Device(s)", format!("{}, {}", args.server_dev, args.client_dev));
        }
        let cpu = |cpu: Option<usize>| cpu.map_or("affinity not set".into(), |cpu| cpu.to_string());
        Table::new()
            .row("Device(s)", "CPU-only")
            .row("Server CPU", cpu(args.server_cpu()))
            .row("Client CPU", cpu(args.client_cpu()))
    }

    fn by_size(&self) -> Table {
        let row = |summary: &Summary| {
            let cells = cells(summary.bandwidth_median, summary.latency_median_ns);
            (format_bytes(summary.n_bytes as f64), cells)
        };
        self.summaries.iter().map(row).collect()
    }
}

fn figures(summary: &Summary) -> Table {
    let mut table = Table::new();
    if let (Some(average), Some(median)) = (summary.bandwidth_average, summary.bandwidth_median) {
        table.push("Bandwidth (average)", format_rate(average));
        table.push("Bandwidth (median)", format_rate(median));
    }
    table
        .row("Latency (average)", format_args!("{} ns", summary.latency_average_ns))
        .row("Latency (median)", format_args!("{} ns", summary.latency_median_ns))
}

fn columns(summary: &Summary) -> String {
    let first = if summary.bandwidth_median.is_some() { "Bandwidth" } else { "Delivery" };
    format!("{first}, Latency")
}

fn cells(bandwidth: Option<f64>, latency_ns: u64) -> String {
    format!("{}, {latency_ns}ns", bandwidth.map_or("lent".into(), format_rate))
}
