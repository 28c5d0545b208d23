//! Brings the samples of a saved file into the order and the type of the file that it replaces.

use std::io::{Read, Seek, Write};

use crate::error::{IoContext, Result};
use crate::image::{Decoder, allocate};
use crate::view::layout::Contents;

/// In bytes. See [`separate`].
const LONGEST_KEPT_RUN: u64 = 16 << 20;

#[derive(Clone, Copy)]
pub(super) struct Recoding {
    pub(super) sample: SampleChange,
    pub(super) channels: ChannelMove,
}

/// What has to be done to each sample.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SampleChange {
    None,
    /// From ImageJ's int16, which is uint16 with 32768 added.
    Unshift,
    /// From uint8 to the uint16 that MRC shows it as.
    Widen,
}

/// What has to be done if the saved file does not have its channels where they belong.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ChannelMove {
    None,
    /// Each page has its colours one after the other, and they belong into each pixel.
    Interleave,
    /// Each pixel has all channels, and they belong into planes of their own.
    Separate,
}

impl Recoding {
    pub(super) fn changes_nothing(self) -> bool {
        self.sample == SampleChange::None && self.channels == ChannelMove::None
    }

    /// Writes all the voxels to `decoded`.
    pub(super) fn run<R: Read + Seek>(
        self,
        contents: &Contents,
        decoder: &mut Decoder<R>,
        decoded: &mut dyn Write,
    ) -> Result<()> {
        let write = &mut |samples: &mut [u8]| self.sample.write(samples, decoded);
        match self.channels {
            ChannelMove::None => decoder.stream(write),
            ChannelMove::Interleave => interleave(contents, decoder, write),
            ChannelMove::Separate => separate(contents, decoder, write),
        }
    }
}

impl SampleChange {
    fn write(self, samples: &mut [u8], decoded: &mut dyn Write) -> Result<()> {
        let outcome = match self {
            Self::None => decoded.write_all(samples),
            Self::Unshift => {
                for high_byte in samples.iter_mut().skip(1).step_by(2) {
                    *high_byte ^= 0x80;
                }
                decoded.write_all(samples)
            }
            Self::Widen => {
                let wide: Vec<u8> = samples.iter().flat_map(|&low| [low, 0]).collect();
                decoded.write_all(&wide)
            }
        };
        outcome.at("keeping the decoded voxels")
    }
}

fn interleave<R: Read + Seek>(
    contents: &Contents,
    decoder: &mut Decoder<R>,
    write: &mut dyn FnMut(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let (size, samples) = (decoder.header().dtype.size(), contents.samples() as usize);
    let mut planar = allocate(decoder.plane_bytes())?;
    let mut pixels = allocate(decoder.plane_bytes())?;
    for number in 0..decoder.plane_count() {
        decoder.read_plane(number, &mut planar)?;
        for (sample, values) in planar.chunks(planar.len() / samples).enumerate() {
            let places = pixels.chunks_mut(size).skip(sample).step_by(samples);
            for (place, value) in places.zip(values.chunks(size)) {
                place.copy_from_slice(value);
            }
        }
        write(&mut pixels)?;
    }
    Ok(())
}

/// The planes that differ only along axes faster than the channels are a *run*. Each run is gone
/// through once for each channel.
fn separate<R: Read + Seek>(
    contents: &Contents,
    decoder: &mut Decoder<R>,
    write: &mut dyn FnMut(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let (size, channels) = (decoder.header().dtype.size(), contents.channel_count());
    let (shape, plane_bytes) = (contents.file_shape(), decoder.plane_bytes());
    let after_channels = &shape[contents.roles.channel.unwrap_or(0) + 1..shape.len() - 2];
    let run: u64 = after_channels.iter().product();
    // Going back in a compressed file means starting it again, so a short run stays in memory.
    let is_kept = run == 1 || run * plane_bytes <= LONGEST_KEPT_RUN;
    let kept_planes = if is_kept { run } else { 1 };
    let mut kept = allocate(kept_planes * plane_bytes)?;
    let mut plane = allocate(plane_bytes / channels)?;
    for first in (0..decoder.plane_count()).step_by(run as usize) {
        for channel in 0..channels as usize {
            for number in 0..run {
                let start = number % kept_planes * plane_bytes;
                let pixels = &mut kept[start as usize..][..plane_bytes as usize];
                if channel == 0 || !is_kept {
                    decoder.read_plane(first + number, pixels)?;
                }
                let values = pixels.chunks(size).skip(channel).step_by(channels as usize);
                for (place, value) in plane.chunks_mut(size).zip(values) {
                    place.copy_from_slice(value);
                }
                write(&mut plane)?;
            }
        }
    }
    Ok(())
}
