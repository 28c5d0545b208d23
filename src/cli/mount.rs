//! `slicefs mount`, and its other spelling, `mount.slicefs`.

mod flags;
mod option_list;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use super::greeting::greeting;
use super::output::print_lines;
use crate::error::Result;
pub(super) use flags::Flags;

/// Show each dataset of a store as a folder of slice files
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slicefs mount scan.zarr mnt --rw --view tif")]
pub(super) struct Args {
    /// A path or URL of a store or a part of one, a folder of stores, or an HDF5, TIFF or MRC file
    source: String,
    /// An empty folder
    mountpoint: PathBuf,
    #[command(flatten)]
    flags: Flags,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let plan = args.flags.plan(args.source, args.mountpoint)?;
    let status = plan.carry_out()?;
    if !plan.is_foreground && std::io::stdout().is_terminal() {
        print_lines(greeting(&plan.source, &plan.mountpoint))?;
    }
    Ok(status)
}

/// Mount a chunked volume for mount(8), fstab, systemd or autofs
#[derive(Parser)]
#[command(name = "mount.slicefs", version)]
#[command(
    after_help = "Example:\n  mount -t slicefs -o ro,allow_other,view=tif /data/scan.zarr /mnt/scan"
)]
pub(super) struct HelperArgs {
    /// A path or URL of a store or a part of one, a folder of stores, or an HDF5, TIFF or MRC file
    source: String,
    /// An empty folder
    mountpoint: PathBuf,
    /// The flags of slicefs-mount(1), as in ro,view=tif,cache_size=2G. mount(8) passes rw unless it is given ro
    #[arg(short = 'o', value_name = "OPTIONS")]
    options: Vec<String>,
    /// Ignore unknown options
    #[arg(short = 's')]
    is_sloppy: bool,
    /// Check the options, and do not mount
    #[arg(short = 'f')]
    is_fake: bool,
    /// Ignored: there is no mtab to leave alone
    #[arg(short = 'n')]
    _no_mtab: bool,
    /// Ignored
    #[arg(short = 'v')]
    _verbose: bool,
    /// Ignored: the type is always fuse.slicefs
    #[arg(short = 't', value_name = "TYPE")]
    _type: Option<String>,
}

pub(super) fn run_helper(args: HelperArgs) -> Result<ExitCode> {
    let flags = Flags::from_options(args.options, args.is_sloppy);
    let plan = flags.plan(args.source, args.mountpoint)?;
    if args.is_fake {
        Ok(ExitCode::SUCCESS)
    } else {
        plan.carry_out()
    }
}
