//! What peers say to each other. The README describes it.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion_distributed::{ExecuteTaskRequest, MaybeEncoded, ProducerHead, TaskKey};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The version of this crate's wire format. Peers with none in common talk by gRPC.
pub(crate) const WIRE_VERSION: u32 = 1;

/// The name of the gRPC service through which a worker's listener is found.
pub(crate) const SERVICE: &str = "ucx_comm.datafusion.Discovery";
pub(crate) const DESCRIBE: &str = "/ucx_comm.datafusion.Discovery/Describe";

/// The answer to [`DESCRIBE`].
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Description {
    #[prost(uint32, repeated, tag = "1")]
    pub versions: Vec<u32>,
    #[prost(uint32, repeated, tag = "2")]
    pub batch_versions: Vec<u32>,
    #[prost(string, tag = "3")]
    pub id: String,
    /// Empty if the worker listens on all its addresses.
    #[prost(string, tag = "4")]
    pub host: String,
    #[prost(uint32, tag = "5")]
    pub port: u32,
    /// Why the worker has no listener. Empty if it has one.
    #[prost(string, tag = "6")]
    pub unavailable: String,
}

/// The first message on a connection, from the side that dialled.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub version: u32,
    pub batch_version: u32,
    pub from: String,
    pub to: String,
}

/// The answer to a [`Hello`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Welcome {
    Accepted,
    /// The two have a connection that was dialled the other way, or are about to.
    Duplicate,
    Refused(String),
}

/// The header of a channel, which carries one partition of a task's output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Fetch {
    query: String,
    stage: usize,
    task: usize,
    partition: usize,
    head: Head,
    /// How many batches may be sent and not yet acknowledged.
    window: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Head {
    None,
    Broadcast(usize),
    Repartition(Vec<u8>),
}

impl Fetch {
    /// One for each partition that `request` asks for.
    pub fn each_of(
        request: ExecuteTaskRequest,
        window: usize,
        context: &Arc<TaskContext>,
    ) -> Result<impl Iterator<Item = Self> + use<>> {
        let head = match request.producer_head {
            ProducerHead::None => Head::None,
            ProducerHead::BroadcastExec { output_partitions } => Head::Broadcast(output_partitions),
            ProducerHead::RepartitionExec { partitioning } => {
                Head::Repartition(partitioning.encode(context)?)
            }
        };
        let key = request.task_key;
        let partitions = request.target_partition_start..request.target_partition_end;
        Ok(partitions.map(move |partition| Self {
            query: key.query_id.to_string(),
            stage: key.stage_id,
            task: key.task_number,
            partition,
            head: head.clone(),
            window,
        }))
    }

    pub fn window(&self) -> usize {
        self.window.max(1)
    }

    /// `None` if the query's id or the partition's number is malformed.
    pub fn into_request(self) -> Option<ExecuteTaskRequest> {
        let query_id = Uuid::parse_str(&self.query).ok()?;
        Some(ExecuteTaskRequest {
            task_key: TaskKey { query_id, stage_id: self.stage, task_number: self.task },
            target_partition_start: self.partition,
            target_partition_end: self.partition.checked_add(1)?,
            producer_head: match self.head {
                Head::None => ProducerHead::None,
                Head::Broadcast(output_partitions) => {
                    ProducerHead::BroadcastExec { output_partitions }
                }
                Head::Repartition(bytes) => {
                    ProducerHead::RepartitionExec { partitioning: MaybeEncoded::Encoded(bytes) }
                }
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use prost::Message as _;
    use ucx_comm::Message;

    use super::*;

    fn header(value: &impl Serialize) -> Vec<u8> {
        Message::new(value).unwrap().raw_header().to_vec()
    }

    /// These bytes are version 1, which later releases must go on speaking.
    #[test]
    fn version_1_is_frozen() {
        let description = Description {
            versions: vec![1],
            batch_versions: vec![1],
            id: "i".into(),
            host: "h".into(),
            port: 9,
            unavailable: "u".into(),
        };
        assert_eq!(
            description.encode_to_vec(),
            b"\x0a\x01\x01\x12\x01\x01\x1a\x01i\x22\x01h\x28\x09\x32\x01u"
        );

        let hello = Hello { version: 1, batch_version: 1, from: "a".into(), to: "b".into() };
        assert_eq!(
            header(&hello),
            b"\x84\xa7version\x01\xadbatch_version\x01\xa4from\xa1a\xa2to\xa1b"
        );
        assert_eq!(header(&Welcome::Accepted), b"\xa8accepted");
        assert_eq!(header(&Welcome::Duplicate), b"\xa9duplicate");
        assert_eq!(header(&Welcome::Refused("r".into())), b"\x81\xa7refused\xa1r");

        let head = Head::Repartition(vec![7]);
        let fetch = Fetch { query: "q".into(), stage: 1, task: 2, partition: 3, head, window: 4 };
        assert_eq!(
            header(&fetch),
            b"\x86\xa5query\xa1q\xa5stage\x01\xa4task\x02\xa9partition\x03\
              \xa4head\x81\xabrepartition\x91\x07\xa6window\x04"
        );
        assert_eq!(header(&Head::None), b"\xa4none");
        assert_eq!(header(&Head::Broadcast(5)), b"\x81\xa9broadcast\x05");
    }

    #[test]
    fn a_malformed_fetch_makes_no_request() {
        let fetch = |query: String, partition| Fetch {
            query,
            stage: 0,
            task: 0,
            partition,
            head: Head::None,
            window: 0,
        };
        assert!(fetch(Uuid::nil().to_string(), 0).into_request().is_some());
        assert!(fetch(Uuid::nil().to_string(), usize::MAX).into_request().is_none());
        assert!(fetch("q".into(), 0).into_request().is_none());
    }
}
