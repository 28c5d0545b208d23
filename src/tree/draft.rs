//! The bytes of a file that is being written: a sparse file in the journal, and which of it is set.
//!
//! In-place writes and saves differ only in what the other bytes are: the view's, or zeros.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Instant, SystemTime};

use rangemap::RangeSet;

use super::HandleId;
use super::folder::Target;
use crate::error::{Error, IoContext, Result};
use crate::volume::{Commit, Payload, WriteBack};

/// File systems end files long before a volume does, so an in-place draft covers a window of it.
const WINDOW: u64 = 1 << 40;

pub(super) struct Draft {
    pub(super) payload: Arc<Payload>,
    file: File,
    /// The offset in the file that the payload starts at. A save has 0.
    origin: u64,
    len: u64,
    /// Unwritten bytes below this are the view's, and from here on zeros.
    pub(super) old_len: u64,
    pub(super) written: RangeSet<u64>,
    /// Bytes that a commit refers to.
    pub(super) frozen: RangeSet<u64>,
    charged: u64,
    /// The checksum of the latest run of consecutive writes, which saves reading them again.
    run: (Range<u64>, crc32fast::Hasher),

    /// It has to be parsed, and is stored whole or not at all.
    pub(super) is_save: bool,
    /// The handle that started the save.
    pub(super) saver: Option<HandleId>,
    /// Since it was last parsed or committed.
    pub(super) is_changed: bool,
    pub(super) is_bare_header: bool,
    /// Why it could not be committed as it stands.
    pub(super) problem: Option<Error>,
    /// Its opener has been told of the problem.
    pub(super) is_refused: bool,
    /// No further write can mend the problem.
    pub(super) is_doomed: bool,
    pub(super) provisional: Weak<Commit>,
    /// Its copy among the rejected files.
    pub(super) kept: Option<PathBuf>,
    pub(super) modified: SystemTime,
    pub(super) touched: Instant,
}

impl Draft {
    /// An empty file.
    pub(super) fn new_save(writeback: &WriteBack, saver: Option<HandleId>) -> Result<Box<Self>> {
        let (payload, file) = writeback.new_payload()?;
        Ok(Box::new(Self {
            payload,
            file,
            origin: 0,
            len: 0,
            old_len: 0,
            written: RangeSet::new(),
            frozen: RangeSet::new(),
            charged: 0,
            run: Default::default(),
            is_save: true,
            saver,
            is_changed: true,
            is_bare_header: false,
            problem: None,
            is_refused: false,
            is_doomed: false,
            provisional: Weak::new(),
            kept: None,
            modified: SystemTime::now(),
            touched: Instant::now(),
        }))
    }

