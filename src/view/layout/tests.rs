use std::io::{self, Cursor, Read, Seek, SeekFrom};

use super::*;
use crate::error::Kind;
use crate::image::{self, Decoder, FileKind};
use crate::index::{Axis, Channel, Scale, Span};
use crate::view::Dataset;

fn image(names: &str, shape: &[u64], dtype: Dtype) -> Image {
    let scale = |name| Scale {
        step: 4.5,
        centre: f64::from(name as u8),
        unit: Some("nm".into()),
        from_corner: false,
    };
    let axis = |name| Axis {
        scale: "xyz".contains(name).then(|| scale(name)),
        ..Axis::named(name)
    };
    let axes = names.chars().map(axis).collect();
    Image {
        shape: shape.into(),
        axes,
        dtype,
        rgb: names.ends_with('c'),
        big_endian: false,
        depth: None,
        channels: None,
        coarser_planes: Vec::new(),
        has_statistics: false,
    }
}

/// Voxels whose bytes count up, so that any that are misplaced show.
struct Counting(Container, Vec<u64>);

impl Counting {
    fn of(container: &Container, image_shape: &[u64]) -> Self {
        let shape = container.order().iter().map(|&axis| image_shape[axis]);
        Self(container.clone(), shape.collect())
    }
}

fn counting_bytes(range: std::ops::Range<u64>) -> Vec<u8> {
    range.map(|at| (at % 251) as u8).collect()
}

impl Samples for Counting {
    fn read_bytes(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        assert!(out.is_empty() || offset + out.len() as u64 <= self.0.voxel_bytes());
        out.copy_from_slice(&counting_bytes(offset..offset + out.len() as u64));
        Ok(())
    }

    fn read_tile(&self, _level: usize, region: &Region, out: &mut [u8]) -> Result<()> {
        let (whole, size) = (Region::whole(&self.1), self.0.dtype().size());
        assert_eq!(region.count() as usize * size, out.len());
        for (position, voxel) in region.positions().zip(out.chunks_mut(size)) {
            self.read_bytes(whole.number_of(&position) * size as u64, voxel)?;
        }
        Ok(())
    }

    fn statistics(&self) -> Result<Option<Statistics>> {
        Ok(None)
    }
}

/// The container, and its file as it comes out when it is read in pieces of this size.
fn made(extension: &str, image: Image, piece: usize) -> Result<(Container, Vec<u8>)> {
    let container = Container::new(Layout::with_extension(extension).unwrap(), image.clone())?;
    let samples = Counting::of(&container, &image.shape);
    let mut bytes = vec![0xAA; container.len() as usize];
    for (number, out) in bytes.chunks_mut(piece).enumerate() {
        container
            .read((number * piece) as u64, out, &samples)
            .unwrap();
    }
    Ok((container, bytes))
}

/// The voxels that a save of `file` would store.
fn saved_voxels(container: &Container, file: &[u8]) -> Result<Vec<u8>> {
    let mut decoded = Vec::new();
    Ok(
        match container.parse_save(&mut Cursor::new(file), file.len() as u64, &mut decoded)? {
            Some(offset) => file[offset as usize..][..container.voxel_bytes() as usize].to_vec(),
            None => decoded,
        },
    )
}

fn unfinished(container: &Container, file: &[u8]) -> Option<Unfinished> {
    container.unfinished(&mut Cursor::new(file), file.len() as u64)
}

/// A file that is too large to make, read where it is asked for.
struct Large(Counting, u64);

impl Read for Large {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = (self.0.0.len() - self.1).min(out.len() as u64) as usize;
        self.0.0.read(self.1, &mut out[..len], &self.0).unwrap();
        self.1 += len as u64;
        Ok(len)
    }
}

impl Seek for Large {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.1 = match to {
            SeekFrom::Start(offset) => offset,
            SeekFrom::End(distance) => self.0.0.len().saturating_add_signed(distance),
            SeekFrom::Current(distance) => self.1.saturating_add_signed(distance),
        };
        Ok(self.1)
    }
}

