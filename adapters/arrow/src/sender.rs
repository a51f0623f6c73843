//! Sends batches on a channel.

use arrow_array::RecordBatch;
use ucx_comm::{ChannelSender, Frame, Result};

use crate::Encoder;

/// The producer's end of a stream of batches.
///
/// Only [`finish`](Self::finish) ends the stream cleanly. If this is dropped before that, the
/// consumer gets what was sent and then [`Reset`](ucx_comm::ErrorKind::Reset).
#[derive(Debug)]
pub struct BatchSender {
    channel: ChannelSender,
    encoder: Encoder,
    /// The last send failed or was cancelled, so the peer may lack what it held.
    in_doubt: bool,
}

impl BatchSender {
    /// Sends on `channel`, which it makes [strict](ChannelSender::set_strict).
    pub fn new(channel: ChannelSender) -> Self {
        Self::with_encoder(channel, Encoder::new())
    }

    /// Like [`new`](Self::new), with an encoder such as that of [`Encoder::for_peer`].
    pub fn with_encoder(channel: ChannelSender, encoder: Encoder) -> Self {
        channel.set_strict(true);
        Self { channel, encoder, in_doubt: true }
    }

    /// Sends a batch, and returns the bytes in its frames. It may wait until the batch is received,
    /// and does once the consumer is a few MiB behind.
    ///
    /// # Errors
    ///
    /// As for [`Encoder::encode`] and [`ChannelSender::send_message`], which fails with
    /// [`Stopped`](ucx_comm::ErrorKind::Stopped) once the consumer has gone.
    ///
    /// # Cancel safety
    ///
    /// A cancelled batch arrives whole or not at all. Later ones arrive either way.
    pub async fn send(&mut self, batch: &RecordBatch) -> Result<usize> {
        if std::mem::replace(&mut self.in_doubt, true) {
            self.encoder.restart();
        }
        let message = self.encoder.encode(batch)?;
        let size = message.frames().iter().map(Frame::len).sum();
        self.channel.send_message(message).await?;
        self.in_doubt = false;
        Ok(size)
    }

    /// The channel, on which you can send messages of your own between batches,
    /// [`reset`](ChannelSender::reset) the stream with a reason, or await
    /// [`stopped`](ChannelSender::stopped). A clone of it does not delay [`finish`](Self::finish),
    /// but the consumer learns that this was dropped only once the clone has been too.
    pub fn channel(&self) -> &ChannelSender {
        &self.channel
    }

    /// Ends the stream: the consumer gets what was sent, and then `None`. It is not told of a
    /// send that failed or was cancelled, so after one of those drop this, unless it can do without
    /// that batch.
    pub fn finish(self) {
        self.channel.finish();
    }
}
