//! Receives batches from a channel.

use arrow_array::RecordBatch;
use futures::stream::{self, BoxStream, StreamExt};
use ucx_comm::{ChannelReceiver, Incoming, Result};

use crate::{Decoder, is_batch};

/// The consumer's end of a stream of batches. Dropping it makes the producer's sends fail.
#[derive(Debug)]
pub struct BatchReceiver {
    channel: ChannelReceiver,
    decoder: Decoder,
}

impl BatchReceiver {
    /// Receives from `channel`, and validates each batch.
    pub fn new(channel: ChannelReceiver) -> Self {
        Self::with_decoder(channel, Decoder::new())
    }

    /// Like [`new`](Self::new), with a decoder such as that of [`Decoder::without_validation`].
    pub fn with_decoder(channel: ChannelReceiver, decoder: Decoder) -> Self {
        Self { channel, decoder }
    }

    /// Receives the next batch, or `None` once the producer has finished the stream.
    ///
    /// # Errors
    ///
    /// [`Reset`](ucx_comm::ErrorKind::Reset) if the producer gave up or was dropped, and otherwise as
    /// for [`ChannelReceiver::recv_message`] and [`Decoder::decode`]. A message that is not a batch
    /// is lost, and gives [`Protocol`](ucx_comm::ErrorKind::Protocol): if the channel also carries
    /// such messages, use [`recv_header`](Self::recv_header).
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the batch goes to the next receive.
    pub async fn recv(&mut self) -> Result<Option<RecordBatch>> {
        let message = self.channel.recv_message().await?;
        message.map(|message| self.decoder.decode(message)).transpose()
    }

    /// Like [`recv`](Self::recv), but tells you a batch's size before it lands, and hands over any
    /// message that is not a batch.
    ///
    /// # Errors
    ///
    /// As for [`ChannelReceiver::recv_header`].
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the message goes to the next receive.
    pub async fn recv_header(&mut self) -> Result<Option<Arrival<'_>>> {
        let Some(incoming) = self.channel.recv_header().await? else { return Ok(None) };
        if !is_batch(incoming.raw_header()) {
            return Ok(Some(Arrival::Other(incoming)));
        }
        let size = incoming.frames().iter().map(|frame| frame.len()).sum();
        let decoder = &mut self.decoder;
        Ok(Some(Arrival::Batch(IncomingBatch { incoming: Some(incoming), size, decoder })))
    }

    /// The channel, on which you can [`reset`](ChannelReceiver::reset) the stream to tell the producer
    /// why you give up.
    pub fn channel(&self) -> &ChannelReceiver {
        &self.channel
    }

    /// The batches of [`recv`](Self::recv) as a stream, which ends after the first error.
    pub fn into_stream(self) -> BoxStream<'static, Result<RecordBatch>> {
        let next =
            |mut this: Self| async move { Ok(this.recv().await?.map(|batch| (batch, this))) };
        stream::try_unfold(self, next).boxed()
    }
}

/// What [`BatchReceiver::recv_header`] found next on the channel.
#[derive(Debug)]
#[must_use = "dropping this puts a batch back, and declines any other message"]
#[non_exhaustive]
pub enum Arrival<'a> {
    /// A record batch.
    Batch(IncomingBatch<'a>),
    /// A message that the producer sent through [`BatchSender::channel`](crate::BatchSender::channel).
    Other(Incoming),
}

/// A batch that has been announced. Dropping this leaves the batch to the next receive, since those
/// after it may need its schema and dictionaries.
#[derive(Debug)]
#[must_use = "dropping this puts the batch back"]
pub struct IncomingBatch<'a> {
    /// `None` only on the way out.
    incoming: Option<Incoming>,
    size: usize,
    decoder: &'a mut Decoder,
}

impl IncomingBatch<'_> {
    /// The bytes in the batch's frames, which is what [`accept`](Self::accept) takes of memory.
    ///
    /// Dictionary values count only with the batch that brings them. When a dictionary grows, its
    /// earlier values are also copied.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Receives the batch.
    ///
    /// # Errors
    ///
    /// As for [`Incoming::accept`] and [`Decoder::decode`].
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the batch goes to the next receive.
    pub async fn accept(mut self) -> Result<RecordBatch> {
        let incoming = self.incoming.take().expect("only this and `drop` take it");
        self.decoder.decode(incoming.accept().await?)
    }
}

impl Drop for IncomingBatch<'_> {
    fn drop(&mut self) {
        if let Some(incoming) = self.incoming.take() {
            incoming.put_back();
        }
    }
}
