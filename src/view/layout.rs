//! File layouts: each is a computed header in front of plain voxels.

mod calibration;
mod metaimage;
mod mrc;
mod nifti;
mod npy;
mod nrrd;
mod save;
#[cfg(test)]
mod tests;
mod tiff;

use std::ops::Range;
use std::sync::Arc;

use crate::error::{Result, error, fail};
use crate::index::{Axis, Dtype, Position};
use crate::limits::MAX_FILE_BYTES;

/// Voxels start no earlier than this, so the kernel's readahead after a header probe decodes no chunk.
/// TIFF needs more.
const PADDED_HEADER: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Layout {
    Raw,
    Npy,
    Tif,
    ImageJTif,
    Mrc,
    Nrrd,
    Mha,
    Nii,
}

impl Layout {
    pub(crate) const ALL: [Self; 8] = [
        Self::Raw,
        Self::Npy,
        Self::Tif,
        Self::ImageJTif,
        Self::Mrc,
        Self::Nrrd,
        Self::Mha,
        Self::Nii,
    ];

    /// What follows the first dot of a file's name.
    pub(crate) const fn extension(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Npy => "npy",
            Self::Tif => "tif",
            Self::ImageJTif => "imagej.tif",
            Self::Mrc => "mrc",
            Self::Nrrd => "nrrd",
            Self::Mha => "mha",
            Self::Nii => "nii",
        }
    }

    pub(crate) fn from_extension(extension: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|layout| layout.extension() == extension)
    }

    pub(crate) const fn accepts_saves(self) -> bool {
        !matches!(self, Self::Nrrd | Self::Mha | Self::Nii)
    }
}

/// A slice, tile or volume, as `volume.raw` would order it.
#[derive(Clone, Debug)]
pub(crate) struct Image {
    pub(crate) shape: Position,
    pub(crate) axes: Vec<Axis>,
    pub(crate) dtype: Dtype,
    /// The last axis is interleaved samples, and rows and columns are the two before it.
    pub(crate) rgb: bool,
    /// Concerns raw files only.
    pub(crate) big_endian: bool,
    /// For one slice: the spatial axis that it was cut from, with its centre at this slice.
    pub(crate) depth: Option<Axis>,
}

/// Which of an image's axes plays which part in a format that has fixed ones.
#[derive(Debug)]
struct Roles {
    /// Time, and any axes beyond those below.
    frames: Vec<usize>,
    channel: Option<usize>,
    depth: Option<usize>,
    rows: Option<usize>,
    columns: Option<usize>,
    samples: Option<usize>,
}

impl Roles {
    fn of(image: &Image) -> Self {
        let mut frames: Vec<usize> = (0..image.shape.len()).collect();
        let samples = frames.pop_if(|_| image.rgb);
        let (columns, rows) = (frames.pop(), frames.pop());
        let mut take = |wanted: fn(&str) -> bool| {
            let found = frames
                .iter()
                .rposition(|&axis| wanted(&image.axes[axis].name))?;
            Some(frames.remove(found))
        };
        let channel = take(|name| matches!(name, "c" | "channel"));
        let depth =
            take(|name| matches!(name, "x" | "y" | "z")).or_else(|| take(|name| !is_time(name)));
        Self {
            frames,
            channel,
            depth,
            rows,
            columns,
            samples,
        }
    }

    fn order(&self, layout: Layout) -> Vec<usize> {
        let Self {
            channel,
            depth,
            rows,
            columns,
            samples,
            ..
        } = *self;
        let (before, after) = match layout {
            Layout::Tif | Layout::ImageJTif => (None, [depth, channel, rows, columns, samples]),
            Layout::Mha => (None, [depth, rows, columns, channel, samples]),
            Layout::Nii => (channel, [None, depth, rows, columns, samples]),
            _ => (None, [channel, depth, rows, columns, samples]),
        };
        before
            .into_iter()
            .chain(self.frames.iter().copied())
            .chain(after.into_iter().flatten())
            .collect()
    }
}

fn is_time(axis_name: &str) -> bool {
    matches!(axis_name, "t" | "time")
}

/// An image in a layout.
#[derive(Clone, Debug)]
pub(crate) struct Container(Arc<Contents>);

#[derive(Debug)]
struct Contents {
    layout: Layout,
    image: Image,
    roles: Roles,
    order: Vec<usize>,
    dtype: Dtype,
    voxel_bytes: u64,
    header_bytes: u64,
}

impl Contents {
    /// The length of an axis, which is 1 if the image lacks it.
    fn length(&self, axis: Option<usize>) -> u64 {
        axis.map_or(1, |axis| self.image.shape[axis])
    }

    fn frame_count(&self) -> u64 {
        self.roles
            .frames
            .iter()
            .map(|&axis| self.image.shape[axis])
            .product()
    }

    /// How many images of rows and columns the file holds.
    fn plane_count(&self) -> u64 {
        self.frame_count() * self.length(self.roles.depth) * self.length(self.roles.channel)
    }

    /// Fastest first.
    fn axes_but_channels(&self) -> Vec<usize> {
        let channels = [self.roles.channel, self.roles.samples];
        self.order
            .iter()
            .rev()
            .copied()
            .filter(|&axis| !channels.contains(&Some(axis)))
            .collect()
    }

    fn refuse_dtype<T>(&self, format: &str) -> Result<T> {
        let way_out = match self.dtype.kind() {
            'c' => "use .npy",
            'f' => "add as_float32 to the view, or use .npy",
            _ => "add as_uint16 or as_float32 to the view, or use .npy",
        };
        fail!(
            Unsupported,
            "{format} cannot hold {}; {way_out}",
            self.dtype
        )
    }

