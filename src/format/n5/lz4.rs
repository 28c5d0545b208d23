//! lz4-java's block stream: records of a magic, a method, two lengths, a checksum and the data.

use bytes::{Buf, BufMut};

use crate::error::{Result, error};

const MAGIC: &[u8] = b"LZ4Block";
const STORED: u8 = 0x10;
const COMPRESSED: u8 = 0x20;

fn checksum(raw: &[u8]) -> u32 {
    twox_hash::XxHash32::oneshot(0x9747_B28C, raw) & 0x0FFF_FFFF
}

pub(super) fn is_stream(payload: &[u8]) -> bool {
    payload.starts_with(MAGIC)
}

pub(super) fn decompress_into(stream: &[u8], out: &mut [u8]) -> Result<()> {
    expand(stream, out).ok_or_else(|| {
        error!(
            Corrupt,
            "damaged lz4 data; restore it or overwrite all of it"
        )
    })
}

fn expand(mut stream: &[u8], mut out: &mut [u8]) -> Option<()> {
    while !(stream.is_empty() && out.is_empty()) {
        let mut header = stream.split_off(..MAGIC.len() + 13)?.strip_prefix(MAGIC)?;
        let method = header.get_u8() & 0xF0;
        let data = stream.split_off(..header.get_u32_le() as usize)?;
        let raw = out.split_off_mut(..header.get_u32_le() as usize)?;
        match method {
            STORED if raw.is_empty() => return out.is_empty().then_some(()),
            STORED if data.len() == raw.len() => raw.copy_from_slice(data),
            COMPRESSED if lz4_flex::block::decompress_into(data, raw).ok()? == raw.len() => {}
            _ => return None,
        }
        if checksum(raw) != header.get_u32_le() {
            return None;
        }
    }
    Some(())
}

/// Appends the stream to `out`.
pub(super) fn compress(raw: &[u8], block_size: u32, out: &mut Vec<u8>) {
    let block_size = block_size.clamp(64, 1 << 25);
    let level = block_size.next_power_of_two().ilog2().saturating_sub(10) as u8;
    let mut record = |method: u8, data: &[u8], len: usize, checksum: u32| {
        out.put_slice(MAGIC);
        out.put_u8(method | level);
        for number in [data.len() as u32, len as u32, checksum] {
            out.put_u32_le(number);
        }
        out.put_slice(data);
    };
    for piece in raw.chunks(block_size as usize) {
        let packed = lz4_flex::block::compress(piece);
        let (method, data) = if packed.len() < piece.len() {
            (COMPRESSED, &packed[..])
        } else {
            (STORED, piece)
        };
        record(method, data, piece.len(), checksum(piece));
    }
    record(STORED, &[], 0, 0);
}
