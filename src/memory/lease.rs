//! A caller's buffer while a transfer has the use of it.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::uses::Use;
use super::{AnyBuffer, Device, Location, Region};
use crate::{BufferError, Result, error};

/// A claim on a buffer that was given to [`Incoming::place_into`](crate::Incoming::place_into).
///
/// Dropping the lease leaves the buffer to the frame that views it.
pub struct Lease<B>(Arc<Held<B>>);

struct Held<B> {
    /// The lock only makes this `Sync`.
    buffer: Mutex<Option<B>>,
    device: Option<Device>,
    _in_use: Option<Box<Use>>,
}

impl<B: Send + 'static> Lease<B> {
    /// `location` must be that of `buffer`, with no use of the buffer since.
    pub(crate) fn new(buffer: B, location: Location) -> (Self, AnyBuffer) {
        let Location { span, pages, ready, in_use } = location;
        let buffer = Mutex::new(Some(buffer));
        let held = Arc::new(Held { buffer, device: span.device, _in_use: in_use });
        let region = Region { span, keep: held.clone() };
        (Self(held), AnyBuffer { region, pages, ready })
    }

    /// The same, unless finding the location has failed.
    pub(crate) fn start(
        buffer: B,
        location: Result<Location>,
    ) -> Result<(Self, AnyBuffer), BufferError<B>> {
        match location {
            Ok(location) => Ok(Self::new(buffer, location)),
            Err(error) => Err(BufferError::new(error, Some(buffer))),
        }
    }

    /// Ends an operation that has let go of its [`AnyBuffer`].
    pub(crate) fn finish<T>(self, outcome: Result<T>) -> Result<(B, T), BufferError<B>> {
        match (outcome, self.into_inner()) {
            (Ok(value), Ok(buffer)) => Ok((buffer, value)),
            (Err(error), buffer) => Err(BufferError::new(error, buffer.ok())),
            (Ok(_), Err(_)) => {
                // The chunks ended just as the connection failed, and their memory is being held.
                let error = error!(ConnectionLost, "the connection ended as the transfer finished");
                Err(BufferError::new(error, None))
            }
        }
    }

    /// Takes the buffer back.
    ///
    /// # Errors
    ///
    /// Returns the lease while anything else uses the buffer: the [`Incoming`](crate::Incoming), a
    /// transfer, a frame that views it, or GPU work queued through such a frame.
    pub fn into_inner(self) -> Result<B, Self> {
        let mut held = Arc::try_unwrap(self.0).map_err(Self)?;
        Ok(held.buffer.get_mut().take().expect("only the last owner takes the buffer"))
    }
}

impl<B> Drop for Held<B> {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.get_mut().take() {
            // Any thread may get here, and freeing device memory needs its context.
            let _context = self.device.map(Device::enter);
            drop(buffer);
        }
    }
}

impl<B> fmt::Debug for Lease<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").finish_non_exhaustive()
    }
}
