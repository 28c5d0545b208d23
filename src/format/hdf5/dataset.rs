//! What all datasets have in common, and those whose voxels lie in their own file.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use rust_hdf5::format::UNDEF_ADDR;
use rust_hdf5::format::messages::data_layout::DataLayoutMessage;
use rust_hdf5::format::messages::dataspace::DataspaceMessage;
use rust_hdf5::format::messages::datatype::DatatypeMessage;
use rust_hdf5::format::messages::fill_value::FillValueMessage;
use rust_hdf5::format::messages::filter::FilterPipeline;
use rust_hdf5::format::messages::{
    MSG_DATA_LAYOUT, MSG_DATASPACE, MSG_DATATYPE, MSG_EXTERNAL_FILE_LIST, MSG_FILL_VALUE,
    MSG_FILL_VALUE_OLD, MSG_FILTER_PIPELINE,
};

use super::chunk_index::{ChunkIndex, StoredChunk};
use super::datatype::{VoxelType, describe};
use super::filters::{ALL_SKIPPED, Coding, max_stored_len};
use super::object::Object;
use super::virtual_dataset;
use crate::error::{Result, error, fail};
use crate::format::{Description, SourceFile};
use crate::index::{Grid, Position, Region};

/// A dataset that is not stored in chunks is read in runs of at most this length.
const RUN_BYTES: u64 = 1 << 20;

/// A chunk of this size or less is not worth a request to a server.
const TINY_CHUNK_BYTES: u64 = 512;

/// The size, the chunks and the voxels of a dataset.
#[derive(Clone, Debug)]
pub(super) struct Form {
    pub(super) grid: Grid,
    pub(super) coding: Coding,
    /// One little-endian voxel.
    pub(super) fill: Vec<u8>,
}

impl Form {
    pub(super) fn describe(&self, format: &'static str) -> Description {
        let mut description = Description::new(format, self.grid.clone(), self.coding.voxel.dtype);
        description.chunks_per_object = None;
        description.fill = self.fill.clone();
        description.codec = self.coding.name();
        description
    }

    /// The arithmetic on a dataset relies on this having passed.
    pub(super) fn check_limits(&self, object: &Object) -> Result<()> {
        let checked = self.describe("hdf5").check_limits();
        checked.map_err(|error| error.within(object))
    }

    pub(super) fn item_size(&self) -> usize {
        self.coding.voxel.dtype.size()
    }

    pub(super) fn chunk_bytes(&self) -> usize {
        self.grid.cell.iter().product::<u64>() as usize * self.item_size()
    }
}

pub(super) trait Dataset: Send + Sync {
    fn form(&self) -> &Form;

    /// The chunks as the form's coding decodes them. `None` is a chunk that was never written, and
    /// an inner error concerns that chunk alone.
    fn fetch(&self, chunks: &[Position]) -> Result<Vec<Result<Option<Bytes>>>>;

    /// Adds the files that hold the voxels of `region`, but for those that cannot be found.
    fn add_files(&self, region: &Region, files: &mut Vec<Arc<SourceFile>>) -> Result<()>;

    /// Chunks that agree along this many leading axes come from the same files.
    fn file_axes(&self) -> usize;

    /// Makes the next read look for the linked files again.
    fn forget_links(&self);
}

/// How a dataset is to be opened.
#[derive(Clone, Copy, Default)]
pub(super) struct Opening {
    /// Signed integers stand for unsigned ones, as Java programs write them.
    pub(super) as_unsigned: bool,
    /// The virtual datasets that lead to this one.
    pub(super) depth: u32,
}

