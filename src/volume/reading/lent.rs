//! Cached rows that a reply points at, for the kernel to take from there. That saves a copy.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use super::sizes::Sizes;
use crate::index::Transfer;
use crate::volume::cache::Memory;

/// With the gaps between them and a header, these stay within the 1024 slices of one `writev`.
const MOST_ROWS: usize = 510;

/// The parts of a read's buffer that were left unwritten, and where their bytes are.
#[derive(Default)]
pub(crate) struct LentRows {
    /// These stay in memory, and paid for, even if they are evicted meanwhile.
    sources: Vec<Arc<Memory>>,
    held_bytes: u64,
    /// No two overlap.
    rows: Vec<Row>,
    /// Where the selection that is being read starts in the buffer.
    pub(crate) offset: usize,
}

struct Row {
    at: usize,
    source: usize,
    bytes: Range<usize>,
}

impl LentRows {
    /// Takes the place of `transfer` from `source`, if that pays and holds on to little memory.
    pub(super) fn try_add(
        &mut self,
        source: &Arc<Memory>,
        transfer: &Transfer,
        sizes: &Sizes,
    ) -> bool {
        let len = transfer.piece_len();
        let held_bytes = self.held_bytes + source.buffer.len() as u64;
        if (len as u64) < sizes.tuning.shortest_lent_row || held_bytes > sizes.cache_bytes / 4 {
            return false;
        }
        let pieces = transfer.pieces();
        if self.rows.len() + pieces.len() > MOST_ROWS {
            return false;
        }
        for (from, to) in pieces {
            self.rows.push(Row {
                at: self.offset + to,
                source: self.sources.len(),
                bytes: from..from + len,
            });
        }
        self.sources.push(source.clone());
        self.held_bytes = held_bytes;
        true
    }

    /// All that was read, in order.
    pub(crate) fn complete<'a>(&'a mut self, buffer: &'a [u8]) -> Vec<IoSlice<'a>> {
        self.rows.sort_unstable_by_key(|row| row.at);
        let (mut slices, mut done) = (Vec::new(), 0);
        for row in &self.rows {
            if done < row.at {
                slices.push(IoSlice::new(&buffer[done..row.at]));
            }
            slices.push(IoSlice::new(
                &self.sources[row.source].buffer[row.bytes.clone()],
            ));
            done = row.at + row.bytes.len();
        }
        if done < buffer.len() {
            slices.push(IoSlice::new(&buffer[done..]));
        }
        slices
    }
}
