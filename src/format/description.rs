//! What every format says about a dataset, and the limits that all are held to.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::Value;

use super::json;
use crate::error::{Error, Kind, Result, fail};
use crate::index::{Axis, Channel, Dtype, Grid, Position, Region, element_count};
use crate::limits::{MAX_CHUNK_BYTES, MAX_CHUNKS_PER_OBJECT, MAX_FILE_BYTES, MAX_RANK};

/// All lists are slowest axis first, in the order that the mount shows.
#[derive(Clone, Debug)]
pub(crate) struct Description {
    /// `zarr2`, `zarr3`, `n5`, `wkw`, `precomputed`, `hub`, or that of a container file.
    pub(crate) format: &'static str,
    /// The shape, cut into the chunks that are decoded as one.
    pub(crate) grid: Grid,
    /// Chunks per stored object along each axis; `None` where a hash scatters them over objects.
    pub(crate) chunks_per_object: Option<Position>,
    pub(crate) dtype: Dtype,
    /// One little-endian voxel: what an absent chunk reads as.
    pub(crate) fill: Vec<u8>,
    pub(crate) axes: Vec<Axis>,
    /// For people, such as `zstd` or `delta+blosc(lz4)`.
    pub(crate) codec: String,
    /// Everything beyond the fields above that decides where chunks lie and what their bytes
    /// mean, in a form that is the same on every run and ignores attributes.
    pub(crate) encoding: String,
    /// Why the dataset cannot be written, such as a lossy codec.
    pub(crate) read_only_reason: Option<String>,
    /// What the store states about the voxels, their axes or their size, and is not honoured.
    pub(crate) warning: Option<String>,
    /// Edge chunks may hold someone's voxels outside the shape, which a write has to keep.
    pub(crate) keeps_outside: bool,
    /// The part that holds data, where the store says that it is less than the shape.
    pub(crate) data_region: Option<Region>,
    /// Set when this is one level of a pyramid.
    pub(crate) pyramid: Option<Pyramid>,
    /// The values are object ids, which must not be averaged.
    pub(crate) is_labels: bool,
    /// One for each index of the axis `c`, or one if there is no such axis. Empty if none is stated.
    pub(crate) channels: Vec<Channel>,
    /// For a ragged array, how many leading axes number its samples.
    pub(crate) sample_rank: Option<usize>,
    /// Why its metadata must not be changed, so that it can neither grow nor gain levels.
    pub(crate) fixed_metadata_reason: Option<String>,
    /// The key of an edge chunk states its extent, and so changes when the dataset grows.
    pub(crate) keys_state_extent: bool,
    /// Its metadata holds the largest id in it, which writes have to keep up to date.
    pub(crate) tracks_largest_id: bool,
}

/// The levels of a multiscale image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pyramid {
    /// The storage key of each level's directory, finest first.
    pub(crate) levels: Vec<String>,
    /// Which of them this dataset is.
    pub(crate) level: usize,
}

/// The reason not to change metadata of this version.
pub(super) fn later_version(version: impl Display) -> String {
    format!("its metadata is {version}, a version that this slicefs does not know")
}

impl Description {
    /// An uncalibrated, unsharded, writable dataset that is filled with zeros.
    pub(crate) fn new(format: &'static str, grid: Grid, dtype: Dtype) -> Self {
        Self {
            format,
            chunks_per_object: Some(grid.shape.iter().map(|_| 1).collect()),
            dtype,
            fill: vec![0; dtype.size()],
            axes: Axis::defaults(grid.shape.len()),
            grid,
            codec: String::new(),
            encoding: String::new(),
            read_only_reason: None,
            warning: None,
            keeps_outside: false,
            data_region: None,
            pyramid: None,
            is_labels: false,
            channels: Vec::new(),
            sample_rank: None,
            fixed_metadata_reason: None,
            keys_state_extent: false,
            tracks_largest_id: false,
        }
    }

    /// Adds to the warning.
    pub(crate) fn warn(&mut self, text: impl Display) {
        let text = text.to_string();
        match &mut self.warning {
            Some(warning) if warning.contains(&text) => {}
            Some(warning) => *warning = format!("{warning}. Also, {text}"),
            None => self.warning = Some(text),
        }
    }

    /// For metadata of a later version than slicefs knows, such as `OME-Zarr 0.9`.
    pub(super) fn note_later_version(&mut self, version: impl Display) {
        let reason = later_version(version);
        self.warn(format_args!(
            "{reason}; it is read as the last known one, so check its axes and sizes"
        ));
        self.fixed_metadata_reason = Some(reason);
    }

