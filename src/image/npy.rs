//! NumPy's `.npy`, versions 1 to 3.

use std::io::Read;

use parking_lot::Mutex;

use super::kind::{Parser, agrees_with};
use super::samples::Samples;
use super::source::{Cursor, unreadable};
use super::{ByteSource, Header, ImageFile, Options, allocate, damaged};
use crate::error::{Result, fail};
use crate::index::{Axis, Dtype};
use crate::limits::MAX_RANK;

const MAGIC: &[u8] = b"\x93NUMPY";
const BATCH_BYTES: u64 = 64 << 20;
const MAX_BATCH_PLANES: u64 = 1 << 16;

pub(super) const PARSER: Parser = Parser {
    name: "a NumPy",
    format: Some("npy"),
    endings: &[".npy"],
    may_start_with: |start| agrees_with(start, &[MAGIC]),
    recognises: |start| start.starts_with(MAGIC),
    parse,
};

fn parse(source: &dyn ByteSource, _: Options) -> Result<ImageFile> {
    let start = source.bytes(0, 12)?;
    let (text_start, text_bytes) = match start[6] {
        1 => (10, u32::from_le_bytes([start[8], start[9], 0, 0])),
        _ => (
            12,
            u32::from_le_bytes([start[8], start[9], start[10], start[11]]),
        ),
    };
    let text = source.bytes(text_start, text_bytes.min(1 << 16).into())?;
    let text = String::from_utf8_lossy(&text)
        .replace('"', "'")
        .replace(char::is_whitespace, "");
    let field =
        |opening: &str, closing: char| Some(text.split_once(opening)?.1.split_once(closing)?.0);
    let Some((dtype, big_endian)) = field("'descr':'", '\'').and_then(Dtype::from_type_string)
    else {
        fail!(
            Unsupported,
            "the array does not hold plain numbers; convert it with astype()"
        );
    };
    let Some(mut shape) = field("'shape':(", ')').and_then(lengths) else {
        return Err(damaged("its shape is unreadable"));
    };
    while shape.len() < 2 {
        shape.insert(0, 1);
    }
    let plane = shape.split_off(shape.len() - 2);
    shape.retain(|&length| length != 1);
    let axes = Axis::defaults(shape.len() + 2);
    let names = axes.iter().map(|axis| axis.name.as_str());
    let pages: Vec<_> = names.zip(shape).collect();
    let header = Header::new(&pages, &[("y", plane[0]), ("x", plane[1])], dtype);
    let mut samples = Samples::plain(text_start + u64::from(text_bytes), big_endian);
    samples.fortran_order = text.contains("'fortran_order':True");
    samples.into_file(source, header)
}

fn lengths(list: &str) -> Option<Vec<u64>> {
    // Python 2 wrote `3L`.
    let length = |item: &str| item.trim_end_matches('L').parse().ok();
    let lengths: Vec<_> = list
        .split_terminator(',')
        .map(length)
        .collect::<Option<_>>()?;
    (lengths.len() <= MAX_RANK).then_some(lengths)
}

/// In Fortran order every plane is spread over the whole file, so one pass gathers a batch of them.
/// Two batches are kept, each with its first plane, because threads ask on both sides of a border.
#[derive(Default)]
pub(super) struct Batches(Mutex<Vec<(u64, Vec<u8>)>>);

impl Batches {
    pub(super) fn read_plane(
        &self,
        source: &dyn ByteSource,
        samples: &Samples,
        header: &Header,
        number: u64,
        out: &mut [u8],
    ) -> Result<()> {
        let per_batch = (BATCH_BYTES / header.plane_bytes()).clamp(1, MAX_BATCH_PLANES);
        let first = number - number % per_batch;
        let mut batches = self.0.lock();
        let known = batches.iter().position(|batch| batch.0 == first);
        if known.is_none() {
            batches.truncate(usize::from(per_batch > 1));
            let count = per_batch.min(header.plane_count() - first);
            batches.insert(0, (first, gather(source, samples, header, first, count)?));
        }
        let planes = &batches[known.unwrap_or(0)].1;
        out.copy_from_slice(&planes[(number - first) as usize * out.len()..][..out.len()]);
        Ok(())
    }
}

/// `count` planes in C order, from plane `first` on.
fn gather(
    source: &dyn ByteSource,
    samples: &Samples,
    header: &Header,
    first: u64,
    count: u64,
) -> Result<Vec<u8>> {
    let (pages, plane) = header.split_shape();
    let (size, planes) = (header.dtype.size(), header.plane_count());
    let mut batch = allocate(count * header.plane_bytes())?;
    // Where each wanted plane comes among the samples of one pixel, and where it goes in the batch.
    let mut places = Vec::new();
    for nth in 0..count {
        let (mut rest, mut place) = (first + nth, 0);
        for length in pages.iter().rev() {
            (rest, place) = (rest / length, place * length + rest % length);
        }
        places.push((place, (nth * header.plane_bytes()) as usize));
    }
    places.sort_unstable();
    let mut file = Cursor::buffered(source, samples.offset_in(source, 0, header.bytes())?);
    let mut position = 0;
    for pixel in 0..plane[0] * plane[1] {
        let target = (pixel % plane[0] * plane[1] + pixel / plane[0]) as usize * size;
        for &(place, start) in &places {
            let wanted = pixel * planes + place;
            let skipped = (wanted - position) as i64 * size as i64;
            file.seek_relative(skipped).map_err(unreadable)?;
            let sample = &mut batch[start + target..][..size];
            file.read_exact(sample).map_err(unreadable)?;
            position = wanted + 1;
        }
    }
    if samples.big_endian {
        header.dtype.swap_bytes(&mut batch);
    }
    Ok(batch)
}
