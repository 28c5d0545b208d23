//! `slicefs edits`.

use std::process::ExitCode;
use std::sync::Arc;

use serde_json::{Value, json};

use super::import::Memory;
use super::output::{complain, conclude, print, print_lines};
use crate::error::{Error, Result, fail, printable};
use crate::format::edits::EditsFolder;
use crate::format::{Array, Node, Source};
use crate::fuse::control::{self, Request};
use crate::fuse::{handover, table};
use crate::index::{Axis, Lattice, Region};
use crate::ingest::{Difference, apply_edits, discard_edits, discard_part, list_edits};
use crate::storage::{is_within, join};
use crate::tree::{Folder, Tree};
use crate::view::Entry;
use crate::volume::StateDir;

/// Of each dataset, the text names this many slices and boxes. `--json` has them all.
const MOST_SHOWN: usize = 12;

/// List, discard or apply the edits that `mount --edits DIR` keeps beside a source
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slicefs edits list mine\n  slicefs edits discard mine 0/z_7")]
pub(super) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show what differs from the source: datasets, slices and boxes
    #[command(after_help = "Example:\n  slicefs edits list mine --json")]
    List {
        #[command(flatten)]
        folder: Named,
        /// Print JSON for scripts
        #[arg(long)]
        json: bool,
    },
    /// Take edits back, so that the source shows again
    #[command(after_help = "Example:\n  slicefs edits discard mine 0/z_7")]
    Discard {
        #[command(flatten)]
        folder: Named,
        /// A group, a dataset, or a view or file of one, as in a mount [default: everything]
        #[arg(value_parser = parse_path)]
        path: Option<String>,
    },
    /// Store the edits in the source, and empty DIR
    #[command(after_help = "Example:\n  slicefs edits apply mine")]
    Apply {
        #[command(flatten)]
        folder: Named,
        #[command(flatten)]
        memory: Memory,
    },
}

#[derive(clap::Args)]
struct Named {
    /// The folder or bucket of edits
    dir: String,
    /// The source's URL with the password or query that it needs, which DIR does not record
    #[arg(long, value_name = "URL")]
    source: Option<String>,
}

