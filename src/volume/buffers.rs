//! Recycled voxel buffers. Page faults on fresh memory cost as much as a fast codec, so buffers are
//! reused, and cut from huge pages where the kernel has them.
//!
//! Whoever takes a buffer pays for it with a reservation. A buffer that comes back is kept as a
//! spare, which the pool pays for while the budget has free room, and gives up first.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};
use parking_lot::Mutex;

use crate::budget::{Budget, Reclaim, Reservation, Use, release_free_memory};
use crate::error::{IoContext, Result};

pub(crate) const HUGE_PAGE: usize = 2 << 20;
/// Anything smaller would waste much of its last page.
const SMALLEST_MAPPED: usize = 16 << 10;
/// How far into its first page a buffer starts, if the kernel may copy it to a reader.
///
/// Some AMD processors copy six times more slowly when the target lies less than 32 bytes further
/// into its page than the source, and `malloc` puts a reader's large buffer 16 bytes into a page.
/// This is a whole number of cache lines, and far from the powers of two that rows tend to have.
pub(crate) const PAGE_OFFSET: usize = 21 * 64;
/// A smaller buffer is not worth the extra page that the offset takes.
const SMALLEST_WITH_OFFSET: usize = 256 << 10;

/// Bytes of small buffers that went back to the allocator since it last returned memory.
static FREED_TO_HEAP: AtomicUsize = AtomicUsize::new(0);

/// Bytes of a mapping that belong to one owner alone.
struct Piece {
    mapping: Arc<MmapRaw>,
    offset: usize,
    capacity: usize,
}

impl Drop for Piece {
    fn drop(&mut self) {
        // Or the kernel would fill the hole again, to give the piece's neighbours a huge page.
        let _ = self.mapping.advise(Advice::NoHugePage);
        // SAFETY: the range is whole pages that only this piece used, and no borrow of it is left.
        // Returning them keeps a neighbour that lives long from pinning the entire mapping.
        let _ = unsafe {
            self.mapping.unchecked_advise_range(
                UncheckedAdvice::DontNeed,
                self.offset,
                self.capacity,
            )
        };
    }
}

struct Spares {
    by_capacity: HashMap<usize, Vec<Piece>>,
    bytes: u64,
    paid: Reservation,
    /// This much stays even when the budget is full, so that a block which is evicted to make room
    /// can pass its buffer on to the block that takes its place.
    unpaid: u64,
}

impl Spares {
    fn take(&mut self, capacity: usize) -> Option<Piece> {
        let pieces = self.by_capacity.get_mut(&capacity)?;
        let piece = pieces.pop()?;
        if pieces.is_empty() {
            self.by_capacity.remove(&capacity);
        }
        self.bytes -= capacity as u64;
        self.paid.resize(self.paid.bytes().min(self.owed()));
        Some(piece)
    }

    /// Takes a spare to free it: one of another size than `capacity`, if there is any.
    fn take_unlike(&mut self, capacity: usize) -> Option<Piece> {
        let other = self.by_capacity.keys().find(|other| **other != capacity);
        self.take(*other.unwrap_or(&capacity))
    }

    fn owed(&self) -> u64 {
        self.bytes.saturating_sub(self.unpaid)
    }
}

pub(super) struct Pool {
    spares: Mutex<Spares>,
}

/// Its content is whatever the last user left.
pub(super) struct Buffer(Backing);

enum Backing {
    Small(Vec<u8>),
    Mapped {
        piece: Option<Piece>,
        len: usize,
        pool: Arc<Pool>,
    },
}

impl Pool {
    pub(super) fn new(budget: &Arc<Budget>) -> Arc<Self> {
        let pool = Arc::new(Self {
            spares: Mutex::new(Spares {
                by_capacity: HashMap::new(),
                bytes: 0,
                paid: budget.empty(Use::Cached),
                unpaid: with_offsets((budget.limit() / 8).clamp(2 << 20, 16 << 20) as usize) as u64,
            }),
        });
        let reclaimer: Weak<Self> = Arc::downgrade(&pool);
        budget.add_reclaimer(reclaimer);
        pool
    }

    pub(super) fn take(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        if len < SMALLEST_MAPPED {
            return Ok(Buffer(Backing::Small(vec![0; len])));
        }
        let capacity = capacity_for(len as u64) as usize;
        let spare = self.spares.lock().take(capacity);
        let piece = match spare {
            Some(piece) => piece,
            None => self.map(capacity)?,
        };
        Ok(Buffer(Backing::Mapped {
            piece: Some(piece),
            len,
            pool: self.clone(),
        }))
    }

