//! Image files seen as one array. Opening reads and compares all their headers.

use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::design::describe;
use super::names::{Pattern, in_sequence};
use crate::error::{IoContext, Result, error, fail};
use crate::format::create::Format;
use crate::image::{Decoder, FileKind, Header};
use crate::index::{Axis, Dtype, Position, Region, element_count};
use crate::storage;
use crate::volume::fan_out;

type Reader = Decoder<BufReader<File>>;

pub(super) struct ImageFile {
    pub(super) path: PathBuf,
    /// The path below the folder that holds all the files.
    pub(super) name: String,
    kind: FileKind,
    /// Of one plane, before padding.
    pub(super) plane_shape: Position,
    /// Changes when the file is replaced.
    stamp: [i64; 3],
}

pub(super) struct Stack {
    /// Those from the names, then those of the pages, then those of a plane.
    pub(super) axes: Vec<Axis>,
    /// With the largest plane.
    pub(super) shape: Position,
    pub(super) dtype: Dtype,
    pub(super) plane_rank: usize,
    pub(super) files: Vec<ImageFile>,
    planes_per_file: u64,
    /// Opening a file of many pages is slow, so each thread's reader is kept, with its file's number.
    readers: Mutex<Vec<(usize, Reader)>>,
}

fn kind_of(path: &Path) -> Option<FileKind> {
    FileKind::from_extension(path.extension()?.to_str()?)
}