/// An unset shell variable must not discard everything.
fn parse_path(text: &str) -> Result<String> {
    if text.is_empty() {
        fail!(Usage, "PATH is empty; leave it out to discard all edits");
    }
    Ok(text.to_owned())
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let (Action::List { folder: named, .. }
    | Action::Discard { folder: named, .. }
    | Action::Apply { folder: named, .. }) = &args.action;
    let folder = EditsFolder::open(&named.dir)?;
    // For as long as this lives, the folder opens with the source that was given.
    let _given = match &named.source {
        Some(url) => Some(Source::open(url)?.with_edits(&named.dir)?),
        None => None,
    };
    publish_waiting_saves(&folder)?;
    let dir = named.dir.clone();
    match args.action {
        Action::List { json, .. } => return list(&folder, &dir, json),
        Action::Discard { path, .. } => {
            discard(&folder, &dir, path.as_deref().unwrap_or_default())?
        }
        Action::Apply { memory, .. } => {
            let mut lines = Vec::new();
            let applied = apply_edits(&folder, &memory.resources(), &mut |line| lines.push(line));
            if lines.is_empty() && applied.is_ok() {
                lines.push("There are no edits to apply.".into());
            }
            print_lines(lines)?;
            applied?
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// A save that was made a moment ago is still in its mount's journal, and has to count too.
fn publish_waiting_saves(folder: &EditsFolder) -> Result<()> {
    let address = folder.address();
    if let Ok(state) = StateDir::new(None) {
        handover::wait_for_unmounted(&state, Some(&address));
    }
    for mounted in table::all()? {
        if !is_within(&mounted.source, &printable(&address)) {
            continue;
        }
        let failures = match control::ask(&mounted, Request::Sync, &mut |_| {}) {
            Ok(reply) => reply.failures.unwrap_or_default(),
            Err(error) => vec![error.to_string()],
        };
        if let Some(failure) = failures.first() {
            complain(format_args!(
                "saves that still wait in {} are left out: {failure}",
                mounted.path.display()
            ));
        }
    }
    Ok(())
}

fn discard(folder: &EditsFolder, dir: &str, path: &str) -> Result<()> {
    let names: Vec<&str> = path
        .split('/')
        .filter(|it| !["", "."].contains(it))
        .collect();
    let path = names.join("/");
    let holds = |edited: &String| is_within(edited, &path);
    if path.is_empty() || folder.edited_paths()?.iter().any(holds) {
        let count = discard_edits(folder, &path)?;
        let plural = if count == 1 { "" } else { "s" };
        print(format_args!(
            "Discarded the edits of {count} dataset{plural}."
        ))?;
        return Ok(());
    }
    let tree = super::cat::open_tree(dir)?;
    let mut count = 0;
    for (array, voxels) in voxels_at(&tree, &Source::open(dir)?, &path)? {
        count += discard_part(&array, &voxels)?;
    }
    let plural = if count == 1 { "" } else { "s" };
    print(format_args!("Discarded {count} edited voxel{plural}."))?;
    Ok(())
}

/// The voxels that a file, a view or a group shows, with the datasets that they belong to.
fn voxels_at(tree: &Tree, source: &Source, path: &str) -> Result<Vec<(Arc<dyn Array>, Lattice)>> {
    tree.walk(path)?;
    let (parent, name) = path.rsplit_once('/').unwrap_or(("", path));
    if let Folder::View(folder) = tree.folder_at(parent)?
        && let Some(Entry::File(file)) = folder.view.lookup(name, &folder.voxels())?
    {
        return Ok(vec![(folder.dataset.array.clone(), file.core())]);
    }
    match tree.folder_at(path)? {
        Folder::View(folder) => {
            let voxels = folder.view.stored_voxels();
            Ok(vec![(folder.dataset.array.clone(), voxels)])
        }
        // Its edits are kept under another path if it is a link.
        Folder::Group(_) => {
            let mut found = Vec::new();
            for name in source.children(path)? {
                let child = join(path, &name);
                if !matches!(source.node(&child)?, Some(Node::Broken(_))) {
                    found.extend(voxels_at(tree, source, &child)?);
                }
            }
            Ok(found)
        }
        Folder::Broken(error) => Err(error),
    }
}

fn list(folder: &EditsFolder, dir: &str, as_json: bool) -> Result<ExitCode> {
    let found = list_edits(folder)?;
    let tree = super::cat::open_tree(dir)?;
    let (mut datasets, mut lines) = (Vec::new(), Vec::new());
    let (mut total, mut failures) = (0, Vec::<Error>::new());
    for (path, difference) in found {
        let named = difference.and_then(|it| Ok((slice_names(&tree, &path, &it)?, it)));
        match named {
            Ok((slices, difference)) => {
                total += difference.changed_voxels;
                lines.extend(as_lines(&path, &difference, &slices));
                datasets.push(as_fields(&path, &difference, &slices));
            }
            Err(error) => {
                datasets.push(json!({"path": path, "error": error.to_string()}));
                failures.push(error);
            }
        }
    }
    let source = &folder.source().address;
    if as_json {
        let all = json!({"source": source, "changed_voxels": total, "datasets": datasets});
        print(format_args!("{all:#}"))?;
    } else {
        let differ = if total == 1 {
            "voxel differs"
        } else {
            "voxels differ"
        };
        lines.push(format!("{total} {differ} from {source}"));
        print_lines(lines)?;
    }
    Ok(conclude(&failures))
}

/// The slices that differ, named as their files are, but for the extension.
fn slice_names(tree: &Tree, path: &str, difference: &Difference) -> Result<Vec<String>> {
    let Folder::View(folder) = tree.folder_at(path)? else {
        fail!(Stale, "'{path}' has changed meanwhile; try again");
    };
    let mut cells = Vec::new();
    for region in &difference.slices {
        if let Some(touched) = folder.view.cells_touching(region) {
            cells.extend(touched.positions());
        }
    }
    cells.sort_unstable();
    cells.dedup();
    let mut names = Vec::new();
    for cell in cells {
        let name = folder.view.name_of(&cell);
        names.push(name.split('.').next().unwrap_or_default().to_owned());
    }
    Ok(names)
}

/// The path of the view that shows a box, such as `0/z_7..8+y_10..42+x_0..32`.
fn view_of(path: &str, axes: &[Axis], region: &Region) -> String {
    let mut terms = Vec::new();
    for (number, axis) in axes.iter().enumerate() {
        let (start, end) = (region.start[number], region.end[number]);
        terms.push(format!("{}_{start}..{end}", axis.name));
    }
    join(path, &terms.join("+"))
}

fn as_fields(path: &str, difference: &Difference, slices: &[String]) -> Value {
    let mut boxes = Vec::new();
    for region in &difference.boxes {
        let view = view_of(path, &difference.axes, region);
        boxes.push(json!({"start": region.start, "end": region.end, "view": view}));
    }
    json!({
        "path": path,
        "changed_voxels": difference.changed_voxels,
        "axes": difference.axes.iter().map(|axis| &axis.name).collect::<Vec<_>>(),
        "slices": slices,
        "boxes": boxes,
    })
}

fn as_lines(path: &str, difference: &Difference, slices: &[String]) -> Vec<String> {
    let more =
        |count: usize| (count > MOST_SHOWN).then(|| format!("and {} more", count - MOST_SHOWN));
    let mut names: Vec<String> = slices.iter().take(MOST_SHOWN).cloned().collect();
    names.extend(more(slices.len()));
    let mut lines = vec![
        if path.is_empty() { "." } else { path }.to_owned(),
        format!("  voxels  {}", difference.changed_voxels),
        format!("  slices  {}", names.join(" ")),
    ];
    let shown = difference.boxes.iter().take(MOST_SHOWN);
    let views = shown.map(|region| view_of(path, &difference.axes, region));
    for (number, view) in views.chain(more(difference.boxes.len())).enumerate() {
        let label = if number == 0 { "boxes" } else { "" };
        lines.push(format!("  {label:<7} {view}"));
    }
    lines
}
