//! Putting the voxels of a parsed draft into the journal.
//!
//! A commit usually points into the draft's own file, so nothing is copied. Voxels that had to be
//! decoded or converted go into a side file. A draft remembers which of its bytes are stored for
//! good, so that a program that syncs or reopens a volume for each plane journals each plane once.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};

use rangemap::RangeSet;

use super::draft::{Draft, DraftBytes};
use super::parse::Found;
use super::save_rules::Extent;
use super::target::Target;
use crate::error::{Error, IoContext, Result};
use crate::index::Selection;
use crate::volume::{Commit, NewCommit, Payload, WriteBack, Written};

/// Each range of a commit takes memory until it is published.
pub(super) const MOST_RANGES: usize = 4096;

/// What the journal has of one draft. Ranges are offsets in the draft, and lose what is rewritten.
#[derive(Default)]
pub(super) struct Commits {
    /// The commit that can still be withdrawn, and what it holds.
    provisional: Weak<Commit>,
    provisional_ranges: RangeSet<u64>,
    stored: RangeSet<u64>,
    /// Where the voxels started when the ranges were journalled.
    start: u64,
}

impl Commits {
    pub(super) fn note_change(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.provisional_ranges.remove(range.clone());
            self.stored.remove(range);
        }
    }

    /// Whether `range` is stored for good, in a file whose voxels begin at `start`.
    pub(super) fn has_stored(&self, start: u64, range: &Range<u64>) -> bool {
        self.start == start && self.stored.gaps(range).next().is_none()
    }

    /// Takes over the provisional commit of the draft that this one replaces.
    pub(super) fn inherit(&mut self, earlier: &mut Self) {
        self.provisional = std::mem::take(&mut earlier.provisional);
    }

    pub(super) fn confirm(&mut self, writeback: &WriteBack) {
        writeback.confirm(&std::mem::take(&mut self.provisional));
        self.stored
            .extend(std::mem::take(&mut self.provisional_ranges));
    }

    pub(super) fn withdraw(&mut self, writeback: &WriteBack, target: &Target) {
        writeback.withdraw(target.volume(), &std::mem::take(&mut self.provisional));
        self.provisional_ranges.clear();
    }
}

/// A second file in the journal, beside a draft's own. It is made when it is first written.
pub(super) struct SideFile<'a> {
    writeback: &'a WriteBack,
    file: Option<(Arc<Payload>, File)>,
    len: u64,
    /// Kept aside because `Write` can only pass on an `io::Error`.
    failure: Option<Error>,
}

impl<'a> SideFile<'a> {
    pub(super) fn new(writeback: &'a WriteBack) -> Self {
        Self {
            writeback,
            file: None,
            len: 0,
            failure: None,
        }
    }

    pub(super) fn take_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }

    fn open(&mut self) -> Result<&(Arc<Payload>, File)> {
        let opened = match self.file.take() {
            Some(opened) => opened,
            None => self.writeback.new_payload()?,
        };
        Ok(self.file.insert(opened))
    }

    /// Returns where the bytes start.
    fn append(&mut self, bytes: &[u8]) -> Result<u64> {
        let (writeback, offset) = (self.writeback, self.len);
        let (payload, file) = self.open()?;
        writeback.charge(payload, bytes.len() as u64)?;
        writeback.with_room(|| {
            file.write_all_at(bytes, offset)
                .at(payload.path().display())
        })?;
        self.len += bytes.len() as u64;
        Ok(offset)
    }
}

impl Write for SideFile<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.append(bytes) {
            Ok(_) => Ok(bytes.len()),
            Err(error) => Err(io::Error::other(self.failure.insert(error).clone())),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The boxes of one commit, and the file that their voxels are in.
struct Prepared {
    payload: Arc<Payload>,
    written: Vec<Written>,
}

/// One draft on its way into the journal.
pub(super) struct Journalling<'a> {
    pub(super) writeback: &'a WriteBack,
    pub(super) path: &'a str,
    pub(super) target: &'a Target,
    pub(super) extent: Extent,
}

