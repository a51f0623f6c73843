//! The steps of a handshake, which travel on the stream of the endpoint that makes the connection.

use std::net::SocketAddr;

use bytes::Buf;

use super::diagnosis::Diagnosis;
use crate::connection::resources::Resources;
use crate::memory::{AnyBuffer, Region, Stage};
use crate::progress::Endpoint;
use crate::protocol::{Malformed, hello};
use crate::ucp::{Request, Status, Worker};
use crate::{Error, Result};

pub(super) struct Stream<'a> {
    resources: &'a Resources,
    endpoint: &'a Endpoint,
    diagnosis: &'a Diagnosis,
}

impl<'a> Stream<'a> {
    pub(super) fn new(
        resources: &'a Resources,
        endpoint: &'a Endpoint,
        diagnosis: &'a Diagnosis,
    ) -> Self {
        Self { resources, endpoint, diagnosis }
    }

    pub(super) fn peer(&self) -> SocketAddr {
        self.diagnosis.peer()
    }

    /// Sends one step, and receives the peer's.
    pub(super) async fn exchange(&self, step: &[u8]) -> Result<Vec<u8>> {
        self.write([&(step.len() as u32).to_le_bytes(), step].concat()).await?;
        match self.read(4).await?.as_slice().get_u32_le() as usize {
            0 => Ok(Vec::new()),
            len if len > hello::LONGEST_STEP => {
                Err(Malformed("a step of the handshake is too long").into())
            }
            len => self.read(len).await,
        }
    }

    /// Returns `error` once the peer, which has the same facts, has come to it too. A hang-up before
    /// that would take them from it: UCX drops what a failed stream has not delivered.
    pub(super) async fn refuse(&self, error: Error) -> Error {
        let _ = self.exchange(&[]).await;
        error
    }

    pub(super) async fn write(&self, bytes: Vec<u8>) -> Result<()> {
        let region = Region::from(bytes);
        self.finish(self.endpoint.post(|worker, id| worker.send_stream(id, &region))).await
    }

    pub(super) async fn read(&self, len: usize) -> Result<Vec<u8>> {
        let region = self.resources.staging().alloc(Stage::Host, len)?;
        self.finish(self.endpoint.post(|worker, id| worker.recv_stream(id, &region))).await?;
        Ok(AnyBuffer::from(region).to_vec().unwrap_or_default())
    }

    /// Makes sure that the peer has what was written, if it can be had.
    pub(super) async fn flush(&self) {
        let _ = self.finish(self.endpoint.post(Worker::flush)).await;
    }

    pub(super) fn unreachable(&self, status: Status) -> Error {
        self.diagnosis.failed(status)
    }

    /// UCX leaves a stream receive waiting when its endpoint has failed.
    async fn finish(&self, request: Request) -> Result<()> {
        let outcome = tokio::select! {
            biased;
            outcome = request => outcome.map(drop),
            status = self.endpoint.failed() => Err(status),
        };
        outcome.map_err(|status| self.unreachable(self.endpoint.failure().unwrap_or(status)))
    }
}
