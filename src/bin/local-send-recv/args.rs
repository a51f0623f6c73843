//! The command line: ucx-py's flags, and a few more.

use std::iter;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, value_parser};
use ucx_comm::parse_size;

use crate::workload::{Object, Workload};

/// Times round trips between two processes over UCX, and verifies the bytes.
#[derive(Debug, Parser)]
#[command(name = "local-send-recv", version, infer_long_args = true)]
#[command(args_override_self = true, allow_negative_numbers = true)]
pub struct Args {
    /// Size of each buffer, such as 8, 10MB or "1.5 GiB"
    #[arg(short, long, value_name = "BYTES", default_value = "10 Mb", value_parser = parse_size)]
    n_bytes: usize,
    /// Buffers in each transfer: one travels by tag, more as the frames of a message
    #[arg(short = 'x', long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=1 << 20))]
    n_buffers: u32,
    /// Timed round trips
    #[arg(long, value_name = "N", default_value_t = 10)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    n_iter: u32,
    /// Untimed round trips before them
    #[arg(long, value_name = "N", default_value_t = 10)]
    n_warmup_iter: u32,
    /// Kind of memory
    #[arg(short, long = "object_type", alias = "object-type", value_name = "KIND")]
    #[arg(default_value = "host")]
    object_type: Object,
    /// Receive into the same buffer every time
    #[arg(long)]
    reuse_alloc: bool,
    /// Have the sender write and the receiver read every byte while timed (host memory only)
    #[arg(long)]
    touch: bool,
    /// Run sizes from MIN to MAX, each four times the last [default: 8 to --n-bytes]
    #[arg(long, value_name = "MIN..MAX", value_parser = parse_range)]
    sweep: Option<Option<(usize, usize)>>,

    /// CPU for the server, or -1 for any
    #[arg(short = 'b', long, value_name = "CPU", default_value_t = -1, help_heading = PLACEMENT)]
    #[arg(value_parser = value_parser!(i32).range(-1..))]
    server_cpu_affinity: i32,
    /// CPU for the client, or -1 for any
    #[arg(short = 'c', long, value_name = "CPU", default_value_t = -1, help_heading = PLACEMENT)]
    #[arg(value_parser = value_parser!(i32).range(-1..))]
    client_cpu_affinity: i32,
    /// The server's GPU, among the visible ones
    #[arg(short = 'd', long, value_name = "N", default_value_t = 0, help_heading = PLACEMENT)]
    pub server_dev: usize,
    /// The client's GPU, among the visible ones
    #[arg(short = 'e', long, value_name = "N", default_value_t = 0, help_heading = PLACEMENT)]
    pub client_dev: usize,
    /// Initial size of the device pool
    #[arg(long, value_name = "BYTES", value_parser = parse_size, help_heading = PLACEMENT)]
    pub rmm_init_pool_size: Option<usize>,

    /// Run only the server, for one Rust or Python client with the same workload flags
    #[arg(long, conflicts_with_all = ["client_only", "report"], help_heading = CONNECTION)]
    pub server_only: bool,
    /// Run only the client
    #[arg(long, help_heading = CONNECTION)]
    pub client_only: bool,
    /// The server's host [default: 127.0.0.1, or the RDMA device's address if only that is allowed, or
    /// this host's default address for one side alone]
    #[arg(short, long, value_name = "HOST", help_heading = CONNECTION)]
    pub server_address: Option<String>,
    /// The server's port [default: any free port]
    #[arg(short, long, help_heading = CONNECTION)]
    pub port: Option<u16>,
    /// Detect a peer's failure (the default)
    #[arg(long, overrides_with = "no_error_handling", help_heading = CONNECTION)]
    error_handling: bool,
    /// Do not detect a peer's failure
    #[arg(long, help_heading = CONNECTION)]
    pub no_error_handling: bool,
    /// Download UCX with pip, unless a usable one is installed
    #[arg(long, help_heading = CONNECTION)]
    pub fetch_ucx: bool,

