//! Virtual datasets, whose mappings say which box of which other dataset shows where.

use std::collections::BTreeSet;
use std::sync::Arc;

use rust_hdf5::format::messages::virtual_mapping::{
    VirtualMapping, VirtualMappingList, parse_source_name,
};
use rust_hdf5::format::selection::{Hyperslab, HyperslabBlock, Selection};

use super::container::Container;
use super::dataset::{self, Dataset, Form, Opening};
use super::group::require;
use super::is_lasting;
use super::mosaic::{Mosaic, Part, Parts, Pattern, first_part};
use super::object::Object;
use crate::error::{Kind, Result, error, fail};
use crate::index::{Region, element_count};
use crate::limits::MAX_FILE_BYTES;

/// Virtual datasets within virtual datasets. A cycle of them ends here.
const MAX_DEPTH: u32 = 4;

struct Mapping {
    /// `.` is the virtual dataset's own file.
    file: String,
    dataset: String,
    target: Vec<Pattern>,
    /// `None` for the whole dataset, whose shape only its own file knows.
    source: Option<Vec<Pattern>>,
}

struct Mappings {
    container: Container,
    list: Arc<Vec<Mapping>>,
    opening: Opening,
}

/// `form` is what the dataset's header says. `heap_id` tells where its mappings lie.
pub(super) fn open(
    object: &Object,
    mut form: Form,
    heap_id: (u64, u32),
    mut opening: Opening,
) -> Result<Arc<dyn Dataset>> {
    opening.depth += 1;
    if opening.depth > MAX_DEPTH {
        fail!(
            Corrupt,
            "{object}: virtual datasets lead in a circle here, or more than {MAX_DEPTH} deep; \
             correct them"
        );
    }
    let shape = form.grid.shape.clone();
    let list = object
        .container
        .file
        .parsed(object.address, || read_mappings(object, heap_id, &shape))?;
    let mut file_axes = 0;
    for mapping in list.iter() {
        let is_partial = |axis: &usize| mapping.target[*axis] != Pattern::run(0, shape[*axis]);
        let last_partial = (0..shape.len()).rfind(is_partial);
        file_axes = file_axes.max(last_partial.map_or(0, |axis| axis + 1));
    }
    let mappings = Mappings {
        container: object.container.clone(),
        list,
        opening,
    };
    match first_part(&mappings, 0..mappings.list.len() as u64) {
        Ok(Some(part)) => {
            let model = part.form_for(&shape);
            form.grid = model.grid;
            if model.coding.voxel.dtype == form.coding.voxel.dtype {
                form.coding = model.coding;
            }
        }
        Err(error) if error.kind() == Kind::Unsupported || !is_lasting(&error) => {
            return Err(error);
        }
        // Those parts fail when they are read. A chunk that spanned several would fail them all.
        Ok(None) | Err(_) => form.grid.cell[..file_axes.min(1)].fill(1),
    }
    form.check_limits(object)?;
    Ok(Arc::new(Mosaic::new(form, mappings, file_axes)))
}

impl Parts for Mappings {
    fn under(&self, region: &Region) -> Vec<u64> {
        let mut numbers = Vec::new();
        for (number, mapping) in (0..).zip(self.list.iter()) {
            let touches = |axis: usize| {
                let range = region.start[axis]..region.end[axis];
                !mapping.target[axis].numbers_in(range).is_empty()
            };
            if (0..region.rank()).all(touches) {
                numbers.push(number);
            }
        }
        numbers
    }

    fn open(&self, number: u64) -> Result<Option<Part>> {
        let mapping = &self.list[number as usize];
        let container = match &*mapping.file {
            "." => self.container.clone(),
            name => Container::linked(&self.container.file, name)?,
        };
        let object = require(&Object::root(container)?, &mapping.dataset)?;
        let dataset = dataset::open(&object, self.opening)?;
        let source = match &mapping.source {
            Some(source) => source.clone(),
            None => whole(&dataset.form().grid.shape),
        };
        Part::new(object.to_string(), dataset, mapping.target.clone(), source).map(Some)
    }
}

