//! Recycled voxel buffers. Page faults on fresh memory cost as much as a fast codec, so buffers are
//! reused, and cut from huge pages where the kernel has them.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};
use parking_lot::Mutex;

use crate::error::{IoContext, Result};

pub(crate) const HUGE_PAGE: usize = 2 << 20;
/// Anything smaller would waste much of its last page.
const SMALLEST_MAPPED: usize = 16 << 10;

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

#[derive(Default)]
struct Spares {
    pieces: Vec<Piece>,
    bytes: usize,
}

pub(super) struct Pool {
    spares: Mutex<Spares>,
    spare_limit: usize,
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
    pub(super) fn new(cache_bytes: u64) -> Arc<Self> {
        // Spares are mostly evicted chunks whose place in the cache is already promised to a load.
        Arc::new(Self {
            spares: Mutex::default(),
            spare_limit: (cache_bytes as usize / 2).max(2 * HUGE_PAGE),
        })
    }

    pub(super) fn take(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        if len < SMALLEST_MAPPED {
            return Ok(Buffer(Backing::Small(vec![0; len])));
        }
        let capacity = len.next_multiple_of(page_size());
        let piece = self
            .reuse(capacity)
            .map_or_else(|| self.map(capacity), Ok)?;
        Ok(Buffer(Backing::Mapped {
            piece: Some(piece),
            len,
            pool: self.clone(),
        }))
    }

    /// Without a spare of this size, frees as much in other sizes, so that the total does not grow.
    fn reuse(&self, capacity: usize) -> Option<Piece> {
        let mut spares = self.spares.lock();
        if let Some(place) = spares
            .pieces
            .iter()
            .rposition(|piece| piece.capacity == capacity)
        {
            spares.bytes -= capacity;
            return Some(spares.pieces.remove(place));
        }
        let keep = spares
            .bytes
            .saturating_sub(capacity.max(HUGE_PAGE))
            .max(self.spare_limit.min(16 * HUGE_PAGE) / 2);
        let mut freed = Vec::new();
        while spares.bytes > keep {
            let piece = spares.pieces.remove(0);
            spares.bytes -= piece.capacity;
            freed.push(piece);
        }
        drop(spares);
        None
    }

    fn map(&self, capacity: usize) -> Result<Piece> {
        let count = (HUGE_PAGE / capacity).max(1);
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
        (1..count).for_each(|number| self.give_back(piece(number)));
        Ok(piece(0))
    }

    fn give_back(&self, piece: Piece) {
        let mut spares = self.spares.lock();
        if spares.bytes + piece.capacity <= self.spare_limit {
            spares.bytes += piece.capacity;
            spares.pieces.push(piece);
        }
    }
}

impl Buffer {
    fn mapped(piece: &Option<Piece>, len: usize) -> *mut [u8] {
        let whole = |piece: &Piece| (piece.mapping.as_mut_ptr().wrapping_add(piece.offset), len);
        let (start, len) = piece.as_ref().map_or((std::ptr::dangling_mut(), 0), whole);
        std::ptr::slice_from_raw_parts_mut(start, len)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Backing::Small(bytes) => bytes,
            // SAFETY: the piece keeps its initialised mapping alive, is at least `len` long, and
            // overlaps no other piece.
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
        if let Backing::Mapped { piece, pool, .. } = &mut self.0
            && let Some(piece) = piece.take()
        {
            pool.give_back(piece);
        }
    }
}

fn page_size() -> usize {
    // SAFETY: `sysconf` takes no pointers, and this name is always supported.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