pub(super) fn open(object: &Object, opening: Opening) -> Result<Arc<dyn Dataset>> {
    if !object.is_dataset() {
        fail!(Unsupported, "{object}: it is not a dataset");
    }
    let incomplete = || {
        let cause = format_args!("'{}' lacks its shape or its type", object.path);
        object.container.damaged(cause)
    };
    let space = object.message(MSG_DATASPACE, DataspaceMessage::decode)?;
    let space = space.ok_or_else(incomplete)?;
    let datatype = object.message(MSG_DATATYPE, DatatypeMessage::decode)?;
    let datatype = datatype.ok_or_else(incomplete)?;
    let Some(mut voxel) = VoxelType::of(&datatype) else {
        let name = describe(&datatype);
        fail!(
            Unsupported,
            "{object}: its dtype ({name}) is not a number that slicefs can show"
        );
    };
    if opening.as_unsigned {
        voxel = voxel.unsigned();
    }
    if space.is_null() {
        fail!(Unsupported, "{object}: it is empty, and has no shape");
    }
    if object.has(MSG_EXTERNAL_FILE_LIST) {
        fail!(
            Unsupported,
            "{object}: its voxels lie in external raw files; rewrite it with `h5repack -l CONTI`"
        );
    }
    let pipeline = object.message(MSG_FILTER_PIPELINE, |body, _| FilterPipeline::decode(body))?;
    let filters = pipeline.map_or(Vec::new(), |pipeline| pipeline.filters);
    let mut form = Form {
        grid: Grid::new(&space.dims, &run_shape(&space.dims, voxel.dtype.size())),
        coding: Coding::new(voxel, &filters).map_err(|error| error.within(object))?,
        fill: read_fill(object, voxel)?,
    };
    form.check_limits(object)?;

    let layout = read_layout(object)?;
    let leaves_edges_unfiltered = layout.dont_filter_partial_bound_chunks();
    let (cell, kind, address, single) = match layout {
        DataLayoutMessage::Virtual {
            heap_address,
            heap_index,
            ..
        } => return virtual_dataset::open(object, form, (heap_address, heap_index), opening),
        DataLayoutMessage::Contiguous { address, size, .. } => {
            return Unchunked::open(object, form, Voxels::InFile(address), size);
        }
        DataLayoutMessage::Compact { data, .. } => {
            let len = data.len() as u64;
            return Unchunked::open(object, form, Voxels::InHeader(data.into()), len);
        }
        DataLayoutMessage::ChunkedV3 {
            chunk_dims,
            b_tree_address,
        } => (chunk_dims, None, b_tree_address, None),
        DataLayoutMessage::ChunkedV4 {
            chunk_dims,
            index_type,
            index_address,
            single_chunk_filter,
            ..
        } => (
            chunk_dims,
            Some(index_type),
            index_address,
            single_chunk_filter,
        ),
    };
    // The chunk's shape ends in the size of a voxel.
    let max_shape = space.max_dims.as_ref().unwrap_or(&space.dims);
    form.grid.cell = match cell.split_last() {
        Some((&size, cell)) if size == form.item_size() as u64 && cell.len() == max_shape.len() => {
            cell.into()
        }
        _ => return Err(incomplete()),
    };
    form.check_limits(object)?;
    let index = ChunkIndex {
        container: object.container.clone(),
        kind,
        address,
        single,
        cell: form.grid.cell.clone(),
        max_shape: max_shape[..].into(),
        chunk_bytes: form.chunk_bytes() as u64,
    };
    Ok(Arc::new(Chunked {
        form,
        index,
        leaves_edges_unfiltered,
    }))
}

fn read_layout(object: &Object) -> Result<DataLayoutMessage> {
    let container = &object.container;
    let body = object.bodies(MSG_DATA_LAYOUT).next().transpose()?;
    match body.as_deref().unwrap_or_default() {
        // Before HDF5 1.6 a contiguous layout stated no size, and the crate then gives no address.
        [version @ (1 | 2), _rank, 1, _, _, _, _, _, address @ ..] => Ok(
            DataLayoutMessage::contiguous(*version, container.address_in(address)?, u64::MAX),
        ),
        body => {
            let decoded = DataLayoutMessage::decode(body, container.widths());
            Ok(container.check(decoded)?.0)
        }
    }
}

