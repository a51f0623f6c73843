use bytes::Bytes;

use super::{DType, Element, Error, Result};
use crate::{Frame, IntoFrame, MemoryKind};

/// NumPy's limit.
const MAX_DIMENSIONS: usize = 64;

/// A contiguous array. Python sees a NumPy array if it is in host memory, and a CuPy array if it
/// is on a device. Cloning it copies no data.
///
/// ```
/// use ucx_comm::dask::Array;
///
/// let array = Array::from_vec([2, 3], vec![1i32, 2, 3, 4, 5, 6])?;
/// assert_eq!(array.strides(), [12, 4]);
/// assert_eq!(array.to_vec::<i32>()?, [1, 2, 3, 4, 5, 6]);
/// # Ok::<(), ucx_comm::dask::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Array {
    dtype: DType,
    shape: Vec<usize>,
    order: Order,
    frames: Vec<Frame>,
}

impl Array {
    /// Makes a host array in C order of `elements`, with no copy.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] if `shape` has room for another number of elements.
    pub fn from_vec<T: Element>(shape: impl Into<Vec<usize>>, elements: Vec<T>) -> Result<Self> {
        struct Elements<T>(Vec<T>);

        impl<T: Element> AsRef<[u8]> for Elements<T> {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(&self.0)
            }
        }

        Self::new(DType::of::<T>(), shape, Order::C, Bytes::from_owner(Elements(elements)))
    }

    /// Makes an array of a host or device buffer, with no copy. Device data is ordered with its
    /// stream at this call, as by [`Message::with_frame`](crate::Message::with_frame).
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] if `dtype` and `shape` need another number of bytes.
    pub fn new(
        dtype: DType,
        shape: impl Into<Vec<usize>>,
        order: Order,
        data: impl IntoFrame,
    ) -> Result<Self> {
        Self::from_frames(dtype, shape, order, vec![data.into_frame()])
    }

    /// Makes an array whose bytes are split over several host frames, which Python joins.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new), and if a device frame is one of several: Dask cannot join those.
    pub fn from_frames(
        dtype: DType,
        shape: impl Into<Vec<usize>>,
        order: Order,
        frames: Vec<Frame>,
    ) -> Result<Self> {
        let shape = shape.into();
        let invalid = |reason| Err(Error::InvalidInput(reason));
        if shape.len() > MAX_DIMENSIONS {
            let rank = shape.len();
            return invalid(format!("NumPy allows {MAX_DIMENSIONS} dimensions, not {rank}"));
        }
        // NumPy holds an empty array to the same bound, as its strides must still fit.
        let span = shape.iter().try_fold(dtype.item_size(), |n, &len| n.checked_mul(len.max(1)));
        let Some(span) = span.filter(|&span| isize::try_from(span).is_ok()) else {
            return invalid(format!("a {dtype} array of shape {shape:?} is too large to address"));
        };

        let needed = if shape.contains(&0) { 0 } else { span };
        let given = frames.iter().map(Frame::len).sum::<usize>();
        if given != needed {
            return invalid(format!(
                "a {dtype} array of shape {shape:?} takes {needed} bytes, but its data has {given}"
            ));
        }
        if frames.len() > 1 && frames.iter().any(|frame| frame.kind() != MemoryKind::Host) {
            return invalid("an array on a device must be a single frame".into());
        }
        Ok(Self { dtype, shape, order, frames })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> &DType {
        &self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// How the elements are laid out. An array that fits both orders arrives as [`Order::C`].
    pub fn order(&self) -> Order {
        self.order
    }

    /// The step along each axis, in bytes.
    pub fn strides(&self) -> Vec<usize> {
        self.order.strides(&self.shape, self.dtype.item_size())
    }

    /// Where the data is.
    pub fn kind(&self) -> MemoryKind {
        self.frames.first().map_or(MemoryKind::Host, Frame::kind)
    }

    /// The data, in order. Dask splits a host array into frames of `distributed.comm.shard` bytes,
    /// 64 MiB by default. A device array is always one frame.
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    /// Copies the elements of a host array out, in the order in which they lie in memory.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] if they are not of type `T`, or are on a device.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let wanted = DType::of::<T>();
        if self.dtype != wanted {
            return Err(Error::InvalidInput(format!(
                "the array holds {}, not {wanted}; check its dtype() first",
                self.dtype
            )));
        }
        let parts = self.frames.iter().map(Frame::to_host).collect::<Option<Vec<_>>>();
        let parts = parts.ok_or_else(|| {
            Error::InvalidInput("the array is on a device; read it through its frames()".into())
        })?;

        let mut elements = bytemuck::zeroed_vec::<T>(self.shape.iter().product());
        let mut rest = bytemuck::cast_slice_mut::<T, u8>(&mut elements);
        for part in parts {
            let (head, tail) = rest.split_at_mut(part.len());
            head.copy_from_slice(&part);
            rest = tail;
        }
        Ok(elements)
    }
}