    /// Print one JSON object instead of the report
    #[arg(long, help_heading = OUTPUT)]
    pub json: bool,
    /// Also write a self-contained HTML report
    #[arg(long, value_name = "FILE.html", help_heading = OUTPUT)]
    pub report: Option<PathBuf>,
    /// Leave out the row for each iteration
    #[arg(long, help_heading = OUTPUT)]
    pub no_detailed_report: bool,
    /// Also list the UCX settings that differ from its defaults
    #[arg(short, long, help_heading = OUTPUT)]
    pub verbose: bool,
    /// Start and stop the CUDA profiler around the client's timed rounds
    #[arg(long, help_heading = OUTPUT)]
    pub cuda_profile: bool,

    #[command(flatten)]
    python_only: PythonOnly,
}

const PLACEMENT: &str = "Placement";
const CONNECTION: &str = "Connection";
const OUTPUT: &str = "Output";

impl Args {
    /// Checks the flags against each other, and returns those on which both sides must agree.
    pub fn workload(&self) -> Result<Workload> {
        self.python_only.refuse()?;
        ensure!(
            !self.client_only || self.port.is_some_and(|port| port != 0),
            "--client-only needs --port, the port that the server printed"
        );
        let on_gpu = self.object_type.is_device();
        ensure!(!(self.touch && on_gpu), "--touch needs host memory: -o host or -o shared");
        ensure!(!self.cuda_profile || on_gpu, "--cuda-profile needs a GPU: -o cuda or -o pool");

        let (min, max) = match self.sweep {
            None => (self.n_bytes, self.n_bytes),
            Some(range) => range.unwrap_or((8, self.n_bytes)),
        };
        let steps = iter::successors(Some(min), |size| Some(size.checked_mul(4)?.max(1)));
        Ok(Workload {
            sizes: steps.take_while(|&size| size < max).chain([max]).collect(),
            n_buffers: self.n_buffers as usize,
            n_iter: self.n_iter.into(),
            n_warmup_iter: self.n_warmup_iter.into(),
            object_type: self.object_type,
            reuse_alloc: self.reuse_alloc,
            touch: self.touch,
        })
    }

    pub fn is_sweep(&self) -> bool {
        self.sweep.is_some()
    }

    pub fn server_cpu(&self) -> Option<usize> {
        self.server_cpu_affinity.try_into().ok()
    }

    pub fn client_cpu(&self) -> Option<usize> {
        self.client_cpu_affinity.try_into().ok()
    }
}

fn parse_range(text: &str) -> Result<(usize, usize)> {
    let (min, max) = text.split_once("..").context("give a range such as 1KiB..64MiB")?;
    let (min, max) = (parse_size(min)?, parse_size(max)?);
    ensure!(min <= max, "give the smaller size first");
    Ok((min, max))
}

// Parsed only so that they can be refused with a reason.
#[derive(Debug, clap::Args)]
struct PythonOnly {
    #[arg(short = 'l', long, hide = true)]
    backend: Option<Option<String>>,
    #[arg(long, hide = true)]
    progress_mode: Option<Option<String>>,
    #[arg(long, hide = true)]
    max_outstanding: Option<Option<String>>,
    #[arg(long, hide = true)]
    delay_progress: bool,
    #[arg(long, hide = true)]
    asyncio_wait: bool,
    #[arg(long, hide = true)]
    report_gil_contention: bool,
    #[arg(long, hide = true)]
    enable_am: bool,
    #[arg(long, hide = true)]
    rmm_managed_memory: bool,
}

impl PythonOnly {
    fn refuse(&self) -> Result<()> {
        let progress = "the library has one way to make progress";
        let flags = [
            (self.backend.is_some(), "-l/--backend", "ucx-comm is the only backend"),
            (self.progress_mode.is_some(), "--progress-mode", progress),
            (self.max_outstanding.is_some(), "--max-outstanding", progress),
            (self.delay_progress, "--delay-progress", progress),
            (self.asyncio_wait, "--asyncio-wait", "there is no asyncio"),
            (self.report_gil_contention, "--report-gil-contention", "there is no GIL"),
            (self.enable_am, "--enable-am", "the library decides when to use active messages"),
            (self.rmm_managed_memory, "--rmm-managed-memory", "the device pool is never managed"),
        ];
        if let Some((_, flag, reason)) = flags.into_iter().find(|(given, ..)| *given) {
            bail!("{flag} belongs to the Python benchmark; here {reason}, so leave it out");
        }
        Ok(())
    }
}