/// The mappings, and the memory that they take.
fn read_mappings(
    object: &Object,
    (heap_address, heap_index): (u64, u32),
    shape: &[u64],
) -> Result<(Vec<Mapping>, usize)> {
    let container = &object.container;
    if heap_address == rust_hdf5::format::UNDEF_ADDR {
        return Ok((Vec::new(), 0));
    }
    let encoded = container.heap_object(heap_address, heap_index)?;
    let stated = container.check(VirtualMappingList::decode(&encoded, container.widths()))?;
    let mut mappings = Vec::new();
    for mapping in &stated.mappings {
        if matches!(mapping.virtual_selection, Selection::None) {
            continue;
        }
        mappings.push(to_mapping(mapping, shape).ok_or_else(|| {
            error!(
                Unsupported,
                "{object}: it is a virtual dataset that grows with its sources, or is not made of \
                 boxes; copy it into a plain dataset"
            )
        })?);
    }
    let bytes = encoded.len() + mappings.len() * 512;
    Ok((mappings, bytes))
}

fn to_mapping(stated: &VirtualMapping, shape: &[u64]) -> Option<Mapping> {
    // A name may hold `%b` for a number that counts up without end, and `%%` for `%`.
    let plain_name = |name: &str| {
        let parsed = parse_source_name(name).ok()?;
        (parsed.nsubs() == 0).then(|| parsed.build(0))
    };
    let target = match &stated.virtual_selection {
        Selection::All => whole(shape),
        selection => to_patterns(selection)?,
    };
    let source = match &stated.source_selection {
        Selection::All => None,
        selection => Some(to_patterns(selection)?),
    };
    if target.len() != shape.len() {
        return None;
    }
    Some(Mapping {
        file: plain_name(&stated.source_file_name)?,
        dataset: plain_name(&stated.source_dset_name)?,
        target,
        source,
    })
}

fn whole(shape: &[u64]) -> Vec<Pattern> {
    shape.iter().map(|len| Pattern::run(0, *len)).collect()
}

/// `None` unless the selection is evenly spaced boxes, and has an end.
fn to_patterns(selection: &Selection) -> Option<Vec<Pattern>> {
    let Selection::Hyperslab { rank, form } = selection else {
        return None;
    };
    let mut patterns = Vec::new();
    for axis in 0..*rank {
        patterns.push(checked(match form {
            Hyperslab::Regular(regular) => Pattern {
                start: *regular.start.get(axis)?,
                stride: *regular.stride.get(axis)?,
                count: *regular.count.get(axis)?,
                block: *regular.block.get(axis)?,
            },
            Hyperslab::Blocks(blocks) => pattern_of_blocks(blocks, axis)?,
        })?);
    }
    if let Hyperslab::Blocks(blocks) = form {
        let mut counts = Vec::new();
        for axis in 0..*rank {
            counts.push(pattern_of_blocks(blocks, axis)?.count);
        }
        if element_count(&counts) != Some(blocks.len() as u64) {
            return None;
        }
    }
    Some(patterns)
}

/// Older files spell out every block of a regular selection, by its first and last voxel.
fn pattern_of_blocks(blocks: &[HyperslabBlock], axis: usize) -> Option<Pattern> {
    let mut spans = BTreeSet::new();
    for block in blocks {
        let (first, last) = (*block.start.get(axis)?, *block.end.get(axis)?);
        spans.insert((first, last.checked_sub(first)?.checked_add(1)?));
    }
    let spans: Vec<_> = spans.into_iter().collect();
    let &(start, block) = spans.first()?;
    let stride = spans.get(1).map_or(block, |(second, _)| second - start);
    let is_regular = spans
        .windows(2)
        .all(|pair| pair[1].0 - pair[0].0 == stride && pair[1].1 == block);
    is_regular.then_some(Pattern {
        start,
        stride,
        count: spans.len() as u64,
        block,
    })
}

/// The pattern with touching blocks joined, if it keeps the rules of a [`Pattern`].
fn checked(pattern: Pattern) -> Option<Pattern> {
    let gaps = pattern.count.checked_sub(1)?.checked_mul(pattern.stride)?;
    let extent = gaps.checked_add(pattern.block)?;
    if pattern.block == 0 || pattern.start.checked_add(extent)? > MAX_FILE_BYTES {
        return None;
    }
    if pattern.count == 1 || pattern.stride == pattern.block {
        return Some(Pattern::run(pattern.start, extent));
    }
    (pattern.stride > pattern.block).then_some(pattern)
}
