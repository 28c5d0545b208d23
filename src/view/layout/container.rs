//! An image in a layout.

use std::io::{Read, Seek, Write};
use std::ops::Range;
use std::sync::Arc;

use super::save::{SaveRules, Unfinished};
use super::{Body, Contents, Image, Layout, Roles, Samples};
use crate::error::{Result, error, fail};
use crate::image::FileKind;
use crate::index::{Dtype, element_count};
use crate::limits::MAX_FILE_BYTES;

#[derive(Clone)]
pub(in crate::view) struct Container {
    layout: &'static Layout,
    contents: Arc<Contents>,
    /// What the layout computes: the header, or everything.
    computed_bytes: u64,
}

impl Container {
    /// Fails, with the reason and a way out, if the layout cannot hold the image.
    pub(in crate::view) fn new(layout: &'static Layout, image: Image) -> Result<Self> {
        let too_large = || {
            error!(
                Unsupported,
                "the file would be larger than a file can be; crop the view"
            )
        };
        let (roles, dtype) = (Roles::of(&image), (layout.dtype)(image.dtype));
        let voxel_bytes = element_count(&image.shape)
            .and_then(|count| count.checked_mul(dtype.size() as u64))
            .ok_or_else(too_large)?;
        if voxel_bytes == 0 && !layout.may_be_empty {
            fail!(
                Unsupported,
                "the view is empty, which only .raw and .npy can hold"
            );
        }
        let contents = Contents {
            order: (layout.order)(&roles),
            image,
            roles,
            dtype,
            voxel_bytes,
        };
        let container = Self {
            layout,
            computed_bytes: (layout.measure)(&contents)?,
            contents: Arc::new(contents),
        };
        if container.len() > MAX_FILE_BYTES {
            return Err(too_large());
        }
        Ok(container)
    }

    pub(in crate::view) fn len(&self) -> u64 {
        self.plain_range()
            .map_or(self.computed_bytes, |voxels| voxels.end)
    }

    pub(in crate::view) fn voxel_bytes(&self) -> u64 {
        self.contents.voxel_bytes
    }

    pub(in crate::view) fn plain_range(&self) -> Option<Range<u64>> {
        let start = self.computed_bytes;
        match self.layout.body {
            Body::Plain => Some(start..start.saturating_add(self.voxel_bytes())),
            Body::Computed => None,
        }
    }

    /// The image's axes in the file's order, slowest first.
    pub(in crate::view) fn order(&self) -> &[usize] {
        &self.contents.order
    }

    /// The type in the file, which is wider than the image's where the layout needs it.
    pub(in crate::view) fn dtype(&self) -> Dtype {
        self.contents.dtype
    }

    pub(in crate::view) fn is_raw(&self) -> bool {
        matches!(self.layout.saves, SaveRules::Raw)
    }

    pub(in crate::view) fn saved_kind(&self) -> Option<FileKind> {
        match self.layout.saves {
            SaveRules::Raw => None,
            SaveRules::Parsed(rules) => Some(rules.kind),
        }
    }

    pub(in crate::view) fn is_rgb(&self) -> bool {
        self.contents.image.rgb
    }

    pub(in crate::view) fn big_endian(&self) -> bool {
        self.is_raw() && self.contents.image.big_endian
    }

    /// Reads any bytes within [`Self::len`].
    pub(in crate::view) fn read(
        &self,
        offset: u64,
        out: &mut [u8],
        samples: &dyn Samples,
    ) -> Result<()> {
        let computed_len = self
            .computed_bytes
            .saturating_sub(offset)
            .min(out.len() as u64);
        let (computed, plain) = out.split_at_mut(computed_len as usize);
        if !computed.is_empty() {
            computed.fill(0);
            (self.layout.compute)(&self.contents, offset, computed, samples)?;
        }
        samples.read_bytes(offset.saturating_sub(self.computed_bytes), plain)
    }

    pub(in crate::view) fn check_start(&self, first_bytes: &[u8]) -> Result<()> {
        self.layout.saves.check_start(&self.contents, first_bytes)
    }

    pub(in crate::view) fn unfinished<R: Read + Seek>(
        &self,
        saved: &mut R,
        len: u64,
    ) -> Option<Unfinished> {
        self.layout.saves.unfinished(&self.contents, saved, len)
    }

    pub(in crate::view) fn parse_save<R: Read + Seek>(
        &self,
        saved: &mut R,
        len: u64,
        decoded: &mut dyn Write,
    ) -> Result<Option<u64>> {
        self.layout.saves.parse(&self.contents, saved, len, decoded)
    }
}