fn read_fill(object: &Object, voxel: VoxelType) -> Result<Vec<u8>> {
    let stated = match object.message(MSG_FILL_VALUE, |body, _| FillValueMessage::decode(body))? {
        Some(message) => message.fill_value,
        // The old message is a length of four bytes, the value, and padding.
        None => object.message(MSG_FILL_VALUE_OLD, |body, _| {
            let value = body.get(4..4 + voxel.dtype.size());
            let value = value.filter(|_| body[..4] != [0; 4]).unwrap_or_default();
            Ok((value.to_vec(), body.len()))
        })?,
    };
    let mut fill = stated.unwrap_or_default();
    if fill.is_empty() {
        fill.resize(voxel.dtype.size(), 0);
    }
    if fill.len() != voxel.dtype.size() {
        return Err(object.container.damaged("a fill value has the wrong size"));
    }
    voxel.to_little_endian(&mut fill);
    Ok(fill)
}

/// The chunk shape for voxels that lie in C order: each chunk is then one run of bytes.
fn run_shape(shape: &[u64], item_size: usize) -> Position {
    let mut cell: Position = shape.iter().map(|_| 1).collect();
    let mut room = RUN_BYTES / item_size as u64;
    for axis in (0..shape.len()).rev() {
        let len = shape[axis].max(1);
        if len > room {
            cell[axis] = len.div_ceil(len.div_ceil(room));
            break;
        }
        cell[axis] = len;
        room /= len;
    }
    cell
}

/// Where a chunk lies in the file, if it was written, and what else it takes to decode it.
type Found<T> = Result<Option<(Range<u64>, T)>>;

/// Reads the chunks that have a range, and has `finish` make each ready for decoding.
fn read_ranges<T>(
    file: &SourceFile,
    found: Vec<Found<T>>,
    finish: impl Fn(Bytes, T) -> Bytes,
) -> Result<Vec<Result<Option<Bytes>>>> {
    let mut ranges = Vec::new();
    for place in &found {
        ranges.push(match place {
            Ok(Some((range, _))) => range.clone(),
            _ => 0..0,
        });
    }
    let mut chunks = Vec::new();
    for (place, bytes) in found.into_iter().zip(file.read_chunks(&ranges)?) {
        chunks.push(match place {
            Ok(Some((_, detail))) => bytes.map(|bytes| Some(finish(bytes, detail))),
            Ok(None) => Ok(None),
            Err(error) => Err(error),
        });
    }
    Ok(chunks)
}

struct Chunked {
    form: Form,
    index: ChunkIndex,
    leaves_edges_unfiltered: bool,
}

impl Chunked {
    /// The chunk's bytes in the file, and the filters that were skipped for it.
    fn locate(&self, chunk: &[u64]) -> Found<u32> {
        let Some(StoredChunk {
            address,
            len,
            mut skipped_filters,
        }) = self.index.find(chunk)?
        else {
            return Ok(None);
        };
        let (grid, container) = (&self.form.grid, &self.index.container);
        if len > max_stored_len(self.index.chunk_bytes) {
            return Err(container.damaged(format_args!("chunk {chunk:?} claims {len} bytes")));
        }
        if self.leaves_edges_unfiltered && grid.region(chunk).shape() != grid.cell {
            skipped_filters = ALL_SKIPPED;
        }
        Ok(Some((container.range(address, len), skipped_filters)))
    }
}

impl Dataset for Chunked {
    fn form(&self) -> &Form {
        &self.form
    }

