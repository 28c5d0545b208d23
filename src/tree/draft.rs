//! A file that is being written: its bytes, the state of its save, and what of it is journalled.
//!
//! The bytes are a sparse file in the journal, with a record of which ranges were written. Writes
//! in place and saves differ only in what the other bytes are: the view's, or zeros. A commit
//! points into this same file, so bytes that a commit needs are copied before they change.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Instant, SystemTime};

use rangemap::RangeSet;

use super::commit::Commits;
use super::open_files::HandleId;
use super::quotas::Charge;
use super::save_rules::Save;
use super::target::Target;
use crate::budget::{Budget, Reservation, Use};
use crate::error::{IoContext, Result, fail};
use crate::volume::{Payload, WriteBack};

/// File systems end files long before a volume does, so an in-place draft covers a window of it.
const WINDOW: u64 = 1 << 40;
/// Leaves room in the window for the start of a voxel that a write begins within.
const MARGIN: u64 = 4096;
/// What one written range costs in the sets of a draft.
const RANGE_BYTES: u64 = 96;
/// A save may have this many separate ranges, however small the memory budget is.
const RANGES_ALWAYS_ALLOWED: u64 = 1 << 17;
const MOST_PROCESSES: usize = 16;

pub(super) struct Draft {
    pub(super) bytes: DraftBytes,
    pub(super) save: Save,
    pub(super) commits: Commits,
    /// Who wrote to it last.
    pub(super) user: u32,
    /// The handle that emptied the file.
    pub(super) saver: Option<HandleId>,
    /// The latest processes that opened it for writing, or wrote to it.
    processes: Vec<u32>,
    /// Its copy among the kept files.
    pub(super) kept: Option<PathBuf>,
    /// What it takes of its user's quota, until it is journalled.
    pub(super) quota: Option<Charge>,
    pub(super) modified: SystemTime,
    /// When it was last written or closed.
    pub(super) touched: Instant,
}

impl Draft {
    pub(super) fn new(bytes: DraftBytes, save: Save, user: u32) -> Box<Self> {
        Box::new(Self {
            bytes,
            save,
            commits: Commits::default(),
            user,
            saver: None,
            processes: Vec::new(),
            kept: None,
            quota: None,
            modified: SystemTime::now(),
            touched: Instant::now(),
        })
    }

    pub(super) fn len(&self) -> u64 {
        self.bytes.len
    }

    pub(super) fn processes(&self) -> &[u32] {
        &self.processes
    }

    pub(super) fn note_process(&mut self, process: u32) {
        if self.processes.contains(&process) {
            return;
        }
        // The first is the opener, who usually outlives the others.
        if self.processes.len() == MOST_PROCESSES {
            self.processes.remove(1);
        }
        self.processes.push(process);
    }

    pub(super) fn write(&mut self, writeback: &WriteBack, offset: u64, bytes: &[u8]) -> Result<()> {
        self.note_change(offset..offset + bytes.len() as u64);
        self.bytes.write(writeback, offset, bytes)
    }

    pub(super) fn set_len(&mut self, writeback: &WriteBack, len: u64) -> Result<()> {
        self.note_change(len..u64::MAX);
        self.bytes.set_len(writeback, len)
    }

    fn note_change(&mut self, range: Range<u64>) {
        self.commits.note_change(range);
        self.modified = SystemTime::now();
        self.touched = Instant::now();
    }
}

pub(super) struct DraftBytes {
    payload: Arc<Payload>,
    /// Empty while nobody has the draft open: there can be more drafts than descriptors.
    file: OnceLock<File>,
    /// The offset in the file that the payload starts at. A save has 0.
    origin: u64,
    len: u64,
    /// Unwritten bytes below this are the view's, and from here on zeros.
    old_len: u64,
    written: RangeSet<u64>,
    /// Pays for `written`.
    memory: Reservation,
    most_ranges: u64,
    /// Bytes that a commit refers to.
    referenced: RangeSet<u64>,
    /// Against `--disk-size`.
    charged: u64,
    /// The checksum of the latest run of consecutive writes, which saves reading them again.
    run: (Range<u64>, crc32fast::Hasher),
}

