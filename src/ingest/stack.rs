//! Image files on a local disk, seen as one array. Opening reads and compares all their headers.
//!
//! The files lie on a grid of axes that their names give, and each adds the axes of its own pages
//! and planes. Files that describe each other, as those of an OME-TIFF set do, count as one.

mod inputs;
mod pages;

use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use lru::LruCache;
use parking_lot::Mutex;

use self::inputs::Input;
use self::pages::name_pages;
use super::design::describe;
use super::names::{Arrangement, Pattern, in_sequence};
use super::work::Resources;
use crate::error::{IoContext, Kind, Result, fail};
use crate::image::{FileKind, Header, LocalImage};
use crate::index::{Axis, Channel, Dtype, Position, Region};
use crate::volume::fan_out;
pub(super) use inputs::takes;

/// The files of several planes that stay open. Each may hold its expanded samples in a spill file.
const OPEN_FILES: NonZeroUsize = NonZeroUsize::new(8).unwrap();
/// A folder of files that are all odd in their own way must not bury the other messages.
const MAX_WARNINGS: usize = 10;

pub(super) struct ImageFile {
    pub(super) path: PathBuf,
    /// The path below the folder that holds all the files.
    pub(super) name: String,
    kind: FileKind,
    /// Of one plane, before padding.
    pub(super) plane_shape: Position,
    /// Changes when the file, or one that it names, is replaced.
    stamp: [i64; 3],
}

/// The threads that need a file at the same time open it once.
type Opening = Arc<OnceLock<Result<LocalImage>>>;

pub(super) struct Stack {
    /// Those from the names, then those of the pages, then those of a plane.
    pub(super) axes: Vec<Axis>,
    /// With the largest plane.
    pub(super) shape: Position,
    pub(super) dtype: Dtype,
    pub(super) plane_rank: usize,
    /// Empty, or one for each index of `c`, or one if there is no `c`.
    pub(super) channels: Vec<Channel>,
    pub(super) files: Vec<ImageFile>,
    planes_per_file: u64,
    /// The one file stands for the whole set that it describes.
    is_set: bool,
    spill_dir: PathBuf,
    /// By the file's number, because opening a file of many pages is slow.
    open_files: Mutex<LruCache<usize, Opening>>,
}

impl Stack {
    pub(super) fn open(
        paths: &[PathBuf],
        pattern: Option<&Pattern>,
        pad: bool,
        resources: &Resources,
    ) -> Result<Self> {
        let mut inputs = inputs::find(paths, pattern.is_some())?;
        let spill_dir = resources.spill_dir();
        let set = match pattern {
            Some(_) => None,
            None => whole_set(&inputs, spill_dir)?,
        };
        if set.is_some() {
            inputs.truncate(1);
        }
        let names: Vec<_> = inputs.iter().map(|input| input.name.clone()).collect();
        let arrangement = match pattern {
            Some(pattern) => pattern.arrange(&names)?,
            None => in_sequence(&names)?,
        };
        for warning in &arrangement.warnings {
            log::warn!("{warning}");
        }
        let inspect = |&number: &usize| {
            let input = &inputs[number];
            let (file, mut header) = match &set {
                Some(image) => inspect(input, image)?,
                None => inspect(
                    input,
                    &LocalImage::open(input.kind, &input.path, false, spill_dir)?,
                )?,
            };
            if pattern.is_none() && inputs.len() == 1 {
                header.warnings.extend(header.page_count_warning());
            }
            name_pages(&mut header, &arrangement.axes, pattern.is_some())
                .map_err(|error| error.within(file.path.display()))?;
            Ok((file, header))
        };
        let inspected = fan_out(resources.threads(0), &arrangement.order, inspect);
        let inspected = inspected.into_iter().collect::<Result<Vec<_>>>()?;
        let file_shape = common_shape(&inspected, pattern.is_some(), pad)?;
        let (first_file, first) = &inspected[0];
        let (mut axes, mut shape) = (Vec::new(), Position::new());
        for (name, length) in &arrangement.axes {
            if first.axes.iter().any(|axis| axis.name == *name) {
                fail!(
                    Invalid,
                    "{}: it has a {name} axis of its own; use another letter in --pattern",
                    first_file.path.display()
                );
            }
            axes.push(pages::axis(first, name));
            shape.push(*length);
        }
        axes.extend_from_slice(&first.axes);
        shape.extend_from_slice(&file_shape);
        warn(&inspected);
        Ok(Self {
            axes,
            shape,
            dtype: first.value_dtype(),
            plane_rank: first.plane_rank,
            channels: channels(&inspected, &arrangement),
            planes_per_file: first.plane_count(),
            files: inspected.into_iter().map(|(file, _)| file).collect(),
            is_set: set.is_some(),
            spill_dir: spill_dir.to_owned(),
            open_files: Mutex::new(LruCache::new(OPEN_FILES)),
        })
    }

