//! Puts arrays together from the parts of a message.

use arrow_array::{Array, make_array};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use arrow_data::{ArrayData, BufferSpec, layout};
use arrow_schema::DataType::{self, *};
use arrow_schema::{Field, UnionMode};

use super::parts::Parts;
use super::validation::Validation;
use crate::wire::values::{self, GROW, KEPT, ONCE, REPLACE};

/// One walk over the schema.
pub(super) struct Reader<'a> {
    parts: &'a mut Parts,
    /// The values that are kept for each dictionary. None are within the values of another.
    dictionaries: Option<&'a mut Vec<Option<ArrayData>>>,
    next_dictionary: usize,
    validation: Validation,
}

impl<'a> Reader<'a> {
    pub(super) fn new(
        parts: &'a mut Parts,
        dictionaries: &'a mut Vec<Option<ArrayData>>,
        validation: Validation,
    ) -> Self {
        Self { parts, dictionaries: Some(dictionaries), next_dictionary: 0, validation }
    }

    /// Reads a column, or the child of an array. `len` is its length, if the parent fixes that.
    pub(super) fn child(&mut self, field: &Field, len: Option<usize>) -> Result<ArrayData, String> {
        let checked = self.array(field.data_type()).and_then(|array| match len {
            Some(len) if array.len() != len => {
                Err(format!("it has {} values instead of {len}", array.len()))
            }
            _ => Ok(array),
        });
        checked.map_err(|cause| format!("in field {:?}: {cause}", field.name()))
    }

    fn array(&mut self, data_type: &DataType) -> Result<ArrayData, String> {
        let (len, layout) = (self.parts.count()?, layout(data_type));
        let nulls = match self.parts.number()? {
            0 => None,
            1 if layout.can_contain_null_mask => Some(NullBuffer::new(self.parts.bits(len)?)),
            other => return Err(format!("its validity is of kind {other}")),
        };
        let mut array = ArrayData::builder(data_type.clone()).len(len);

        let has_offsets = matches!(
            data_type,
            Binary | LargeBinary | Utf8 | LargeUtf8 | List(_) | LargeList(_) | Map(..)
        );
        for spec in layout.buffers {
            array = match spec {
                BufferSpec::FixedWidth { byte_width, alignment } => {
                    let size = (len + usize::from(has_offsets)).saturating_mul(byte_width);
                    array.add_buffer(self.parts.sized(size, alignment)?)
                }
                BufferSpec::VariableWidth => array.add_buffer(self.parts.bytes()?),
                BufferSpec::BitMap => {
                    let bits = fit(self.parts.bits(len)?, nulls.as_ref());
                    array.offset(bits.offset()).add_buffer(bits.into_inner())
                }
                BufferSpec::AlwaysNull => array,
            };
        }
        if layout.variadic {
            for _ in 0..self.parts.count()? {
                array = array.add_buffer(self.parts.bytes()?);
            }
        }
        let array = array.nulls(nulls).child_data(self.children(data_type, len)?);
        self.validation.build(array).map_err(|cause| cause.to_string())
    }

    fn children(&mut self, data_type: &DataType, len: usize) -> Result<Vec<ArrayData>, String> {
        Ok(match data_type {
            List(item) | LargeList(item) | ListView(item) | LargeListView(item) | Map(item, _) => {
                vec![self.child(item, None)?]
            }
            FixedSizeList(item, size) => {
                vec![self.child(item, Some(len.saturating_mul(*size as usize)))?]
            }
            Struct(fields) => {
                fields.iter().map(|field| self.child(field, Some(len))).collect::<Result<_, _>>()?
            }
            Union(fields, mode) => {
                let len = (*mode == UnionMode::Sparse).then_some(len);
                fields.iter().map(|(_, field)| self.child(field, len)).collect::<Result<_, _>>()?
            }
            RunEndEncoded(ends, values) => vec![self.child(ends, None)?, self.child(values, None)?],
            Dictionary(_, values) => vec![self.dictionary(values)?],
            _ => Vec::new(),
        })
    }

    fn dictionary(&mut self, data_type: &DataType) -> Result<ArrayData, String> {
        let (mode, index) = (self.parts.number()?, self.next_dictionary);
        self.next_dictionary += 1;
        let mut inner = Reader {
            parts: self.parts,
            dictionaries: None,
            next_dictionary: 0,
            validation: self.validation,
        };
        let kept = self.dictionaries.as_mut().map(|all| {
            all.resize(all.len().max(index + 1), None);
            &mut all[index]
        });
        match (mode, kept) {
            (ONCE, _) => inner.array(data_type),
            (REPLACE, Some(kept)) => Ok(kept.insert(inner.array(data_type)?).clone()),
            (KEPT, Some(Some(kept))) => Ok(kept.clone()),
            (GROW, Some(Some(kept))) if values::can_grow(data_type) => {
                let (old, new) = (make_array(kept.clone()), make_array(inner.array(data_type)?));
                let grown = arrow_select::concat::concat(&[&old, &new]);
                *kept = grown
                    .map_err(|cause| format!("its dictionary cannot grow: {cause}"))?
                    .to_data();
                Ok(kept.clone())
            }
            (KEPT | GROW, Some(None)) => Err("it needs a dictionary that was never sent".into()),
            _ => Err(format!("its dictionary cannot be of mode {mode}")),
        }
    }
}

/// Arrow's validation wants as many bytes of validity as of Boolean values, although each starts at a
/// bit of its own. Values that take more are copied to start at bit 0.
fn fit(values: BooleanBuffer, nulls: Option<&NullBuffer>) -> BooleanBuffer {
    if nulls
        .is_some_and(|nulls| nulls.null_count() > 0 && nulls.buffer().len() < values.inner().len())
    {
        return BooleanBuffer::new(values.sliced(), 0, values.len());
    }
    values
}
