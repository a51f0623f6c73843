//! Receiving a message header first.

use std::fmt;
use std::pin::pin;

use bytes::Bytes;
use futures::FutureExt;
use serde::Deserialize;

use crate::connection::{Connection, Pool, Taken, Target};
use crate::{BufferError, Error, FrameInfo, Lease, Message, RecvBuffer, Result, error};

/// A message whose header has arrived, and whose frames you can place before you accept it.
///
/// Other receives go on while it is held, but its sender may be waiting. **Dropping it declines the
/// message**; [`put_back`](Self::put_back) keeps it.
#[must_use = "dropping this declines the message"]
pub struct Incoming {
    /// `None` only on the way out.
    taken: Option<Taken>,
    targets: Vec<Target>,
    /// Keeps the connection open.
    connection: Connection,
}

/// Where a frame should land.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// In the kind of memory that it was sent from, or on the host if the loaded UCX has no GPU.
    #[default]
    Default,
    /// On the host.
    Host,
    /// In the context's device pool. [`Incoming::place_on_gpu`] names another GPU.
    Device,
    /// It is not wanted. An empty frame keeps its place in the message.
    Nowhere,
}

impl Incoming {
    pub(crate) fn new(taken: Taken, connection: Connection) -> Self {
        Self { targets: vec![Target::Default; taken.infos().len()], taken: Some(taken), connection }
    }

    /// Decodes the header.
    ///
    /// # Errors
    ///
    /// As for [`Message::header`].
    pub fn header<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        self.taken().header().header()
    }

    /// The header's bytes.
    pub fn raw_header(&self) -> &Bytes {
        self.taken().header().raw_header()
    }

    /// Each frame's size and kind.
    pub fn frames(&self) -> &[FrameInfo] {
        self.taken().infos()
    }

    /// Chooses where frame `index` lands.
    ///
    /// # Errors
    ///
    /// If there is no such frame, or it is to go to a GPU that is missing or that UCX cannot use.
    pub fn place(&mut self, index: usize, placement: Placement) -> Result<()> {
        self.frame(index)?;
        self.targets[index] = match placement {
            Placement::Default => Target::Default,
            Placement::Host => Target::Pool(Pool::Host),
            Placement::Device => Target::Pool(self.taken().device_pool(None)?),
            Placement::Nowhere => Target::Nowhere,
        };
        Ok(())
    }

    /// Has frame `index` land on the GPU with this CUDA ordinal. One that is not the context's gets a
    /// pool of its own, with the [same options](crate::ContextBuilder::device_pool).
    ///
    /// # Errors
    ///
    /// As for [`place`](Self::place).
    pub fn place_on_gpu(&mut self, index: usize, ordinal: usize) -> Result<()> {
        self.frame(index)?;
        self.targets[index] = Target::Pool(self.taken().device_pool(Some(ordinal))?);
        Ok(())
    }

    /// Has frame `index` land at the start of your own `buffer`, host or device, ordered after the
    /// work now queued on its stream.
    ///
    /// The accepted message's frame views the buffer, or is empty if that is [`Pages`](crate::Pages).
    /// Once the frame has been dropped, even an empty one, the lease gives the buffer back.
    ///
    /// # Errors
    ///
    /// If there is no such frame, or the buffer cannot take it. The error carries the buffer.
    pub fn place_into<B: RecvBuffer>(
        &mut self,
        index: usize,
        mut buffer: B,
    ) -> Result<Lease<B>, BufferError<B>> {
        let (info, location) =
            match self.frame(index).and_then(|info| Ok((info, buffer.location_mut()?))) {
                Ok(found) => found,
                Err(error) => return Err(BufferError::new(error, Some(buffer))),
            };
        let (lease, into) = Lease::new(buffer, location);
        let usable = self.taken().check_target(into.device().is_some());
        match usable.and(into.fitted(info.len())) {
            Ok(into) => self.targets[index] = Target::Buffer(into.into()),
            Err(error) => return Err(BufferError::new(error, lease.into_inner().ok())),
        }
        Ok(lease)
    }

    /// Has each frame that you have not placed land in a buffer from `allocate`, which is given the
    /// frame's index and description. The message's frames own those buffers.
    ///
    /// # Errors
    ///
    /// The first of `allocate`'s, or of [`place_into`](Self::place_into)'s. The message is not lost:
    /// you can try again, accept it as it is, or put it back.
    pub fn allocate_with<B: RecvBuffer, E: From<Error>>(
        &mut self,
        mut allocate: impl FnMut(usize, FrameInfo) -> Result<B, E>,
    ) -> Result<(), E> {
        for index in 0..self.targets.len() {
            if matches!(self.targets[index], Target::Default) {
                let buffer = allocate(index, self.frames()[index])?;
                self.place_into(index, buffer).map_err(Error::from)?;
            }
        }
        Ok(())
    }

    /// Receives the frames where they were placed.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory), which puts the message back at the head of its
    /// queue, or the reason why the connection ended.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the message goes back to the head of its queue, less any frames that were already
    /// on their way to [`Nowhere`](Placement::Nowhere). Your buffers are released once UCX has let go.
    pub fn accept(mut self) -> impl Future<Output = Result<Message>> + Send + 'static {
        let taken = self.taken.take().expect("it is taken only by methods that consume `self`");
        let (landing, open) =
            (taken.land(std::mem::take(&mut self.targets)), self.connection.clone());
        async move {
            let _open = open;
            landing.await
        }
    }

    /// Like [`accept`](Self::accept), but gives up when `stop` completes, and then returns `None`.
    ///
    /// The transfer then ends within a few chunks, the message is discarded, and a Rust peer's send
    /// fails with [`Stopped`](crate::ErrorKind::Stopped). When this returns `None`, nothing
    /// writes to your buffers any more, and their leases give them back, partly filled. That takes the
    /// sender's answer, so it is an error if the connection fails first. A Python peer sends the whole
    /// message regardless, and a message that needs no transfer is returned even if `stop` has completed.
    ///
    /// # Errors
    ///
    /// As for [`accept`](Self::accept).
    ///
    /// # Cancel safety
    ///
    /// As for [`accept`](Self::accept), unless `stop` has completed: then the message stays discarded.
    pub async fn accept_until(mut self, stop: impl Future + Send) -> Result<Option<Message>> {
        let taken = self.taken.take().expect("it is taken only by methods that consume `self`");
        taken.land_until(std::mem::take(&mut self.targets), pin!(stop.map(drop))).await
    }

    /// Drops the message. Its send succeeds, and the connection stays usable.
    pub fn decline(self) {}

    /// Returns the message to the head of its queue, for the next receive.
    pub fn put_back(mut self) {
        self.taken = None;
    }

    fn taken(&self) -> &Taken {
        self.taken.as_ref().expect("it is taken only by methods that consume `self`")
    }

    fn frame(&self, index: usize) -> Result<FrameInfo> {
        let count = self.frames().len();
        let frame = self.frames().get(index).copied();
        frame.ok_or_else(|| {
            error!(InvalidInput, "there is no frame {index}: the message has {count}")
        })
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(taken) = &mut self.taken {
            taken.decline();
        }
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming").field("frames", &self.frames()).finish_non_exhaustive()
    }
}
