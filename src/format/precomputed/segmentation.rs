//! `compressed_segmentation`: each block is a table of its labels and a packed index per voxel.
//! Everything is counted in little-endian words of 32 bits.

use std::collections::HashMap;

use bytes::Buf;

use crate::error::{Result, error, fail};
use crate::index::Grid;

/// One channel of a chunk, cut into blocks. Lists are z, y, x.
pub(super) struct Blocks(pub(super) Grid);

impl Blocks {
    /// The most words that a channel can need.
    pub(super) fn most_words(&self) -> u64 {
        let voxels = self.0.cell.iter().product::<u64>();
        self.0
            .cells()
            .count()
            .saturating_mul(2 + 3 * voxels)
            .saturating_add(1)
    }

    fn voxel_count(&self) -> usize {
        self.0.shape.iter().product::<u64>() as usize
    }

    /// For each block, the length of its rows, and for each row where it starts in the channel and
    /// in the block. A block that overhangs the chunk keeps its full size.
    fn rows(&self) -> impl Iterator<Item = (usize, impl Iterator<Item = (usize, usize)> + Clone)> {
        let sides = |list: &[u64]| [list[0] as usize, list[1] as usize, list[2] as usize];
        let ([_, height, width], [_, block_height, block_width]) =
            (sides(&self.0.shape), sides(&self.0.cell));
        self.0.cells().positions().map(move |block| {
            let region = self.0.region(&block);
            let ([z0, y0, x0], [z1, y1, x1]) = (sides(&region.start), sides(&region.end));
            let row = move |z, y| {
                (
                    (z * height + y) * width + x0,
                    ((z - z0) * block_height + y - y0) * block_width,
                )
            };
            (
                x1 - x0,
                (z0..z1).flat_map(move |z| (y0..y1).map(move |y| row(z, y))),
            )
        })
    }

    /// `N` is the size of a label in bytes.
    pub(super) fn decode<const N: usize>(&self, encoded: &[u8], out: &mut [u8]) -> Result<()> {
        let mut channels = out
            .as_chunks_mut::<N>()
            .0
            .chunks_mut(self.voxel_count())
            .enumerate();
        let decoded = channels.try_for_each(|(number, out)| {
            let start = u32::from_le_bytes(*encoded.as_chunks::<4>().0.get(number)?) as usize;
            self.decode_channel(encoded.get(start * 4..).filter(|_| start > number)?, out)
        });
        decoded.ok_or_else(|| {
            error!(
                Corrupt,
                "damaged compressed_segmentation data; restore it or overwrite all of it"
            )
        })
    }

    fn decode_channel<const N: usize>(&self, channel: &[u8], out: &mut [[u8; N]]) -> Option<()> {
        let words = channel.as_chunks::<4>().0;
        let word = |at: usize| words.get(at).map(|word| u32::from_le_bytes(*word) as usize);
        for (number, (len, rows)) in self.rows().enumerate() {
            let (first, indexes) = (word(2 * number)?, word(2 * number + 1)?);
            let (table, width) = (
                channel.get((first & 0xFF_FFFF) * 4..)?.as_chunks::<N>().0,
                first >> 24,
            );
            if width > 32 || width.count_ones() > 1 {
                return None;
            }
            for (start, in_block) in rows {
                let row = &mut out[start..start + len];
                if width == 0 {
                    row.fill(*table.first()?);
                    continue;
                }
                let mut bit = in_block * width;
                for voxel in row {
                    *voxel =
                        *table.get(word(indexes + bit / 32)? >> (bit % 32) & ((1 << width) - 1))?;
                    bit += width;
                }
            }
        }
        Some(())
    }

    pub(super) fn encode<const N: usize>(&self, voxels: &[u8]) -> Result<Vec<u8>> {
        let channels = voxels.as_chunks::<N>().0.chunks(self.voxel_count());
        let mut words = vec![0; channels.len()];
        for (number, channel) in channels.enumerate() {
            words[number] = offset(words.len(), 32)?;
            words.extend(self.encode_channel(channel)?);
        }
        Ok(words.into_iter().flat_map(u32::to_le_bytes).collect())
    }

    /// Tables come before all indexes, because only their offsets are limited to 24 bits.
    fn encode_channel<const N: usize>(&self, channel: &[[u8; N]]) -> Result<Vec<u32>> {
        let block_voxels = self.0.cell.iter().product::<u64>() as usize;
        let block_count = self.0.cells().count() as usize;
        let (mut words, mut indexes) = (vec![0; 2 * block_count], Vec::new());
        let mut tables = HashMap::<Vec<u64>, u32>::new();
        let value = |label: &[u8; N]| (&label[..]).get_uint_le(N);
        for (number, (len, rows)) in self.rows().enumerate() {
            let runs = |start: usize| channel[start..start + len].chunk_by(|a, b| a == b);
            let mut table = Vec::new();
            for (start, _) in rows.clone() {
                table.extend(runs(start).map(|run| value(&run[0])));
            }
            table.sort_unstable();
            table.dedup();
            let width = index_width(table.len());
            let first = indexes.len();
            let end = offset(first + (width * block_voxels).div_ceil(32), 29)?;
            indexes.resize(end as usize, 0u32);
            for (start, in_block) in rows.filter(|_| width > 0) {
                let mut bit = in_block * width;
                for run in runs(start) {
                    let index = table.partition_point(|label| *label < value(&run[0])) as u32;
                    for _ in run {
                        indexes[first + bit / 32] |= index << (bit % 32);
                        bit += width;
                    }
                }
            }
            // Blocks with the same labels share a table.
            let table_start = match tables.get(&table) {
                Some(start) => *start,
                None => {
                    let start = offset(words.len(), 24)?;
                    for label in &table {
                        words.extend(&[*label as u32, (label >> 32) as u32][..N / 4]);
                    }
                    tables.insert(table, start);
                    start
                }
            };
            words[2 * number] = table_start | (width as u32) << 24;
            words[2 * number + 1] = first as u32;
        }
        let indexes_start = offset(words.len(), 31)?;
        for block in 0..block_count {
            words[2 * block + 1] += indexes_start;
        }
        words.extend(indexes);
        Ok(words)
    }
}

/// The bits that an index into a table of `len` labels takes: 0, or a power of two.
fn index_width(len: usize) -> usize {
    match len {
        0 | 1 => 0,
        _ => ((len - 1).ilog2() + 1).next_power_of_two() as usize,
    }
}

/// An offset of `words`, if it fits into so many `bits`.
fn offset(words: usize, bits: u32) -> Result<u32> {
    if words >> bits != 0 {
        fail!(
            TooLarge,
            "a chunk has more labels than compressed_segmentation can hold; use smaller chunks"
        );
    }
    Ok(words as u32)
}
