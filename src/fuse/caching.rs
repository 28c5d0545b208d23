//! Choosing between direct I/O and the kernel's page cache.
//!
//! Direct I/O saves a copy, but makes every small `read` a request of its own. The choice has to be
//! made at `open`, so a program that was seen reading in small pieces gets the page cache next time.

use std::collections::HashMap;
use std::num::NonZero;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use crate::tree::HandleId;

const SMALL_READ: u32 = 48 << 10;
/// More than a program makes to parse a header.
const SMALL_READS_TOLERATED: u32 = 24;
/// The page cache hides how a program reads, so it is tried without now and then.
const REMEMBERED_FOR: Duration = Duration::from_secs(30);

pub(super) struct Habits {
    /// By the program's name.
    small_readers: Mutex<LruCache<String, Instant>>,
    /// How many small reads each direct handle has made.
    watched: Mutex<HashMap<HandleId, (String, u32)>>,
}

impl Habits {
    pub(super) fn new() -> Self {
        Self {
            small_readers: Mutex::new(LruCache::new(NonZero::<usize>::MIN.saturating_add(255))),
            watched: Mutex::default(),
        }
    }

    pub(super) fn prefers_direct(&self, handle: HandleId, thread: u32) -> bool {
        let program = std::fs::read_to_string(format!("/proc/{thread}/comm")).unwrap_or_default();
        let is_direct = self
            .small_readers
            .lock()
            .get(&program)
            .is_none_or(|seen| seen.elapsed() > REMEMBERED_FOR);
        if is_direct {
            self.watched.lock().insert(handle, (program, 0));
        }
        is_direct
    }

    pub(super) fn note_read(&self, handle: HandleId, size: u32) {
        let mut watched = self.watched.lock();
        let Some((program, small_reads)) = watched.get_mut(&handle) else {
            return;
        };
        *small_reads = if size < SMALL_READ {
            small_reads.saturating_add(1)
        } else {
            0
        };
        if *small_reads == SMALL_READS_TOLERATED {
            self.small_readers
                .lock()
                .put(program.clone(), Instant::now());
        }
    }

    pub(super) fn forget(&self, handle: HandleId) {
        self.watched.lock().remove(&handle);
    }
}
