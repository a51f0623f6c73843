//! SQL on three workers.

use std::time::Instant;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::MemoryPool;
use futures::TryStreamExt;

use crate::cluster::Cluster;
use crate::worker::Kind::{NoUcx, Stock, Tcp, Ucx};
use crate::{log, run, until};

/// Shuffles between all workers.
const GROUPS: &str = "select value % 20000 as key, count(*) from range(100000) group by key";
/// Streams through a shuffle for ever.
const ENDLESS: &str = "select b.key from range(1000) a \
    join (select counted(value) % 1000 as key from range(1000000000000000)) b on a.value = b.key";
/// Computes for ever, and gives no batch.
const SILENT: &str =
    "select counted(value) % 10 as key, count(*) from range(1000000000000000) group by key";

async fn collect(cluster: &Cluster, sql: &str) -> Result<Vec<RecordBatch>> {
    cluster.session.sql(sql).await?.collect().await
}

async fn check_groups(cluster: &Cluster) {
    let mut rows = Vec::new();
    for batch in collect(cluster, GROUPS).await.unwrap() {
        let [keys, counts] = [0, 1].map(|at| batch.column(at).as_primitive::<Int64Type>().values());
        rows.extend(keys.iter().copied().zip(counts.iter().copied()));
    }
    rows.sort_unstable();
    let count = 5 * cluster.workers.len() as i64;
    assert!(rows.into_iter().eq((0..20000).map(|key| (key, count))));
}

async fn explain(cluster: &Cluster) -> String {
    let batches = collect(cluster, &format!("explain analyze {GROUPS}")).await.unwrap();
    pretty_format_batches(&batches).unwrap().to_string()
}

async fn until_all_compute(cluster: &mut Cluster) {
    until(|| cluster.statuses().iter().all(|status| status.batches > 0)).await;
}

#[test]
fn each_pair_has_one_connection() {
    run(async {
        let mut cluster = Cluster::start(&[Ucx; 3]);
        futures::future::join_all((0..4).map(|_| check_groups(&cluster))).await;
        let ports = |cluster: &mut Cluster| {
            let mut ports =
                Vec::from_iter(cluster.statuses().into_iter().map(|status| status.connections));
            ports.iter_mut().for_each(|ports| ports.sort_unstable());
            ports
        };
        let first = ports(&mut cluster);
        for (at, ours) in first.iter().enumerate() {
            // The other two workers, and the client.
            assert_eq!(ours.len(), 3, "{first:?}");
            let is_shared = |theirs: &Vec<_>| ours.iter().any(|&(a, b)| theirs.contains(&(b, a)));
            assert!(is_shared(&first[(at + 1) % 3]), "{first:?}");
        }
        check_groups(&cluster).await;
        assert_eq!(ports(&mut cluster), first);
        assert!(cluster.statuses().iter().all(|status| !status.warnings.concat().contains("gRPC")));
    });
}

#[test]
fn explain_analyze_shows_each_exchanges_transport_and_bytes() {
    run(async {
        let text = explain(&Cluster::start(&[Ucx, Ucx, Tcp])).await;
        for exchange in ["NetworkShuffleExec", "NetworkCoalesceExec"] {
            let line = text.lines().find(|line| line.contains(exchange)).expect(&text);
            for metric in ["bytes_transferred=", "ucx_shared_memory_bytes=", "ucx_tcp_bytes="] {
                assert!(line.contains(metric), "{line}");
            }
        }
        assert!(!text.contains("grpc_streams"), "{text}");
    });
}

#[test]
fn a_limit_stops_the_upstream_work() {
    run(async {
        let mut cluster = Cluster::start(&[Ucx, Ucx, Tcp]);
        let batches = collect(&cluster, &format!("{ENDLESS} limit 100000")).await.unwrap();
        assert_eq!(batches.iter().map(RecordBatch::num_rows).sum::<usize>(), 100_000);
        cluster.until_idle().await;
        assert!(cluster.pool.received() > 0);
        assert_eq!(cluster.pool.reserved(), 0);
    });
}

#[test]
fn dropping_a_query_stops_the_upstream_work() {
    run(async {
        for sql in [ENDLESS, SILENT] {
            let mut cluster = Cluster::start(&[Ucx, Ucx, Tcp]);
            let batches = cluster.session.sql(sql).await.unwrap().execute_stream().await.unwrap();
            tokio::select! {
                end = batches.try_for_each(async |_| Ok(())) => panic!("it ended: {end:?}"),
                () = until_all_compute(&mut cluster) => {}
            }
            cluster.until_idle().await;
            check_groups(&cluster).await;
        }
    });
}

#[test]
fn an_error_crosses_two_exchanges_with_its_kind_and_text() {
    run(async {
        let cluster = Cluster::start(&[Ucx; 3]);
        let sql = "select fail(value) % 10 as key, count(*) from range(100000) group by key";
        let error = collect(&cluster, sql).await.unwrap_err();
        let DataFusionError::ResourcesExhausted(text) = error.find_root() else {
            panic!("{error:?}")
        };
        assert_eq!(*text, "no room. ".repeat(500));

        let error = collect(&cluster, &sql.replace("fail", "explode")).await.unwrap_err();
        assert!(error.to_string().contains("on purpose"), "{error}");
        check_groups(&cluster).await;
    });
}

#[test]
fn a_killed_worker_fails_the_query_and_the_next_uses_its_replacement() {
    run(async {
        for (kind, sql) in [(Ucx, ENDLESS), (Tcp, SILENT)] {
            let mut cluster = Cluster::start(&[kind; 3]);
            let batches = cluster.session.sql(sql).await.unwrap().execute_stream().await.unwrap();
            let kill = async {
                until_all_compute(&mut cluster).await;
                cluster.workers[1].kill();
                Instant::now()
            };
            let (end, killed) = tokio::join!(batches.try_for_each(async |_| Ok(())), kill);
            let error = end.unwrap_err().to_string();
            eprintln!("failed after {:?}: {error}", killed.elapsed());
            assert!(error.contains(cluster.workers[1].url().as_str()), "{error}");

            // Until it is replaced, queries fail.
            collect(&cluster, GROUPS).await.unwrap_err();
            cluster.workers[1].replace(kind);
            check_groups(&cluster).await;
            assert!(!explain(&cluster).await.contains("grpc_streams"));
            assert_eq!(cluster.workers[1].status().connections.len(), 3);
            cluster.until_idle().await;
        }
    });
}

#[test]
fn workers_without_ucx_or_the_adapter_are_reached_by_grpc_until_they_are_upgraded() {
    run(async {
        let mut cluster = Cluster::start(&[Ucx, Stock, NoUcx]);
        check_groups(&cluster).await;
        check_groups(&cluster).await;
        let text = explain(&cluster).await;
        assert!(
            text.contains("grpc_streams=") && text.contains("ucx_shared_memory_bytes="),
            "{text}"
        );

        let statuses = cluster.statuses();
        for warnings in [&log::lines(), &statuses[0].warnings] {
            for (at, cause) in [(1, "lacks the adapter"), (2, "has no UCX")] {
                let url = cluster.workers[at].url();
                let about =
                    Vec::from_iter(warnings.iter().filter(|line| line.contains(url.as_str())));
                assert!(matches!(about[..], [line] if line.contains(cause)), "{warnings:?}");
            }
        }
        assert!(matches!(&statuses[2].warnings[..], [line] if line.contains("LIBUCX_DIR")));

        for at in [1, 2] {
            cluster.workers[at].replace(Ucx);
            check_groups(&cluster).await;
        }
        assert!(!explain(&cluster).await.contains("grpc_streams"));
    });
}