    fn map(&self, capacity: usize) -> Result<Piece> {
        // Large buffers are taking the place of small ones, whose memory the allocator would keep.
        if FREED_TO_HEAP.load(Relaxed) > 4 * HUGE_PAGE {
            FREED_TO_HEAP.store(0, Relaxed);
            release_free_memory();
        }
        let count = (with_offsets(HUGE_PAGE) / capacity).max(1);
        let mapping = MmapMut::map_anon((count * capacity).next_multiple_of(HUGE_PAGE) + HUGE_PAGE);
        let mapping = Arc::new(MmapRaw::from(
            mapping.at("memory for a chunk (lower --cache-size)")?,
        ));
        let start = mapping.as_ptr().align_offset(HUGE_PAGE);
        // Only advice, and only for huge pages that will be all but full.
        let _ = mapping.advise_range(
            Advice::HugePage,
            start,
            (count * capacity + HUGE_PAGE / 8) / HUGE_PAGE * HUGE_PAGE,
        );
        let piece = |number| Piece {
            mapping: mapping.clone(),
            offset: start + number * capacity,
            capacity,
        };
        for number in 1..count {
            self.give_back(piece(number));
        }
        Ok(piece(0))
    }

    fn give_back(&self, piece: Piece) {
        // Declared before the lock is taken, so that pages are returned after it is released.
        let mut freed = Vec::new();
        let capacity = piece.capacity;
        let mut spares = self.spares.lock();
        spares.bytes += capacity as u64;
        spares.by_capacity.entry(capacity).or_default().push(piece);
        loop {
            let due = spares.owed() - spares.paid.bytes();
            if due == 0 || spares.paid.grow_into_free(due) {
                return;
            }
            freed.push(spares.take_unlike(capacity));
        }
    }
}

impl Reclaim for Pool {
    fn reclaim(&self, bytes: u64) -> bool {
        let mut freed = Vec::new();
        let mut spares = self.spares.lock();
        let kept = spares.paid.bytes().saturating_sub(bytes);
        while spares.paid.bytes() > kept
            && let Some(piece) = spares.take_unlike(0)
        {
            freed.push(piece);
        }
        !freed.is_empty()
    }
}

/// The memory that a buffer of `len` bytes takes, which is what its reservation has to pay for.
pub(super) fn capacity_for(len: u64) -> u64 {
    if len < SMALLEST_MAPPED as u64 {
        return len;
    }
    let end = len + offset_for(len as usize) as u64;
    end.next_multiple_of(page_size() as u64)
}

/// Room for buffers of `bytes` in all, and for the extra page of each.
fn with_offsets(bytes: usize) -> usize {
    bytes + bytes / SMALLEST_WITH_OFFSET * page_size()
}

fn offset_for(len: usize) -> usize {
    if len < SMALLEST_WITH_OFFSET {
        0
    } else {
        PAGE_OFFSET
    }
}

impl Buffer {
    pub(super) fn capacity(&self) -> u64 {
        capacity_for(self.len() as u64)
    }

    fn mapped(piece: &Option<Piece>, len: usize) -> *mut [u8] {
        let Some(piece) = piece else {
            return std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0);
        };
        let start = piece.offset + offset_for(len);
        std::ptr::slice_from_raw_parts_mut(piece.mapping.as_mut_ptr().wrapping_add(start), len)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Backing::Small(bytes) => bytes,
            // SAFETY: the piece keeps its initialised mapping alive, has room for `len` bytes and
            // their offset, and overlaps no other piece.
            Backing::Mapped { piece, len, .. } => unsafe { &*Self::mapped(piece, *len) },
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Backing::Small(bytes) => bytes,
            // SAFETY: as in `deref`, and `&mut self` rules out any other borrow of the piece.
            Backing::Mapped { piece, len, .. } => unsafe { &mut *Self::mapped(piece, *len) },
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match &mut self.0 {
            Backing::Small(bytes) => {
                FREED_TO_HEAP.fetch_add(bytes.len(), Relaxed);
            }
            Backing::Mapped { piece, pool, .. } => {
                if let Some(piece) = piece.take() {
                    pool.give_back(piece);
                }
            }
        }
    }
}

fn page_size() -> usize {
    // SAFETY: `sysconf` takes no pointers, and this name is always supported.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_buffers_start_within_a_page_and_overlap_no_other() {
        let pool = Pool::new(&Budget::new(64 << 20));
        // Each length, and how far into a page its buffers start.
        let cases = [
            (SMALLEST_MAPPED, 0),
            (SMALLEST_WITH_OFFSET - 1, 0),
            (SMALLEST_WITH_OFFSET, PAGE_OFFSET),
            (HUGE_PAGE - PAGE_OFFSET, PAGE_OFFSET),
            (HUGE_PAGE, PAGE_OFFSET),
        ];
        for (len, offset) in cases {
            let mut buffers = Vec::new();
            for number in 0..10 {
                let mut buffer = pool.take(len).unwrap();
                assert_eq!(buffer.as_ptr().addr() % page_size(), offset);
                assert!(buffer.capacity() >= (offset + len) as u64);
                buffer.fill(number);
                buffers.push(buffer);
            }
            for (number, buffer) in (0..).zip(&buffers) {
                assert_eq!((buffer[0], buffer[len - 1]), (number, number));
            }
        }
    }
}
