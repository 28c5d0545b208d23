//! The checksums that a codec puts after a chunk's bytes.

use crate::error::{Result, fail};

#[derive(Clone, Copy)]
pub(super) enum Checksum {
    Crc32c,
    Fletcher32,
}

impl Checksum {
    pub(super) fn of(self, data: &[u8]) -> [u8; 4] {
        match self {
            Self::Crc32c => crc32c::crc32c(data).to_le_bytes(),
            Self::Fletcher32 => fletcher32(data),
        }
    }

    /// The data of `encoded`, without the checksum.
    pub(super) fn verify(self, encoded: &[u8]) -> Result<&[u8]> {
        match encoded.split_last_chunk() {
            Some((data, checksum)) if self.of(data) == *checksum => Ok(data),
            _ => fail!(
                Corrupt,
                "damaged data (the checksum is invalid); restore it or overwrite all of it"
            ),
        }
    }
}

/// HDF5's checksum, over big-endian pairs of bytes. A last odd byte is paired with zero.
fn fletcher32(data: &[u8]) -> [u8; 4] {
    let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
    let (mut low, mut high) = (0, 0);
    for pair in data.chunks(2) {
        let word = u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]);
        low = fold(low + u32::from(word));
        high = fold(high + low);
    }
    (high << 16 | low).to_le_bytes()
}
