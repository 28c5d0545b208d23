//! `slicefs tiles`.

use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use super::output::{print, write};
use crate::error::{Error, Result, fail};
use crate::index::Position;
use crate::ingest::Share;
use crate::tree::{Folder, ViewFolder};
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
    let view = &folder.view;
    if args.todo && view.out_name().is_none() {
        fail!(
            Usage,
            "--todo: '{}' is not an output folder; add the term out_NAME",
            args.path
        );
    }
    let mut candidates = candidates(&folder, &args)?.peekable();
    let mut is_first = true;
    while candidates.peek().is_some() {
        let batch = candidates.by_ref().take(BATCH).collect();
        let mut lines = String::new();
        for cell in jobs_among(&folder, batch, args.todo)? {
            if args.json {
                let opening = if is_first { '[' } else { ',' };
                lines += &format!("{opening}{}\n", view.describe(&cell)?);
            } else {
                lines += &format!("{}\n", view.name_of(&cell));
            }
            is_first = false;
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

/// The cells that `--part` and `--from` select, in the order in which they are listed.
fn candidates<'a>(
    folder: &'a ViewFolder,
    args: &Args,
) -> Result<Box<dyn Iterator<Item = Position> + 'a>> {
    let (view, tiling) = (&folder.view, folder.view.tiling());
    let start = match &args.from {
        Some(name) => Some(view.cell_of(name)?),
        None => None,
    };
    if let Some(part) = args.part {
        let Ok(count) = u32::try_from(part.count) else {
            fail!(Usage, "--part: there can be at most {} parts", u32::MAX);
        };
        let objects = folder.dataset.array.description().object_grid();
        let (parts, own) = (view.parts(count, objects.as_ref()), part.number - 1);
        let Some(start) = start else {
            return Ok(Box::new(parts.cells(own).into_positions()));
        };
        let cells = tiling.breadth_first(start);
        return Ok(Box::new(cells.filter(move |cell| parts.of(cell) == own)));
    }
    if let Some(start) = start {
        return Ok(Box::new(tiling.breadth_first(start)));
    }
    if let Some(name) = view.ready_name()
        && let Some(recorded) = folder.recorded_cells(name)?
    {
        return Ok(Box::new(recorded.into_positions()));
    }
    Ok(Box::new(tiling.cells().positions()))
}

/// The cells that are ready and, if `only_unsaved`, not yet saved.
fn jobs_among(
    folder: &Arc<ViewFolder>,
    cells: Vec<Position>,
    only_unsaved: bool,
) -> Result<Vec<Position>> {
    let is_remote = folder.dataset.array.is_remote();
    let lookups = if is_remote { REMOTE_LOOKUPS } else { 1 };
    // Once the server has failed, the other lookups need not each wait for it.
    let failure = OnceLock::new();
    let answers = fan_out(lookups, &cells, |cell| {
        if let Some(error) = failure.get() {
            return Err(Error::clone(error));
        }
        let answer = folder.is_job(&folder.view.name_of(cell), only_unsaved);
        if let Err(error) = &answer {
            let _ = failure.set(error.clone());
        }
        answer
    });
    let mut jobs = Vec::new();
    for (cell, is_job) in cells.into_iter().zip(answers) {
        if is_job? {
            jobs.push(cell);
        }
    }
    Ok(jobs)
}
