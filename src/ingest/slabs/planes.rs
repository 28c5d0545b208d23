//! Making the planes of a slab. Only the decoded section is ever whole in memory: picking a channel,
//! converting, padding and reducing go by bands.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::Transfer;
use crate::error::{IoContext, Result};
use crate::index::{Dtype, Placement, Region, Selection, fill, flat_range_to_regions};
use crate::ingest::numbers::{convert, largest};
use crate::ingest::work::{Resources, buffer};

const BAND_VOXELS: u64 = 1 << 17;

/// Where voxels are put, in C order.
pub(super) enum Room<'a> {
    Memory(&'a mut [u8]),
    /// From this byte of a spill file on.
    Spill(&'a File, u64),
}

pub(super) struct Sheet<'a> {
    room: Room<'a>,
    resources: &'a Resources,
    /// The type of the voxels, if they are ids whose largest is wanted.
    ids: Option<Dtype>,
    pub(super) largest_id: u64,
}

impl<'a> Sheet<'a> {
    pub(super) fn new(room: Room<'a>, resources: &'a Resources, ids: Option<Dtype>) -> Self {
        Self {
            room,
            resources,
            ids,
            largest_id: 0,
        }
    }

    /// Lets `make` set `len` bytes at `offset`.
    fn put(
        &mut self,
        offset: u64,
        len: u64,
        make: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let make =
            |out: &mut [u8]| make(out).map(|()| self.ids.map_or(0, |dtype| largest(dtype, out)));
        let id = match &mut self.room {
            Room::Memory(voxels) => make(&mut voxels[offset as usize..][..len as usize])?,
            Room::Spill(file, start) => {
                let mut voxels = buffer(len)?;
                let id = make(&mut voxels)?;
                file.write_all_at(&voxels, *start + offset)
                    .at(self.resources.spill_name())
                    .map(|()| id)?
            }
        };
        self.largest_id = self.largest_id.max(id);
        Ok(())
    }

    /// Copies the voxels that lie here as `part` says.
    fn get(&self, part: Placement, to: &Placement, out: &mut [u8]) -> Result<()> {
        match &self.room {
            Room::Memory(voxels) => part.copy(voxels, to, out),
            Room::Spill(file, start) => {
                let range = part.byte_range();
                let mut voxels = buffer(range.end - range.start)?;
                file.read_exact_at(&mut voxels, start + range.start)
                    .at(self.resources.spill_name())?;
                part.shifted(-(range.start as i64)).copy(&voxels, to, out);
            }
        }
        Ok(())
    }
}

impl Transfer<'_> {
    /// One plane of the array. The sections that it is reduced from wait in a spill file if they are large.
    pub(super) fn decode_plane(&self, plane: &Region, out: &mut Sheet) -> Result<()> {
        let block = Region::whole(&self.reduction.factors).count();
        if block == 1 {
            return self.decode_section(plane, out, 0);
        }
        let (resources, size) = (out.resources, self.description().dtype.size());
        let source = self.reduction.source_of(plane, &self.placed);
        let spill = (self.bytes(&source) > resources.quarter())
            .then(|| resources.spill_file())
            .transpose()?;
        let mut memory = buffer(if spill.is_some() {
            0
        } else {
            self.bytes(&source)
        })?;
        let room = spill
            .as_deref()
            .map_or(Room::Memory(&mut memory), |file| Room::Spill(file, 0));
        let mut sections = Sheet::new(room, resources, None);
        for section in self.planes(&source) {
            self.decode_section(
                &section,
                &mut sections,
                source.number_of(&section.start) * size as u64,
            )?;
        }
        for band in bands(plane, (BAND_VOXELS / block).max(1)) {
            let needed = self.reduction.source_of(&band, &self.placed);
            let mut voxels = buffer(self.bytes(&needed))?;
            for part in self.planes(&needed) {
                if let Some(part) =
                    dense(&source, size).restrict(&Selection::of_region(&part).lattice())
                {
                    sections.get(part, &dense(&needed, size), &mut voxels)?;
                }
            }
            out.put(
                plane.number_of(&band.start) * size as u64,
                self.bytes(&band),
                |out| {
                    self.reduction.apply(&needed, &voxels, &band, out);
                    Ok(())
                },
            )?;
        }
        Ok(())
    }

    /// One plane of `placed`, put at `offset`: decoded, with its channel picked, converted and padded.
    fn decode_section(&self, plane: &Region, out: &mut Sheet, offset: u64) -> Result<()> {
        let (from, to) = (self.stack.dtype, self.description().dtype);
        let located = self.locate(plane);
        let file = &self.stack.files[located.0];
        let (whole, padded) = (
            Region::whole(&file.plane_shape),
            Region::whole(&plane.shape()[self.page_rank..]),
        );
        if from == to && whole == padded {
            return out.put(offset, self.bytes(plane), |out| {
                self.stack.read_plane(located, out)
            });
        }
        let mut section = buffer(whole.count().saturating_mul(from.size() as u64))?;
        self.stack.read_plane(located, &mut section)?;
        let channel_axis = self.stack.axes[self.stack.page_rank()..]
            .iter()
            .position(|axis| axis.name == "c");
        let channel_axis = channel_axis.filter(|_| padded.rank() < whole.rank());
        let mut unpadded = file.plane_shape.clone();
        channel_axis.map(|axis| unpadded.remove(axis));
        for band in bands(&padded, BAND_VOXELS) {
            out.put(
                offset + padded.number_of(&band.start) * to.size() as u64,
                self.bytes(&band),
                |out| {
                    fill(out, &self.description().fill);
                    let Some(own) = band.intersect(&Region::whole(&unpadded)) else {
                        return Ok(());
                    };
                    let mut picked = own.clone();
                    if let Some(axis) = channel_axis {
                        picked.start.insert(axis, self.channel.unwrap_or(0));
                        picked.end.insert(axis, picked.start[axis] + 1);
                    }
                    let mut voxels = buffer(own.count() * from.size() as u64)?;
                    dense(&whole, from.size()).copy(
                        &section,
                        &dense(&picked, from.size()),
                        &mut voxels,
                    );
                    if from != to {
                        let mut converted = buffer(self.bytes(&own))?;
                        convert(from, &voxels, to, &mut converted)
                            .map_err(|error| error.within(file.path.display()))?;
                        voxels = converted;
                    }
                    dense(&own, to.size()).copy(&voxels, &dense(&band, to.size()), out);
                    Ok(())
                },
            )?;
        }
        Ok(())
    }
}

/// Cuts `region` into boxes of at most `voxels` that follow each other in C order.
fn bands(region: &Region, voxels: u64) -> impl Iterator<Item = Region> {
    let shape = region.shape();
    let row = shape[shape.len() - 1];
    let step = if row < voxels {
        voxels / row * row
    } else {
        voxels
    };
    let firsts = (0..region.count()).step_by(step as usize);
    firsts
        .flat_map(move |first| flat_range_to_regions(&shape, first..first + step))
        .map(|band| {
            let corner = |axis: usize| region.start[axis];
            Region::from_ranges(
                (0..band.rank())
                    .map(|axis| corner(axis) + band.start[axis]..corner(axis) + band.end[axis]),
            )
        })
}

fn dense(region: &Region, item_size: usize) -> Placement {
    Placement::dense(&Selection::of_region(region), item_size)
}
