//! Page lists, and what moving them should do.

pub type List = Vec<(usize, usize)>;

/// `count` pages of `len` bytes with gaps between them, in a scrambled order.
pub fn scrambled(count: usize, len: usize) -> List {
    (0..count).map(|i| (3 + (i * 7919 % count) * (len + 5), len)).collect()
}

pub fn region_len(pages: &List) -> usize {
    pages.iter().map(|(offset, len)| offset + len).max().unwrap_or(0) + 7
}

pub fn gather(region: &[u8], pages: &List) -> Vec<u8> {
    pages.iter().map(|&(offset, len)| &region[offset..][..len]).collect::<Vec<_>>().concat()
}

/// A blank region, after `data` has been received into `pages` of it.
pub fn scatter(mut data: &[u8], pages: &List) -> Vec<u8> {
    let mut region = vec![0xee; region_len(pages)];
    for &(offset, len) in pages {
        region[offset..][..len].copy_from_slice(data.split_off(..len).unwrap());
    }
    region
}
