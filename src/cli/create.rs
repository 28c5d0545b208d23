//! `slicefs create`.

use std::process::ExitCode;

use super::design::{DesignArgs, parse_count, parse_name};
use super::output;
use crate::error::{Result, error};
use crate::ingest::{Create, Length, create};

/// Make an empty multiscale image
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  slicefs create out.zarr --shape 512,2048,2048 --dtype uint16 --voxel-size 40nm,8nm,8nm"
)]
#[command(group = clap::ArgGroup::new("extent").required(true))]
pub(super) struct Args {
    /// A path or URL for the new store
    dest: String,
    /// The number of voxels along each axis, slowest first
    #[arg(long, group = "extent", value_name = "Z,Y,X", value_delimiter = ',', value_parser = parse_count)]
    shape: Vec<u64>,
    /// The extent in the world, such as 0..2um,4um..8um,0..8um
    #[arg(long, group = "extent", value_name = "Z0..Z1,Y0..Y1,X0..X1", value_delimiter = ',', value_parser = parse_bounds)]
    #[arg(requires = "voxel_size", allow_hyphen_values = true)]
    bounds: Vec<(Length, Length)>,
    /// Take the shape, axes, calibration and, by default, type of this dataset
    #[arg(long, group = "extent", value_name = "SOURCE")]
    like: Option<String>,
    /// The axes of --shape, such as tzyx [default: the tail of tczyx]
    #[arg(long, value_name = "LETTERS", conflicts_with_all = ["like", "bounds"])]
    axes: Option<String>,
    /// Make DEST/<class>/s0 for each class, as cellmap-data reads it: Zarr 2, float32 by default
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = parse_name, conflicts_with = "layer")]
    classes: Vec<String>,
    #[command(flatten)]
    design: DesignArgs,
    /// Add classes or a --layer to an existing store
    #[arg(long, conflicts_with = "overwrite")]
    append: bool,
    /// Replace the store at DEST
    #[arg(long)]
    overwrite: bool,
}

fn parse_bounds(text: &str) -> Result<(Length, Length)> {
    let (low, high) = text
        .split_once("..")
        .ok_or_else(|| error!(Usage, "write a range such as 1.5um..3um"))?;
    let (low, high) = (Length::parse(low)?, Length::parse(high)?);
    Ok((
        Length {
            unit: low.unit.or(high.unit),
            ..low
        },
        Length {
            unit: high.unit.or(low.unit),
            ..high
        },
    ))
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let options = Create {
        dest: args.dest,
        shape: args.shape,
        bounds: args.bounds,
        like: args.like,
        axes: args.axes,
        classes: args.classes,
        design: args.design.into(),
        append: args.append,
        overwrite: args.overwrite,
    };
    output::print(create(&options)?)?;
    Ok(ExitCode::SUCCESS)
}
