use std::io::{self, Cursor, Read, Seek, SeekFrom};

use super::*;
use crate::error::Kind;
use crate::image::{self, Decoder, FileKind};
use crate::index::Scale;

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
    }
}

fn whole_file(container: &Container) -> Vec<u8> {
    let mut bytes: Vec<u8> = (0..container.voxel_range().end)
        .map(|at| (at % 251) as u8)
        .collect();
    for (piece, out) in (0..).zip(bytes[..container.voxel_range().start as usize].chunks_mut(1001))
    {
        container.read_header(piece * 1001, out);
    }
    bytes
}

fn parse(container: &Container, file: &[u8]) -> Result<Option<u64>> {
    container.parse_save(&mut Cursor::new(file), file.len() as u64, &mut io::sink())
}

/// A container's header, followed by zeros.
struct Blank(Container, u64);

impl Read for Blank {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read_header(self.1, out);
        self.1 += out.len() as u64;
        Ok(out.len())
    }
}

impl Seek for Blank {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.1 = if let SeekFrom::Start(offset) = to {
            offset
        } else {
            self.0.voxel_range().end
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
    for layout in Layout::ALL
        .into_iter()
        .filter(|layout| layout.accepts_saves())
    {
        for (dtype, (names, shape)) in Dtype::ALL
            .into_iter()
            .flat_map(|dtype| shapes.map(|shape| (dtype, shape)))
        {
            let container = match Container::new(layout, image(names, shape, dtype)) {
                Ok(container) => container,
                Err(error) => {
                    assert!(matches!(layout, Layout::Mrc | Layout::ImageJTif), "{error}");
                    continue;
                }
            };
            let (file, start) = (whole_file(&container), container.voxel_range().start);
            assert_eq!(
                parse(&container, &file).unwrap(),
                Some(start),
                "{layout:?} {dtype} {names}"
            );
            assert_eq!(
                parse(&container, &file[..file.len() - 1])
                    .unwrap_err()
                    .kind(),
                Kind::Invalid
            );
            let is_bare =
                container.is_bare_header(&mut Cursor::new(&file[..start as usize]), start);
            assert_eq!(is_bare, matches!(layout, Layout::Npy | Layout::Mrc));
        }
    }
}

#[test]
fn a_save_of_another_shape_type_or_format_is_refused() {
    for layout in [Layout::Npy, Layout::Tif, Layout::Mrc] {
        let container = Container::new(layout, image("yx", &[4, 6], Dtype::U16)).unwrap();
        for (other, reason) in [
            (image("yx", &[6, 4], Dtype::U16), "shape"),
            (image("yx", &[4, 6], Dtype::I16), "int16"),
        ] {
            let error = parse(
                &container,
                &whole_file(&Container::new(layout, other).unwrap()),
            )
            .unwrap_err();
            assert!(error.to_string().contains(reason), "{error}");
        }
        assert!(container.check_start(b"some words, and no image").is_err());
        assert!((0..20).all(|count| {
            container
                .check_start(&whole_file(&container)[..count])
                .is_ok()
        }));
    }
}

#[test]
fn files_past_4_gib_keep_their_axes_and_calibration() {
    for layout in [Layout::Tif, Layout::ImageJTif] {
        let container =
            Container::new(layout, image("czyx", &[2, 40, 8000, 9000], Dtype::U16)).unwrap();
        let decoder = Decoder::open(FileKind::Tiff, Blank(container, 0)).unwrap();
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
fn a_unit_cannot_add_lines_to_a_header() {
    let mut image = image("zyx", &[2, 3, 4], Dtype::U8);
    image
        .axes
        .iter_mut()
        .flat_map(|axis| &mut axis.scale)
        .for_each(|scale| scale.unit = Some("\"\nevil=1\n".repeat(9999)));
    for layout in Layout::ALL {
        let file = whole_file(&Container::new(layout, image.clone()).unwrap());
        assert!(
            !String::from_utf8_lossy(&file).contains("\nevil"),
            "{layout:?}"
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
        (Layout::Npy, 0..128),
        (Layout::Mrc, 0..220),
        (Layout::Tif, 0..200),
        (Layout::Tif, 2048..2700),
    ] {
        let file =
            whole_file(&Container::new(layout, image("czyx", &[2, 2, 5, 6], Dtype::U16)).unwrap());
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
