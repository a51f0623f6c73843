//! Pool options, and sizes as people write them.

use crate::{Result, error};

/// How a pool grows and shrinks. By default it starts empty, grows as needed and keeps its memory.
///
/// The options are checked when the pool, or its context, is built.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PoolOptions {
    initial: Option<Size>,
    max: Option<Size>,
    release_threshold: Option<Size>,
}

impl PoolOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reserves this much at the start, and never releases it.
    pub fn initial_size(self, size: impl Into<Size>) -> Self {
        Self { initial: Some(size.into()), ..self }
    }

    /// Never reserves more than this; allocations past it fail with
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory).
    pub fn max_size(self, size: impl Into<Size>) -> Self {
        Self { max: Some(size.into()), ..self }
    }

    /// Returns unused slabs to the system while more than this is reserved.
    ///
    /// A peer that has mapped a device slab keeps it alive, so releasing those frees less than it
    /// seems to.
    pub fn release_threshold(self, size: impl Into<Size>) -> Self {
        Self { release_threshold: Some(size.into()), ..self }
    }

    pub(crate) fn has_max_size(&self) -> bool {
        self.max.is_some()
    }

    /// `card` gives the size of the GPU's memory, and is `None` for a host pool.
    pub(crate) fn resolve(&self, card: Option<&dyn Fn() -> Result<usize>>) -> Result<Bounds> {
        let bytes =
            |size: &Option<Size>, name| size.as_ref().map(|s| s.bytes(name, card)).transpose();
        let initial = bytes(&self.initial, "initial_size")?.unwrap_or(0);
        let max = bytes(&self.max, "max_size")?.unwrap_or(usize::MAX);
        let release_threshold = bytes(&self.release_threshold, "release_threshold")?.unwrap_or(max);
        for (name, size) in [("initial_size", initial), ("release_threshold", release_threshold)] {
            if size > max {
                return Err(error!(
                    InvalidInput,
                    "the pool's {name} ({size} bytes) exceeds its max_size ({max} bytes); lower the \
                     first or raise the second"
                ));
            }
        }
        Ok(Bounds { initial, max, release_threshold })
    }
}

/// [`PoolOptions`] in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(super) initial: usize,
    pub(super) max: usize,
    pub(super) release_threshold: usize,
}

impl Bounds {
    pub(super) const NONE: Self =
        Self { initial: 0, max: usize::MAX, release_threshold: usize::MAX };
}

/// A pool size: bytes (`usize`), text (`"2 GB"`, as [`parse_size`] reads it), or a fraction of the
/// GPU's memory (`0.5` or `"0.5"`).
#[derive(Clone, Debug)]
pub struct Size(Form);

#[derive(Clone, Debug)]
enum Form {
    Bytes(usize),
    Text(String),
    Fraction(f64),
}

impl Size {
    fn bytes(&self, name: &str, card: Option<&dyn Fn() -> Result<usize>>) -> Result<usize> {
        match (&self.0, card) {
            (Form::Bytes(bytes), _) => Ok(*bytes),
            (Form::Text(text), _) => {
                parse_size(text).map_err(|cause| error!(InvalidInput, "the pool's {name}: {cause}"))
            }
            (Form::Fraction(part), Some(card)) if (0.0..=1.0).contains(part) => {
                Ok((card()? as f64 * part) as usize)
            }
            (Form::Fraction(part), Some(_)) => Err(error!(
                InvalidInput,
                "the pool's {name} is {part}, but a fraction of the card lies between 0 and 1"
            )),
            (Form::Fraction(_), None) => Err(error!(
                InvalidInput,
                "the pool's {name} is a fraction of the card, but this is a host pool; give bytes"
            )),
        }
    }
}

impl From<usize> for Size {
    fn from(bytes: usize) -> Self {
        Self(Form::Bytes(bytes))
    }
}

impl From<f64> for Size {
    fn from(fraction: f64) -> Self {
        Self(Form::Fraction(fraction))
    }
}

impl From<&str> for Size {
    fn from(text: &str) -> Self {
        match text.trim().parse() {
            Ok(fraction) if text.contains('.') && fraction <= 1.0 => Self(Form::Fraction(fraction)),
            _ => Self(Form::Text(text.into())),
        }
    }
}

impl From<String> for Size {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

/// Reads a size in bytes as Dask does: `10 Mb`, `10MB`, `1.5 GiB`, `5k`, `1e6` or `1_000`.
///
/// Case is ignored, so `Mb` means megabytes. `k`, `M`, `G`, `T` and `P` are powers of 1000, and with
/// an `i` of 1024.
///
/// # Errors
///
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) for anything else, such as `1,000`.
pub fn parse_size(text: &str) -> Result<usize> {
    let invalid = |cause: &str| {
        error!(InvalidInput, "{text:?} is not a size: {cause}; write it like 1000, 10MB or 1.5GiB")
    };
    let plain = text.replace(|c: char| c.is_whitespace() || c == '_', "").to_lowercase();
    let (number, unit) = plain.split_at(plain.trim_end_matches(char::is_alphabetic).len());
    if number.contains(',') {
        return Err(invalid("a comma could mean thousands or decimals"));
    }
    let value = number.parse::<f64>().ok().filter(|value| *value >= 0.0);
    let value = value.ok_or_else(|| invalid("it must begin with a number, zero or more"))?;
    let prefix = unit.strip_suffix('b').unwrap_or(unit);
    let (letter, base) = match prefix.strip_suffix('i') {
        Some(letter) if !letter.is_empty() => (letter, 1024f64),
        _ => (prefix, 1000f64),
    };
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == letter);
    let bytes = value * base.powi(power.ok_or_else(|| invalid("the unit is unknown"))? as i32);
    if bytes >= isize::MAX as f64 {
        return Err(invalid("it is too large"));
    }
    Ok(bytes as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_dask_reads_them() {
        for (text, bytes) in [
            ("10 Mb", 10_000_000),
            ("10mib", 10 << 20),
            ("1.5 GiB", 3 << 29),
            ("5k", 5000),
            ("1e6", 1_000_000),
            ("1_000", 1000),
            ("0 B", 0),
        ] {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        }
        for text in ["", "ten", "1,000", "-1", "nan", "inf", "3 parsecs", "1ib", "1e30"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
