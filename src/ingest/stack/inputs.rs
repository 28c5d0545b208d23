//! Which files the arguments of `import` stand for.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::error::{IoContext, Result, fail};
use crate::image::{FileKind, identify};

/// The endings of the usual sections. Among them, any other image is a stray file, such as a
/// mask in `.nii.gz` or an instrument's notes in `.hdr`.
const USUAL_ENDINGS: [&str; 18] = [
    "tif", "tiff", "btf", "tf2", "tf8", "png", "jpg", "jpeg", "bmp", "mrc", "mrcs", "rec", "st",
    "ali", "preali", "map", "ccp4", "npy",
];

pub(super) struct Input {
    /// Absolute.
    pub(super) path: PathBuf,
    /// The path below the folder that holds all the files.
    pub(super) name: String,
    pub(super) kind: FileKind,
}

/// Whether the arguments are image files on a local disk, or folders of them, and not a dataset.
pub(in crate::ingest) fn takes(arguments: &[PathBuf]) -> bool {
    arguments.len() > 1 || image_files(arguments).is_ok_and(|files| !files.is_empty())
}

/// Sorted, and never empty. Without a pattern to pick among them, all are of one kind.
pub(super) fn find(arguments: &[PathBuf], has_pattern: bool) -> Result<Vec<Input>> {
    let mut files = image_files(arguments)?;
    files.sort_by(|a, b| a.0.cmp(&b.0));
    files.dedup();
    let Some((first, first_kind)) = files.first().cloned() else {
        let first = &arguments[0];
        if let Some(start) = start_of(first) {
            fail!(
                Invalid,
                "{}: {}",
                first.display(),
                identify(&name_of(first), &start)
            );
        }
        fail!(
            NotFound,
            "{}: no TIFF, PNG, JPEG, BMP, MRC, NRRD, MetaImage, NIfTI or .npy file is here; name \
             the folder that holds them",
            first.display()
        );
    };
    let holds_all = |folder: &&Path| files.iter().all(|(path, _)| path.starts_with(folder));
    let folder = first.ancestors().skip(1).find(holds_all);
    let mut inputs = Vec::new();
    for (path, kind) in files {
        let below = folder.and_then(|folder| path.strip_prefix(folder).ok());
        let name = below.unwrap_or(&path).display().to_string();
        if kind != first_kind && !has_pattern {
            fail!(
                Invalid,
                "{} and {name} are different kinds of file; pick one kind with --pattern, such as \
                 '{{z}}.tif'",
                first.display()
            );
        }
        inputs.push(Input { path, name, kind });
    }
    Ok(inputs)
}

fn name_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// The first kilobytes of a regular file.
fn start_of(path: &Path) -> Option<Vec<u8>> {
    let mut start = Vec::new();
    let file = path.is_file().then(|| File::open(path))?.ok()?;
    file.take(4096).read_to_end(&mut start).ok()?;
    Some(start)
}

fn has_usual_ending(path: &Path) -> bool {
    let ending = path.extension().unwrap_or_default();
    USUAL_ENDINGS
        .iter()
        .any(|usual| ending.eq_ignore_ascii_case(usual))
}

/// The image files among `arguments`, and directly in those that are folders.
fn image_files(arguments: &[PathBuf]) -> Result<Vec<(PathBuf, FileKind)>> {
    let absolute = |path: &Path| std::path::absolute(path).at(path.display());
    // A file that is named alone is meant, even if it is hidden or has no known ending.
    if let [only] = arguments
        && !only.metadata().at(only.display())?.is_dir()
    {
        let kind = FileKind::of_name(&name_of(only));
        let kind = kind.or_else(|| FileKind::of_start(&start_of(only)?));
        let path = absolute(only)?;
        return Ok(Vec::from_iter(kind.map(|kind| (path, kind))));
    }
    let mut paths = Vec::new();
    for argument in arguments {
        if argument.metadata().at(argument.display())?.is_dir() {
            for entry in argument.read_dir().at(argument.display())? {
                paths.push(entry.at(argument.display())?.path());
            }
        } else {
            paths.push(argument.clone());
        }
    }
    // A shell's `*` brings stray files too.
    let mut files = Vec::new();
    for path in paths {
        let name = name_of(&path);
        if let Some(kind) = FileKind::of_name(&name)
            && !name.starts_with('.')
            && !path.is_dir()
        {
            files.push((absolute(&path)?, kind));
        }
    }
    if files.iter().any(|(path, _)| has_usual_ending(path)) {
        files.retain(|(path, _)| has_usual_ending(path));
    }
    Ok(files)
}
