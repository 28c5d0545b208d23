//! `slicefs import`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::design::{DesignArgs, methods};
use super::output;
use super::units::parse_size;
use crate::error::{Result, fail};
use crate::ingest::{Import, Method, Pattern, Resources, Share, import};
use crate::view::View;

/// Copy image files, or any dataset that can be mounted, into a chunked, multiscale image
#[derive(clap::Args)]
#[command(after_help = "Examples:
  slicefs import sections/ em.zarr --voxel-size 40nm,8nm,8nm
  slicefs import brain.ims brain.zarr
  slicefs import scan.zarr/0 part.zarr --view z_100..200 --chunks 64")]
pub(super) struct Args {
    /// A folder of images, several files, one file of many pages, or a path or URL of a dataset
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// A path or URL for the store
    dest: String,
    /// Import this view of the dataset, such as z_100..200+as_uint8
    #[arg(long, value_name = "TERMS", value_parser = parse_view, conflicts_with = "pattern")]
    view: Option<String>,
    /// Take axes from the file names, such as 't{t}_c{c}_z{z}'
    #[arg(long, value_parser = Pattern::parse)]
    pattern: Option<Pattern>,
    /// Fill up smaller sections at the bottom and right
    #[arg(long)]
    pad: bool,
    /// Put the first section at this index, with the fill value before it
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(..1 << 48))]
    start_z: Option<u64>,
    /// Import only this channel, counted from 0
    #[arg(long, value_name = "N")]
    channel: Option<u64>,
    /// Downsample on the way in, by factors such as 2-2-1; as in webKnossos, x comes first
    #[arg(long, value_name = "X-Y-Z", value_parser = parse_mag)]
    target_mag: Option<[u64; 3]>,
    /// How --target-mag combines voxels [default: mean; mode for labels]
    #[arg(long, requires = "target_mag", ignore_case = true, value_parser = methods())]
    method: Option<Method>,
    #[command(flatten)]
    design: DesignArgs,
    /// Add sections to the image at DEST, or with a new --layer, a layer beside the others
    #[arg(long, conflicts_with = "overwrite")]
    append: bool,
    /// Replace the store at DEST
    #[arg(long)]
    overwrite: bool,
    /// Do only share K of N, counted from 1; DEST is finished when all shares are
    #[arg(long, value_name = "K/N", conflicts_with = "overwrite")]
    part: Option<Share>,
    #[command(flatten)]
    memory: Memory,
}

#[derive(clap::Args)]
pub(super) struct Memory {
    /// The most memory to use for voxels [default: 2G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    cache_size: Option<u64>,
    /// Where voxels go that do not fit in memory [default: $TMPDIR, else /var/tmp]
    #[arg(long, value_name = "DIR")]
    spill_dir: Option<PathBuf>,
}

impl Memory {
    pub(super) fn resources(self) -> Resources {
        Resources::new(self.cache_size, self.spill_dir)
    }
}

fn parse_view(terms: &str) -> Result<String> {
    View::check_terms(terms)?;
    Ok(terms.to_owned())
}

fn parse_mag(text: &str) -> Result<[u64; 3]> {
    let factor = |text: &str| text.parse().ok().filter(|it| (1..=1024).contains(it));
    let factors: Option<Vec<u64>> = text.split('-').map(factor).collect();
    match factors.as_deref() {
        Some(&[factor]) => Ok([factor; 3]),
        Some(&[x, y, z]) => Ok([x, y, z]),
        _ => fail!(
            Usage,
            "write one factor from 1 to 1024, or three as in 2-2-1"
        ),
    }
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let options = Import {
        sources: args.sources,
        view: args.view,
        dest: args.dest,
        pattern: args.pattern,
        pad: args.pad,
        start_z: args.start_z,
        channel: args.channel,
        target_mag: args.target_mag,
        method: args.method,
        design: args.design.into(),
        append: args.append,
        overwrite: args.overwrite,
        part: args.part,
    };
    output::print(import(&options, &args.memory.resources())?)?;
    Ok(ExitCode::SUCCESS)
}
