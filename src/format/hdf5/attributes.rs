//! The attributes of a group or a dataset, as texts and numbers.

use std::sync::Arc;

use rust_hdf5::format::dense_attr::read_dense_attributes;
use rust_hdf5::format::global_heap::{decode_vlen_reference, vlen_reference_size};
use rust_hdf5::format::messages::attr_info::AttributeInfoMessage;
use rust_hdf5::format::messages::attribute::{AttributeEntry, AttributeMessage};
use rust_hdf5::format::messages::datatype::DatatypeMessage;
use rust_hdf5::format::messages::{MSG_ATTR_INFO, MSG_ATTRIBUTE};

use super::datatype::{VoxelType, numbers};
use super::object::Object;
use crate::error::{Error, Result, error};
use crate::limits::MAX_RANK;

/// The memory that an attribute takes beyond its value.
const ATTRIBUTE_BYTES: usize = 512;

pub(super) struct Attributes {
    owner: Object,
    entries: Arc<Vec<AttributeEntry>>,
}

impl Attributes {
    pub(super) fn of(owner: &Object) -> Result<Self> {
        let (container, widths) = (&owner.container, owner.container.widths());
        let entries = container.file.parsed(owner.address, || {
            let mut entries = Vec::new();
            for body in owner.bodies(MSG_ATTRIBUTE) {
                entries.push(container.check(AttributeEntry::parse(&body?, widths))?);
            }
            if let Some(info) = owner.message(MSG_ATTR_INFO, AttributeInfoMessage::decode)?
                && info.is_dense()
            {
                let dense = container.walk(|reader| read_dense_attributes(&info, widths, reader));
                entries.extend(dense?);
            }
            let values = entries.iter().filter_map(AttributeEntry::readable);
            let value_bytes: usize = values.map(|attribute| attribute.data.len()).sum();
            let bytes = value_bytes + entries.len() * ATTRIBUTE_BYTES;
            Ok((entries, bytes))
        })?;
        Ok(Self {
            owner: owner.clone(),
            entries,
        })
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.entries.iter().any(|entry| entry.name() == name)
    }

    /// One text. Imaris stores a text as an array of single characters.
    pub(super) fn text(&self, name: &str) -> Result<Option<String>> {
        match self.get(name)? {
            Some(attribute)
                if matches!(attribute.datatype, DatatypeMessage::FixedString { .. }) =>
            {
                Ok(Some(to_text(&attribute.data)))
            }
            _ => Ok(self.texts(name)?.map(|texts| texts.concat())),
        }
    }

    /// A list of texts, such as one for each axis.
    pub(super) fn texts(&self, name: &str) -> Result<Option<Vec<String>>> {
        let Some(attribute) = self.get(name)? else {
            return Ok(None);
        };
        let texts = match attribute.datatype {
            DatatypeMessage::FixedString { size, .. } if size > 0 => {
                let elements = attribute.data.chunks(size as usize);
                elements.map(to_text).collect()
            }
            DatatypeMessage::VarLenString { .. } => {
                let elements = self.heap_elements(attribute)?;
                elements.iter().map(|bytes| to_text(bytes)).collect()
            }
            _ => return Err(self.unusable(name, "is not text")),
        };
        Ok(Some(texts))
    }

    /// Numbers, whether they are stored as such or, as in Imaris, as text with spaces between.
    pub(super) fn numbers(&self, name: &str) -> Result<Option<Vec<f64>>> {
        let Some(attribute) = self.get(name)? else {
            return Ok(None);
        };
        if let Some(kind) = VoxelType::of(&attribute.datatype) {
            let mut values = attribute.data.clone();
            kind.to_little_endian(&mut values);
            return Ok(Some(numbers(kind.dtype, &values)));
        }
        let text = self.text(name)?.unwrap_or_default();
        match text.split_whitespace().map(str::parse).collect() {
            Ok(numbers) => Ok(Some(numbers)),
            Err(_) => Err(self.unusable(name, "is not a number")),
        }
    }

    /// For each element of a list of lists of references, the address of the first object.
    pub(super) fn first_references(&self, name: &str) -> Result<Option<Vec<Option<u64>>>> {
        let Some(attribute) = self.get(name)? else {
            return Ok(None);
        };
        if !matches!(attribute.datatype, DatatypeMessage::VarLenSequence { .. }) {
            return Err(self.unusable(name, "is not a list of references"));
        }
        let lists = self.heap_elements(attribute)?;
        let first = |list: &Vec<u8>| self.owner.container.address_in(list).ok();
        Ok(Some(lists.iter().map(first).collect()))
    }

    pub(super) fn unusable(&self, name: &str, reason: &str) -> Error {
        error!(
            Corrupt,
            "{}: its attribute '{name}' {reason}; correct it", self.owner
        )
    }

    fn get(&self, name: &str) -> Result<Option<&AttributeMessage>> {
        let Some(entry) = self.entries.iter().find(|entry| entry.name() == name) else {
            return Ok(None);
        };
        match entry.decoded() {
            Ok(attribute) => Ok(Some(attribute)),
            Err(cause) => Err(self.unusable(name, &format!("cannot be read ({cause})"))),
        }
    }

    /// The elements of a variable-length attribute, which lie in the global heap.
    fn heap_elements(&self, attribute: &AttributeMessage) -> Result<Vec<Vec<u8>>> {
        let (container, widths) = (&self.owner.container, self.owner.container.widths());
        let references = attribute.data.chunks(vlen_reference_size(widths));
        // No attribute that we read has more than an element for each axis.
        if references.len() > MAX_RANK {
            return Err(self.unusable(&attribute.name, "is too long"));
        }
        let mut elements = Vec::new();
        for reference in references {
            let (len, address, index) =
                container.check(decode_vlen_reference(reference, widths))?;
            elements.push(match len {
                0 => Vec::new(),
                _ => container.heap_object(address, index)?,
            });
        }
        Ok(elements)
    }
}

fn to_text(padded: &[u8]) -> String {
    let bytes = padded.split(|byte| *byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(bytes).trim().to_owned()
}
