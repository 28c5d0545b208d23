//! Buffers for the replies to reads.
//!
//! The kernel hands requests to its threads in turn, so a buffer for each thread would always be
//! cold. These are shared, and the one used last is used next.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;

use crate::error::{IoContext, Result};
use crate::volume::{HUGE_PAGE, PAGE_OFFSET};

/// More buffers than this are made only while that many reads are under way.
const MOST_KEPT: usize = 6;

#[derive(Default)]
pub(super) struct Replies {
    spare: Mutex<Vec<MmapMut>>,
    /// How many huge-page buffers have been made.
    made: AtomicUsize,
}

pub(super) struct ReplyBuffer {
    mapping: MmapMut,
    len: usize,
}

impl ReplyBuffer {
    /// It holds whatever the last reply left.
    pub(super) fn bytes(&mut self) -> &mut [u8] {
        &mut self.mapping[PAGE_OFFSET..][..self.len]
    }
}

impl Replies {
    pub(super) fn take(&self, len: usize) -> Result<ReplyBuffer> {
        let mapping = self.map(PAGE_OFFSET + len)?;
        Ok(ReplyBuffer { mapping, len })
    }

    fn map(&self, len: usize) -> Result<MmapMut> {
        if len < HUGE_PAGE {
            if let Some(spare) = self.spare.lock().pop() {
                return Ok(spare);
            }
            if self.made.fetch_add(1, Relaxed) < MOST_KEPT {
                let buffer = MmapMut::map_anon(HUGE_PAGE).at("memory for a reply")?;
                // The kernel pins a huge page faster than the small pages that it stands for.
                let _ = buffer.advise(Advice::HugePage);
                return Ok(buffer);
            }
        }
        // Only the pages that are written take memory. The odd length marks it as not to be kept.
        MmapMut::map_anon(len | 1).at("memory for a reply")
    }

    pub(super) fn give_back(&self, buffer: ReplyBuffer) {
        if buffer.mapping.len() == HUGE_PAGE {
            self.spare.lock().push(buffer.mapping);
        }
    }
}
