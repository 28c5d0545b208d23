//! `slicefs info`. The text is made from the same fields as the JSON.

use std::process::ExitCode;

use indicatif::HumanBytes;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::output::{print, print_lines};
use crate::error::{IoContext, Result};
use crate::format::Source;
use crate::index::{Dtype, Unit};
use crate::storage::join;
use crate::tree::describe;

/// List the datasets of a store, with the settings for ImageJ's raw import
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slicefs info scan.zarr")]
pub(super) struct Args {
    /// A path or URL of a store or a part of one, a folder of stores, or an HDF5, TIFF or MRC file
    source: String,
    /// Print JSON for scripts
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    super::logging::silence();
    let tree = super::cat::open_tree(&args.source)?;
    let source = Source::open(&args.source)?;
    let paths = crate::library::dataset_paths(&source)?;
    let fields = |path: &str| {
        let mut fields = Map::from_iter([("path".to_owned(), json!(path))]);
        match tree.folder_at(path).and_then(|folder| describe(&folder)) {
            Ok(described) => fields.extend(described),
            Err(error) => fields.extend([("error".to_owned(), json!(error.to_string()))]),
        }
        Value::Object(fields)
    };
    if args.json {
        let datasets: Value = paths.iter().map(|path| fields(path)).collect();
        print(format_args!(
            "{:#}",
            json!({"source": source.address(), "datasets": datasets})
        ))?;
        return Ok(ExitCode::SUCCESS);
    }
    print_lines([source.address()])?;
    if paths.is_empty() {
        print("  no datasets")?;
    }
    for (index, path) in paths.iter().enumerate() {
        let (mut lines, margin) = branches(&paths, index);
        for (label, text) in details(fields(path)).at(path)? {
            lines.push(format!("{margin}  {label:<11} {text}"));
        }
        if !print_lines(lines)? {
            break;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Draws the tree of the sorted `paths`. Gives the lines that lead from the previous dataset to the
/// one at `index`, and the margin of the lines below them.
fn branches(paths: &[String], index: usize) -> (Vec<String>, String) {
    let (mut lines, mut margin, mut folder) = (Vec::new(), String::new(), String::new());
    for name in paths[index].split('/').filter(|name| !name.is_empty()) {
        let left_in_parent = paths[index..].partition_point(|path| path.starts_with(&folder));
        let last_in_parent = &paths[index + left_in_parent - 1];
        folder += &format!("{name}/");
        let is_last = left_in_parent == 1 || last_in_parent.starts_with(&folder);
        let (branch, below) = if is_last {
            ("└──", "    ")
        } else {
            ("├──", "│   ")
        };
        let is_drawn = index > 0 && paths[index - 1].starts_with(&folder);
        if !is_drawn {
            lines.push(format!("{margin}{branch} {name}"));
        }
        margin += below;
    }
    (lines, margin)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Dataset {
    path: String,
    error: Option<String>,
    shape: Vec<u64>,
    axes: Vec<String>,
    dtype: String,
    voxel_size: Vec<Option<f64>>,
    unit: Vec<Option<String>>,
    format: String,
    codec: String,
    stored_axes: Vec<String>,
    chunks: Vec<u64>,
    shards: Option<Vec<u64>>,
    crop: Option<String>,
    read_only: Option<String>,
    warning: Option<String>,
    stale: bool,
}

fn details(fields: Value) -> serde_json::Result<Vec<(&'static str, String)>> {
    let dataset: Dataset = serde_json::from_value(fields)?;
    let Some(dtype) = Dtype::from_name(&dataset.dtype) else {
        return Ok(vec![("error", dataset.error.unwrap_or_default())]);
    };
    let bytes = dataset
        .shape
        .iter()
        .fold(dtype.size() as u64, |bytes, len| bytes.saturating_mul(*len));
    let shape = format!(
        "{}, {dtype}, {}",
        extent(&dataset.shape, &dataset.axes),
        HumanBytes(bytes)
    );
    let mut chunks = extent(&dataset.chunks, &dataset.stored_axes);
    if let Some(shards) = &dataset.shards {
        chunks += &format!(", in shards of {}", extent(shards, &[]));
    }
    let format = format!("{}, codec {}", dataset.format, dataset.codec);
    let mut details = vec![
        ("shape", shape),
        ("voxel size", voxel_size(&dataset)),
        ("chunks", chunks),
        ("format", format),
    ];
    if let Some(crop) = &dataset.crop {
        details.push(("data in", join(&dataset.path, crop)));
    }
    if let Some(reason) = &dataset.read_only {
        details.push(("read-only", reason.clone()));
    }
    if let Some(warning) = &dataset.warning {
        details.push(("warning", warning.clone()));
    }
    if dataset.stale {
        details.push((
            "stale",
            "a finer level was written since; `slicefs downsample` refreshes this one".into(),
        ));
    }
    if bytes > 0 {
        details.extend(raw_import(&dataset, dtype));
    }
    Ok(details)
}

/// `z 0.5 um, y 0.25 um, x 0.25 um`.
fn voxel_size(dataset: &Dataset) -> String {
    let mut sizes = Vec::new();
    for (index, axis) in dataset.axes.iter().enumerate() {
        let Some(Some(size)) = dataset.voxel_size.get(index) else {
            continue;
        };
        match dataset.unit.get(index) {
            Some(Some(unit)) => {
                let symbol = Unit::parse(unit).map_or(unit.as_str(), |length| length.symbol());
                sizes.push(format!("{axis} {size} {symbol}"));
            }
            _ => sizes.push(format!("{axis} {size}")),
        }
    }
    if sizes.is_empty() {
        return "not stated".to_owned();
    }
    sizes.join(", ")
}

/// `64 x 256 x 256 (z, y, x)`.
pub(super) fn extent(lengths: &[u64], axes: &[String]) -> String {
    let product = lengths
        .iter()
        .map(u64::to_string)
        .collect::<Vec<_>>()
        .join(" x ");
    match (lengths, axes) {
        ([], _) => "one value".to_owned(),
        (_, []) => product,
        _ => format!("{product} ({})", axes.join(", ")),
    }
}

/// What to enter in ImageJ's dialog, in its own words.
fn raw_import(dataset: &Dataset, dtype: Dtype) -> Vec<(&'static str, String)> {
    let (view, image_type) = match dtype {
        Dtype::Bool | Dtype::U8 => ("", "8-bit"),
        Dtype::U16 => ("", "16-bit Unsigned"),
        Dtype::I16 => ("", "16-bit Signed"),
        Dtype::U32 => ("", "32-bit Unsigned"),
        Dtype::I32 => ("", "32-bit Signed"),
        Dtype::F32 => ("", "32-bit Real"),
        Dtype::F64 => ("", "64-bit Real"),
        Dtype::I8 => ("as_int16/", "16-bit Signed"),
        Dtype::F16 => ("as_float32/", "32-bit Real"),
        Dtype::U64 => ("as_uint32/", "32-bit Unsigned"),
        Dtype::I64 => ("as_int32/", "32-bit Signed"),
        Dtype::C64 | Dtype::C128 => return vec![("ImageJ", "has no complex images".into())],
    };
    let mut lengths = dataset.shape.iter().rev().copied();
    let (width, height) = (lengths.next().unwrap_or(1), lengths.next().unwrap_or(1));
    let images = lengths.fold(1, u64::saturating_mul);
    // ImageJ keeps a slice in one Java array.
    if width.saturating_mul(height) > i32::MAX as u64 {
        let advice = "a slice is too large for it; import a crop, such as y_..8192+x_..8192, or a coarser level";
        return vec![("ImageJ", advice.into())];
    }
    let file = join(&dataset.path, &format!("{view}volume.raw"));
    let command = format!("File > Import > Raw, on {file} in the mount");
    let size = format!("width {width}, height {height}, offset 0, images {images}, gap 0");
    vec![
        ("ImageJ", command),
        ("", format!("{image_type}, {size}, little-endian")),
    ]
}
