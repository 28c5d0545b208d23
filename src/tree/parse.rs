//! Finding out what a draft holds, and where its voxels are.

use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;

use super::commit::SideFile;
use super::draft::{Draft, DraftBytes, Reader};
use super::save_rules::{Contents, Flaw};
use super::target::Target;
use crate::error::{Error, Kind, Result, error};
use crate::view::Unfinished;
use crate::volume::WriteBack;

/// TIFF writers skip a few bytes to align what follows. Such a gap holds no voxels.
const LONGEST_PADDING: u64 = 15;
/// A wrong header is looked for in this much of a save.
const LONGEST_HEADER: u64 = 128 << 10;
/// A file that another program has laid out differs from the view's within this much.
const LAYOUT_BYTES: u64 = 128;

/// Where a valid draft's voxels are, in the order and type of the view's file.
pub(super) enum Found<'a> {
    /// In the draft, from this offset on.
    At(u64),
    Decoded(SideFile<'a>),
}

/// Gives the voxels unless the contents are flawed.
pub(super) fn parse<'a>(
    writeback: &'a WriteBack,
    draft: &Draft,
    target: &Target,
) -> (Contents, Option<Found<'a>>) {
    let (bytes, file) = (&draft.bytes, &target.file);
    if draft.save.is_in_place() {
        let start = file.plain_range().map(|voxels| voxels.start);
        return (Contents::Whole, start.map(Found::At));
    }
    let mut decoded = SideFile::new(writeback);
    let mut reader = WatchedReader::new(bytes, target);
    let parsed = file.parse_save(&mut reader, bytes.len(), &mut decoded);
    let start = match decoded.take_failure().map_or(parsed, Err) {
        Ok(start) => start,
        Err(error) => return (classify(error, bytes, target), None),
    };
    let span = start.map(|start| start..start + file.voxel_bytes());
    let has_read_holes = reader.has_read_holes;
    if bytes.is_over_view() && !has_unmoved_voxels(bytes, target, span.as_ref(), has_read_holes) {
        let problem = error!(
            Invalid,
            "its header was changed so that the pixels move, but they were not all written again"
        );
        return (Contents::Flawed(Flaw::CutShort, problem), None);
    }
    let has_holes = match &span {
        // A program that only edits the header leaves nothing half done.
        Some(span) if bytes.is_over_view() && !bytes.written().overlaps(span) => false,
        Some(span) => {
            let mut gaps = bytes.written().gaps(span);
            gaps.any(|gap| !draft.commits.has_stored(span.start, &gap))
        }
        None => has_read_holes,
    };
    let contents = if has_holes {
        let is_blank = match &span {
            Some(span) if !bytes.is_over_view() => has_no_voxels(bytes, span),
            _ => bytes.written().is_empty(),
        };
        Contents::Holes { is_blank }
    } else {
        Contents::Whole
    };
    let found = start.map_or(Found::Decoded(decoded), Found::At);
    (contents, Some(found))
}

/// NumPy and tifffile give a file its size by writing a zero as its last byte.
fn has_no_voxels(bytes: &DraftBytes, span: &Range<u64>) -> bool {
    let (last, mut last_byte) = (span.end - 1, [1]);
    let has_others = span.start < last && bytes.written().overlaps(&(span.start..last));
    !has_others && bytes.read(None, last, &mut last_byte).is_ok() && last_byte == [0]
}

/// Whether a save over the old bytes takes none of them for other voxels than they were.
fn has_unmoved_voxels(
    bytes: &DraftBytes,
    target: &Target,
    span: Option<&Range<u64>>,
    has_read_holes: bool,
) -> bool {
    let Some(old) = target.file.plain_range() else {
        let uses_old_bytes = span.map_or(has_read_holes, |span| !bytes.is_all_written(span));
        return !uses_old_bytes || has_the_old_layout(bytes, target);
    };
    match span {
        Some(span) => span.start == old.start || bytes.is_all_written(span),
        None => bytes.is_all_written(&(old.start..bytes.len().clamp(old.start, old.end))),
    }
}

/// For a compressed or tiled file. `rsync --inplace` writes only the blocks that differ.
fn has_the_old_layout(bytes: &DraftBytes, target: &Target) -> bool {
    let len = bytes.len().min(LAYOUT_BYTES) as usize;
    let (mut new, mut old) = (vec![0; len], vec![0; len]);
    bytes.len() == target.file.len()
        && bytes.read(Some(target), 0, &mut new).is_ok()
        && target.read(0, &mut old).is_ok()
        && new == old
}

fn classify(error: Error, bytes: &DraftBytes, target: &Target) -> Contents {
    let flaw = if error.kind() != Kind::Invalid {
        Flaw::Trouble
    } else if bytes.len() == 0 {
        Flaw::Empty
    } else if bytes.written().is_empty() {
        Flaw::Blank
    } else {
        let mut reader = BufReader::new(bytes.reader(Some(target), 0));
        match target.file.unfinished(&mut reader, bytes.len()) {
            Some(Unfinished::BareHeader | Unfinished::FirstImage) => Flaw::BareHeader,
            Some(Unfinished::TooFewPages) => Flaw::TooFewPages,
            Some(Unfinished::CutShort) => Flaw::CutShort,
            None => Flaw::Wrong,
        }
    };
    Contents::Flawed(flaw, error)
}

/// Fails if the header of a save, which a write at `offset` may have touched, is already wrong.
pub(super) fn check_header(bytes: &DraftBytes, target: &Target, offset: u64) -> Result<()> {
    if offset >= LONGEST_HEADER || target.file.is_raw() {
        return Ok(());
    }
    let Some(start) = bytes.written().get(&0) else {
        return Ok(());
    };
    let mut first_bytes = vec![0; start.end.min(LONGEST_HEADER) as usize];
    bytes.read(None, 0, &mut first_bytes)?;
    target.file.check_start(&first_bytes)
}

/// Notes whether a decoder asks for bytes that were never written. Only the decoder knows where
/// the voxels of a compressed or byte-swapped file lie.
struct WatchedReader<'a> {
    bytes: &'a DraftBytes,
    inner: BufReader<Reader<'a>>,
    position: u64,
    has_read_holes: bool,
}

impl<'a> WatchedReader<'a> {
    fn new(bytes: &'a DraftBytes, target: &'a Target) -> Self {
        Self {
            bytes,
            inner: BufReader::new(bytes.reader(Some(target), 0)),
            position: 0,
            has_read_holes: false,
        }
    }

    fn touches_hole(&self, read: &Range<u64>) -> bool {
        // Wider than the read, so that a long gap is seen to be long.
        let len = self.bytes.len();
        let around =
            read.start.saturating_sub(LONGEST_PADDING)..len.min(read.end + LONGEST_PADDING);
        self.bytes.written().gaps(&around).any(|gap| {
            let is_padding = gap.end - gap.start <= LONGEST_PADDING && gap.end < len;
            !is_padding && gap.start < read.end && read.start < gap.end
        })
    }
}

impl Read for WatchedReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.inner.read(out)?;
        let read = self.position..self.position + len as u64;
        if len > 0 && !self.has_read_holes {
            self.has_read_holes = self.touches_hole(&read);
        }
        self.position = read.end;
        Ok(len)
    }
}

impl Seek for WatchedReader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = self.inner.seek(to)?;
        Ok(self.position)
    }
}
