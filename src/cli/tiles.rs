//! `slicefs tiles`.

use std::process::ExitCode;
use std::sync::OnceLock;

use super::output::{print, write};
use crate::error::{Error, Result, fail};
use crate::index::Position;
use crate::ingest::Share;
use crate::tree::Folder;
use crate::volume::fan_out;

/// Tiles that are looked up, and then printed, together.
const BATCH: usize = 256;
const REMOTE_LOOKUPS: usize = 32;

/// List the tiles or slices of a view as jobs, with no mount
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  slicefs tiles result.zarr 0/tif+tiles_256+halo_8+out_denoise --todo --part 2/8"
)]
pub(super) struct Args {
    /// A path or URL of a store, a group or a dataset
    source: String,
    /// The view's folder, as it would be named below a mount point
    path: String,
    /// Only those that the view's out_NAME has not saved
    #[arg(long)]
    todo: bool,
    /// Only the Kth of N near-equal runs, from 1
    #[arg(long, value_name = "K/N")]
    part: Option<Share>,
    /// List breadth first from this tile
    #[arg(long, value_name = "TILE")]
    from: Option<String>,
    /// Print each tile's core, full extent and neighbours as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let tree = super::cat::open_tree(&args.source)?;
    let folder = match tree.folder_at(&args.path)? {
        Folder::View(folder) => folder,
        Folder::Broken(error) => return Err(error),
        Folder::Group(_) => fail!(
            Invalid,
            "'{}' is a group; `slicefs info` lists its datasets",
            args.path
        ),
    };
    let (view, tiling) = (&folder.view, folder.view.tiling());
    if args.todo && view.out_name().is_none() {
        fail!(
            Usage,
            "--todo: '{}' is not an output folder; add the term out_NAME",
            args.path
        );
    }
    let own = match args
        .part
        .map(|part| (part.number, u32::try_from(part.count)))
    {
        Some((number, Ok(count))) => Some((
            number - 1,
            view.parts(count, folder.dataset.array.description().object_grid().as_ref()),
        )),
        Some(_) => fail!(Usage, "--part: there can be at most {} parts", u32::MAX),
        None => None,
    };
    let cells: Box<dyn Iterator<Item = Position>> = match (&args.from, own) {
        (Some(name), own) => {
            let is_own = move |cell: &Position| {
                own.as_ref()
                    .is_none_or(|(part, parts)| parts.of(cell) == *part)
            };
            Box::new(tiling.breadth_first(view.cell_of(name)?).filter(is_own))
        }
        (None, Some((part, parts))) => Box::new(parts.cells(part).into_positions()),
        (None, None) => match view
            .ready_name()
            .map(|name| folder.recorded_cells(name))
            .transpose()?
            .flatten()
        {
            Some(recorded) => Box::new(recorded.into_positions()),
            None => Box::new(tiling.cells().positions()),
        },
    };
    let mut cells = cells.peekable();
    let lookups = if folder.dataset.array.is_remote() {
        REMOTE_LOOKUPS
    } else {
        1
    };
    let mut is_first = true;
    while cells.peek().is_some() {
        let batch: Vec<_> = cells
            .by_ref()
            .take(BATCH)
            .map(|cell| (view.name_of(&cell), cell))
            .collect();
        // Once the server has failed, the other lookups need not each wait for it.
        let failure = OnceLock::new();
        let are_jobs = fan_out(lookups, &batch, |(name, _)| match failure.get() {
            Some(error) => Err(Error::clone(error)),
            None => folder
                .is_job(name, args.todo)
                .inspect_err(|error| _ = failure.set(error.clone())),
        });
        let mut lines = String::new();
        for ((name, cell), is_job) in batch.into_iter().zip(are_jobs) {
            if is_job? {
                let opening = if std::mem::take(&mut is_first) {
                    '['
                } else {
                    ','
                };
                lines += &if args.json {
                    format!("{opening}{}", view.describe(&cell)?)
                } else {
                    name
                };
                lines.push('\n');
            }
        }
        if !write(lines.as_bytes())? {
            return Ok(ExitCode::SUCCESS);
        }
    }
    if args.json {
        print(if is_first { "[]" } else { "]" })?;
    }
    Ok(ExitCode::SUCCESS)
}