#[test]
fn a_copy_of_a_file_is_a_good_save_and_a_short_one_is_not() {
    let shapes: [(&str, &[u64]); 6] = [
        ("", &[]),
        ("x", &[5]),
        ("yx", &[1, 5]),
        ("zyxc", &[2, 3, 5, 4]),
        ("tczyx", &[2, 3, 4, 5, 6]),
        ("abzyx", &[2; 5]),
    ];
    for extension in Layout::all().map(|layout| layout.extension) {
        let mut count = 0;
        for (dtype, (names, shape)) in Dtype::ALL
            .into_iter()
            .flat_map(|dtype| shapes.map(|shape| (dtype, shape)))
        {
            let note = format!("{extension} {dtype} {names}");
            let (container, file) = match made(extension, image(names, shape, dtype), 50_001) {
                Ok(made) => made,
                Err(error) => {
                    assert_eq!(error.kind(), Kind::Unsupported, "{note}");
                    continue;
                }
            };
            count += 1;
            let expected = counting_bytes(0..container.voxel_bytes());
            let saved =
                saved_voxels(&container, &file).unwrap_or_else(|error| panic!("{note}: {error}"));
            assert!(saved == expected, "{note}");
            let short = match container.plain_range() {
                Some(_) => &file[..file.len() - 1],
                // The voxels end before the padding.
                None => &file[..file.len() - PADDING as usize - 30],
            };
            assert_eq!(
                saved_voxels(&container, short).expect_err(&note).kind(),
                Kind::Invalid
            );
            assert!(unfinished(&container, short).is_some(), "{note}");
            if let Some(voxels) = container.plain_range() {
                let is_bare = unfinished(&container, &file[..voxels.start as usize])
                    == Some(Unfinished::BareHeader);
                assert_eq!(
                    is_bare,
                    !["raw", "tif", "imagej.tif"].contains(&extension),
                    "{note}"
                );
            }
        }
        assert!(count >= 8, "{extension}");
    }
}

#[test]
fn a_file_is_the_same_in_whatever_pieces_it_is_read() {
    for extension in ["ome.tif", "png", "nii.gz"] {
        let image = image("yx", &[67, 263], Dtype::U16);
        let (container, whole) = made(extension, image.clone(), usize::MAX).unwrap();
        assert!(saved_voxels(&container, &whole).unwrap() == counting_bytes(0..67 * 263 * 2));
        for piece in [997, 32_768, 32_791] {
            assert!(
                made(extension, image.clone(), piece).unwrap().1 == whole,
                "{extension} {piece}"
            );
        }
    }
}

#[test]
fn a_save_of_another_shape_type_or_format_is_refused_by_its_header() {
    for layout in Layout::all().filter(|layout| layout.extension != "raw") {
        let extension = layout.extension;
        let (container, file) =
            made(extension, image("yx", &[4, 6], Dtype::U16), usize::MAX).unwrap();
        let other_type = if extension == "png" {
            Dtype::U8
        } else {
            Dtype::F32
        };
        for (other, reason) in [
            (image("yx", &[6, 4], Dtype::U16), "shape"),
            (image("yx", &[4, 6], other_type), other_type.name()),
        ] {
            let (_, wrong) = made(extension, other, usize::MAX).unwrap();
            let header = &wrong[..wrong.len() - 1];
            for error in [
                saved_voxels(&container, &wrong).unwrap_err(),
                container.check_start(header).expect_err(extension),
            ] {
                assert!(error.to_string().contains(reason), "{extension}: {error}");
            }
            assert_eq!(unfinished(&container, &wrong), None, "{extension}");
        }
        assert!(
            container
                .check_start(b"\x01\x02 some words, and no image")
                .is_err(),
            "{extension}"
        );
        for count in (0..30).chain((30..file.len().min(5000)).step_by(97)) {
            assert!(
                container.check_start(&file[..count]).is_ok(),
                "{extension} {count}"
            );
        }
    }
}

#[test]
fn a_tiff_with_too_few_pages_may_still_grow() {
    let tiff = |pages| made("tif", image("zyx", &[pages, 4, 6], Dtype::U8), usize::MAX).unwrap();
    let (container, _) = tiff(3);
    assert_eq!(
        unfinished(&container, &tiff(1).1),
        Some(Unfinished::TooFewPages)
    );
    assert_eq!(
        unfinished(&container, &tiff(2).1),
        Some(Unfinished::TooFewPages)
    );
    assert_eq!(unfinished(&container, &tiff(4).1), None);
}

