//! The first process: starts the server and the client, and reports.

use std::io::{self, IsTerminal};
use std::net::UdpSocket;

use anyhow::{Context, Result, bail, ensure};
use ucx_comm::gpus::{self, WorkerPlan};
use ucx_comm::tools::page::Destination;
use ucx_comm::tools::{self, Children, format_bytes};

use crate::args::Args;
use crate::job::{Event, Job, Role};
use crate::report::Report;
use crate::workload::Workload;

pub async fn run(args: Args) -> Result<()> {
    let workload = args.workload()?;
    check_memory(&args, &workload)?;
    let destination = args.report.as_deref().map(Destination::new).transpose()?;
    let host = server_host(&args)?;
    let place = |wanted: bool, flag, dev| {
        (wanted && workload.object_type.is_device()).then(|| plan(flag, dev, &host)).transpose()
    };
    let server_plan = place(!args.client_only, "--server-dev", args.server_dev)?;
    let client_plan = place(!args.server_only, "--client-dev", args.client_dev)?;
    if args.fetch_ucx {
        tools::fetch_ucx()?;
    }

    let mut launcher = Launcher { args: &args, workload: &workload, children: Children::default() };
    let mut port = args.port.unwrap_or(0);
    let shown = if host.contains(':') { format!("[{host}]") } else { host.clone() };
    if !args.client_only {
        // Like Python's, a server on its own can be reached at any of this host's addresses.
        let anywhere = args.server_only && args.server_address.is_none();
        let listen = if anywhere { "0.0.0.0" } else { &host };
        launcher.start(Role::Server, (listen.into(), port), server_plan).await?;
        port = launcher.listening().await?;
        launcher.announce(format!("Server Running at {shown}:{port}"))?;
    }
    if !args.server_only {
        launcher.announce(format!("Client connecting to server at {shown}:{port}"))?;
        launcher.start(Role::Client, (host, port), client_plan).await?;
    }

    let report = launcher.collect().await?;
    if args.json {
        tools::print_json(&report.json())?;
    } else {
        tools::print(report.text())?;
    }
    destination.map_or(Ok(()), |destination| destination.write(&report.page()))
}

struct Launcher<'a> {
    args: &'a Args,
    workload: &'a Workload,
    children: Children,
}

impl<'a> Launcher<'a> {
    async fn start(
        &mut self,
        role: Role,
        address: (String, u16),
        plan: Option<WorkerPlan>,
    ) -> Result<()> {
        let (name, cpu) = match role {
            Role::Server => ("server", self.args.server_cpu()),
            Role::Client => ("client", self.args.client_cpu()),
        };
        let job = Job {
            role,
            address,
            cpu,
            workload: self.workload.clone(),
            error_handling: !self.args.no_error_handling,
            initial_pool_size: self.args.rmm_init_pool_size,
            cuda_profile: self.args.cuda_profile,
            show_progress: io::stderr().is_terminal(),
        };
        let child = self.children.spawn(name, |command| {
            if let Some(plan) = plan {
                plan.apply(command);
            }
        })?;
        self.children.send(child, &job).await
    }

    async fn listening(&mut self) -> Result<u16> {
        match self.children.next().await? {
            Some((_, Event::Listening { port })) => Ok(port),
            _ => bail!("the server did not say where it listens"),
        }
    }

    fn announce(&self, line: String) -> Result<()> {
        if self.args.json {
            eprintln!("{line}");
            return Ok(());
        }
        tools::print(line + "\n")
    }

    async fn collect(mut self) -> Result<Report<'a>> {
        let bar = tools::progress_bar(0);
        let (mut timings, mut outcome) = (Vec::new(), None);
        while let Some((_, event)) = self.children.next().await? {
            match event {
                Event::Progress { n_bytes, done, total } => {
                    bar.update(|state| {
                        state.set_len(total);
                        state.set_pos(done);
                    });
                    bar.set_message(format_bytes(n_bytes as f64));
                }
                Event::Timed(timing) => timings.push(timing),
                Event::Done(Role::Server, _) if !self.args.server_only => {}
                Event::Done(_, done) => outcome = Some(done),
                Event::Listening { .. } => {}
            }
        }
        let outcome = outcome.context("the run ended without a result")?;
        Ok(Report::new(self.args, self.workload, *outcome, timings))
    }
}

/// Refuses a run that could only end with the kernel killing something.
fn check_memory(args: &Args, workload: &Workload) -> Result<()> {
    let system = rustix::system::sysinfo();
    let installed = system.totalram as f64 * f64::from(system.mem_unit);
    let copies = match (workload.object_type.is_device(), args.server_only || args.client_only) {
        (true, _) => 1.0, // Device buffers are filled and checked through the host.
        (false, true) => 2.0,
        (false, false) => 3.0,
    };
    // Each frame and each timing also takes some bookkeeping.
    let frame = workload.sizes.last().map_or(0.0, |&size| size as f64) + 256.0;
    let needed = copies * frame * workload.n_buffers as f64
        + 64.0 * workload.n_iter as f64 * workload.sizes.len() as f64;
    ensure!(
        needed <= installed,
        "this run needs {} of memory and the machine has {}; lower --n-bytes, --n-buffers or \
         --n-iter",
        format_bytes(needed),
        format_bytes(installed),
    );
    Ok(())
}

fn server_host(args: &Args) -> Result<String> {
    match &args.server_address {
        Some(host) => Ok(host.trim_matches(['[', ']']).into()),
        None if args.server_only || args.client_only => {
            Ok(ucx_comm::default_ip().context("give --server-address")?.to_string())
        }
        None => Ok(tools::own_address()?.to_string()),
    }
}

fn plan(flag: &str, dev: usize, server: &str) -> Result<WorkerPlan> {
    ensure!(cfg!(feature = "cuda"), "this build has no GPU support; enable the `cuda` feature");
    let gpus = gpus::visible()?;
    ensure!(
        !gpus.is_empty(),
        "no GPU is visible; check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use -o host"
    );
    ensure!(dev < gpus.len(), "{flag} {dev}: the last visible GPU is {}", gpus.len() - 1);

    // Connecting a datagram socket sends nothing, but tells which of our addresses faces the server.
    let any = if server.contains(':') { "::" } else { "0.0.0.0" };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect((server, 1)).with_context(|| format!("cannot reach {server}"))?;
    Ok(gpus::plan(&gpus, socket.local_addr()?.ip())?.swap_remove(dev))
}
