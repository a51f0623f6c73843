//! A run on several hosts: a server conducts, and each node relays its orders to its workers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context as _, Error, Result, anyhow, bail, ensure};
use futures::future::{join_all, select_all};
use futures::stream::FuturesUnordered;
use futures::{Stream, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{sleep, timeout};
use ucx_comm::{Address, Context, Endpoint, Listener, Message};

use crate::args::{Args, JobFlags};
use crate::conductor::{Outcome, conduct};
use crate::exchange::LOST_PEER;
use crate::node::{Node, NodePlan, NodeSummary};
use crate::orders::{Crew, Job, Order};

/// How long either side waits for its last words to be heard.
const FAREWELL: Duration = Duration::from_secs(2);

/// How long a complaint about a lost peer waits for word from that peer's node.
const INQUEST: Duration = Duration::from_secs(5);

/// A node's first message. Each later one is an [`Answers`].
#[derive(Serialize, Deserialize)]
struct Hello {
    index: usize,
    summary: NodeSummary,
    job: JobFlags,
    num_workers: Option<usize>,
}

/// What a node's workers said to an order, or why they cannot go on.
type Answers<A> = Result<Vec<A>, String>;

#[derive(Serialize, Deserialize)]
enum Directive {
    Start { job: Job, ranks: Range<usize>, workers: usize },
    Relay(Order),
    End(Result<(), String>),
}

/// The server's view of the nodes, in the order of their numbers.
#[derive(Default)]
pub struct Cluster(BTreeMap<usize, Member>);

struct Member {
    name: String,
    endpoint: Endpoint,
    summary: NodeSummary,
}

impl Cluster {
    /// Waits for the nodes, conducts the run, and tells them how it ended.
    pub async fn conduct(args: &Args, job: Job) -> Result<Outcome> {
        let workers = args.num_workers.context("--server needs --num-workers")?;
        let ip = args.listen_address.map_or_else(ucx_comm::default_ip, Ok)?;
        let listener = control_context()?.listen((ip, args.port.unwrap_or(0))).await?;
        eprintln!("Waiting for {workers} workers at {}", listener.local_addr());

        let mut cluster = Self::default();
        let outcome = async {
            cluster.gather(listener, args, job, workers).await?;
            cluster.start(job, workers).await?;
            let nodes = cluster.0.values().map(|member| member.summary.clone()).collect();
            conduct(&mut cluster, job, nodes).await
        };
        let outcome = outcome.await;
        let end = Directive::End(outcome.as_ref().map(drop).map_err(ucx_comm::tools::describe));
        join_all(cluster.0.values().map(|member| last_words(&member.endpoint, &end))).await;
        outcome
    }

    async fn gather(
        &mut self,
        listener: Listener,
        args: &Args,
        job: Job,
        workers: usize,
    ) -> Result<()> {
        let mut callers = FuturesUnordered::new();
        while self.workers() < workers {
            let (endpoint, hello) = tokio::select! {
                endpoint = listener.accept() => {
                    let endpoint = endpoint?;
                    callers.push(async move { (endpoint.clone(), recv::<Hello>(&endpoint).await) });
                    continue;
                }
                Some(caller) = callers.next() => caller,
                loss = self.loss() => return Err(loss),
            };
            let admitted = hello.and_then(|hello| self.vet(hello, args, job, workers));
            match admitted {
                Ok(Hello { index, summary, .. }) => {
                    let name = format!("node {index} ({})", summary.host);
                    self.0.insert(index, Member { name, endpoint, summary });
                }
                // The others go on waiting, so that one mistyped command costs only itself.
                Err(error) => {
                    let reason = format!("refused the node at {}: {error}", endpoint.peer_addr());
                    eprintln!("warning: {reason}");
                    last_words(&endpoint, &Directive::End(Err(reason))).await;
                }
            }
        }
        Ok(())
    }

    fn vet(&self, hello: Hello, args: &Args, job: Job, workers: usize) -> Result<Hello> {
        let Hello { index, summary, .. } = &hello;
        ensure!(!self.0.contains_key(index), "--node-idx {index} is taken; give each node its own");
        hello.job.agree_with(job)?;
        ensure!(
            hello.num_workers.is_none_or(|count| count == workers),
            "its --num-workers is not the server's {workers}"
        );
        let places = workers - self.workers();
        ensure!(
            summary.workers <= places,
            "it has {} workers, and --num-workers {workers} leaves room for {places}",
            summary.workers
        );
        let first = self.0.values().next().map(|member| member.summary.options.object_type);
        let own = summary.options.object_type;
        let agreed = args.object_type.or(first).unwrap_or(own);
        ensure!(own == agreed, "it uses -o {own}, and this run uses -o {agreed}");
        Ok(hello)
    }

    /// Waits for a node to leave before the run has begun.
    async fn loss(&self) -> Error {
        if self.0.is_empty() {
            return std::future::pending().await;
        }
        let losses = self.0.values().map(|member| {
            Box::pin(async { anyhow!(member.endpoint.closed().await).context(member.lost()) })
        });
        select_all(losses).await.0
    }

    async fn start(&mut self, job: Job, workers: usize) -> Result<()> {
        let mut first = 0;
        for member in self.0.values() {
            let ranks = first..first + member.summary.workers;
            first = ranks.end;
            let start = Directive::Start { job, ranks, workers };
            send(&member.endpoint, &start).await.with_context(|| member.lost())?;
        }
        Ok(())
    }

    fn workers(&self) -> usize {
        self.0.values().map(|member| member.summary.workers).sum()
    }
}

impl Crew for Cluster {
    async fn ask<A: DeserializeOwned>(&mut self, order: &Order) -> Result<Vec<A>> {
        let directive = Directive::Relay(order.clone());
        let asks = self.0.iter().map(async |(index, member)| (index, member.ask(&directive).await));
        let mut pending: FuturesUnordered<_> = asks.collect();
        let mut answers = BTreeMap::new();
        while let Some((index, answer)) = pending.next().await {
            match answer {
                Ok(answer) => answers.insert(index, answer),
                Err(error) if blames_peer(&error) => {
                    let others = pending.filter_map(async |(_, answer)| answer.err());
                    return Err(inquest(error, others).await);
                }
                Err(error) => return Err(error),
            };
        }
        let answers = answers.into_values().flatten().map(serde_json::from_value);
        Ok(answers.collect::<Result<_, _>>()?)
    }
}

/// A worker's peers may notice its death before its own node does. This waits for the failure
/// behind such a `complaint`, and failing that gives all the complaints.
async fn inquest(complaint: Error, others: impl Stream<Item = Error>) -> Error {
    let mut complaints = vec![ucx_comm::tools::describe(&complaint)];
    let mut others = pin!(others.take_until(sleep(INQUEST)));
    while let Some(error) = others.next().await {
        if !blames_peer(&error) {
            return error;
        }
        complaints.push(ucx_comm::tools::describe(&error));
    }
    anyhow!(complaints.join("; "))
}

/// Errors cross processes as text.
fn blames_peer(error: &Error) -> bool {
    error.to_string().contains(LOST_PEER)
}

impl Member {
    async fn ask(&self, directive: &Directive) -> Result<Vec<Value>> {
        // If the node has gone, its last words say more than this send's error would.
        let sent = send(&self.endpoint, directive).await;
        let answers: Answers<Value> = recv(&self.endpoint).await.with_context(|| self.lost())?;
        let answers = answers.map_err(|reason| anyhow!("{}: {reason}", self.name))?;
        sent.with_context(|| self.lost())?;
        Ok(answers)
    }

    fn lost(&self) -> String {
        format!("lost {}", self.name)
    }
}

/// Runs this host's workers for `server`, until it ends the run.
pub async fn join(server: &Address, args: &Args) -> Result<()> {
    let plan = NodePlan::new(args)?;
    let endpoint = control_context()?.connect(server.as_str()).await.with_context(|| {
        format!("cannot reach the server at {}; start it first, with --server", server.as_str())
    })?;
    let hello = Hello {
        index: args.node_idx.context("--server-address needs --node-idx")?,
        summary: plan.summary(),
        job: args.job,
        num_workers: args.num_workers,
    };
    send(&endpoint, &hello).await.context(LOST_SERVER)?;

    let Err(error) = relay(&endpoint, &plan, args).await else { return Ok(()) };
    let report: Answers<Value> = Err(ucx_comm::tools::describe(&error));
    if !blames_peer(&error) {
        last_words(&endpoint, &report).await;
        return Err(error);
    }

    // The cause lies on another host, and the server will know it.
    let verdict = async {
        // If the server has gone, its last words say more than this send's error would.
        let _ = send(&endpoint, &report).await;
        // An order may have crossed the report.
        while directive(&endpoint).await?.is_some() {}
        anyhow::Ok(())
    };
    Err(timeout(INQUEST + FAREWELL, verdict).await.ok().and_then(Result::err).unwrap_or(error))
}

async fn relay(server: &Endpoint, plan: &NodePlan, args: &Args) -> Result<()> {
    let Some(Directive::Start { job, ranks, workers }) = directive(server).await? else {
        bail!(OUT_OF_TURN);
    };
    let address = args.listen_address.unwrap_or(server.local_addr().ip());
    let mut node = Node::start(plan, job, ranks, workers, address).await?;
    loop {
        let order = tokio::select! {
            error = node.failure() => return Err(error),
            directive = directive(server) => match directive? {
                Some(Directive::Relay(order)) => order,
                Some(_) => bail!(OUT_OF_TURN),
                None => break,
            },
        };
        let answers: Answers<Value> = tokio::select! {
            answers = node.ask(&order) => Ok(answers?),
            directive = directive(server) => return directive.and(Err(anyhow!(OUT_OF_TURN))),
        };
        send(server, &answers).await.context(LOST_SERVER)?;
    }
    let _ = timeout(FAREWELL, server.close()).await;
    node.dismiss().await
}

/// The server's next directive, or `None` if the run has ended well. Cancel-safe.
async fn directive(server: &Endpoint) -> Result<Option<Directive>> {
    match recv(server).await.context(LOST_SERVER)? {
        Directive::End(Ok(())) => Ok(None),
        Directive::End(Err(reason)) => bail!("the server says: {reason}"),
        directive => Ok(Some(directive)),
    }
}

const LOST_SERVER: &str = "lost the server";
const OUT_OF_TURN: &str = "the server spoke out of turn; run the same version on every host";

/// Orders are few and small, so they need none of shared memory's resources.
fn control_context() -> Result<Context> {
    Ok(Context::builder().shared_memory(false).build()?)
}

/// Says `words` and hangs up. The other side may have gone already, which changes nothing.
async fn last_words(endpoint: &Endpoint, words: &impl Serialize) {
    let farewell = async {
        send(endpoint, words).await?;
        anyhow::Ok(endpoint.close().await?)
    };
    let _ = timeout(FAREWELL, farewell).await;
}

async fn send(endpoint: &Endpoint, value: &impl Serialize) -> Result<()> {
    Ok(endpoint.send_message(Message::from_raw_header(serde_json::to_vec(value)?)).await?)
}

async fn recv<T: DeserializeOwned>(endpoint: &Endpoint) -> Result<T> {
    let message = endpoint.recv_message().await?;
    serde_json::from_slice(message.raw_header()).context("it is not this version of local-merge")
}