/// The two ways in which an array can be contiguous.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Row-major: the last index varies fastest.
    C,
    /// Column-major: the first index varies fastest.
    Fortran,
}

impl Order {
    /// Saturates for a shape so large that no [`Array`] can have it.
    pub(super) fn strides(self, shape: &[usize], item_size: usize) -> Vec<usize> {
        let mut next = item_size;
        let step = |&len: &usize| {
            let stride = next;
            next = stride.saturating_mul(len.max(1));
            stride
        };
        match self {
            Self::Fortran => shape.iter().map(step).collect(),
            Self::C => {
                let mut strides = shape.iter().rev().map(step).collect::<Vec<_>>();
                strides.reverse();
                strides
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strides_follow_the_order() {
        assert_eq!(Order::C.strides(&[2, 3, 4], 8), [96, 32, 8]);
        assert_eq!(Order::Fortran.strides(&[2, 3, 4], 8), [8, 16, 48]);
        assert!(Order::C.strides(&[], 8).is_empty());
    }

    #[test]
    fn a_vec_is_not_copied() {
        let elements = vec![1.0f32; 6];
        let address = elements.as_ptr().cast::<u8>();
        let array = Array::from_vec([3, 2], elements).unwrap();
        assert_eq!(array.frames()[0].as_host().unwrap().as_ptr(), address);
    }

    #[test]
    fn frames_may_split_an_element() {
        let bytes = Bytes::copy_from_slice(bytemuck::cast_slice(&[7u32, 8, 9]));
        let frames = [0..5, 5..5, 5..12].map(|part| Frame::Host(bytes.slice(part)));
        let array = Array::from_frames(DType::of::<u32>(), [3], Order::C, frames.into()).unwrap();
        assert_eq!(array.to_vec::<u32>().unwrap(), [7, 8, 9]);
        assert!(array.to_vec::<i32>().unwrap_err().to_string().contains("u4, not"));
    }

    #[test]
    fn pages_are_read_in_their_order() {
        let elements: Vec<u32> = (0..20_000).collect();
        let bytes = bytemuck::cast_slice::<_, u8>(&elements).to_vec();
        let pages = crate::Pages::new(bytes, [(40_000, 40_000), (0, 40_000)]).unwrap();
        let array = Array::new(DType::of::<u32>(), [20_000], Order::C, pages).unwrap();
        assert!(array.to_vec::<u32>().unwrap().into_iter().eq((10_000..20_000).chain(0..10_000)));
    }

    #[test]
    fn impossible_shapes_are_refused() {
        let error =
            |shape: &[usize]| Array::from_vec(shape, vec![0u16; 4]).unwrap_err().to_string();
        assert!(error(&[5]).contains("takes 10 bytes, but its data has 8"));
        assert!(error(&[usize::MAX, 2]).contains("too large"));
        assert!(error(&[0, 1 << 62]).contains("too large"));
        assert!(error(&[1; 65]).contains("64 dimensions"));
    }
}
