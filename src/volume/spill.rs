//! Decoded voxels parked in unlinked files, for chunk layers that are wider than the cache.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::FallocateFlags;

use super::patch::visit_file;
use crate::error::{IoContext, Result};
use crate::index::{Placement, Transfer};

/// Rows this long are read straight into their places.
const SHORTEST_SCATTERED: usize = 512;
/// The kernel lets one thread at a time write to a file, so decoders take several in turn.
const FILES: usize = 8;

pub(super) struct Spill {
    directory: PathBuf,
    space: Mutex<Space>,
}

/// Offsets are handed out in powers of two. The files are sparse, so rounding up costs no disk.
#[derive(Default)]
struct Space {
    /// Each with its end. The next to grow comes first.
    files: VecDeque<(Arc<File>, u64)>,
    free: HashMap<u64, VecDeque<(Arc<File>, u64)>>,
}

/// Gives its disk space back when dropped.
pub(super) struct Extent {
    spill: Arc<Spill>,
    pub(super) file: Arc<File>,
    pub(super) offset: u64,
    size: u64,
}

impl Spill {
    pub(super) fn new(directory: PathBuf) -> Arc<Self> {
        Arc::new(Self {
            directory,
            space: Mutex::default(),
        })
    }

    pub(super) fn name(&self) -> String {
        format!(
            "the spill file in {} (--spill-dir)",
            self.directory.display()
        )
    }

    pub(super) fn write(self: &Arc<Self>, bytes: &[u8]) -> Result<Extent> {
        let extent = self.allocate((bytes.len() as u64).next_power_of_two().max(4096))?;
        extent
            .file
            .write_all_at(bytes, extent.offset)
            .at(self.name())?;
        Ok(extent)
    }

    fn allocate(self: &Arc<Self>, size: u64) -> Result<Extent> {
        let mut space = self.space.lock();
        if let Some((file, offset)) = space.free.get_mut(&size).and_then(VecDeque::pop_front) {
            return Ok(Extent {
                spill: self.clone(),
                file,
                offset,
                size,
            });
        }
        let (file, end) = match (space.files.len() == FILES)
            .then(|| space.files.pop_front())
            .flatten()
        {
            Some(next) => next,
            None => (
                Arc::new(tempfile::tempfile_in(&self.directory).at(self.name())?),
                0,
            ),
        };
        let offset = end.next_multiple_of(size);
        space.files.push_back((file.clone(), offset + size));
        Ok(Extent {
            spill: self.clone(),
            file,
            offset,
            size,
        })
    }
}

impl Extent {
    /// Copies the voxels that the file, laid out as `placement`, shares with `out`, laid out as `target`.
    pub(super) fn read(
        &self,
        placement: &Placement,
        target: &Placement,
        out: &mut [u8],
    ) -> io::Result<()> {
        let Some(part) = placement.restrict(target.lattice()) else {
            return Ok(());
        };
        let transfer = part
            .transfer(target)
            .filter(|transfer| transfer.piece_len() >= SHORTEST_SCATTERED);
        match transfer.and_then(|transfer| rows_in_order(&transfer, out)) {
            Some(mut rows) => read_rows(&self.file, &mut rows, part.byte_range().start),
            None => visit_file(&self.file, &part, &mut |part, voxels| {
                part.copy(voxels, target, out)
            }),
        }
    }
}

/// The pieces of `out`, if one stretch of the source fills them in turn.
fn rows_in_order<'a>(transfer: &Transfer, mut out: &'a mut [u8]) -> Option<Vec<IoSliceMut<'a>>> {
    let (pieces, len) = (transfer.pieces(), transfer.piece_len());
    let (mut rows, mut done) = (Vec::with_capacity(pieces.len()), 0);
    for (number, &(from, to)) in pieces.iter().enumerate() {
        let gap = to
            .checked_sub(done)
            .filter(|_| from == pieces[0].0 + number * len)?;
        let (row, rest) = out[gap..].split_at_mut(len);
        rows.push(IoSliceMut::new(row));
        (out, done) = (rest, to + len);
    }
    Some(rows)
}

fn read_rows(file: &File, mut rows: &mut [IoSliceMut], mut offset: u64) -> io::Result<()> {
    while !rows.is_empty() {
        let len = rustix::io::retry_on_intr(|| rustix::io::preadv(file, rows, offset))?;
        if len == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        IoSliceMut::advance_slices(&mut rows, len);
        offset += len as u64;
    }
    Ok(())
}

impl Drop for Extent {
    fn drop(&mut self) {
        // Where holes cannot be punched, the space is still reused.
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(&self.file, hole, self.offset, self.size);
        self.spill
            .space
            .lock()
            .free
            .entry(self.size)
            .or_default()
            .push_back((self.file.clone(), self.offset));
    }
}