impl DraftBytes {
    pub(super) fn empty(writeback: &WriteBack, budget: &Arc<Budget>) -> Result<Self> {
        let (payload, file) = writeback.new_payload()?;
        Ok(Self {
            payload,
            file: file.into(),
            origin: 0,
            len: 0,
            old_len: 0,
            written: RangeSet::new(),
            memory: budget.empty(Use::Ranges),
            most_ranges: RANGES_ALWAYS_ALLOWED.max(budget.share(Use::Ranges) / RANGE_BYTES),
            referenced: RangeSet::new(),
            charged: 0,
            run: Default::default(),
        })
    }

    /// Turns an empty file into the view's `len` bytes, ready for writes around `offset`.
    pub(super) fn over_view(self, len: u64, offset: u64) -> Self {
        Self {
            origin: offset.saturating_sub(MARGIN) / WINDOW * WINDOW,
            len,
            old_len: len,
            ..self
        }
    }

    pub(super) fn payload(&self) -> &Arc<Payload> {
        &self.payload
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    pub(super) fn is_over_view(&self) -> bool {
        self.old_len > 0
    }

    pub(super) fn written(&self) -> &RangeSet<u64> {
        &self.written
    }

    pub(super) fn is_all_written(&self, range: &Range<u64>) -> bool {
        range.is_empty() || self.written.gaps(range).next().is_none()
    }

    pub(super) fn charged(&self) -> u64 {
        self.charged
    }

    pub(super) fn reaches(&self, offset: u64) -> bool {
        (self.origin..self.origin + 2 * WINDOW).contains(&offset.saturating_sub(MARGIN))
    }

    pub(super) fn close_descriptor(&mut self) {
        self.file.take();
    }

    fn file(&self) -> io::Result<&File> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let path = self.payload.path();
        let file = OpenOptions::new().read(true).write(true).open(path)?;
        Ok(self.file.get_or_init(|| file))
    }

    pub(super) fn write(&mut self, writeback: &WriteBack, offset: u64, bytes: &[u8]) -> Result<()> {
        let range = offset..offset + bytes.len() as u64;
        if range.is_empty() {
            return Ok(());
        }
        self.pay_for_ranges()?;
        self.copy_if_referenced(writeback, &range)?;
        let added = if self.is_over_view() {
            let gaps = self.written.gaps(&range);
            gaps.map(|gap| gap.end - gap.start).sum()
        } else {
            // The holes of a save are voxels too, and count as such.
            range.end.saturating_sub(self.charged)
        };
        self.charge(writeback, added)?;
        let write = || self.file()?.write_all_at(bytes, offset - self.origin);
        let stored = writeback.with_room(|| write().at(self.payload.path().display()));
        if self.run.0.end != offset || stored.is_err() {
            self.run = (offset..offset, crc32fast::Hasher::new());
        }
        stored?;
        self.run.1.update(bytes);
        self.run.0.end = range.end;
        self.len = self.len.max(range.end);
        self.written.insert(range);
        Ok(())
    }

    fn set_len(&mut self, writeback: &WriteBack, len: u64) -> Result<()> {
        let cut = len..u64::MAX;
        self.copy_if_referenced(writeback, &cut)?;
        if !self.is_over_view() {
            self.charge(writeback, len.saturating_sub(self.charged))?;
        }
        if !self.is_over_view() || len > self.old_len || self.written.overlaps(&cut) {
            let resized = self.file().and_then(|file| file.set_len(len));
            resized.at(self.payload.path().display())?;
        }
        self.written.remove(cut);
        if self.run.0.end > len {
            self.run = Default::default();
        }
        self.len = len;
        Ok(())
    }

    fn pay_for_ranges(&mut self) -> Result<()> {
        let count = self.written.len() as u64;
        if count >= self.most_ranges {
            fail!(
                NoSpace,
                "the file is being written in over {count} separate pieces; \
                 write it in order or in place, or raise --cache-size"
            );
        }
        // In steps, so that an ordinary write does not touch the budget.
        let bytes = count / 256 * 256 * RANGE_BYTES;
        if bytes != self.memory.bytes() {
            self.memory.resize(bytes);
        }
        Ok(())
    }

    fn charge(&mut self, writeback: &WriteBack, bytes: u64) -> Result<()> {
        if bytes > 0 {
            writeback.charge(&self.payload, bytes)?;
            self.charged += bytes;
        }
        Ok(())
    }

