use std::fmt;
use std::str::FromStr;

use super::Error;

/// The type of an array's elements, as NumPy's `dtype.str` spells it: `<f8`, `|b1`, `<M8[ns]`.
///
/// It covers booleans, numbers, times and fixed-length strings, but not records or objects.
///
/// ```
/// use ucx_comm::dask::DType;
///
/// assert_eq!("|u1".parse::<DType>()?, DType::of::<u8>());
/// assert_eq!("<c16".parse::<DType>()?.item_size(), 16);
/// # Ok::<(), ucx_comm::dask::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DType {
    text: String,
    item_size: usize,
}

impl DType {
    /// The type of `T`, in this machine's byte order.
    pub fn of<T: Element>() -> Self {
        let item_size = size_of::<T>();
        let order = match item_size {
            1 => '|',
            _ if cfg!(target_endian = "little") => '<',
            _ => '>',
        };
        Self { text: format!("{order}{}{item_size}", T::KIND), item_size }
    }

    /// The size of one element, in bytes.
    pub fn item_size(&self) -> usize {
        self.item_size
    }

    /// NumPy's spelling.
    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let item_size = item_size(text).ok_or_else(|| {
            Error::InvalidInput(format!(
                "{text:?} is not a plain NumPy type; write it as dtype.str does, such as \"<f8\""
            ))
        })?;
        Ok(Self { text: text.to_owned(), item_size })
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

fn item_size(text: &str) -> Option<usize> {
    let (kind, size) = text.strip_prefix(['<', '>', '|'])?.split_at_checked(1)?;
    if let ("m" | "M", Some(unit)) = (kind, size.strip_prefix("8[")) {
        let unit = unit.strip_suffix(']')?.trim_start_matches(|c: char| c.is_ascii_digit());
        return TIME_UNITS.contains(&unit).then_some(8);
    }
    if !size.starts_with(|c| matches!(c, '1'..='9')) {
        return None;
    }
    match (kind, size.parse::<usize>().ok()?) {
        ("b", size @ 1)
        | ("i" | "u", size @ (1 | 2 | 4 | 8))
        | ("f", size @ (2 | 4 | 8 | 16))
        | ("c", size @ (8 | 16 | 32))
        | ("m" | "M", size @ 8)
        | ("S", size) => Some(size),
        ("U", characters) => characters.checked_mul(size_of::<char>()),
        _ => None,
    }
}

const TIME_UNITS: [&str; 13] =
    ["Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as"];

/// A Rust number that NumPy has too: the integers of 8 to 64 bits, `f32` and `f64`.
pub trait Element: sealed::Sealed {}

mod sealed {
    pub trait Sealed: bytemuck::Pod + Send + Sync {
        /// NumPy's letter for this kind of number.
        const KIND: char;
    }
}

macro_rules! elements {
    ($($kind:literal: $($number:ty),+;)+) => {$($(
        impl Element for $number {}

        impl sealed::Sealed for $number {
            const KIND: char = $kind;
        }
    )+)+};
}

elements! {
    'i': i8, i16, i32, i64;
    'u': u8, u16, u32, u64;
    'f': f32, f64;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_types_have_a_size() {
        for (text, size) in [("|b1", 1), (">i2", 2), ("<m8[10us]", 8), ("|S5", 5), ("<U5", 20)] {
            assert_eq!(text.parse::<DType>().unwrap().item_size(), size, "{text}");
        }
    }

    #[test]
    fn others_are_refused() {
        let huge = format!("<U{}", usize::MAX);
        for text in ["", "f8", "<f3", "<f+8", "|O", "|O8", "|V8", "|S0", "<é", "<M8[x]", &huge] {
            assert!(matches!(text.parse::<DType>(), Err(Error::InvalidInput(_))), "{text}");
        }
    }
}
