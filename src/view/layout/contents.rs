//! What a layout is given to make a file of.

use std::sync::Arc;

use crate::error::{Result, fail};
use crate::index::{Axis, Channel, Dtype, Position, Span};
use crate::view::Dataset;
use crate::view::dimension::is_channel_name;

/// A slice, tile or volume, with its axes as `volume.raw` would order them.
#[derive(Clone)]
pub(in crate::view) struct Image {
    pub(in crate::view) shape: Position,
    pub(in crate::view) axes: Vec<Axis>,
    pub(in crate::view) dtype: Dtype,
    /// The last axis is interleaved samples, and rows and columns are the two before it.
    pub(in crate::view) rgb: bool,
    /// Concerns raw files only.
    pub(in crate::view) big_endian: bool,
    /// For one slice: the spatial axis that it was cut from, with its centre at this slice.
    pub(in crate::view) depth: Option<Axis>,
    pub(in crate::view) channels: Option<Channels>,
    /// The rows and columns of a plane at each coarser level.
    pub(in crate::view) coarser_planes: Vec<[u64; 2]>,
    /// The header is to estimate the voxels' statistics, where it has a place for them.
    pub(in crate::view) has_statistics: bool,
}

/// Some of a dataset's channels. There may be thousands, so they are not copied for each file.
#[derive(Clone)]
pub(in crate::view) struct Channels {
    pub(in crate::view) dataset: Arc<Dataset>,
    pub(in crate::view) span: Span,
    /// False if the view has changed the values, so that the display ranges do not fit them.
    pub(in crate::view) has_ranges: bool,
}

impl Channels {
    pub(in crate::view) fn iter(&self) -> impl Iterator<Item = Channel> {
        (0..self.span.len).map(|index| {
            let channel = &self.dataset.channels[self.span.at(index) as usize];
            Channel {
                range: channel.range.filter(|_| self.has_ranges),
                ..channel.clone()
            }
        })
    }
}

/// Which of an image's axes plays which part in a format that has fixed ones.
pub(super) struct Roles {
    /// Time, and any axes beyond those below.
    pub(super) frames: Vec<usize>,
    pub(super) channel: Option<usize>,
    pub(super) depth: Option<usize>,
    pub(super) rows: Option<usize>,
    pub(super) columns: Option<usize>,
    pub(super) samples: Option<usize>,
    rank: usize,
}

impl Roles {
    pub(super) fn of(image: &Image) -> Self {
        let rank = image.shape.len();
        let mut frames: Vec<usize> = (0..rank).collect();
        let samples = frames.pop_if(|_| image.rgb);
        let (columns, rows) = (frames.pop(), frames.pop());
        let mut take_last = |is_wanted: fn(&str) -> bool| {
            let mut names = frames.iter().map(|&axis| &image.axes[axis].name);
            let found = names.rposition(|name| is_wanted(name))?;
            Some(frames.remove(found))
        };
        let channel = take_last(is_channel_name);
        let depth = take_last(|name| matches!(name, "x" | "y" | "z"))
            .or_else(|| take_last(|name| !is_time(name)));
        Self {
            frames,
            channel,
            depth,
            rows,
            columns,
            samples,
            rank,
        }
    }

    /// The order of `volume.raw`.
    pub(super) fn unchanged(&self) -> Vec<usize> {
        (0..self.rank).collect()
    }

    /// The frames, and then those of `others` that the image has.
    pub(super) fn frames_then(&self, others: &[Option<usize>]) -> Vec<usize> {
        let others = others.iter().flatten();
        self.frames.iter().chain(others).copied().collect()
    }
}

pub(super) fn is_time(axis_name: &str) -> bool {
    matches!(axis_name, "t" | "time")
}

/// An image, with the order and the type that a layout has chosen for it.
pub(super) struct Contents {
    pub(super) image: Image,
    pub(super) roles: Roles,
    /// The image's axes in the file's order, slowest first.
    pub(super) order: Vec<usize>,
    pub(super) dtype: Dtype,
    pub(super) voxel_bytes: u64,
}

impl Contents {
    /// The length of an axis, which is 1 if the image lacks it.
    pub(super) fn length(&self, axis: Option<usize>) -> u64 {
        axis.map_or(1, |axis| self.image.shape[axis])
    }

    pub(super) fn rows(&self) -> u64 {
        self.length(self.roles.rows)
    }

    pub(super) fn columns(&self) -> u64 {
        self.length(self.roles.columns)
    }

    pub(super) fn depth(&self) -> u64 {
        self.length(self.roles.depth)
    }

    /// The values in each pixel: 1, or 3 or 4 under `rgb`.
    pub(super) fn samples(&self) -> u64 {
        self.length(self.roles.samples)
    }

    /// The channels that are not samples.
    pub(super) fn channel_count(&self) -> u64 {
        self.length(self.roles.channel)
    }

    pub(super) fn frame_count(&self) -> u64 {
        let lengths = self.roles.frames.iter().map(|&axis| self.image.shape[axis]);
        lengths.product()
    }

    /// How many images of rows and columns the file holds.
    pub(super) fn plane_count(&self) -> u64 {
        self.frame_count() * self.depth() * self.channel_count()
    }

    pub(super) fn file_shape(&self) -> Vec<u64> {
        self.order
            .iter()
            .map(|&axis| self.image.shape[axis])
            .collect()
    }

    /// What is known of each of the [`Self::channel_count`] channels.
    pub(super) fn channels(&self) -> Option<&Channels> {
        let channels = self.image.channels.as_ref()?;
        (!self.image.rgb && channels.span.len == self.channel_count()).then_some(channels)
    }

    /// Fastest first.
    pub(super) fn axes_but_channels(&self) -> Vec<usize> {
        let channels = [self.roles.channel, self.roles.samples];
        let fastest_first = self.order.iter().rev().copied();
        fastest_first
            .filter(|&axis| !channels.contains(&Some(axis)))
            .collect()
    }

    pub(super) fn refuse_dtype<T>(&self, format: &str) -> Result<T> {
        let way_out = if self.dtype.kind() == 'c' {
            "use .npy"
        } else if self.dtype.kind() == 'f' {
            "add as_float32 to the view, or use .npy"
        } else {
            "add ids, as_uint16 or as_float32 to the view, or use .npy"
        };
        fail!(
            Unsupported,
            "{format} cannot hold {}; {way_out}",
            self.dtype
        )
    }

    pub(super) fn check_lengths(&self, format: &str, lengths: &[u64], at_most: u64) -> Result<()> {
        if let Some(length) = lengths.iter().find(|&&length| length > at_most) {
            fail!(
                Unsupported,
                "{format} holds {at_most} voxels along an axis, not {length}; crop the view, or \
                 use .nrrd"
            );
        }
        Ok(())
    }
}
