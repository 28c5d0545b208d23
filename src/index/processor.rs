//! Instructions that steer the processor's cache. Only x86-64 gets any.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m128i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm_stream_si128};

pub(crate) const CACHE_LINE: usize = 64;

#[cfg(target_arch = "x86_64")]
pub(super) fn prefetch(address: *const u8) {
    // SAFETY: every x86-64 processor has this instruction, which is a hint and faults on no address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

/// Copies `bytes` to `place`, which is as long, straight into main memory.
///
/// # Safety
///
/// This thread must drop a [`Fence`] before anything reads or writes `place` again.
#[cfg(target_arch = "x86_64")]
#[inline]
pub(super) unsafe fn write_past_cache(bytes: &[u8], place: &mut [u8]) {
    let Ok(words) = bytemuck::try_cast_slice_mut::<u8, __m128i>(place) else {
        return place.copy_from_slice(bytes);
    };
    for (word, value) in words.iter_mut().zip(bytes.as_chunks::<16>().0) {
        // SAFETY: every x86-64 processor has this instruction, `word` is aligned, and the caller
        // sees to the fence.
        unsafe { _mm_stream_si128(word, bytemuck::cast(*value)) };
    }
}

/// Dropping it completes this thread's calls of [`write_past_cache`].
pub(super) struct Fence;

#[cfg(target_arch = "x86_64")]
impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: every x86-64 processor has this instruction, which takes no address.
        unsafe { _mm_sfence() }
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn prefetch(_: *const u8) {}

/// # Safety
///
/// As on x86-64.
#[cfg(not(target_arch = "x86_64"))]
pub(super) unsafe fn write_past_cache(bytes: &[u8], place: &mut [u8]) {
    place.copy_from_slice(bytes);
}
