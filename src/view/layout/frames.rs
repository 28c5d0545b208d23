//! A stream of bytes that is cut into frames, each with a head and a checksum.
//!
//! gzip and PNG both allow deflate blocks that store their bytes uncompressed. With blocks of one
//! size, the file's length is known at once and any range of it can be computed on its own.

use super::bytes::Window;
use crate::error::Result;

/// The bytes of the stream in every frame but the last.
const FRAME_PAYLOAD: u64 = 32 << 10;

pub(super) struct Frames<const HEAD: usize, const TAIL: usize> {
    /// The offset of the first frame in the file.
    pub(super) start: u64,
    pub(super) stream_len: u64,
    /// Given the length of the frame's part of the stream.
    pub(super) head: fn(u16) -> [u8; HEAD],
    /// Given the frame's head, and its part of the stream.
    pub(super) tail: fn(&[u8; HEAD], &[u8]) -> [u8; TAIL],
}

impl<const HEAD: usize, const TAIL: usize> Frames<HEAD, TAIL> {
    const FRAME: u64 = FRAME_PAYLOAD + (HEAD + TAIL) as u64;

    fn count(&self) -> u64 {
        self.stream_len.div_ceil(FRAME_PAYLOAD)
    }

    /// The offset in the file that follows the last frame.
    pub(super) fn end(&self) -> u64 {
        let framing = self.count() * (HEAD + TAIL) as u64;
        self.stream_len.saturating_add(self.start + framing)
    }

    /// `read` gives a range of the stream, by its offset.
    pub(super) fn fill(
        &self,
        window: &mut Window,
        read: impl Fn(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let wanted = window.overlap(self.start, self.end() - self.start);
        if wanted.is_empty() {
            return Ok(());
        }
        // A checksum needs all of its frame, so the stream is read from that frame's start.
        let first = wanted.start / Self::FRAME;
        let last = (wanted.end - 1) / Self::FRAME;
        let in_last = (wanted.end - last * Self::FRAME).saturating_sub(HEAD as u64);
        let stream_end = (last * FRAME_PAYLOAD + in_last.min(FRAME_PAYLOAD)).min(self.stream_len);
        let mut stream = vec![0; (stream_end - first * FRAME_PAYLOAD) as usize];
        read(first * FRAME_PAYLOAD, &mut stream)?;

        let mut payloads = stream.chunks(FRAME_PAYLOAD as usize);
        for number in first..=last {
            let len = FRAME_PAYLOAD.min(self.stream_len - number * FRAME_PAYLOAD);
            let (start, head) = (self.start + number * Self::FRAME, (self.head)(len as u16));
            let payload = payloads.next().unwrap_or_default();
            window.put(start, &head);
            window.put(start + HEAD as u64, payload);
            let tail_start = start + HEAD as u64 + len;
            if window.touches(tail_start, TAIL as u64) {
                window.put(tail_start, &(self.tail)(&head, payload));
            }
        }
        Ok(())
    }
}

/// What precedes `len` bytes that deflate stores as they are.
pub(super) fn stored_block_head(len: u16, is_last: bool) -> [u8; 5] {
    let [low, high] = len.to_le_bytes();
    [is_last.into(), low, high, !low, !high]
}
