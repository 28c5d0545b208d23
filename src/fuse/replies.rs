//! Buffers for the replies to reads.
//!
//! The kernel hands requests to its threads in turn, so a buffer for each thread would always be
//! cold. These are shared, and the one used last is used next.

use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;

use crate::error::{IoContext, Result};
use crate::volume::HUGE_PAGE;

#[derive(Default)]
pub(super) struct Replies(Mutex<Vec<MmapMut>>);

impl Replies {
    /// At least `len` bytes, of stale content.
    pub(super) fn take(&self, len: usize) -> Result<MmapMut> {
        if let Some(spare) = self.0.lock().pop().filter(|spare| spare.len() >= len) {
            return Ok(spare);
        }
        let buffer =
            MmapMut::map_anon(len.max(1).next_multiple_of(HUGE_PAGE)).at("memory for a reply")?;
        // Only advice. The kernel pins a huge page faster than the small pages that it stands for.
        let _ = buffer.advise(Advice::HugePage);
        Ok(buffer)
    }

    pub(super) fn give_back(&self, buffer: MmapMut) {
        self.0.lock().push(buffer);
    }
}