    fn fetch(&self, chunks: &[Position]) -> Result<Vec<Result<Option<Bytes>>>> {
        let mut found = Vec::new();
        for chunk in chunks {
            match self.locate(chunk) {
                Err(error) if !super::is_lasting(&error) => return Err(error),
                place => found.push(place),
            }
        }
        let (file, coding) = (&self.index.container.file, &self.form.coding);
        if !file.storage().is_remote() || self.index.chunk_bytes > TINY_CHUNK_BYTES {
            return read_ranges(file, found, |bytes, mask| coding.with_mask(bytes, mask));
        }
        // They are read as the file's structure is, in cached blocks that hold many.
        let mut fetched = Vec::new();
        for place in found {
            fetched.push(match place {
                Ok(Some((range, mask))) => match file.read(range) {
                    Err(error) if !super::is_lasting(&error) => return Err(error),
                    read => read.map(|bytes| Some(coding.with_mask(bytes, mask))),
                },
                Ok(None) => Ok(None),
                Err(error) => Err(error),
            });
        }
        Ok(fetched)
    }

    fn add_files(&self, _region: &Region, files: &mut Vec<Arc<SourceFile>>) -> Result<()> {
        files.push(self.index.container.file.clone());
        Ok(())
    }

    fn file_axes(&self) -> usize {
        0
    }

    fn forget_links(&self) {}
}

/// A contiguous or a compact dataset.
struct Unchunked {
    form: Form,
    object: Object,
    voxels: Voxels,
}

enum Voxels {
    InFile(u64),
    InHeader(Bytes),
}

impl Unchunked {
    fn open(object: &Object, form: Form, voxels: Voxels, len: u64) -> Result<Arc<dyn Dataset>> {
        let needed = Region::whole(&form.grid.shape).count() * form.item_size() as u64;
        let is_written = !matches!(voxels, Voxels::InFile(UNDEF_ADDR));
        if form.coding.is_filtered() || (is_written && len < needed) {
            return Err(error!(
                Corrupt,
                "{object}: what is stored does not fit its shape; restore the file"
            ));
        }
        Ok(Arc::new(Self {
            form,
            object: object.clone(),
            voxels,
        }))
    }

    /// Where a chunk lies among the dataset's bytes.
    fn run(&self, chunk: &[u64]) -> Range<u64> {
        let (region, item_size) = (self.form.grid.region(chunk), self.form.item_size() as u64);
        let start = Region::whole(&self.form.grid.shape).number_of(&region.start) * item_size;
        start..start + region.count() * item_size
    }

    /// The last run along an axis is shorter than a chunk.
    fn padded(&self, run: Bytes) -> Bytes {
        if run.len() == self.form.chunk_bytes() {
            return run;
        }
        let mut padded = Vec::from(run);
        padded.resize(self.form.chunk_bytes(), 0);
        padded.into()
    }
}

impl Dataset for Unchunked {
    fn form(&self) -> &Form {
        &self.form
    }

    fn fetch(&self, chunks: &[Position]) -> Result<Vec<Result<Option<Bytes>>>> {
        let container = &self.object.container;
        let runs = chunks.iter().map(|chunk| self.run(chunk));
        match &self.voxels {
            Voxels::InFile(UNDEF_ADDR) => Ok(vec![Ok(None); chunks.len()]),
            Voxels::InFile(address) => {
                let in_file = |run: Range<u64>| {
                    let start = address.saturating_add(run.start);
                    Ok(Some((container.range(start, run.end - run.start), ())))
                };
                let found = runs.map(in_file).collect();
                read_ranges(&container.file, found, |bytes, ()| self.padded(bytes))
            }
            Voxels::InHeader(bytes) => {
                let cut = |run: Range<u64>| bytes.slice(run.start as usize..run.end as usize);
                Ok(runs.map(|run| Ok(Some(self.padded(cut(run))))).collect())
            }
        }
    }

    fn add_files(&self, _region: &Region, files: &mut Vec<Arc<SourceFile>>) -> Result<()> {
        files.push(self.object.container.file.clone());
        Ok(())
    }

    fn file_axes(&self) -> usize {
        0
    }

    fn forget_links(&self) {}
}
