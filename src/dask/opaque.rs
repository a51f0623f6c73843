use bytes::Bytes;

use super::Value;
use crate::Frame;

/// A serialized object that this crate does not read, such as a pickle.
///
/// Nothing in it is executed here. Sending it on hands Python the same bytes, which Python does
/// execute, so pass on only what came from a peer that the receiver trusts.
#[derive(Clone, Debug)]
pub struct Opaque {
    marker: Marker,
    serializer: String,
    header: Bytes,
    frames: Vec<Frame>,
}

impl Opaque {
    pub(super) fn new(
        marker: Marker,
        header: Bytes,
        description: &Value,
        frames: Vec<Frame>,
    ) -> Self {
        let serializer = match marker {
            Marker::Serialized => description["serializer"].as_str().unwrap_or_default(),
            Marker::Pickled => "pickle",
        };
        Self { marker, serializer: serializer.to_owned(), header, frames }
    }

    /// Which of Dask's serializers made it, such as `pickle`, `dask` or `cuda`. Empty for a
    /// collection, whose items each have their own.
    pub fn serializer(&self) -> &str {
        &self.serializer
    }

    /// Dask's description of the object and its frames, as msgpack.
    pub fn raw_header(&self) -> &Bytes {
        &self.header
    }

    /// The object's data, as it arrived.
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    pub(super) fn marker(&self) -> Marker {
        self.marker
    }
}

/// The kind of reference by which a message's header points at an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Marker {
    Serialized,
    Pickled,
}

impl Marker {
    /// The kind of reference that Dask would take `map` for, if any.
    pub(super) fn find(map: &Value) -> Option<Self> {
        [Self::Serialized, Self::Pickled].into_iter().find(|marker| map.get(marker.key()).is_some())
    }

    pub(super) fn key(self) -> &'static str {
        match self {
            Self::Serialized => "__Serialized__",
            Self::Pickled => "__Pickled__",
        }
    }
}
