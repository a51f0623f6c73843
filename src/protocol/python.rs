//! The formats of Python's ucxx and of Dask.

use bytes::{Buf, BufMut};

use super::{FrameInfo, Malformed, MemoryKind, size};

/// `hash(int)` in Python reduces modulo this.
const PYTHON_HASH_MODULUS: u64 = (1 << 61) - 1;
/// One `send_multi` header describes this many frames.
pub const MULTI_FRAMES: usize = 100;
pub const MULTI_HEADER_LEN: usize = 1 + 8 + MULTI_FRAMES * (4 + 8);
pub const DASK_PRELUDE_LEN: usize = 16;

/// ucxx's `hash64bits`: the start of the SHA-1 of the tuple's text.
pub fn hash(tuple: &[u64]) -> u64 {
    let items: Vec<_> = tuple.iter().map(u64::to_string).collect();
    let text = format!("({}{})", items.join(", "), if tuple.len() == 1 { "," } else { "" });
    sha1_smol::Sha1::from(text).digest().bytes().as_slice().get_u64()
}

/// The UCX tag for messages under `tag` to the side that offered `base` in its greeting.
pub fn wire_tag(base: u64, tag: Option<u64>) -> u64 {
    tag.map_or(base, |tag| hash(&[base, tag % PYTHON_HASH_MODULUS]))
}

/// The length that precedes a `send_obj`.
pub fn read_object_len(mut bytes: &[u8]) -> Result<usize, Malformed> {
    if bytes.len() != 8 {
        return Err(Malformed("this is not the start of a `send_obj`"));
    }
    Ok(size(bytes.get_u64_le()))
}

/// The headers that precede the frames of a `send_multi`.
pub fn multi_headers(frames: &[FrameInfo]) -> Vec<Vec<u8>> {
    let count = frames.len().div_ceil(MULTI_FRAMES).max(1);
    let header = |index: usize| {
        let frames = frames.chunks(MULTI_FRAMES).nth(index).unwrap_or_default();
        let mut out = vec![u8::from(index + 1 < count)];
        out.put_u64_le(frames.len() as u64);
        frames.iter().for_each(|frame| out.put_u32_le((frame.kind() == MemoryKind::Device).into()));
        out.put_bytes(0, 4 * (MULTI_FRAMES - frames.len()));
        frames.iter().for_each(|frame| out.put_u64_le(frame.len() as u64));
        out.resize(MULTI_HEADER_LEN, 0);
        out
    };
    (0..count).map(header).collect()
}

/// Appends the frames in one such header to `frames`, and says whether another header follows.
pub fn read_multi_header(mut bytes: &[u8], frames: &mut Vec<FrameInfo>) -> Result<bool, Malformed> {
    let wrong = Malformed("this is not the start of a `send_multi`");
    if bytes.len() != MULTI_HEADER_LEN {
        return Err(wrong);
    }
    let (more, count) = (bytes.get_u8() != 0, size(bytes.get_u64_le()));
    if count > MULTI_FRAMES || (more && count == 0) {
        return Err(wrong);
    }
    let (mut kinds, mut sizes) = bytes.split_at(4 * MULTI_FRAMES);
    frames.extend((0..count).map(|_| frame(sizes.get_u64_le(), kinds.get_u32_le() != 0)));
    Ok(more)
}

/// What precedes a Dask message of `frames` frames, or with `None`, closes the connection.
pub fn dask_prelude(frames: Option<usize>) -> Vec<u8> {
    [frames.is_none().into(), frames.unwrap_or(0) as u64]
        .iter()
        .flat_map(|word| word.to_le_bytes())
        .collect()
}

pub fn read_dask_prelude(mut bytes: &[u8]) -> Result<Option<usize>, Malformed> {
    if bytes.len() != DASK_PRELUDE_LEN {
        return Err(Malformed("this is not the start of a Dask message"));
    }
    match (bytes.get_u64_le() & 0xff != 0, size(bytes.get_u64_le())) {
        (true, _) => Ok(None),
        (false, 0) => Err(Malformed("a Dask message has no frames")),
        (false, frames) => Ok(Some(frames)),
    }
}

pub fn dask_table_len(frames: usize) -> usize {
    frames.div_ceil(8).saturating_add(frames).saturating_mul(8)
}

pub fn dask_table(frames: &[FrameInfo]) -> Vec<u8> {
    let mut out: Vec<u8> =
        frames.iter().map(|frame| (frame.kind() == MemoryKind::Device).into()).collect();
    out.resize(frames.len().next_multiple_of(8), 0);
    frames.iter().for_each(|frame| out.put_u64_le(frame.len() as u64));
    out
}

pub fn read_dask_table(bytes: &[u8], frames: usize) -> Result<Vec<FrameInfo>, Malformed> {
    if bytes.len() != dask_table_len(frames) {
        return Err(Malformed("a Dask message's table does not match its frame count"));
    }
    let (kinds, mut sizes) = bytes.split_at(frames.next_multiple_of(8));
    Ok(kinds[..frames].iter().map(|&on_device| frame(sizes.get_u64_le(), on_device != 0)).collect())
}

fn frame(len: u64, on_device: bool) -> FrameInfo {
    FrameInfo::new(size(len), if on_device { MemoryKind::Device } else { MemoryKind::Host })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_are_those_of_ucxx() {
        assert_eq!(hash(&[5]), 0x2d71_4dba_0e06_88ad);
        assert_eq!(wire_tag(5, Some(7)), 0xb453_c1bb_109f_48a6);
    }
}
