//! `slicefs cat`.

use std::process::ExitCode;

use super::output;
use crate::error::Result;
use crate::format::Source;
use crate::tree::{Access, Caller, Folder, Tree};
use crate::volume::{Engine, Settings};

/// Write any file of the tree to standard output, with no mount
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slicefs cat scan.zarr 0/z_100..200/volume.tif > part.tif")]
pub(super) struct Args {
    /// A path or URL of a store, a group or a dataset
    source: String,
    /// The file, as it would be named below a mount point
    path: String,
}

/// The tree that a read-only mount of `source` would show.
pub(super) fn open_tree(source: &str) -> Result<Tree> {
    super::logging::omit_errors();
    Tree::new(
        Source::open(source)?,
        Engine::new(Settings::default()),
        None,
        "",
    )
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let tree = open_tree(&args.source)?;
    let file = tree.walk(&args.path)?;
    let opened = tree.open(file, Access::default(), Caller::default())?;
    let (parent, _) = args.path.rsplit_once('/').unwrap_or_default();
    if let Folder::View(folder) = tree.folder_at(parent)?
        && let Some(warning) = &folder.dataset.array.description().warning
    {
        output::complain(format_args!("warning: {warning}"));
    }
    let (mut buffer, mut offset) = (vec![0; 1 << 20], 0);
    loop {
        let len = tree.read(opened.handle, offset, &mut buffer)?;
        if len == 0 || !output::write(&buffer[..len])? {
            return Ok(ExitCode::SUCCESS);
        }
        offset += len as u64;
    }
}
