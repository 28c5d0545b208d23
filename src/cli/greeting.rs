//! What `mount` tells a person at a terminal: what it found, and which file to open first.
//!
//! It looks through the mount itself, so it names exactly what the person will see there.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::info::extent;
use super::output::quoted;
use crate::index::Dtype;

const MOST_SHOWN: usize = 8;
const MOST_FOLDERS: usize = 200;
/// The mount is already serving, so a slow store must not keep the prompt away.
const LONGEST_SEARCH: Duration = Duration::from_secs(15);
/// ImageJ reads a stack into memory as a whole.
const LARGEST_STACK: u64 = 1 << 30;

/// The fields of `.info.json` that are shown.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Dataset {
    #[serde(skip)]
    folder: PathBuf,
    shape: Vec<u64>,
    axes: Vec<String>,
    dtype: String,
    error: Option<String>,
    warning: Option<String>,
}

pub(super) fn greeting(source: &str, mountpoint: &Path) -> Vec<String> {
    let (datasets, is_complete) = search(mountpoint);
    let source = source.split('?').next().unwrap_or(source);
    let mut lines = vec![format!("{source} is mounted on {}", mountpoint.display())];
    for dataset in &datasets {
        let about = match &dataset.error {
            Some(error) => format!("cannot be opened: {error}"),
            None => format!(
                "{}, {}",
                extent(&dataset.shape, &dataset.axes),
                dataset.dtype
            ),
        };
        lines.push(format!("  {}  {about}", dataset.folder.display()));
        if let Some(warning) = &dataset.warning {
            lines.push(format!("    warning: {warning}"));
        }
    }
    if !is_complete {
        lines.push("  There may be more. `slicefs info` lists every dataset.".into());
    } else if datasets.is_empty() {
        lines.push("  It has no datasets yet.".into());
    }
    if let Some(file) = first_file(&datasets) {
        lines.push("Open this first, in Fiji or ImageJ:".into());
        lines.push(format!("  {}", file.display()));
    }
    lines.push("When you are done:".into());
    lines.push(format!("  slicefs unmount {}", quoted(mountpoint)));
    lines
}

/// The first datasets in the order of their names, and whether they are all.
fn search(mountpoint: &Path) -> (Vec<Dataset>, bool) {
    let (found, results) = mpsc::channel();
    let root = mountpoint.to_owned();
    let walker = std::thread::spawn(move || walk(root, &found));
    let (deadline, mut datasets) = (Instant::now() + LONGEST_SEARCH, Vec::new());
    loop {
        match results.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(dataset) => datasets.push(dataset),
            Err(mpsc::RecvTimeoutError::Timeout) => return (datasets, false),
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                return (datasets, walker.join().unwrap_or(false));
            }
        }
    }
}

/// Returns whether it has looked everywhere.
fn walk(root: PathBuf, found: &mpsc::Sender<Dataset>) -> bool {
    let (mut unvisited, mut visited, mut datasets) = (vec![root], 0, 0);
    while let Some(folder) = unvisited.pop() {
        if visited == MOST_FOLDERS || datasets == MOST_SHOWN {
            return false;
        }
        visited += 1;
        if let Some(dataset) = read_dataset(&folder) {
            datasets += 1;
            let _ = found.send(dataset);
            continue;
        }
        let Ok(entries) = folder.read_dir() else {
            return false;
        };
        let mut folders = Vec::new();
        for entry in entries.flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(entry.path());
            }
        }
        unvisited.extend(folders.into_iter().rev());
    }
    true
}

fn read_dataset(folder: &Path) -> Option<Dataset> {
    let text = std::fs::read(folder.join(".info.json")).ok()?;
    let mut dataset: Dataset = serde_json::from_slice(&text).ok()?;
    dataset.folder = folder.to_owned();
    let is_group = dataset.dtype.is_empty() && dataset.error.is_none();
    (!is_group).then_some(dataset)
}

/// The first stack that fits in memory, which in a pyramid is the finest such level. Else one slice.
fn first_file(datasets: &[Dataset]) -> Option<PathBuf> {
    let mut images = Vec::new();
    for dataset in datasets {
        if let Some(dtype) = Dtype::from_name(&dataset.dtype)
            && dataset.shape.len() >= 2
        {
            let lengths = dataset.shape.iter().copied();
            let bytes = lengths.fold(dtype.size() as u64, u64::saturating_mul);
            images.push((&dataset.folder, bytes));
        }
    }
    for (folder, bytes) in &images {
        let stack = folder.join("volume.tif");
        if *bytes <= LARGEST_STACK && stack.exists() {
            return Some(stack);
        }
    }
    let slices = images.first()?.0.join("tif").read_dir().ok()?;
    let mut paths = slices
        .flatten()
        .take(MOST_FOLDERS)
        .map(|entry| entry.path());
    paths.find(|path| path.extension().is_some_and(|ending| ending == "tif"))
}
