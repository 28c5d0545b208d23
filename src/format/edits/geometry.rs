//! The shape, type and chunks of a dataset's edits, and the `zarr.json` that states them.

use serde_json::{Value, json};

use crate::error::{Result, fail};
use crate::format::metadata::field;
use crate::format::{Array, Description, Place, zarr};
use crate::index::{Dtype, Grid, Position};

const MOST_CHUNKS_IN_SHARD: u64 = 1024;
const MOST_CHUNKS_ALONG_AXIS: u64 = 32;

/// What the edits of a dataset depend on.
#[derive(Clone)]
pub(super) struct Geometry {
    pub(super) grid: Grid,
    pub(super) dtype: Dtype,
    pub(super) chunks_per_shard: Position,
    voxel_offset: Vec<i64>,
    axes: Vec<String>,
}

impl Geometry {
    pub(super) fn of(original: &dyn Array) -> Self {
        let description = original.description();
        let mut chunks_per_shard = original.chunks_read_together();
        let mut room = MOST_CHUNKS_IN_SHARD;
        for count in chunks_per_shard.iter_mut().rev() {
            let mut candidates = (1..=room.min(MOST_CHUNKS_ALONG_AXIS)).rev();
            *count = candidates.find(|it| count.is_multiple_of(*it)).unwrap_or(1);
            room /= *count;
        }
        let axes = &description.axes;
        Self {
            grid: description.grid.clone(),
            dtype: description.dtype,
            chunks_per_shard,
            voxel_offset: axes.iter().map(|axis| axis.voxel_offset).collect(),
            axes: axes.iter().map(|axis| axis.name.clone()).collect(),
        }
    }

    /// Where the dataset's first voxel lies in the array. It is 0 unless the original's chunks
    /// start before the dataset, as in WKW.
    fn start(&self) -> Position {
        let shards = self.grid.coarsened(&self.chunks_per_shard);
        let offsets = shards.offset.iter().zip(&shards.cell);
        offsets.map(|(offset, len)| offset % len).collect()
    }

    pub(super) fn document(&self) -> Value {
        let with_pair = |lengths: &[u64]| [&[2], lengths].concat();
        let start = self.start();
        let ends = start.iter().zip(&self.grid.shape);
        let shape: Position = ends.map(|(start, len)| start + len).collect();
        let shard = self.grid.coarsened(&self.chunks_per_shard).cell;
        let names = [&["value_or_mask".to_owned()], &self.axes[..]].concat();
        let fill = match self.dtype.kind() {
            'b' => json!(false),
            'c' => json!([0, 0]),
            _ => json!(0),
        };
        let bytes = json!({"name": "bytes", "configuration": {"endian": "little"}});
        let zstd = json!({"name": "zstd", "configuration": {"level": 1, "checksum": true}});
        json!({
            "zarr_format": 3,
            "node_type": "array",
            "shape": with_pair(&shape),
            "data_type": self.dtype.name(),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": with_pair(&shard)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": fill,
            "codecs": [{"name": "sharding_indexed", "configuration": {
                "chunk_shape": with_pair(&self.grid.cell),
                "codecs": [bytes, zstd],
                "index_codecs": [bytes, {"name": "crc32c"}],
                "index_location": "end",
            }}],
            "attributes": {
                "start": start,
                "source_shape": self.grid.shape,
                "source_grid_offset": self.grid.offset,
                "source_voxel_offset": self.voxel_offset,
            },
            "dimension_names": names,
        })
    }

    /// The inverse of [`Self::document`], which it holds the document to.
    pub(super) fn parse(document: &Value, place: Place) -> Result<Self> {
        let array = zarr::array_of(place, document)?;
        let (description, attributes) = (array.description(), &document["attributes"]);
        let after_first = |list: &[u64]| Position::from(list.get(1..).unwrap_or_default());
        let geometry = Self {
            grid: Grid {
                shape: field(attributes, "source_shape")?,
                cell: after_first(&description.grid.cell),
                offset: field(attributes, "source_grid_offset")?,
            },
            dtype: description.dtype,
            chunks_per_shard: after_first(&array.chunks_read_together()),
            voxel_offset: field(attributes, "source_voxel_offset")?,
            axes: (field::<Vec<String>>(document, "dimension_names")?.into_iter())
                .skip(1)
                .collect(),
        };
        Description::new("zarr3", geometry.grid.clone(), geometry.dtype).check_limits()?;
        let (expected, rank) = (geometry.document(), geometry.grid.shape.len());
        let fields = ["shape", "chunk_key_encoding", "fill_value", "codecs"];
        if fields.iter().any(|name| document[name] != expected[name])
            || [geometry.axes.len(), geometry.voxel_offset.len()] != [rank; 2]
        {
            fail!(Corrupt, "another program has changed it; restore it");
        }
        Ok(geometry)
    }

    /// What has changed in `original` so that edits with this geometry no longer fit. Growth has not.
    pub(super) fn misfit(&self, original: &dyn Array) -> Option<String> {
        let (then, now) = (&self.grid, Self::of(original));
        let lengths = then.shape.iter().zip(&now.grid.shape);
        let together = original.chunks_read_together();
        let mut counts = together.iter().zip(&self.chunks_per_shard);
        let (what, then, now) = if self.dtype != now.dtype {
            ("type", json!(self.dtype.name()), json!(now.dtype.name()))
        } else if then.shape.len() != now.grid.shape.len() || lengths.clone().any(|(a, b)| a > b) {
            ("shape", json!(then.shape), json!(now.grid.shape))
        } else if then.cell != now.grid.cell {
            ("chunk shape", json!(then.cell), json!(now.grid.cell))
        } else if self.voxel_offset != now.voxel_offset {
            ("offset", json!(self.voxel_offset), json!(now.voxel_offset))
        } else if then.offset != now.grid.offset {
            ("offset", json!(then.offset), json!(now.grid.offset))
        } else if counts.any(|(theirs, ours)| !theirs.is_multiple_of(*ours)) {
            let ours = json!(self.chunks_per_shard);
            ("number of chunks in a shard", ours, json!(together))
        } else {
            return None;
        };
        Some(format!("its {what} was {then} and is now {now}"))
    }
}
