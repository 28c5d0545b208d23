//! Image files as an input. A unit is a plane. Only the decoded plane is ever whole in memory:
//! picking a channel, converting and padding go by bands.

use serde_json::{Value, json};

use super::{Contents, Input, Units, Versions, check_channel};
use crate::error::{IoContext, Result};
use crate::index::{Axis, Grid, Position, Region, fill};
use crate::ingest::design::describe;
use crate::ingest::import::Import;
use crate::ingest::stack::Stack;
use crate::ingest::transfer::{BAND_VOXELS, Frame, Sheet, bands, dense};
use crate::ingest::work::{Resources, buffer};
use crate::storage::Location;

pub(super) struct ImageFiles {
    stack: Stack,
    channel: Option<u64>,
    contents: Contents,
}

impl ImageFiles {
    pub(super) fn open(options: &Import, resources: &Resources) -> Result<Self> {
        let pattern = options.pattern.as_ref();
        let stack = Stack::open(&options.sources, pattern, options.pad, resources)?;
        let mut axes: Vec<_> = stack
            .axes
            .iter()
            .cloned()
            .zip(stack.shape.clone())
            .collect();
        let mut channels = stack.channels.clone();
        if let Some(channel) = options.channel {
            let first = stack.files[0].path.display();
            check_channel(&axes, channel).map_err(|error| error.within(first))?;
            axes.retain(|(axis, _)| axis.name != "c");
            channels = Vec::from_iter(channels.into_iter().nth(channel as usize));
        }
        let plane_axes = &stack.axes[stack.page_rank()..];
        let contents = Contents {
            axes,
            dtype: stack.dtype,
            channels,
            is_labels: false,
            fill: None,
            has_place: false,
            has_levels: false,
            level_method: None,
            stored_order: plane_axes.iter().map(|axis| axis.name.clone()).collect(),
            plane_rank: plane_axes.len(),
            is_remote: false,
        };
        Ok(Self {
            stack,
            channel: options.channel,
            contents,
        })
    }

    /// The number of the file that holds a plane, and the plane's number in it.
    fn locate(&self, frame: &Frame, plane: &Region) -> (usize, u64) {
        let index = |own: &Axis| match frame.names.iter().position(|name| *name == own.name) {
            Some(axis) => plane.start[axis] - frame.placed.start[axis],
            None => self.channel.filter(|_| own.name == "c").unwrap_or(0),
        };
        let page_axes = &self.stack.axes[..self.stack.page_rank()];
        let page: Position = page_axes.iter().map(index).collect();
        self.stack.locate(&page)
    }

    /// Puts one plane at `offset`: decoded, with its channel picked, converted and padded.
    fn read_plane(
        &self,
        frame: &Frame,
        plane: &Region,
        out: &mut Sheet,
        offset: u64,
    ) -> Result<()> {
        let (stack, from) = (&self.stack, self.stack.dtype);
        let located = self.locate(frame, plane);
        let file = &stack.files[located.0];
        let stored = Region::whole(&file.plane_shape);
        let padded = Region::whole(&plane.shape()[frame.page_rank..]);
        if from == frame.dtype() && stored == padded {
            return out.put(offset, frame.bytes(plane), |out| {
                stack.read_plane(located, out)
            });
        }
        let mut decoded = buffer(stored.count().saturating_mul(from.size() as u64))?;
        stack.read_plane(located, &mut decoded)?;

        let mut unpadded = file.plane_shape.clone();
        let mut channel_axis = None;
        if padded.rank() < stored.rank() {
            channel_axis = self
                .contents
                .stored_order
                .iter()
                .position(|name| name == "c");
        }
        if let Some(axis) = channel_axis {
            unpadded.remove(axis);
        }
        let read_band = |band: &Region, out: &mut [u8]| {
            let Some(inner) = band.intersect(&Region::whole(&unpadded)) else {
                fill(out, &frame.fill);
                return Ok(());
            };
            let mut picked = inner.clone();
            if let Some(axis) = channel_axis {
                let channel = self.channel.unwrap_or(0);
                picked.start.insert(axis, channel);
                picked.end.insert(axis, channel + 1);
            }
            let mut voxels = buffer(inner.count() * from.size() as u64)?;
            dense(&stored, from.size()).copy(&decoded, &dense(&picked, from.size()), &mut voxels);
            let outcome = frame.convert_and_pad(from, &voxels, &inner, band, out);
            outcome.map_err(|error| error.within(file.path.display()))
        };
        for band in bands(&padded, BAND_VOXELS) {
            let start = offset + frame.offset(&padded, &band);
            out.put(start, frame.bytes(&band), |out| read_band(&band, out))?;
        }
        Ok(())
    }
}

impl Input for ImageFiles {
    fn contents(&self) -> &Contents {
        &self.contents
    }

    fn summary(&self) -> Value {
        let stack = &self.stack;
        let names: Vec<_> = stack.files.iter().map(|file| &*file.name).collect();
        let hash = crc32fast::hash(names.join("\0").as_bytes());
        json!([
            names.len(),
            hash,
            describe(&stack.axes, &stack.shape, stack.dtype)
        ])
    }

    fn locations(&self) -> Result<Vec<Location>> {
        let mut locations = Vec::new();
        for file in &self.stack.files {
            let path = file.path.canonicalize().at(file.path.display())?;
            locations.push(Location {
                address: path.display().to_string(),
                endpoint: None,
            });
        }
        Ok(locations)
    }

    fn whole_stamp(&self) -> Result<u32> {
        Ok(self.stack.stamp(0..self.stack.files.len()))
    }

    fn stamp(&self, frame: &Frame, region: &Region, _: &Versions) -> Result<u32> {
        let files = frame
            .planes(region)
            .map(|plane| self.locate(frame, &plane).0);
        Ok(self.stack.stamp(files))
    }

    fn units(&self, frame: &Frame) -> Units {
        let shape = frame.written().end;
        let mut grid = Grid::new(&shape, &shape);
        grid.cell[..frame.page_rank].fill(1);
        let plane = Region::whole(&self.stack.shape[self.stack.page_rank()..]);
        let plane_bytes = plane.count().saturating_mul(self.stack.dtype.size() as u64);
        Units {
            grid,
            decoded_bytes: plane_bytes,
            working_bytes: plane_bytes,
        }
    }

    fn read(&self, frame: &Frame, region: &Region, out: &mut Sheet, _: &Versions) -> Result<bool> {
        for plane in frame.planes(region) {
            self.read_plane(frame, &plane, out, frame.offset(region, &plane))?;
        }
        Ok(true)
    }
}
