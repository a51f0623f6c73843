//! The baseline: the same exchange by Arrow Flight's `DoGet`, over loopback TCP.
//!
//! It is tuned for bulk data: `TCP_NODELAY`, large HTTP/2 windows and frames, batches sent whole,
//! dictionaries kept as dictionaries, and no compression.

use std::net::SocketAddr;

use anyhow::Result;
use arrow_flight::encode::{DictionaryHandling, FlightDataEncoderBuilder};
use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightClient, FlightData, FlightDescriptor, FlightInfo,
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaResult, Ticket,
};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::transport::{Channel, Server, server::TcpIncoming};
use tonic::{Request, Response, Status, Streaming};

use crate::worker::{Batches, Exchange, Partitions};

// The fastest of the settings tried, from windows of 2 to 64 MiB and frames of 16 KiB to 4 MiB.
const WINDOW: u32 = 4 << 20;
const FRAME: u32 = 256 << 10;

pub struct Flight;

impl Exchange for Flight {
    type Peer = Channel;

    async fn serve(partitions: Partitions) -> Result<(Self, SocketAddr)> {
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
        let address = incoming.local_addr()?;
        let service = FlightServiceServer::new(Service { partitions });
        tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
        Ok((Self, address))
    }

    async fn connect(&self, address: SocketAddr) -> Result<Channel> {
        // In HTTP/2 it is the receiver that sets these limits.
        let endpoint = Channel::from_shared(format!("http://{address}"))?
            .tcp_nodelay(true)
            .initial_connection_window_size(WINDOW)
            .initial_stream_window_size(WINDOW)
            .max_frame_size(FRAME);
        Ok(endpoint.connect().await?)
    }

    async fn fetch(peer: Channel, partition: usize) -> Result<Batches> {
        let ticket = Ticket::new(partition.to_string());
        Ok(FlightClient::new(peer).do_get(ticket).await?.err_into().boxed())
    }
}

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

struct Service {
    partitions: Partitions,
}

#[tonic::async_trait]
impl FlightService for Service {
    type DoGetStream = Replies<FlightData>;
    type HandshakeStream = Replies<HandshakeResponse>;
    type ListFlightsStream = Replies<FlightInfo>;
    type DoPutStream = Replies<PutResult>;
    type DoExchangeStream = Replies<FlightData>;
    type DoActionStream = Replies<arrow_flight::Result>;
    type ListActionsStream = Replies<ActionType>;

    async fn do_get(&self, request: Request<Ticket>) -> Reply<Self::DoGetStream> {
        let batches = str::from_utf8(&request.get_ref().ticket)
            .ok()
            .and_then(|ticket| self.partitions.get(&ticket.parse().ok()?))
            .ok_or_else(|| Status::not_found("no such partition"))?;
        let encoder = FlightDataEncoderBuilder::new()
            .with_dictionary_handling(DictionaryHandling::Resend)
            .with_max_flight_data_size(usize::MAX)
            .build(stream::iter(batches.clone()).map(Ok));
        Ok(Response::new(encoder.err_into().boxed()))
    }

    async fn handshake(
        &self,
        _: Request<Streaming<HandshakeRequest>>,
    ) -> Reply<Self::HandshakeStream> {
        only_do_get()
    }

    async fn list_flights(&self, _: Request<Criteria>) -> Reply<Self::ListFlightsStream> {
        only_do_get()
    }

    async fn get_flight_info(&self, _: Request<FlightDescriptor>) -> Reply<FlightInfo> {
        only_do_get()
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> Reply<PollInfo> {
        only_do_get()
    }

    async fn get_schema(&self, _: Request<FlightDescriptor>) -> Reply<SchemaResult> {
        only_do_get()
    }

    async fn do_put(&self, _: Request<Streaming<FlightData>>) -> Reply<Self::DoPutStream> {
        only_do_get()
    }

    async fn do_exchange(
        &self,
        _: Request<Streaming<FlightData>>,
    ) -> Reply<Self::DoExchangeStream> {
        only_do_get()
    }

    async fn do_action(&self, _: Request<Action>) -> Reply<Self::DoActionStream> {
        only_do_get()
    }

    async fn list_actions(&self, _: Request<Empty>) -> Reply<Self::ListActionsStream> {
        only_do_get()
    }
}

fn only_do_get<T>() -> Reply<T> {
    Err(Status::unimplemented("this server answers only DoGet"))
}