    /// Differs once one of these files is replaced.
    pub(super) fn stamp(&self, files: impl Iterator<Item = usize>) -> u32 {
        let parts = files.flat_map(|number| self.files[number].stamp);
        crc32fast::hash(&parts.flat_map(i64::to_le_bytes).collect::<Vec<_>>())
    }

    pub(super) fn page_rank(&self) -> usize {
        self.shape.len() - self.plane_rank
    }

    /// The file that holds the plane at `page`, by its number, and the plane's number in it.
    pub(super) fn locate(&self, page: &[u64]) -> (usize, u64) {
        let number = Region::whole(&self.shape[..self.page_rank()]).number_of(page);
        let file = (number / self.planes_per_file) as usize;
        (file, number % self.planes_per_file)
    }

    /// `out` has the size of that file's plane.
    pub(super) fn read_plane(&self, (number, plane): (usize, u64), out: &mut [u8]) -> Result<()> {
        let file = &self.files[number];
        let opening = match self.planes_per_file {
            1 => Opening::default(),
            _ => (self
                .open_files
                .lock()
                .get_or_insert(number, Opening::default))
            .clone(),
        };
        let open = || LocalImage::open(file.kind, &file.path, self.is_set, &self.spill_dir);
        let image = opening.get_or_init(open).as_ref().map_err(Clone::clone)?;
        let header = image.header();
        if header.value_dtype() != self.dtype
            || !header.shape.ends_with(&file.plane_shape)
            || header.plane_count() != self.planes_per_file
        {
            fail!(
                Stale,
                "{}: it changed during the import; run the import again",
                file.path.display()
            );
        }
        image.read_plane(plane, out)
    }
}

/// The image that the first TIFF describes, if the inputs are that file alone or all files of its set.
fn whole_set(inputs: &[Input], spill_dir: &Path) -> Result<Option<LocalImage>> {
    let Input { path, kind, .. } = &inputs[0];
    if *kind != FileKind::Tiff {
        return Ok(None);
    }
    let image = match LocalImage::open(*kind, path, true, spill_dir) {
        // Programs copy descriptions into their results, and people rename files or take a few.
        Err(error) if error.kind() == Kind::Corrupt => {
            LocalImage::open(*kind, path, false, spill_dir)?;
            log::warn!("{error} (so each file is taken for its own pages alone)");
            return Ok(None);
        }
        image => image?,
    };
    let mut members = image.linked_paths();
    members.push(path.clone());
    members.sort();
    members.dedup();
    if !inputs
        .iter()
        .all(|input| members.binary_search(&input.path).is_ok())
    {
        return Ok(None);
    }
    if ![1, members.len()].contains(&inputs.len()) {
        log::warn!(
            "{}: it is one of a set of {} files, of which only the {} that were given are imported",
            path.display(),
            members.len(),
            inputs.len()
        );
        return Ok(None);
    }
    Ok(Some(image))
}