    /// Moves to a copy before `range` is changed, if a commit or a read still needs the bytes.
    fn copy_if_referenced(&mut self, writeback: &WriteBack, range: &Range<u64>) -> Result<()> {
        if !self.referenced.overlaps(range) {
            return Ok(());
        }
        // A read that began before the commit was published still holds the payload.
        let is_shared = Arc::get_mut(&mut self.payload).is_none();
        if is_shared || self.payload.is_committed() {
            let (payload, file) = writeback.new_payload()?;
            writeback.charge(&payload, self.charged)?;
            writeback.with_room(|| self.copy_to(&file).at(payload.path().display()))?;
            self.payload = payload;
            self.file = file.into();
        }
        self.referenced.clear();
        Ok(())
    }

    fn copy_to(&self, mut copy: &File) -> io::Result<()> {
        let mut file = self.file()?;
        for range in self.written.iter() {
            let start = SeekFrom::Start(range.start - self.origin);
            file.seek(start)?;
            copy.seek(start)?;
            io::copy(&mut file.take(range.end - range.start), &mut copy)?;
        }
        copy.set_len(file.metadata()?.len())
    }

    /// Lets a commit refer to `range`. Returns its offset in the payload, and its checksum.
    pub(super) fn refer_to(&mut self, range: Range<u64>) -> Result<(u64, u32)> {
        let offset = range.start - self.origin;
        let checksum = if self.run.0 == range {
            self.run.1.clone().finalize()
        } else {
            self.payload.checksum(offset, range.end - range.start)?
        };
        self.referenced.insert(range);
        Ok((offset, checksum))
    }

    /// Reads bytes within [`Self::len`]. A scratch file has no `target`.
    pub(super) fn read(&self, target: Option<&Target>, offset: u64, out: &mut [u8]) -> Result<()> {
        let range = offset..offset + out.len() as u64;
        let in_out = |part: &Range<u64>| {
            (part.start.max(offset) - offset) as usize..(part.end.min(range.end) - offset) as usize
        };
        for gap in self.written.gaps(&range) {
            let old_len = self.old_len.clamp(gap.start, gap.end) - gap.start;
            let (old, zeros) = out[in_out(&gap)].split_at_mut(old_len as usize);
            if let Some(target) = target
                && !old.is_empty()
            {
                target.read(gap.start, old)?;
            }
            zeros.fill(0);
        }
        for written in self.written.overlapping(&range) {
            let at = written.start.max(offset) - self.origin;
            self.file()
                .and_then(|file| file.read_exact_at(&mut out[in_out(written)], at))
                .at(self.payload.path().display())?;
        }
        Ok(())
    }

    pub(super) fn reader<'a>(&'a self, target: Option<&'a Target>, position: u64) -> Reader<'a> {
        Reader {
            bytes: self,
            target,
            position,
        }
    }
}

pub(super) struct Reader<'a> {
    bytes: &'a DraftBytes,
    target: Option<&'a Target>,
    position: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let left = self.bytes.len.saturating_sub(self.position);
        let len = left.min(out.len() as u64) as usize;
        if len > 0 {
            self.bytes
                .read(self.target, self.position, &mut out[..len])
                .map_err(io::Error::other)?;
        }
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for Reader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(distance) => self.bytes.len.checked_add_signed(distance),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::volume::{Engine, Settings, StateDir};

    #[test]
    fn bytes_that_a_read_still_holds_are_not_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let engine = Engine::new(Settings::default());
        let state = StateDir::new(Some(&folder.path().join("state"))).unwrap();
        let writeback = WriteBack::new(engine.clone(), state);
        let mut bytes = DraftBytes::empty(&writeback, &engine.budget).unwrap();
        bytes.write(&writeback, 0, b"old").unwrap();
        bytes.refer_to(0..3).unwrap();
        let held = bytes.payload().clone();
        bytes.write(&writeback, 0, b"new").unwrap();
        assert_eq!(std::fs::read(held.path()).unwrap(), b"old");
        assert_eq!(std::fs::read(bytes.payload().path()).unwrap(), b"new");

        bytes.refer_to(0..3).unwrap();
        let path = bytes.payload().path();
        bytes.write(&writeback, 0, b"end").unwrap();
        assert_eq!(bytes.payload().path(), path, "copied for nobody");
    }
}