#[test]
fn a_flipped_save_is_refused() {
    for extension in ["nrrd", "mha", "nii", "nii.gz"] {
        let upright = image("zyx", &[3, 3, 3], Dtype::U8);
        let (container, _) = made(extension, upright.clone(), usize::MAX).unwrap();
        for axis in 0..3 {
            let mut flipped = upright.clone();
            flipped.axes[axis].scale.as_mut().unwrap().step *= -1.0;
            let (own, file) = made(extension, flipped, usize::MAX).unwrap();
            assert!(saved_voxels(&own, &file).is_ok(), "{extension} {axis}");
            let error = saved_voxels(&container, &file).unwrap_err();
            assert!(error.to_string().contains("flipped"), "{error}");
        }
    }
}

#[test]
fn files_past_4_gib_keep_their_axes_and_calibration() {
    for extension in ["tif", "imagej.tif", "ome.tif"] {
        let image = image("czyx", &[2, 40, 8000, 9000], Dtype::U16);
        let container = Container::new(Layout::with_extension(extension).unwrap(), image.clone());
        let file = Large(Counting::of(&container.unwrap(), &image.shape), 0);
        let decoder = Decoder::open(FileKind::Tiff, file).unwrap();
        assert_eq!(decoder.header().shape[..], [40, 2, 8000, 9000]);
        for axis in decoder.header().axes.iter().filter(|axis| axis.name != "c") {
            let scale = axis.scale.as_ref().unwrap();
            assert_eq!(
                (scale.step, scale.unit.as_deref()),
                (4.5, Some("nanometer"))
            );
            assert!((scale.centre - f64::from(axis.name.as_bytes()[0])).abs() < 1e-9);
        }
    }
}

#[test]
fn text_from_a_store_cannot_add_lines_or_elements_to_a_header() {
    let text = "\"\nevil=1\n<evil>".to_owned() + &"\"".repeat(9999);
    let mut image = image("czyx", &[3, 2, 3, 4], Dtype::U8);
    for scale in image.axes.iter_mut().flat_map(|axis| &mut axis.scale) {
        scale.unit = Some(text.clone());
    }
    let channel = Channel {
        name: Some(text),
        color: Some([255; 3]),
        range: Some([f64::MIN, f64::MIN_POSITIVE]),
    };
    let dataset = Dataset {
        shape: image.shape.clone(),
        axes: image.axes.clone(),
        dtype: image.dtype,
        fill: vec![0],
        chunk: image.shape.clone(),
        channels: vec![channel; 3],
        sample_rank: None,
    };
    image.channels = Some(Channels {
        dataset: dataset.into(),
        span: Span::whole(3),
        has_ranges: true,
    });
    for layout in Layout::all().filter(|layout| layout.has_volume()) {
        let (container, file) = made(layout.extension, image.clone(), usize::MAX).unwrap();
        let text = String::from_utf8_lossy(&file);
        assert!(
            !text.contains("\nevil") && !text.contains("<evil"),
            "{}",
            layout.extension
        );
        assert!(
            saved_voxels(&container, &file).is_ok(),
            "{}",
            layout.extension
        );
    }
}

#[test]
fn damaged_files_do_not_panic() {
    let mut state = 1u64;
    let mut random = |below: usize| {
        state = state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (state >> 33) as usize % below
    };
    for (layout, header) in [
        ("npy", 0..128),
        ("mrc", 0..220),
        ("tif", 0..200),
        ("tif", 2048..2700),
    ] {
        let (_, file) = made(layout, image("czyx", &[2, 2, 5, 6], Dtype::U16), usize::MAX).unwrap();
        for _ in 0..3000 {
            let mut damaged = file.clone();
            for _ in 0..=random(4) {
                damaged[header.start + random(header.len())] =
                    [0, 1, 5, 255, b'9', random(256) as u8][random(6)];
            }
            image::fuzz(&damaged);
        }
    }
}
