//! NumPy's `.npy`, versions 1 to 3.

use std::io::{BufReader, Read, Seek, SeekFrom};

use super::{Body, Header, Input, allocate, damaged, unreadable};
use crate::error::{Result, fail};
use crate::index::{Axis, Dtype};
use crate::limits::MAX_RANK;

const BATCH_BYTES: u64 = 64 << 20;

pub(super) fn open<R: Read + Seek>(input: &mut Input<R>) -> Result<(Header, Body)> {
    let start = input.bytes(0, 12)?;
    let (text_start, text_bytes) = match start[6] {
        1 => (10, u32::from_le_bytes([start[8], start[9], 0, 0])),
        _ => (
            12,
            u32::from_le_bytes([start[8], start[9], start[10], start[11]]),
        ),
    };
    let text = input.bytes(text_start, text_bytes.min(1 << 16).into())?;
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
    // Python 2 wrote `3L`.
    let lengths = |list: &str| {
        list.split_terminator(',')
            .map(|item| item.trim_end_matches('L').parse().ok())
            .collect()
    };
    let shape: Option<Vec<u64>> = field("'shape':(", ')').and_then(lengths);
    let mut shape = shape
        .filter(|shape| shape.len() <= MAX_RANK)
        .ok_or_else(|| damaged("its shape is unreadable"))?;
    while shape.len() < 2 {
        shape.insert(0, 1);
    }
    let plane = shape.split_off(shape.len() - 2);
    shape.retain(|&length| length != 1);
    let axes = Axis::defaults(shape.len() + 2);
    let pages: Vec<_> = axes
        .iter()
        .map(|axis| axis.name.as_str())
        .zip(shape)
        .collect();
    let offset = text_start + u64::from(text_bytes);
    let body = match text.contains("'fortran_order':True") {
        true => Body::Fortran(Fortran {
            offset,
            big_endian,
            first: 0,
            batch: Vec::new(),
        }),
        false => Body::Plain { offset, big_endian },
    };
    Ok((
        Header::new(&pages, &[("y", plane[0]), ("x", plane[1])], dtype),
        body,
    ))
}

/// In Fortran order every plane is spread over the whole file, so one pass gathers a batch of them.
pub(super) struct Fortran {
    pub(super) offset: u64,
    big_endian: bool,
    first: u64,
    batch: Vec<u8>,
}

impl Fortran {
    pub(super) fn read_plane<R: Read + Seek>(
        &mut self,
        input: &mut Input<R>,
        header: &Header,
        number: u64,
        out: &mut [u8],
    ) -> Result<()> {
        if !(self.first..self.first + (self.batch.len() / out.len()) as u64).contains(&number) {
            self.batch = Vec::new();
            self.batch = self.gather(input, header, number, out.len())?;
            self.first = number;
        }
        out.copy_from_slice(&self.batch[(number - self.first) as usize * out.len()..][..out.len()]);
        Ok(())
    }

    fn gather<R: Read + Seek>(
        &self,
        input: &mut Input<R>,
        header: &Header,
        first: u64,
        plane_bytes: usize,
    ) -> Result<Vec<u8>> {
        let ((pages, plane), size) = (header.split_shape(), header.dtype.size());
        let planes: u64 = pages.iter().product();
        let count = (BATCH_BYTES / plane_bytes as u64).clamp(1, planes - first);
        // Where each wanted plane comes among the samples of one pixel, and where it goes in the batch.
        let mut places: Vec<(u64, usize)> = (0..count.min(1 << 16))
            .map(|nth| {
                let (mut rest, mut place) = (first + nth, 0);
                for length in pages.iter().rev() {
                    (rest, place) = (rest / length, place * length + rest % length);
                }
                (place, nth as usize * plane_bytes)
            })
            .collect();
        places.sort_unstable();
        let mut batch = allocate((places.len() * plane_bytes) as u64)?;
        let mut file = BufReader::with_capacity(1 << 18, &mut input.file);
        file.seek(SeekFrom::Start(self.offset))
            .map_err(unreadable)?;
        let mut position = 0;
        for pixel in 0..plane[0] * plane[1] {
            let target = (pixel % plane[0] * plane[1] + pixel / plane[0]) as usize * size;
            for &(place, start) in &places {
                let wanted = pixel * planes + place;
                file.seek_relative((wanted - position) as i64 * size as i64)
                    .map_err(unreadable)?;
                file.read_exact(&mut batch[start + target..][..size])
                    .map_err(unreadable)?;
                position = wanted + 1;
            }
        }
        if self.big_endian {
            header.dtype.swap_bytes(&mut batch);
        }
        Ok(batch)
    }
}
