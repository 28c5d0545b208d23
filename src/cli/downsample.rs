//! `slicefs downsample`.

use std::process::ExitCode;

use super::design::methods;
use super::import::Memory;
use super::output;
use crate::error::Result;
use crate::ingest::{Downsample, Method, Share, downsample};

/// Build or refresh the coarser levels of a multiscale image
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  slicefs downsample em.zarr --method mean\n  slicefs downsample em.zarr --stale"
)]
pub(super) struct Args {
    /// A multiscale image, or a store or group of several
    dest: String,
    /// How voxels are combined [default: mean; mode for labels]
    #[arg(long, ignore_case = true, value_parser = methods())]
    method: Option<Method>,
    /// Build only this level, from the one below; the finest is 0
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=64))]
    level: Option<u64>,
    /// Do only share K of N, counted from 1; the level is finished when all shares are
    #[arg(long, value_name = "K/N", requires = "level")]
    part: Option<Share>,
    /// Recompute only what mounts and the library have written since, by each level's own method
    #[arg(long, conflicts_with = "part")]
    stale: bool,
    #[command(flatten)]
    memory: Memory,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let options = Downsample {
        dest: args.dest,
        method: args.method,
        level: args.level,
        part: args.part,
        stale: args.stale,
    };
    downsample(&options, &args.memory.resources(), &mut |line| {
        output::print(line).map(drop)
    })?;
    Ok(ExitCode::SUCCESS)
}