    fn check_length(&self, format: &str, length: u64, at_most: u64) -> Result<()> {
        if length > at_most {
            fail!(
                Unsupported,
                "{format} holds {at_most} voxels along an axis, not {length}; crop the view, or use .nrrd"
            );
        }
        Ok(())
    }

    /// Checks that the layout can hold the image.
    fn measure_header(&self) -> Result<u64> {
        match self.layout {
            Layout::Raw => return Ok(0),
            Layout::Npy => return Ok(npy::header(self).len() as u64),
            _ if self.voxel_bytes == 0 => fail!(
                Unsupported,
                "the view is empty, which only .raw and .npy can hold"
            ),
            Layout::Tif | Layout::ImageJTif => return tiff::measure(self),
            Layout::Mrc => mrc::check(self)?,
            Layout::Nrrd => nrrd::check(self)?,
            Layout::Mha => metaimage::check(self)?,
            Layout::Nii => nifti::check(self)?,
        }
        Ok(PADDED_HEADER)
    }
}

impl Container {
    /// Fails, with the reason and a way out, if the layout cannot hold the image.
    pub(crate) fn new(layout: Layout, image: Image) -> Result<Self> {
        let roles = Roles::of(&image);
        let order = match layout {
            Layout::Raw | Layout::Npy | Layout::Nrrd => (0..image.shape.len()).collect(),
            _ => roles.order(layout),
        };
        let dtype = match (layout, image.dtype) {
            (Layout::Raw | Layout::Npy, dtype) => dtype,
            // Programs disagree on whether MRC's bytes are signed.
            (Layout::Mrc, Dtype::U8) => Dtype::U16,
            (Layout::Mrc, Dtype::Bool) => Dtype::I8,
            (_, Dtype::Bool) => Dtype::U8,
            (_, dtype) => dtype,
        };
        let too_large = || {
            error!(
                Unsupported,
                "the file would be larger than a file can be; crop the view"
            )
        };
        let voxel_bytes = image
            .shape
            .iter()
            .try_fold(dtype.size() as u64, |bytes, &length| {
                bytes.checked_mul(length)
            });
        let voxel_bytes = voxel_bytes.ok_or_else(too_large)?;
        let mut contents = Contents {
            layout,
            image,
            roles,
            order,
            dtype,
            voxel_bytes,
            header_bytes: 0,
        };
        contents.header_bytes = contents.measure_header()?;
        if contents.header_bytes.saturating_add(voxel_bytes) > MAX_FILE_BYTES {
            return Err(too_large());
        }
        Ok(Self(Arc::new(contents)))
    }

    pub(crate) fn layout(&self) -> Layout {
        self.0.layout
    }

    /// The image's axes in the file's order, slowest first.
    pub(crate) fn order(&self) -> &[usize] {
        &self.0.order
    }

    /// The type in the file, which is wider than the image's where the layout needs it.
    pub(crate) fn dtype(&self) -> Dtype {
        self.0.dtype
    }

    pub(crate) fn big_endian(&self) -> bool {
        self.0.layout == Layout::Raw && self.0.image.big_endian
    }

    /// The header lies before this range, and nothing after it.
    pub(crate) fn voxel_range(&self) -> Range<u64> {
        self.0.header_bytes..self.0.header_bytes + self.0.voxel_bytes
    }

    pub(crate) fn read_header(&self, offset: u64, out: &mut [u8]) {
        out.fill(0);
        let header = match self.0.layout {
            Layout::Raw => return,
            Layout::Tif | Layout::ImageJTif => return tiff::read_header(&self.0, offset, out),
            Layout::Npy => npy::header(&self.0),
            Layout::Mrc => mrc::header(&self.0),
            Layout::Nrrd => nrrd::header(&self.0),
            Layout::Mha => metaimage::header(&self.0),
            Layout::Nii => nifti::header(&self.0),
        };
        copy_overlap(&header, 0, out, offset);
    }
}

/// Copies what two pieces of one file have in common, given where each starts.
fn copy_overlap(source: &[u8], source_start: u64, out: &mut [u8], out_start: u64) {
    let start = source_start.max(out_start);
    let end = (source_start + source.len() as u64).min(out_start + out.len() as u64);
    if start < end {
        let within = |origin: u64| (start - origin) as usize..(end - origin) as usize;
        out[within(out_start)].copy_from_slice(&source[within(source_start)]);
    }
}

/// Sets consecutive fields of a binary header.
fn put<const N: usize>(
    header: &mut [u8],
    offset: usize,
    fields: impl IntoIterator<Item = [u8; N]>,
) {
    header[offset..]
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(fields)
        .for_each(|(place, field)| *place = field);
}

/// A text header of the padded size: `fields`, then blank lines that begin with `lead`, then `end`.
fn padded_text(fields: String, lead: u8, end: &str) -> Vec<u8> {
    let mut header = fields.into_bytes();
    let (start, stop) = (header.len(), PADDED_HEADER as usize - end.len());
    header.resize(stop, b' ');
    header[start] = lead;
    for line in (start + 128..stop - 2).step_by(128) {
        header[line - 1..=line].copy_from_slice(&[b'\n', lead]);
    }
    header[stop - 1] = b'\n';
    header.extend(end.bytes());
    header
}

fn spaced<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(" ")
}