fn is_hidden(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// The image files among `inputs` and directly in those that are folders.
fn image_paths(inputs: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for input in inputs {
        if input.metadata().at(input.display())?.is_dir() {
            for entry in input.read_dir().at(input.display())? {
                paths.push(entry.at(input.display())?.path());
            }
        } else {
            paths.push(input.clone());
        }
    }
    // A shell's `*` brings stray files too.
    paths.retain(|path| {
        kind_of(path).is_some() && (inputs == [path.clone()] || !is_hidden(path)) && !path.is_dir()
    });
    if paths.is_empty() {
        let (storage, key) = storage::open(
            &std::path::absolute(&inputs[0])
                .at(inputs[0].display())?
                .to_string_lossy(),
        )?;
        if Format::of_store(&*storage, &key).is_some() {
            fail!(
                Invalid,
                "{}: it is a store, not image files; mount it, and import a dataset's volume.tif or volume.npy",
                inputs[0].display()
            );
        }
        fail!(
            NotFound,
            "{}: no TIFF, PNG, JPEG, BMP, MRC or .npy file is here; name the folder that holds them",
            inputs[0].display()
        );
    }
    paths.sort();
    paths.dedup();
    paths
        .iter()
        .map(|path| std::path::absolute(path).at(path.display()))
        .collect()
}

fn open_reader(path: &Path, kind: FileKind) -> Result<Reader> {
    // Opening a FIFO would wait for ever.
    if !path.metadata().at(path.display())?.is_file() {
        fail!(
            Invalid,
            "{}: it is not a regular file; move it away",
            path.display()
        );
    }
    let file = File::open(path).at(path.display())?;
    Decoder::open(kind, BufReader::new(file)).map_err(|error| error.within(path.display()))
}

impl Stack {
    pub(super) fn open(
        inputs: &[PathBuf],
        pattern: Option<&Pattern>,
        pad: bool,
        threads: usize,
    ) -> Result<Self> {
        let paths = image_paths(inputs)?;
        let folder = paths[0]
            .ancestors()
            .skip(1)
            .find(|folder| paths.iter().all(|path| path.starts_with(folder)));
        let name = |path: &PathBuf| {
            folder
                .and_then(|folder| path.strip_prefix(folder).ok())
                .unwrap_or(path)
                .display()
                .to_string()
        };
        let names: Vec<_> = paths.iter().map(name).collect();
        if pattern.is_none()
            && let Some(other) = paths
                .iter()
                .find(|path| kind_of(path) != kind_of(&paths[0]))
        {
            fail!(
                Invalid,
                "{} and {} are different kinds of file; pick one kind with --pattern, such as '{{z}}.tif'",
                paths[0].display(),
                name(other)
            );
        }
        let arrangement =
            pattern.map_or_else(|| in_sequence(&names), |pattern| pattern.arrange(&names))?;
        arrangement
            .warnings
            .iter()
            .for_each(|warning| log::warn!("{warning}"));

        let inspect = |&number: &usize| {
            let (path, name) = (paths[number].clone(), names[number].clone());
            let kind =
                kind_of(&path).ok_or_else(|| error!(Invalid, "{name}: it is no image file"))?;
            let (header, metadata) = (
                open_reader(&path, kind)?.header().clone(),
                path.metadata().at(path.display())?,
            );
            let stamp = [
                metadata.len() as i64,
                metadata.mtime(),
                metadata.mtime_nsec(),
            ];
            let plane_shape = header.shape[header.shape.len() - header.plane_rank..].into();
            Ok((
                ImageFile {
                    path,
                    name,
                    kind,
                    plane_shape,
                    stamp,
                },
                header,
            ))
        };
        let mut inspected = fan_out(threads, &arrangement.order, inspect)
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        for (file, header) in &mut inspected {
            name_pages(header, &arrangement.axes, pattern.is_some())
                .map_err(|error| error.within(file.path.display()))?;
        }
        let (first_file, first) = &inspected[0];
        let mut file_shape = first.shape.clone();
        for (file, header) in &inspected {
            let pages = header.shape[..header.shape.len() - header.plane_rank]
                .iter()
                .product::<u64>();
            if pages > 1 && inspected.len() > 1 && pattern.is_none() {
                fail!(
                    Invalid,
                    "{}: it is one of several files and has {pages} pages; say what the names mean with --pattern, such as 't{{t}}' or 'c{{c}}'",
                    file.path.display()
                );
            }
            compare(header, first, &first_file.name, pad)
                .map_err(|error| error.within(file.path.display()))?;
            file_shape
                .iter_mut()
                .zip(&header.shape)
                .for_each(|(largest, len)| *largest = (*largest).max(*len));
        }
        if let Some((name, _)) = arrangement
            .axes
            .iter()
            .find(|(name, _)| first.axes.iter().any(|axis| axis.name == *name))
        {
            fail!(
                Invalid,
                "{}: it has a {name} axis of its own; use another letter in --pattern",
                first_file.path.display()
            );
        }
        if first.plane_rank < 2 || file_shape.contains(&0) {
            fail!(
                Invalid,
                "{}: its shape {file_shape:?} is not that of an image; leave it out",
                first_file.path.display()
            );
        }
        let named = |name: &String| Axis {
            scale: first.depth.clone().filter(|_| name == "z"),
            ..Axis::named(name)
        };
        Ok(Self {
            axes: arrangement
                .axes
                .iter()
                .map(|(name, _)| named(name))
                .chain(first.axes.iter().cloned())
                .collect(),
            shape: arrangement
                .axes
                .iter()
                .map(|(_, len)| *len)
                .chain(file_shape.iter().copied())
                .collect(),
            dtype: first.dtype,
            plane_rank: first.plane_rank,
            planes_per_file: file_shape[..file_shape.len() - first.plane_rank]
                .iter()
                .product(),
            files: inspected.into_iter().map(|(file, _)| file).collect(),
            readers: Mutex::default(),
        })
    }

    /// Differs once one of these files is replaced.
    pub(super) fn stamp(&self, files: impl Iterator<Item = usize>) -> u32 {
        let parts: Vec<_> = files
            .flat_map(|number| self.files[number].stamp)
            .flat_map(i64::to_le_bytes)
            .collect();
        crc32fast::hash(&parts)
    }

    pub(super) fn page_rank(&self) -> usize {
        self.shape.len() - self.plane_rank
    }

    /// The file that holds the plane at `page`, by its number, and the plane's number in it.
    pub(super) fn locate(&self, page: &[u64]) -> (usize, u64) {
        let number = Region::whole(&self.shape[..self.page_rank()]).number_of(page);
        (
            (number / self.planes_per_file) as usize,
            number % self.planes_per_file,
        )
    }

    /// `out` has the size of that file's plane.
    pub(super) fn read_plane(&self, (number, plane): (usize, u64), out: &mut [u8]) -> Result<()> {
        let file = &self.files[number];
        let mut readers = self.readers.lock();
        let own = readers
            .iter()
            .position(|(open, _)| *open == number)
            .or(readers.len().checked_sub(1));
        let kept = own
            .map(|at| readers.swap_remove(at))
            .filter(|(open, _)| *open == number);
        drop(readers);
        let mut reader = kept.map_or_else(
            || open_reader(&file.path, file.kind),
            |(_, reader)| Ok(reader),
        )?;
        let header = reader.header();
        if header.dtype != self.dtype
            || !header.shape.ends_with(&file.plane_shape)
            || reader.plane_count() != self.planes_per_file
        {
            fail!(
                Stale,
                "{}: it changed during the import; run the import again",
                file.path.display()
            );
        }
        reader
            .read_plane(plane, out)
            .map_err(|error| error.within(file.path.display()))?;
        if self.planes_per_file > 1 {
            self.readers.lock().push((number, reader));
        }
        Ok(())
    }
}

/// A file of an OME-TIFF set describes the whole set, and a cut hyperstack more than it has. Its pages
/// take the described axes that the names do not give, so that `t` and `c` never pass for `z`.
fn name_pages(header: &mut Header, from_names: &[(String, u64)], has_pattern: bool) -> Result<()> {
    let described = std::mem::take(&mut header.described_pages);
    let page_rank = header.shape.len() - header.plane_rank;
    let pages: u64 = header.shape[..page_rank].iter().product();
    let own = || {
        described
            .iter()
            .filter(|(name, _)| from_names.iter().all(|(taken, _)| taken != name))
    };
    if own().all(|(name, _)| name == "z")
        && (has_pattern || described.iter().all(|(name, _)| name == "z"))
    {
        return Ok(());
    }
    if has_pattern
        && element_count(&own().map(|(_, len)| *len).collect::<Position>()) == Some(pages)
    {
        let axis = |name: &String| Axis {
            scale: header.depth.clone().filter(|_| name == "z"),
            ..Axis::named(name)
        };
        let axes: Vec<_> = own().map(|(name, _)| axis(name)).collect();
        header.axes.splice(..page_rank, axes);
        header.shape = own()
            .map(|(_, len)| *len)
            .chain(header.shape[page_rank..].iter().copied())
            .collect();
        return Ok(());
    }
    let sections = from_names
        .iter()
        .fold(pages, |count, (_, len)| count.saturating_mul(*len));
    let is_depth = |count: u64| {
        described
            .iter()
            .any(|(name, len)| name == "z" && *len == count)
    };
    if if has_pattern {
        pages == 1 || is_depth(pages)
    } else {
        sections == 1 || is_depth(sections)
    } {
        return Ok(());
    }
    let axes: Vec<_> = described
        .iter()
        .map(|(name, len)| format!("{name}={len}"))
        .collect();
    fail!(
        Invalid,
        "it describes {} but has {pages} of these planes; import all files of the set with --pattern, such as 't{{t}}_c{{c}}', or copy it again",
        axes.join(", ")
    )
}

/// Files may differ only in their rows and columns, and only with `pad`.
fn compare(header: &Header, first: &Header, first_name: &str, pad: bool) -> Result<()> {
    let kind = |header: &Header| {
        let axes = header.axes.iter().zip(&header.shape);
        let axes = axes.map(|(axis, len)| {
            (
                axis.name.clone(),
                Some(*len).filter(|_| !matches!(&*axis.name, "y" | "x")),
            )
        });
        (header.dtype, header.plane_rank, axes.collect::<Vec<_>>())
    };
    let remedy = match kind(header) == kind(first) {
        true if pad || header.shape == first.shape => return Ok(()),
        true => "give --pad to fill up the smaller sections",
        false => "sections must have one type and the same channels, so convert it or leave it out",
    };
    let [own, usual] =
        [header, first].map(|header| describe(&header.axes, &header.shape, header.dtype));
    fail!(
        Invalid,
        "it is {own}, but {first_name} is {usual}; {remedy}"
    )
}