    /// The object that holds `chunk`, for a format whose objects are boxes of chunks.
    pub(crate) fn object_of(&self, chunk: &[u64]) -> Position {
        let factors = self.chunks_per_object.as_deref().unwrap_or_default();
        debug_assert_eq!(factors.len(), chunk.len());
        let indexes = chunk.iter().zip(factors);
        indexes.map(|(index, factor)| index / factor).collect()
    }

    /// For a group's document that cannot be read. Trouble that may pass is no reason to show other axes.
    pub(super) fn do_without(&mut self, error: Error) -> Result<()> {
        match error.kind() {
            Kind::Io => return Err(error),
            Kind::Denied => {}
            _ => self.warn(format_args!(
                "{error} (no axes or calibration are taken from it)"
            )),
        }
        Ok(())
    }

    /// The voxel size in `stated`, the value of `field`. One that is there and of no use gives a warning.
    pub(super) fn voxel_size(
        &mut self,
        stated: &Value,
        field: &str,
        count: RangeInclusive<usize>,
    ) -> Option<Vec<f64>> {
        let steps = json::lengths(stated).filter(|steps| count.contains(&steps.len()));
        if steps.is_none() && !stated.is_null() {
            self.warn(format_args!(
                "the voxel size \"{field}\": {:.100} is not a number above zero for each axis, and is not used; correct it",
                stated.to_string()
            ));
        }
        steps
    }

    pub(crate) fn shape(&self) -> &[u64] {
        &self.grid.shape
    }

    /// Of one decoded chunk. Meaningful once [`Self::check_limits`] has passed.
    pub(crate) fn chunk_bytes(&self) -> usize {
        self.grid.cell.iter().product::<u64>() as usize * self.dtype.size()
    }

    /// The grid whose cells are stored objects, where they are boxes.
    pub(crate) fn object_grid(&self) -> Option<Grid> {
        self.chunks_per_object
            .as_ref()
            .map(|factors| self.grid.coarsened(factors))
    }

    /// Differs whenever voxels that were addressed under the old metadata must not be used.
    /// Journals of version 1 store it, so its spelling is part of their format.
    pub(crate) fn fingerprint(&self) -> String {
        self.spell_layout(Some(self.shape()))
    }

    /// Like [`Self::fingerprint`], but the same when the dataset has grown.
    pub(crate) fn layout(&self) -> String {
        self.spell_layout(None)
    }

    fn spell_layout(&self, shape: Option<&[u64]>) -> String {
        let fields = serde_json::json!([
            self.format,
            shape,
            self.grid.cell,
            self.grid.offset,
            self.chunks_per_object.as_deref().unwrap_or_default(),
            self.dtype.name(),
            self.fill,
            self.encoding
        ]);
        fields.to_string()
    }

    /// Everything above `format` relies on this having passed.
    pub(crate) fn check_limits(&self) -> Result<()> {
        let Grid {
            shape,
            cell,
            offset,
        } = &self.grid;
        if shape.len() > MAX_RANK {
            fail!(
                Unsupported,
                "its rank of {} is over the limit of {MAX_RANK} axes",
                shape.len()
            );
        }
        if [cell.len(), offset.len(), self.axes.len()] != [shape.len(); 3] || cell.contains(&0) {
            fail!(
                Corrupt,
                "its chunk shape {cell:?} needs one length above zero for each axis of its shape {shape:?}"
            );
        }
        let bytes = |shape: &[u64]| element_count(shape)?.checked_mul(self.dtype.size() as u64);
        if bytes(cell).is_none_or(|bytes| bytes > MAX_CHUNK_BYTES) {
            fail!(
                Unsupported,
                "its chunks of {cell:?} are over the limit of {MAX_CHUNK_BYTES} bytes; rechunk it"
            );
        }
        let extents: Position = shape.iter().map(|len| *len.max(&1)).collect();
        if bytes(&extents).is_none_or(|bytes| bytes > MAX_FILE_BYTES)
            || offset.iter().any(|at| *at > MAX_FILE_BYTES / 2)
        {
            fail!(
                Unsupported,
                "its shape {shape:?} is over the limit of {MAX_FILE_BYTES} bytes for a file"
            );
        }
        if let Some(factors) = &self.chunks_per_object
            && element_count(factors)
                .is_none_or(|count| count == 0 || count > MAX_CHUNKS_PER_OBJECT)
        {
            fail!(
                Unsupported,
                "its shards of {factors:?} chunks are outside the limit of 1 to {MAX_CHUNKS_PER_OBJECT} chunks"
            );
        }
        Ok(())
    }
}