impl Journalling<'_> {
    /// Replaces the draft's provisional commit. Says whether any voxel was journalled.
    pub(super) fn run(&self, draft: &mut Draft, found: Found) -> Result<bool> {
        let is_save = !draft.save.is_in_place();
        // Converting compares with the old voxels, which this save's earlier commit would hide.
        if self.target.file.extents(0..0).is_none() {
            draft.commits.withdraw(self.writeback, self.target);
        }
        let (commit, start, ranges) = match found {
            Found::At(start) => {
                if draft.commits.start != start {
                    draft.commits.stored.clear();
                }
                let ranges = self.lacking_ranges(draft, start);
                let commit = self.journal_ranges(&mut draft.bytes, start, &ranges, is_save)?;
                (commit, start, ranges)
            }
            // Which of the decoded voxels came from holes is not known.
            Found::Decoded(_) if self.extent == Extent::Written => (None, 0, Vec::new()),
            Found::Decoded(decoded) => {
                draft.commits.stored.clear();
                let prepared = self.prepare_decoded(decoded)?;
                (self.commit(prepared, true)?, 0, Vec::new())
            }
        };
        let (commits, has_voxels) = (&mut draft.commits, commit.is_some());
        commits.withdraw(self.writeback, self.target);
        commits.start = start;
        commits.provisional = commit.unwrap_or_default();
        commits.provisional_ranges.extend(ranges);
        if self.extent != Extent::Provisional {
            commits.confirm(self.writeback);
        }
        Ok(has_voxels)
    }

    /// The ranges of the draft that are to be stored and are not yet, in whole voxels.
    fn lacking_ranges(&self, draft: &Draft, start: u64) -> Vec<Range<u64>> {
        let (bytes, size) = (&draft.bytes, self.target.file.item_size());
        let span = start..start + self.target.file.voxel_bytes();
        if span.is_empty() {
            return Vec::new();
        }
        let down = |at: u64| at - (at - start) % size;
        let up = |at: u64| down(at + size - 1);
        let takes_holes = self.extent != Extent::Written && !bytes.is_over_view();
        let mut lacking = RangeSet::new();
        if takes_holes {
            lacking.insert(span.clone());
        } else {
            for written in bytes.written().overlapping(&span) {
                let (low, high) = (written.start.max(span.start), written.end.min(span.end));
                // The rest of a voxel that is partly written is the view's, or else a hole.
                let range = if bytes.is_over_view() {
                    down(low)..up(high)
                } else {
                    up(low)..down(high)
                };
                if !range.is_empty() {
                    lacking.insert(range);
                }
            }
        }
        for stored in draft.commits.stored.overlapping(&span) {
            let range = up(stored.start.max(span.start))..down(stored.end.min(span.end));
            if !range.is_empty() {
                lacking.remove(range);
            }
        }
        if takes_holes && lacking.len() > MOST_RANGES {
            return vec![span];
        }
        lacking.into_iter().collect()
    }

    /// Returns the last commit that it made.
    fn journal_ranges(
        &self,
        bytes: &mut DraftBytes,
        start: u64,
        ranges: &[Range<u64>],
        is_save: bool,
    ) -> Result<Option<Weak<Commit>>> {
        // A reference would make the next write nearby copy the whole draft.
        let total: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        let copies = is_save && total < self.target.file.voxel_bytes() / 4;
        let mut rest = ranges;
        // Only a single commit can be withdrawn.
        while rest.len() > MOST_RANGES && self.extent != Extent::Provisional {
            let batch = &rest[..MOST_RANGES];
            self.commit(self.prepare(bytes, start, batch, copies)?, false)?;
            rest = &rest[MOST_RANGES..];
        }
        let ends_save = is_save && self.extent != Extent::Written;
        self.commit(self.prepare(bytes, start, rest, copies)?, ends_save)
    }

    fn prepare(
        &self,
        bytes: &mut DraftBytes,
        start: u64,
        ranges: &[Range<u64>],
        copies: bool,
    ) -> Result<Prepared> {
        let file = &self.target.file;
        let (mut written, mut side) = (Vec::new(), SideFile::new(self.writeback));
        for range in ranges {
            let voxels = range.start - start..range.end - start;
            match file.extents(voxels.clone()) {
                Some(extents) if !copies => {
                    self.complete_edges(bytes, range)?;
                    for (selection, offset) in extents {
                        let at = start + offset;
                        let len = selection.count() * file.item_size();
                        let (offset, crc32) = bytes.refer_to(at..at + len)?;
                        written.push(Written {
                            selection,
                            offset,
                            crc32,
                        });
                    }
                }
                _ => {
                    let mut reader = bytes.reader(Some(self.target), range.start);
                    self.convert(voxels, &mut reader, &mut side, &mut written)?;
                }
            }
        }
        let payload = match side.file {
            Some((payload, _)) => payload,
            None => bytes.payload().clone(),
        };
        Ok(Prepared { payload, written })
    }

    /// Copies the view's bytes into the draft where a write began or ended within a voxel.
    fn complete_edges(&self, bytes: &mut DraftBytes, range: &Range<u64>) -> Result<()> {
        if !bytes.is_over_view() {
            return Ok(());
        }
        // Between two writes, a gap can also lie within a voxel in the middle of the range.
        let gaps: Vec<_> = bytes.written().gaps(range).collect();
        for gap in gaps {
            let mut old = vec![0; (gap.end - gap.start) as usize];
            bytes.read(Some(self.target), gap.start, &mut old)?;
            bytes.write(self.writeback, gap.start, &old)?;
        }
        Ok(())
    }

    fn prepare_decoded(&self, mut decoded: SideFile) -> Result<Prepared> {
        let file = &self.target.file;
        let (payload, reader) = decoded.open()?;
        let (mut payload, mut reader) = (payload.clone(), reader);
        let mut written = Vec::new();
        if let Some(extents) = file.extents(0..file.voxel_bytes()) {
            for (selection, offset) in extents {
                let crc32 = payload.checksum(offset, selection.count() * file.item_size())?;
                written.push(Written {
                    selection,
                    offset,
                    crc32,
                });
            }
        } else {
            let mut side = SideFile::new(self.writeback);
            reader.rewind().at(payload.path().display())?;
            self.convert(0..file.voxel_bytes(), &mut reader, &mut side, &mut written)?;
            payload = side.open()?.0.clone();
        }
        Ok(Prepared { payload, written })
    }

    /// Appends the dataset's voxels for `voxels`, which counts bytes from the file's first voxel.
    fn convert(
        &self,
        voxels: Range<u64>,
        reader: &mut dyn Read,
        side: &mut SideFile,
        written: &mut Vec<Written>,
    ) -> Result<()> {
        let mut store = |selection: Selection, values: &[u8]| {
            written.push(Written {
                selection,
                offset: side.append(values)?,
                crc32: crc32fast::hash(values),
            });
            Ok(())
        };
        let dataset = self.target.folder.voxels();
        self.target
            .file
            .convert(voxels, reader, &dataset, &mut store)
    }

    /// The commit that `ends_save` earns the file's `out` record. `None` if no commit is needed.
    fn commit(&self, prepared: Prepared, ends_save: bool) -> Result<Option<Weak<Commit>>> {
        let out_name = self.target.folder.view.out_name().filter(|_| ends_save);
        if prepared.written.is_empty() && out_name.is_none() {
            return Ok(None);
        }
        let new = NewCommit {
            file: self.path,
            payload: &prepared.payload,
            written: prepared.written,
            out: out_name.map(|name| (name.to_owned(), self.target.file.saved_box().clone())),
            is_provisional: self.extent == Extent::Provisional,
        };
        self.writeback.commit(self.target.volume(), new).map(Some)
    }
}
