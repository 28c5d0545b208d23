//! `slicefs demo`: a small OME-Zarr volume of cells, mounted and ready to try.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use ndarray::Array3;
use serde_json::json;

use super::mount::Flags;
use super::output::{print, quoted};
use crate::error::{IoContext, Result, error};
use crate::{Selection, Store};

const SHAPE: [usize; 3] = [64, 256, 256];
const VOXEL_MICROMETERS: [f32; 3] = [0.5, 0.25, 0.25];

/// Write a sample volume to a scratch folder, and mount it writable
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slicefs demo")]
pub(super) struct Args {
    /// An empty folder, which is created if it is missing [default: beside the sample]
    mountpoint: Option<PathBuf>,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let scratch = tempfile::Builder::new()
        .prefix("slicefs-demo-")
        .tempdir()
        .at("a scratch folder")?;
    let store = scratch.path().join("cells.zarr");
    let mountpoint = args
        .mountpoint
        .unwrap_or_else(|| scratch.path().join("mnt"));
    write_sample(&store)?;
    if mountpoint
        .symlink_metadata()
        .is_err_and(|cause| cause.kind() == std::io::ErrorKind::NotFound)
    {
        std::fs::create_dir_all(&mountpoint).at(mountpoint.display())?;
    }
    let mut flags = Flags::default();
    flags.rw = true;
    flags
        .plan(store.to_string_lossy().into_owned(), mountpoint.clone())?
        .carry_out()?;
    let _ = scratch.keep();

    let program = quoted(Path::new(&std::env::args_os().next().unwrap_or_default()));
    let mnt = quoted(&mountpoint);
    print(format_args!(
        "A sample volume ({} slices of {} x {}, uint16) is in {}\nand is mounted writable on {mnt}\n\n\
         Try:\n  \
         ls {mnt}/0\n  \
         cat {mnt}/0/.info.json\n  \
         imagej {mnt}/0/volume.tif\n  \
         cp {mnt}/0/xz/y0128.tif side-view.tif\n  \
         cp {mnt}/0/z0032.raw {mnt}/0/z0000.raw\n  \
         {program} status {mnt}\n\n\
         When you are done:\n  {program} unmount {mnt}",
        SHAPE[0],
        SHAPE[1],
        SHAPE[2],
        store.display(),
    ))?;
    Ok(ExitCode::SUCCESS)
}

fn write_sample(store: &Path) -> Result<()> {
    let axes = ["z", "y", "x"];
    let group = json!({"zarr_format": 3, "node_type": "group", "attributes": {"ome": {"version": "0.5", "multiscales": [{
        "axes": axes.map(|name| json!({"name": name, "type": "space", "unit": "micrometer"})),
        "datasets": [{"path": "0", "coordinateTransformations": [{"type": "scale", "scale": VOXEL_MICROMETERS}]}],
    }]}}});
    let array = json!({
        "zarr_format": 3, "node_type": "array", "shape": SHAPE, "data_type": "uint16", "fill_value": 0, "dimension_names": axes,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [32, 64, 64]}},
        "chunk_key_encoding": {"name": "default"},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "zstd", "configuration": {"level": 3, "checksum": false}}],
    });
    for (directory, metadata) in [(store.to_owned(), group), (store.join("0"), array)] {
        let written = std::fs::create_dir(&directory)
            .and_then(|()| std::fs::write(directory.join("zarr.json"), format!("{metadata:#}")));
        written.at(directory.display())?;
    }
    let voxels = Array3::from_shape_vec(SHAPE, tissue())
        .map_err(|cause| error!(Invalid, "the sample: {cause}"))?;
    Store::open(store.to_string_lossy())?
        .dataset("0")?
        .write(&Selection::all(), &voxels.view())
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

/// Packed cells, one somewhere in each 10 um cube. A voxel belongs to the nearest centre.
fn tissue() -> Vec<u16> {
    const REACH: f32 = 9.5;
    let cell = |number: usize| {
        let cube = [number / 64, number / 8 % 8, number % 8];
        let centre =
            [0, 1, 2].map(|axis| 10.0 * (cube[axis] as f32 - 0.7 + 0.8 * noise(4 * number + axis)));
        Cell {
            centre,
            stain: noise(4 * number + 3),
        }
    };
    let cells: Vec<Cell> = (0..5 * 8 * 8).map(cell).collect();
    let [deep, high, wide] = VOXEL_MICROMETERS;
    let mut voxels = Vec::new();
    for row in 0..SHAPE[0] * SHAPE[1] {
        let (z, y) = (
            (row / SHAPE[1]) as f32 * deep,
            (row % SHAPE[1]) as f32 * high,
        );
        // The squared distances to the two nearest centres, and the nearest cell's stain.
        let mut nearest = [(REACH * REACH, REACH * REACH, 0.0); SHAPE[2]];
        for &Cell { centre, stain } in &cells {
            let across = (z - centre[0]) * (z - centre[0]) + (y - centre[1]) * (y - centre[1]);
            if across >= REACH * REACH {
                continue;
            }
            let along = (REACH * REACH - across).sqrt();
            let [start, end] =
                [-along, along].map(|side| SHAPE[2].min(((centre[2] + side) / wide) as usize));
            let mut x = start as f32 * wide - centre[2];
            for best in &mut nearest[start..end] {
                let distance = across + x * x;
                if distance < best.0 {
                    *best = (distance, best.0, stain);
                } else if distance < best.1 {
                    best.1 = distance;
                }
                x += wide;
            }
        }
        for (first, second, stain) in nearest {
            voxels.push(brightness(
                first.sqrt(),
                second.sqrt(),
                stain,
                noise(voxels.len()),
            ));
        }
    }
    voxels
}

/// Bright membranes halfway between two centres, and bright nuclei around each.
fn brightness(nearest: f32, second: f32, stain: f32, grain: f32) -> u16 {
    let gap = second - nearest;
    let membrane = 1.0 / (1.0 + 5.0 * gap * gap);
    let nucleus = (2.0 * (2.8 + 0.6 * stain - nearest)).clamp(0.0, 1.0) * (0.35 + 0.4 * stain);
    (2000.0 + 40000.0 * (membrane.max(nucleus) + 0.2 * stain) * (0.85 + 0.3 * grain)) as u16
}
