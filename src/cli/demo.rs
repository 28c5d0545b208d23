//! `slicefs demo`: a small volume, mounted and ready to try.

mod sample;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::mount::Flags;
use super::output::{print_lines, quoted};
use crate::error::{IoContext, Result};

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
    sample::write(&store)?;
    // A dead mount fails in another way, and mounting clears it away.
    if let Err(cause) = mountpoint.symlink_metadata()
        && cause.kind() == std::io::ErrorKind::NotFound
    {
        std::fs::create_dir_all(&mountpoint).at(mountpoint.display())?;
    }
    let source = store.to_string_lossy().into_owned();
    let plan = Flags::writable().plan(source, mountpoint.clone())?;
    plan.carry_out()?;
    let _ = scratch.keep();
    print_lines(things_to_try(&store, &mountpoint))?;
    Ok(ExitCode::SUCCESS)
}

fn things_to_try(store: &Path, mountpoint: &Path) -> Vec<String> {
    let program = quoted(Path::new(&std::env::args_os().next().unwrap_or_default()));
    let (store, mnt) = (store.display(), quoted(mountpoint));
    let [depth, height, width] = sample::SHAPE;
    vec![
        format!("A sample volume ({depth} slices of {height} x {width}, uint16) is in {store}"),
        format!("and is mounted writable on {mnt}"),
        String::new(),
        "Try:".into(),
        format!("  ls {mnt}/0"),
        format!("  cat {mnt}/0/.info.json"),
        format!("  imagej {mnt}/0/volume.tif"),
        format!("  cp {mnt}/0/xz/y0128.tif side-view.tif"),
        format!("  cp {mnt}/0/z0032.raw {mnt}/0/z0000.raw"),
        format!("  {program} status {mnt}"),
        String::new(),
        "When you are done:".into(),
        format!("  {program} unmount {mnt}"),
    ]
}
