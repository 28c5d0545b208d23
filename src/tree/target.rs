//! The voxels that a file's name stands for.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::folder::ViewFolder;
use crate::error::{Result, fail};
use crate::index::{Lattice, Selection};
use crate::view::VoxelFile;
use crate::volume::{LentRows, Reading, Volume};

/// What a read on the kernel's behalf has beyond its buffer.
pub(crate) struct ReadRequest<'a> {
    /// Takes the rows that can be sent straight from the cache. The buffer then lacks them.
    pub(crate) lent: &'a mut LentRows,
    /// Set when the reader has stopped waiting.
    pub(crate) abandoned: &'a AtomicBool,
}

pub(super) struct Target {
    pub(super) folder: Arc<ViewFolder>,
    pub(super) file: VoxelFile,
    /// What the file reads.
    source: Selection,
    /// What a write to it may change.
    pub(super) core: Lattice,
}

impl Target {
    pub(super) fn new(folder: Arc<ViewFolder>, file: VoxelFile) -> Arc<Self> {
        Arc::new(Self {
            source: file.source(),
            core: file.core(),
            folder,
            file,
        })
    }

    pub(super) fn volume(&self) -> &Arc<Volume> {
        &self.folder.dataset.volume
    }

    /// For the daemon's own use, which is no sign of what will be read next.
    pub(super) fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.serve(offset, out, false, None)
    }

    pub(super) fn serve(
        &self,
        offset: u64,
        out: &mut [u8],
        is_sequential: bool,
        request: Option<ReadRequest>,
    ) -> Result<()> {
        let reading = Some(Reading {
            file: &self.source,
            is_sequential,
            abandoned: request.as_ref().map(|request| request.abandoned),
        });
        let voxels = self.folder.dataset.voxels(reading);
        let (Some(ReadRequest { lent, .. }), Some(plain)) = (request, self.file.plain_range())
        else {
            return self.file.read(offset, out, &voxels);
        };
        let (first, item_size) = (plain.start, self.file.item_size());
        let [start, end] = [offset, offset + out.len() as u64].map(|at| at.saturating_sub(first));
        let is_whole_voxels =
            start < end && start.is_multiple_of(item_size) && end.is_multiple_of(item_size);
        let extents = is_whole_voxels.then(|| self.file.extents(start..end));
        let Some(extents) = extents.flatten() else {
            return self.file.read(offset, out, &voxels);
        };
        let header = &mut out[..first.saturating_sub(offset) as usize];
        self.file.read(offset, header, &voxels)?;
        for (selection, at) in extents {
            lent.offset = (first + at - offset) as usize;
            let out = &mut out[lent.offset..][..(selection.count() * item_size) as usize];
            self.volume()
                .read_part(&selection, out, reading, Some(lent))?;
        }
        Ok(())
    }

    /// Of the file's voxels. `None` if they cannot be read.
    pub(super) fn checksum(&self) -> Option<u32> {
        let voxels = self.file.plain_range().unwrap_or(0..self.file.len());
        let (mut checksum, mut buffer) = (crc32fast::Hasher::new(), vec![0; 1 << 20]);
        for start in voxels.clone().step_by(buffer.len()) {
            let len = (voxels.end - start).min(buffer.len() as u64) as usize;
            self.read(start, &mut buffer[..len]).ok()?;
            checksum.update(&buffer[..len]);
        }
        Some(checksum.finalize())
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        self.folder.check_writable()?;
        self.file.check_writable()
    }

    pub(super) fn check_len(&self, len: u64) -> Result<()> {
        if self.file.is_raw() && len > self.file.len() {
            fail!(
                TooLarge,
                "a raw file of this view has exactly {} bytes, and cannot grow",
                self.file.len()
            );
        }
        Ok(())
    }

    /// Any write to a compressed or tiled file counts, since only parsing finds its voxels.
    pub(super) fn changes_header(&self, offset: u64, bytes: &[u8]) -> Result<bool> {
        let Some(voxels) = self.file.plain_range() else {
            return Ok(true);
        };
        let len = voxels.start.saturating_sub(offset).min(bytes.len() as u64);
        let mut header = vec![0; len as usize];
        if len > 0 {
            self.read(offset, &mut header)?;
        }
        Ok(!bytes.starts_with(&header))
    }

    /// Whether a write to one can change what the other shows.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.volume().is_same_dataset(other.volume()) && self.core.intersect(&other.core).is_some()
    }

    /// False for what an `out` folder has not saved, and for what a `ready` folder still waits for.
    pub(super) fn is_listed(&self) -> Result<bool> {
        Ok(self.is_saved()? && self.is_ready()?)
    }

    pub(super) fn is_saved(&self) -> Result<bool> {
        match self.folder.view.out_name() {
            Some(name) => self.volume().records(name).covers(self.file.saved_box()),
            None => Ok(true),
        }
    }

    pub(super) fn is_ready(&self) -> Result<bool> {
        match self.folder.view.ready_name() {
            Some(name) => self.volume().records(name).covers(&self.file.needed()),
            None => Ok(true),
        }
    }
}