fn inspect(input: &Input, image: &LocalImage) -> Result<(ImageFile, Header)> {
    let mut stamp = [0i64; 3];
    for path in image.linked_paths().iter().chain([&input.path]) {
        let metadata = path.metadata().at(path.display())?;
        let own = [
            metadata.len() as i64,
            metadata.mtime(),
            metadata.mtime_nsec(),
        ];
        for (sum, part) in stamp.iter_mut().zip(own) {
            *sum = sum.wrapping_mul(31).wrapping_add(part);
        }
    }
    let file = ImageFile {
        path: input.path.clone(),
        name: input.name.clone(),
        kind: input.kind,
        plane_shape: image.header().split_shape().1.into(),
        stamp,
    };
    Ok((file, image.header().clone()))
}

/// Says each thing that the headers warn of once, with the first file that it is true of.
fn warn(inspected: &[(ImageFile, Header)]) {
    let mut said = Vec::new();
    for (file, header) in inspected {
        for warning in &header.warnings {
            if said.len() < MAX_WARNINGS && !said.contains(&warning) {
                let line = format!("{}: {warning}", file.path.display());
                log::warn!("{}", crate::error::printable(&line));
                said.push(warning);
            }
        }
    }
}

/// Those of the first file, or where the names count channels, of the first file of each.
fn channels(inspected: &[(ImageFile, Header)], arrangement: &Arrangement) -> Vec<Channel> {
    let axes = &arrangement.axes;
    let Some(axis) = axes.iter().position(|(name, _)| name == "c") else {
        return inspected[0].1.channels.clone();
    };
    let step: u64 = axes[axis + 1..].iter().map(|(_, length)| length).product();
    let firsts = inspected
        .iter()
        .step_by(step as usize)
        .take(axes[axis].1 as usize);
    let channels: Vec<_> = firsts.map(|(_, header)| header.channels.first()).collect();
    if channels.iter().all(Option::is_none) {
        return Vec::new();
    }
    channels
        .into_iter()
        .map(|channel| channel.cloned().unwrap_or_default())
        .collect()
}

/// The shape that holds each file, after a check that they belong together.
fn common_shape(
    inspected: &[(ImageFile, Header)],
    has_pattern: bool,
    pad: bool,
) -> Result<Position> {
    let (first_file, first) = &inspected[0];
    let mut shape = first.shape.clone();
    for (file, header) in inspected {
        let pages = header.plane_count();
        if pages > 1 && inspected.len() > 1 && !has_pattern {
            fail!(
                Invalid,
                "{}: it is one of several files and has {pages} pages; say what the names mean \
                 with --pattern, such as 't{{t}}' or 'c{{c}}'",
                file.path.display()
            );
        }
        compare(header, first, &first_file.name, pad)
            .map_err(|error| error.within(file.path.display()))?;
        for (largest, length) in shape.iter_mut().zip(&header.shape) {
            *largest = (*largest).max(*length);
        }
    }
    Ok(shape)
}

/// Files may differ only in their rows and columns, and only with `pad`.
fn compare(header: &Header, first: &Header, first_name: &str, pad: bool) -> Result<()> {
    let is_alike = |axis: usize| {
        let name = &*header.axes[axis].name;
        name == first.axes[axis].name
            && (matches!(name, "y" | "x") || header.shape[axis] == first.shape[axis])
    };
    let is_same_kind = header.value_dtype() == first.value_dtype()
        && header.plane_rank == first.plane_rank
        && header.axes.len() == first.axes.len()
        && (0..header.axes.len()).all(is_alike);
    let remedy = match is_same_kind {
        true if pad || header.shape == first.shape => return Ok(()),
        true => "give --pad to fill up the smaller sections",
        false => "sections must have one type and the same channels, so convert it or leave it out",
    };
    let [own, usual] =
        [header, first].map(|header| describe(&header.axes, &header.shape, header.value_dtype()));
    fail!(
        Invalid,
        "it is {own}, but {first_name} is {usual}; {remedy}"
    )
}