    /// The view's `len` bytes, ready for writes around `offset`.
    pub(super) fn in_place(writeback: &WriteBack, len: u64, offset: u64) -> Result<Box<Self>> {
        let mut draft = Self::new_save(writeback, None)?;
        // The margin leaves room for the start of a voxel that a write begins within.
        (draft.origin, draft.len, draft.old_len) =
            (offset.saturating_sub(4096) / WINDOW * WINDOW, len, len);
        draft.is_save = false;
        Ok(draft)
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    pub(super) fn charged(&self) -> u64 {
        self.charged
    }

    pub(super) fn reaches(&self, offset: u64) -> bool {
        (self.origin..self.origin + 2 * WINDOW).contains(&offset.saturating_sub(4096))
    }

    pub(super) fn has_failed(&self) -> bool {
        self.is_doomed || self.is_refused
    }

    pub(super) fn payload_offset(&self, offset: u64) -> u64 {
        offset - self.origin
    }

    pub(super) fn write(&mut self, writeback: &WriteBack, offset: u64, bytes: &[u8]) -> Result<()> {
        let range = offset..offset + bytes.len() as u64;
        if range.is_empty() {
            return Ok(());
        }
        self.thaw(writeback, &range)?;
        // The holes of a save are voxels too, and count as such.
        let added = if self.old_len == 0 {
            range.end.saturating_sub(self.charged)
        } else {
            self.written
                .gaps(&range)
                .map(|gap| gap.end - gap.start)
                .sum()
        };
        self.charge(writeback, added)?;
        let stored = writeback.with_room(|| {
            self.file
                .write_all_at(bytes, offset - self.origin)
                .at(self.payload.path().display())
        });
        if self.run.0.end != offset || stored.is_err() {
            self.run = (offset..offset, crc32fast::Hasher::new());
        }
        stored?;
        self.run.1.update(bytes);
        self.run.0.end = range.end;
        self.len = self.len.max(range.end);
        self.written.insert(range);
        self.note_change();
        Ok(())
    }

    pub(super) fn set_len(&mut self, writeback: &WriteBack, len: u64) -> Result<()> {
        self.thaw(writeback, &(len..u64::MAX))?;
        if self.old_len == 0 {
            self.charge(writeback, len.saturating_sub(self.charged))?;
        }
        if self.old_len == 0 || len > self.old_len || self.written.overlaps(&(len..u64::MAX)) {
            self.file.set_len(len).at(self.payload.path().display())?;
        }
        self.written.remove(len..u64::MAX);
        if self.run.0.end > len {
            self.run = Default::default();
        }
        (self.len, self.is_save) = (len, true);
        self.note_change();
        Ok(())
    }

    fn note_change(&mut self) {
        (self.is_changed, self.is_refused) = (true, false);
        (self.modified, self.touched) = (SystemTime::now(), Instant::now());
    }

    fn charge(&mut self, writeback: &WriteBack, bytes: u64) -> Result<()> {
        if bytes > 0 {
            writeback.charge(&self.payload, bytes)?;
            self.charged += bytes;
        }
        Ok(())
    }

    /// Moves to a copy before `range` is changed, if a commit still needs the bytes there.
    fn thaw(&mut self, writeback: &WriteBack, range: &Range<u64>) -> Result<()> {
        if self.frozen.overlaps(range) && self.payload.is_committed() {
            let (payload, mut file) = writeback.new_payload()?;
            writeback.charge(&payload, self.charged)?;
            let mut copy = || {
                for range in self.written.iter() {
                    (&self.file).seek(SeekFrom::Start(range.start - self.origin))?;
                    file.seek(SeekFrom::Start(range.start - self.origin))?;
                    io::copy(&mut (&self.file).take(range.end - range.start), &mut file)?;
                }
                file.set_len(self.file.metadata()?.len())
            };
            writeback.with_room(|| copy().at(payload.path().display()))?;
            (self.payload, self.file, self.frozen) = (payload, file, RangeSet::new());
        }
        Ok(())
    }

    pub(super) fn checksum(&self, range: Range<u64>) -> Result<u32> {
        if self.run.0 == range {
            return Ok(self.run.1.clone().finalize());
        }
        self.payload
            .checksum(range.start - self.origin, range.end - range.start)
    }

    /// Reads bytes within [`Self::len`].
    pub(super) fn read(&self, target: Option<&Target>, offset: u64, out: &mut [u8]) -> Result<()> {
        let range = offset..offset + out.len() as u64;
        let part = |part: &Range<u64>| {
            (part.start.max(offset) - offset) as usize..(part.end.min(range.end) - offset) as usize
        };
        for gap in self.written.gaps(&range) {
            let (old, zeros) = out[part(&gap)]
                .split_at_mut((self.old_len.clamp(gap.start, gap.end) - gap.start) as usize);
            target
                .filter(|_| !old.is_empty())
                .map_or(Ok(()), |target| target.read(gap.start, old, false))?;
            zeros.fill(0);
        }
        for written in self.written.overlapping(&range) {
            let at = written.start.max(offset) - self.origin;
            self.file
                .read_exact_at(&mut out[part(written)], at)
                .at(self.payload.path().display())?;
        }
        Ok(())
    }

    pub(super) fn reader<'a>(
        &'a self,
        target: Option<&'a Target>,
        position: u64,
    ) -> impl Read + Seek + 'a {
        Reader {
            draft: self,
            target,
            position,
        }
    }
}

struct Reader<'a> {
    draft: &'a Draft,
    target: Option<&'a Target>,
    position: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self
            .draft
            .len
            .saturating_sub(self.position)
            .min(out.len() as u64) as usize;
        if len > 0 {
            self.draft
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
            SeekFrom::End(distance) => self.draft.len.checked_add_signed(distance),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
