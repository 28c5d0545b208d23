//! Choosing between direct I/O and the kernel's page cache.
//!
//! Direct I/O saves a copy, but makes every small `read` a request of its own. The choice has to be
//! made at `open`, so a program that was seen reading in small pieces gets the page cache next time.
//! Scattered small reads do not count: the page cache would widen each, and answer none of the next.

use std::collections::HashMap;
use std::num::NonZero;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use crate::tree::Caller;
use crate::tree::HandleId;

const SMALL_READ: u32 = 48 << 10;
/// The kernel's readahead may cover a read that is this near to the last.
const NEAR: u64 = 64 << 10;
/// More than a program makes to parse a header.
const SMALL_READS_TOLERATED: u32 = 24;
/// The page cache hides how a program reads, so it is tried without now and then.
const REMEMBERED_FOR: Duration = Duration::from_secs(30);
const PROGRAMS_REMEMBERED: NonZero<usize> = NonZero::new(256).unwrap();

/// A file that is open for direct I/O.
struct DirectFile {
    program: String,
    small_reads_in_a_row: u32,
    last_offset: u64,
}

/// Learns which programs read in small pieces. Lock order: `direct`, then `programs`.
pub(super) struct SmallReaders {
    /// When each was last seen doing so, by its name.
    programs: Mutex<LruCache<String, Instant>>,
    direct: Mutex<HashMap<HandleId, DirectFile>>,
}

impl SmallReaders {
    pub(super) fn new() -> Self {
        Self {
            programs: Mutex::new(LruCache::new(PROGRAMS_REMEMBERED)),
            direct: Mutex::default(),
        }
    }

    /// Whether a file that is being opened gets direct I/O.
    pub(super) fn choose_direct(&self, handle: HandleId, caller: Caller) -> bool {
        let program = caller.program();
        let last_seen = self.programs.lock().get(&program).copied();
        if last_seen.is_some_and(|seen| seen.elapsed() <= REMEMBERED_FOR) {
            return false;
        }
        let file = DirectFile {
            program,
            small_reads_in_a_row: 0,
            last_offset: 0,
        };
        self.direct.lock().insert(handle, file);
        true
    }

    pub(super) fn note_read(&self, handle: HandleId, offset: u64, size: u32) {
        let mut direct = self.direct.lock();
        let Some(file) = direct.get_mut(&handle) else {
            return;
        };
        let distance = offset.abs_diff(std::mem::replace(&mut file.last_offset, offset));
        if size >= SMALL_READ || distance > NEAR {
            file.small_reads_in_a_row = 0;
            return;
        }
        file.small_reads_in_a_row = file.small_reads_in_a_row.saturating_add(1);
        if file.small_reads_in_a_row == SMALL_READS_TOLERATED {
            let program = file.program.clone();
            self.programs.lock().put(program, Instant::now());
        }
    }

    pub(super) fn note_release(&self, handle: HandleId) {
        self.direct.lock().remove(&handle);
    }
}
