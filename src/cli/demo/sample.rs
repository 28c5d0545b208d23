//! The sample volume: packed cells with bright membranes and nuclei, as OME-Zarr.

use std::path::Path;

use ndarray::Array3;
use serde_json::{Value, json};

use crate::error::{IoContext, Result, error};
use crate::{Selection, Store};

/// Along z, y and x.
pub(super) const SHAPE: [usize; 3] = [64, 256, 256];
const VOXEL_MICROMETERS: [f32; 3] = [0.5, 0.25, 0.25];
/// Space is cut into cubes of this many micrometres, and each holds one cell's centre.
const CUBE: f32 = 10.0;
const CUBES: [usize; 3] = [5, 8, 8];
/// No cell extends further from its centre, in micrometres.
const REACH: f32 = 9.5;

pub(super) fn write(store: &Path) -> Result<()> {
    let names = ["z", "y", "x"];
    let axes = names.map(|name| json!({"name": name, "type": "space", "unit": "micrometer"}));
    let scale = json!({"type": "scale", "scale": VOXEL_MICROMETERS});
    let level = json!({"path": "0", "coordinateTransformations": [scale]});
    let group = json!({
        "zarr_format": 3,
        "node_type": "group",
        "attributes": {
            "ome": {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [level]}]},
        },
    });
    let array = json!({
        "zarr_format": 3,
        "node_type": "array",
        "shape": SHAPE,
        "data_type": "uint16",
        "fill_value": 0,
        "dimension_names": names,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [32, 64, 64]}},
        "chunk_key_encoding": {"name": "default"},
        "codecs": [
            {"name": "bytes", "configuration": {"endian": "little"}},
            {"name": "zstd", "configuration": {"level": 3, "checksum": false}},
        ],
    });
    write_metadata(store, &group)?;
    write_metadata(&store.join("0"), &array)?;
    let voxels = Array3::from_shape_vec(SHAPE, tissue())
        .map_err(|cause| error!(Invalid, "the sample: {cause}"))?;
    let dataset = Store::open(store.to_string_lossy())?.dataset("0")?;
    dataset.write(&Selection::all(), &voxels.view())
}

fn write_metadata(folder: &Path, metadata: &Value) -> Result<()> {
    std::fs::create_dir(folder).at(folder.display())?;
    std::fs::write(folder.join("zarr.json"), format!("{metadata:#}")).at(folder.display())
}

/// A repeatable number in `0..1`.
fn noise(seed: usize) -> f32 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mixed = (seed as u64 + 1).wrapping_mul(ODD);
    let mixed = (mixed ^ mixed >> 31).wrapping_mul(ODD);
    ((mixed ^ mixed >> 29).wrapping_mul(ODD) >> 40) as f32 / (1 << 24) as f32
}

struct Cell {
    /// In micrometres.
    centre: [f32; 3],
    stain: f32,
}

impl Cell {
    fn in_cube(number: usize) -> Self {
        let [_, rows, columns] = CUBES;
        let cube = [
            number / (rows * columns),
            number / columns % rows,
            number % columns,
        ];
        let mut centre = [0.0; 3];
        for axis in 0..3 {
            centre[axis] = CUBE * (cube[axis] as f32 - 0.7 + 0.8 * noise(4 * number + axis));
        }
        let stain = noise(4 * number + 3);
        Self { centre, stain }
    }
}

/// The squared distances from a voxel to the two nearest centres, and the nearest cell's stain.
#[derive(Clone, Copy)]
struct Nearest {
    first: f32,
    second: f32,
    stain: f32,
}

impl Nearest {
    const NONE: Self = Self {
        first: REACH * REACH,
        second: REACH * REACH,
        stain: 0.0,
    };

    /// A membrane lies halfway between two centres, and a nucleus around each.
    fn brightness(&self, grain: f32) -> u16 {
        let distance = self.first.sqrt();
        let gap = self.second.sqrt() - distance;
        let membrane = 1.0 / (1.0 + 5.0 * gap * gap);
        let radius = 2.8 + 0.6 * self.stain;
        let nucleus = (2.0 * (radius - distance)).clamp(0.0, 1.0) * (0.35 + 0.4 * self.stain);
        let signal = membrane.max(nucleus) + 0.2 * self.stain;
        (2000.0 + 40000.0 * signal * (0.85 + 0.3 * grain)) as u16
    }
}

fn tissue() -> Vec<u16> {
    let cells: Vec<Cell> = (0..CUBES.iter().product()).map(Cell::in_cube).collect();
    let [depth, height, _] = VOXEL_MICROMETERS;
    let mut voxels = Vec::new();
    for z in 0..SHAPE[0] {
        for y in 0..SHAPE[1] {
            for nearest in nearest_along_row(&cells, z as f32 * depth, y as f32 * height) {
                voxels.push(nearest.brightness(noise(voxels.len())));
            }
        }
    }
    voxels
}

/// `z` and `y` are in micrometres.
fn nearest_along_row(cells: &[Cell], z: f32, y: f32) -> [Nearest; SHAPE[2]] {
    let width = VOXEL_MICROMETERS[2];
    let column_at = |x: f32| SHAPE[2].min((x / width) as usize);
    let mut row = [Nearest::NONE; SHAPE[2]];
    for &Cell { centre, stain } in cells {
        let to_row = (z - centre[0]) * (z - centre[0]) + (y - centre[1]) * (y - centre[1]);
        if to_row >= REACH * REACH {
            continue;
        }
        let half_chord = (REACH * REACH - to_row).sqrt();
        let columns = column_at(centre[2] - half_chord)..column_at(centre[2] + half_chord);
        let mut x = columns.start as f32 * width - centre[2];
        for nearest in &mut row[columns] {
            let distance = to_row + x * x;
            if distance < nearest.first {
                nearest.second = nearest.first;
                nearest.first = distance;
                nearest.stain = stain;
            } else if distance < nearest.second {
                nearest.second = distance;
            }
            x += width;
        }
    }
    row
}
