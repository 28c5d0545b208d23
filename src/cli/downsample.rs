//! `slicefs downsample`.

use std::process::ExitCode;

use super::import::Memory;
use super::output;
use crate::error::Result;
use crate::ingest::{Downsample, downsample};

/// Build or refresh the coarser levels of a multiscale image
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slicefs downsample em.zarr --method mean")]
pub(super) struct Args {
    #[command(flatten)]
    options: Downsample,
    #[command(flatten)]
    memory: Memory,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    downsample(&args.options, &args.memory.resources(), &mut |line| {
        output::print(line).map(drop)
    })?;
    Ok(ExitCode::SUCCESS)
}
