//! Unlinked files for what does not fit in memory: the decoded voxels of a layer that is wider than
//! the cache, and encoded chunks that wait for the rest of their object.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::FallocateFlags;

use crate::error::{Error, Result};
use crate::index::{Placement, Transfer};

/// Rows this long are read straight into their places.
const SHORTEST_SCATTERED: usize = 512;
/// The kernel lets one thread at a time write to a file, so decoders take several in turn.
const FILES: usize = 8;
/// After the disk has refused a write, readers plan without more of it for this long.
const PAUSE: Duration = Duration::from_secs(3);

pub(super) struct Spill {
    directory: PathBuf,
    /// `--disk-size`, which the journal shares.
    limit: u64,
    space: Mutex<Space>,
}

/// Offsets are handed out in powers of two. The files are sparse, so rounding up costs no disk.
#[derive(Default)]
struct Space {
    /// Each with its end. The next to grow comes first.
    files: VecDeque<(Arc<File>, u64)>,
    free: HashMap<u64, VecDeque<(Arc<File>, u64)>>,
    used: u64,
    journal_bytes: u64,
    extents_made: u64,
    /// When a write last failed, and how much the disk held then.
    refused: Option<(Instant, u64)>,
}

/// Some bytes in a spill file. Gives its disk space back when dropped.
pub(super) struct Extent {
    spill: Arc<Spill>,
    /// No other extent ever has it.
    pub(super) id: u64,
    file: Arc<File>,
    offset: u64,
    len: u64,
}

fn rounded(len: u64) -> u64 {
    len.next_power_of_two().max(4096)
}

impl Spill {
    pub(super) fn new(directory: PathBuf, limit: u64) -> Arc<Self> {
        Arc::new(Self {
            directory,
            limit,
            space: Mutex::default(),
        })
    }

    pub(super) fn name(&self) -> String {
        format!(
            "the spill file in {} (--spill-dir)",
            self.directory.display()
        )
    }

    pub(super) fn used(&self) -> u64 {
        self.space.lock().used
    }

    /// How much may be spilled in all.
    pub(super) fn room(&self) -> u64 {
        let space = self.space.lock();
        let room = self.limit.saturating_sub(space.journal_bytes);
        match space.refused {
            Some((when, held)) if when.elapsed() < PAUSE => room.min(held),
            _ => room,
        }
    }

    pub(super) fn set_journal_bytes(&self, bytes: u64) {
        self.space.lock().journal_bytes = bytes;
    }

    /// Writes whatever [`Self::room`] says: keeping within it is up to the caller.
    pub(super) fn write(self: &Arc<Self>, bytes: &[u8]) -> Result<Extent> {
        let written = self.allocate(bytes.len() as u64).and_then(|extent| {
            extent.file.write_all_at(bytes, extent.offset)?;
            Ok(extent)
        });
        let cause = match written {
            Ok(extent) => return Ok(extent),
            Err(cause) => cause,
        };
        let error = Error::io(self.name(), cause);
        let mut space = self.space.lock();
        // A disk that stays full is tried again and again, and is mentioned once.
        if space
            .refused
            .is_none_or(|(when, _)| when.elapsed() > 20 * PAUSE)
        {
            log::warn!("{error}; wide layers are read more slowly without it");
        }
        space.refused = Some((Instant::now(), space.used));
        Err(error)
    }

    fn allocate(self: &Arc<Self>, len: u64) -> io::Result<Extent> {
        let size = rounded(len);
        let mut space = self.space.lock();
        let (file, offset) = match space.free.get_mut(&size).and_then(VecDeque::pop_front) {
            Some(reused) => reused,
            None => {
                if space.files.len() < FILES {
                    let file = tempfile::tempfile_in(&self.directory)?;
                    space.files.push_front((Arc::new(file), 0));
                }
                let (file, end) = &mut space.files[0];
                let place = (file.clone(), end.next_multiple_of(size));
                *end = place.1 + size;
                space.files.rotate_left(1);
                place
            }
        };
        space.used += len;
        space.extents_made += 1;
        Ok(Extent {
            spill: self.clone(),
            id: space.extents_made,
            file,
            offset,
            len,
        })
    }
}

impl Extent {
    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// The first `len` bytes that were written.
    pub(super) fn read_bytes(&self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn read_at(&self, start: u64, out: &mut [u8]) -> Result<()> {
        self.file
            .read_exact_at(out, self.offset + start)
            .map_err(|cause| Error::io(self.spill.name(), cause))
    }

    /// Copies the voxels that these bytes, laid out as `placement`, share with `out`, laid out as
    /// `target`.
    pub(super) fn read_voxels(
        &self,
        placement: &Placement,
        target: &Placement,
        out: &mut [u8],
    ) -> Result<()> {
        let Some(part) = placement.restrict(target.lattice()) else {
            return Ok(());
        };
        let part = part.shifted(self.offset as i64);
        let transfer = part
            .transfer(target)
            .filter(|transfer| transfer.piece_len() >= SHORTEST_SCATTERED);
        let outcome = match transfer.and_then(|transfer| rows_in_order(&transfer, out)) {
            Some(mut rows) => read_rows(&self.file, &mut rows, part.byte_range().start),
            None => visit_file(&self.file, &part, &mut |part, voxels| {
                part.copy(voxels, target, out)
            }),
        };
        outcome.map_err(|cause| Error::io(self.spill.name(), cause))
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
        let size = rounded(self.len);
        let _ = rustix::fs::fallocate(&self.file, hole, self.offset, size);
        let mut space = self.spill.space.lock();
        space.used -= self.len;
        let free = space.free.entry(size).or_default();
        free.push_back((self.file.clone(), self.offset));
    }
}

/// Reads the voxels of `part` in few, bounded reads, passing over wide gaps between them.
pub(super) fn visit_file(
    file: &File,
    part: &Placement,
    visit: &mut dyn FnMut(&Placement, &[u8]),
) -> io::Result<()> {
    const LONGEST_READ: u64 = 256 << 10;
    const WIDEST_GAP: u64 = 4096;
    thread_local!(static WINDOW: std::cell::RefCell<Vec<u8>> = vec![0; LONGEST_READ as usize].into());
    let len = |part: &Placement| part.byte_range().end - part.byte_range().start;
    if let Some(halves) = part.halves()
        && (len(part) > LONGEST_READ || len(part) > len(&halves[0]) + len(&halves[1]) + WIDEST_GAP)
    {
        return halves
            .iter()
            .try_for_each(|half| visit_file(file, half, visit));
    }
    WINDOW.with_borrow_mut(|window| {
        let (start, window) = (part.byte_range().start, &mut window[..len(part) as usize]);
        file.read_exact_at(window, start)?;
        visit(&part.clone().shifted(-(start as i64)), window);
        Ok(())
    })
}
