//! Asks a worker, by gRPC, where its UCX listener is.

use datafusion_distributed::grpc::BoxCloneSyncChannel;
use http::uri::PathAndQuery;
use tonic::{Code, Request};
use tonic_prost::ProstCodec;
use url::Url;
use uuid::Uuid;

use crate::wire::{DESCRIBE, Description, WIRE_VERSION};

/// A process's id and the address that it listens on, or why there is none.
pub(crate) type Answer = Result<(Uuid, String), NoListener>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum NoListener {
    /// The worker cannot be reached by gRPC either.
    NoAnswer,
    Because(String),
}

/// Asks the process that is now at `url`.
///
/// When a call is cancelled while tonic fails to reconnect, the channel keeps that error for the next
/// call, even if the worker has been replaced by then. So this asks twice if need be, and a query
/// does so before it makes a call that cannot be repeated.
pub(crate) async fn ask(url: &Url, channel: &BoxCloneSyncChannel) -> Answer {
    match ask_once(url, channel.clone()).await {
        Err(NoListener::NoAnswer) => ask_once(url, channel.clone()).await,
        answer => answer,
    }
}

async fn ask_once(url: &Url, channel: BoxCloneSyncChannel) -> Answer {
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.map_err(|_| NoListener::NoAnswer)?;
    let codec = ProstCodec::<(), Description>::default();
    let answer = client.unary(Request::new(()), PathAndQuery::from_static(DESCRIBE), codec).await;
    let description = answer.map_err(|status| match status.code() {
        Code::Unimplemented => NoListener::Because(
            "it lacks the adapter; add the service from `UcxResolver::serve` to its server".into(),
        ),
        Code::Unavailable | Code::Unknown | Code::Cancelled => NoListener::NoAnswer,
        _ => NoListener::Because(format!("{DESCRIBE} failed ({status}); let that call through")),
    })?;
    read(description.into_inner(), url).map_err(NoListener::Because)
}

fn read(description: Description, url: &Url) -> Result<(Uuid, String), String> {
    let Description { versions, batch_versions, id, host, port, unavailable } = description;
    if !unavailable.is_empty() {
        return Err(format!("it has no UCX: {unavailable}"));
    }
    let batch_version = u32::from(ucx_comm_arrow::WIRE_VERSION);
    if !versions.contains(&WIRE_VERSION) || !batch_versions.contains(&batch_version) {
        return Err(format!(
            "it speaks wire versions {versions:?} with batches of {batch_versions:?}, and this \
             process {WIRE_VERSION} with {batch_version}; upgrade the older of the two"
        ));
    }
    let id = Uuid::parse_str(&id)
        .map_err(|_| format!("its id {id:?} is malformed; check what answers {DESCRIBE}"))?;
    let host = if host.is_empty() { url.host_str().unwrap_or_default() } else { &host };
    Ok((id, format!("{host}:{port}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(change: impl FnOnce(&mut Description)) -> Result<String, String> {
        let mut description = Description {
            versions: vec![WIRE_VERSION, 99],
            batch_versions: vec![ucx_comm_arrow::WIRE_VERSION.into()],
            id: Uuid::nil().to_string(),
            port: 7,
            ..Description::default()
        };
        change(&mut description);
        read(description, &"http://[::1]:8080".parse().unwrap()).map(|(_, address)| address)
    }

    #[test]
    fn the_host_is_the_urls_unless_the_worker_names_one() {
        assert_eq!(address(|_| ()).unwrap(), "[::1]:7");
        assert_eq!(address(|answer| answer.host = "127.0.0.1".into()).unwrap(), "127.0.0.1:7");
    }

    #[test]
    fn another_version_is_not_dialled() {
        assert!(address(|answer| answer.versions = vec![99]).unwrap_err().contains("upgrade"));
        assert!(address(|answer| answer.batch_versions.clear()).unwrap_err().contains("upgrade"));
        assert!(address(|answer| answer.id.clear()).unwrap_err().contains("malformed"));
    }
}
