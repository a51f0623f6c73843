use std::ops::Index;

use bytes::Bytes;

use super::{Array, Opaque, Result, codec};
use crate::Message;

/// A Python value, as Dask's protocol carries it.
///
/// Indexing by a string or a position never panics: what is absent reads as [`Value::None`].
///
/// ```
/// use ucx_comm::dask::Value;
///
/// let who_has = Value::map([("x", Value::list(["ucx://10.0.0.2:4000"]))]);
/// assert_eq!(who_has["x"][0].as_str(), Some("ucx://10.0.0.2:4000"));
/// assert!(who_has["y"][0].is_none());
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Value {
    /// `None`.
    #[default]
    None,
    /// A `bool`.
    Bool(bool),
    /// An `int`. Only those from `i64::MIN` to `u64::MAX` can be sent.
    Int(i128),
    /// A `float`.
    Float(f64),
    /// A `str`.
    Str(String),
    /// `bytes`, which travel inside the header. Send bulk data as an [`Array`].
    Bytes(Bytes),
    /// A `list` or `tuple`. Python receives a `tuple`.
    List(Vec<Value>),
    /// A `dict`, in order. Dask sends a `set` or an `Enum` as one too.
    Map(Vec<(Value, Value)>),
    /// A msgpack extension: its type and its data.
    Extension(i8, Bytes),
    /// A contiguous NumPy or CuPy array.
    Array(Array),
    /// Any other serialized object.
    Opaque(Opaque),
}

impl Value {
    /// Makes a [`Value::List`].
    pub fn list(items: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }

    /// Makes a [`Value::Map`].
    pub fn map(entries: impl IntoIterator<Item = (impl Into<Self>, impl Into<Self>)>) -> Self {
        Self::Map(entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }

    /// Reads a message from Dask. Arrays and opaque objects take its frames, with no copy.
    ///
    /// # Errors
    ///
    /// [`Error::Malformed`](super::Error::Malformed) if Dask would not have written it, or if it
    /// nests more than 100 levels deep.
    pub fn from_message(message: Message) -> Result<Self> {
        codec::decode(message)
    }

    /// Makes the message that Dask reads as this value. It shares the frames of arrays and opaque
    /// objects.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`](super::Error::InvalidInput) for an integer out of range, a map with
    /// the key `__Serialized__` or `__Pickled__`, or more than 100 levels of nesting.
    pub fn to_message(&self) -> Result<Message> {
        codec::encode(self)
    }

    /// The value of a map under a string key.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let (_, value) = self.as_map()?.iter().find(|(name, _)| name.as_str() == Some(key))?;
        Some(value)
    }

    /// Takes the value under a string key out of a map.
    pub fn remove(&mut self, key: &str) -> Option<Self> {
        let Self::Map(entries) = self else { return None };
        let position = entries.iter().position(|(name, _)| name.as_str() == Some(key))?;
        Some(entries.remove(position).1)
    }

    /// Whether this is `None`.
    pub fn is_none(&self) -> bool {
        matches!(self, Self::None)
    }

    /// The `bool`, if this is one.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(value) = self { Some(*value) } else { None }
    }

    /// The `int`, if this is one.
    pub fn as_int(&self) -> Option<i128> {
        if let Self::Int(value) = self { Some(*value) } else { None }
    }

    /// The `float`, if this is one.
    pub fn as_float(&self) -> Option<f64> {
        if let Self::Float(value) = self { Some(*value) } else { None }
    }

    /// The `str`, if this is one.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::Str(value) = self { Some(value) } else { None }
    }

    /// The `bytes`, if this is that.
    pub fn as_bytes(&self) -> Option<&Bytes> {
        if let Self::Bytes(value) = self { Some(value) } else { None }
    }

    /// The items, if this is a list.
    pub fn as_list(&self) -> Option<&[Self]> {
        if let Self::List(items) = self { Some(items) } else { None }
    }

    /// The entries, if this is a map.
    pub fn as_map(&self) -> Option<&[(Self, Self)]> {
        if let Self::Map(entries) = self { Some(entries) } else { None }
    }

    /// The array, if this is one.
    pub fn as_array(&self) -> Option<&Array> {
        if let Self::Array(array) = self { Some(array) } else { None }
    }

    /// The opaque object, if this is one.
    pub fn as_opaque(&self) -> Option<&Opaque> {
        if let Self::Opaque(opaque) = self { Some(opaque) } else { None }
    }
}

impl Index<&str> for Value {
    type Output = Self;

    fn index(&self, key: &str) -> &Self {
        self.get(key).unwrap_or(&NONE)
    }
}

impl Index<usize> for Value {
    type Output = Self;

    fn index(&self, position: usize) -> &Self {
        self.as_list().and_then(|items| items.get(position)).unwrap_or(&NONE)
    }
}

static NONE: Value = Value::None;

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::None, Into::into)
    }
}

impl From<usize> for Value {
    fn from(value: usize) -> Self {
        Self::Int(value as i128)
    }
}

macro_rules! conversions {
    ($($variant:ident: $($source:ty),+;)+) => {$($(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )+)+};
}

conversions! {
    Bool: bool;
    Int: i8, i16, i32, i64, u8, u16, u32, u64;
    Float: f32, f64;
    Str: &str, String;
    Bytes: Bytes;
    Array: Array;
    Opaque: Opaque;
}
