//! Helpers for putting files together.

use std::ops::Range;

use super::PADDED_HEADER;

/// The part of a file that one read asks for. Pieces of the file are put in by their own offsets,
/// and whatever lies outside is left out.
pub(super) struct Window<'a> {
    start: u64,
    bytes: &'a mut [u8],
}

impl<'a> Window<'a> {
    pub(super) fn new(start: u64, bytes: &'a mut [u8]) -> Self {
        Self { start, bytes }
    }

    /// What the window has of a range of the file, counted from that range's start.
    pub(super) fn overlap(&self, start: u64, len: u64) -> Range<u64> {
        let within = |offset: u64| offset.saturating_sub(start).min(len);
        within(self.start)..within(self.start + self.bytes.len() as u64)
    }

    pub(super) fn touches(&self, start: u64, len: u64) -> bool {
        !self.overlap(start, len).is_empty()
    }

    /// Which of `count` records of one size, that follow each other from `start` on, it touches.
    pub(super) fn records(&self, start: u64, size: u64, count: u64) -> Range<u64> {
        let overlap = self.overlap(start, size.saturating_mul(count));
        if overlap.is_empty() {
            return 0..0;
        }
        overlap.start / size..overlap.end.div_ceil(size)
    }

    pub(super) fn put(&mut self, start: u64, piece: &[u8]) {
        let overlap = self.overlap(start, piece.len() as u64);
        if !overlap.is_empty() {
            let piece = &piece[overlap.start as usize..overlap.end as usize];
            let at = (start + overlap.start - self.start) as usize;
            self.bytes[at..at + piece.len()].copy_from_slice(piece);
        }
    }

    /// A range of the file, if all of it is in the window.
    pub(super) fn get_mut(&mut self, start: u64, len: u64) -> Option<&mut [u8]> {
        let at = start.checked_sub(self.start)? as usize;
        self.bytes.get_mut(at..at + len as usize)
    }
}

/// Sets consecutive fields of a binary header.
pub(super) fn set_fields<const N: usize>(header: &mut [u8], offset: usize, fields: &[[u8; N]]) {
    let bytes = fields.as_flattened();
    header[offset..offset + bytes.len()].copy_from_slice(bytes);
}

/// A text header of the padded size: `fields`, then blank lines that begin with `lead` and are
/// `line_bytes` long at most, then `end`.
pub(super) fn padded_text(fields: String, lead: u8, line_bytes: usize, end: &str) -> Vec<u8> {
    let mut header = fields.into_bytes();
    let (start, stop) = (header.len(), PADDED_HEADER as usize - end.len());
    header.resize(stop, b' ');
    for line in (start..stop - 2).step_by(line_bytes) {
        header[line - 1..=line].copy_from_slice(&[b'\n', lead]);
    }
    header[stop - 1] = b'\n';
    header.extend(end.bytes());
    header
}

pub(super) fn spaced<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let words: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    words.join(" ")
}
