//! The dialects of instruments, for files that have no description by ImageJ, OME or tifffile.

use super::coding::Form;
use super::directory::{Directory, Field, tag};
use super::meaning::{AxisScale, Keys, Meaning, Omission};
use crate::error::{Result, fail};
use crate::image::ByteSource;
use crate::index::{Channel, Unit};

/// What `count` pages like that of `directory` are. Without a known dialect, they are sections.
pub(super) fn read(
    source: &dyn ByteSource,
    directory: &Directory,
    form: &Form,
    count: u64,
) -> Result<Meaning> {
    if let Some(field) = directory.field(tag::ZEISS_LSM) {
        return lsm(source, field, form);
    }
    if let Some(field) = directory.field(tag::METAMORPH_PLANES)
        && count == 1
    {
        return metamorph(source, directory, field);
    }
    let software = directory.text(source, tag::SOFTWARE)?;
    let description = directory.text(source, tag::DESCRIPTION)?;
    if software.starts_with("SI.") {
        return Ok(scanimage(&Keys::of_lines(software.lines()), count));
    }
    if software.starts_with("PerkinElmer-QPI") {
        return Ok(Meaning::of_axes(&[("c", count)]));
    }
    let mut meaning = Meaning::default();
    if description.starts_with("Aperio") {
        meaning.has_previews = true;
        if let Some(size) = Keys::of_lines(description.split('|')).get("MPP") {
            meaning.scales = square_pixel(size, "um").into();
        }
    }
    let unread_dialects = [
        (
            "FluoView or Andor",
            directory.field(tag::FLUOVIEW).is_some(),
        ),
        ("Hamamatsu", directory.field(tag::HAMAMATSU).is_some()),
        ("Leica", description.ends_with("</scn>")),
        ("MetaMorph", description.starts_with("<MetaData>")),
        ("ScanImage 3", description.starts_with("state.")),
        ("ScanImage 4 or 5", description.contains("scanimage.SI")),
    ];
    if let Some((maker, _)) = unread_dialects.iter().find(|(_, is_used)| *is_used)
        && count > 1
    {
        meaning.warnings.push(format!(
            "what its pages are is stated in the way of {maker}, which is not read; all {count} \
             are taken as z, though they may be channels or time points"
        ));
    }
    Ok(meaning)
}

fn square_pixel(size: f64, unit: &str) -> [AxisScale; 2] {
    ["x", "y"].map(|axis| AxisScale::new(axis, size, unit))
}

/// Zeiss and MetaMorph write their own structures little-endian.
fn word(bytes: &[u8], offset: usize) -> u64 {
    let word = bytes.get(offset..).and_then(<[u8]>::first_chunk);
    word.map_or(0, |word| u32::from_le_bytes(*word).into())
}

fn double(bytes: &[u8], offset: usize) -> f64 {
    f64::from_bits(word(bytes, offset) | word(bytes, offset + 4) << 32)
}

/// Their text is Latin-1, and may end in a NUL.
fn latin(bytes: &[u8]) -> String {
    let bytes = bytes.iter().take_while(|&&byte| byte != 0);
    bytes.map(|&byte| char::from(byte)).collect()
}

/// Drops the last digits that a change of unit leaves: 0.2, not 0.19999999999999998.
fn converted(length: f64, from: Unit, to: Unit) -> f64 {
    let length = from.convert(length, to);
    format!("{length:.12e}").parse().unwrap_or(length)
}

/// Zeiss LSM. A page holds all channels of one section, and a thumbnail follows each.
fn lsm(source: &dyn ByteSource, field: Field, form: &Form) -> Result<Meaning> {
    const SECTIONS: usize = 16;
    const TIME_POINTS: usize = 24;
    const VOXEL_METRES: usize = 40;
    const SCAN_TYPE: usize = 88;
    const CHANNELS_OFFSET: usize = 108;
    const SECONDS: usize = 112;
    const POSITIONS: usize = 264;
    const MOSAIC_TILES: usize = 268;
    if source.len() > Some(u32::MAX.into()) {
        fail!(
            Unsupported,
            "it is an LSM file of over 4 GiB, whose offsets are ambiguous; export it as OME-TIFF"
        );
    }
    let mut info = field.bytes(source, 0..512)?;
    // The structure has grown over the years, and states its own size.
    info.truncate(word(&info, 4) as usize);
    let count = |offset| word(&info, offset).max(1);
    let mut meaning = Meaning::of_axes(&[
        ("m", count(MOSAIC_TILES)),
        ("p", count(POSITIONS)),
        ("t", count(TIME_POINTS)),
        ("z", count(SECTIONS)),
    ]);
    if !matches!(word(&info, SCAN_TYPE) & 0xffff, 0 | 3 | 6 | 7) {
        // The rows of a line or point scan are depth or time, and not y.
        let warning = "it is a line or point scan; its rows are taken as y, and its pages as z";
        return Ok(Meaning {
            warnings: vec![warning.into()],
            ..Meaning::default()
        });
    }
    for (number, axis) in ["x", "y", "z"].into_iter().enumerate() {
        let metres = double(&info, VOXEL_METRES + 8 * number);
        let step = converted(metres, Unit::Meter, Unit::Micrometer);
        meaning.scales.push(AxisScale::new(axis, step, "um"));
    }
    meaning
        .scales
        .push(AxisScale::new("t", double(&info, SECONDS), "s"));
    if let offset @ 1.. = word(&info, CHANNELS_OFFSET) {
        let size = word(&source.bytes(offset, 4)?, 0).min(64 << 10);
        meaning.channels = lsm_channels(&source.bytes(offset, size)?, form.samples);
    }
    Ok(meaning)
}

/// The block gives the offsets of a list of colours and of a list of names, each with its length.
fn lsm_channels(block: &[u8], count: u64) -> Vec<Channel> {
    let (colours, mut name_at) = (word(block, 12) as usize, word(block, 16) as usize);
    let mut channels = Vec::new();
    for number in 0..word(block, 4).min(count).min(block.len() as u64) as usize {
        let [red, green, blue, ..] = word(block, colours + 4 * number).to_le_bytes();
        let length = word(block, name_at) as usize;
        let name = block.get(name_at + 4..name_at + 4 + length).map(latin);
        name_at += 4 + length;
        channels.push(Channel {
            name: name.filter(|name| !name.is_empty()),
            color: Some([red, green, blue]),
            range: None,
        });
    }
    channels
}

/// MetaMorph's STK. One directory stands for all planes, and `planes` has an entry for each, which
/// starts with its distance to the next.
fn metamorph(source: &dyn ByteSource, directory: &Directory, planes: Field) -> Result<Meaning> {
    const IS_CALIBRATED: u64 = 3;
    const PIXEL_WIDTH: u64 = 4;
    const PIXEL_HEIGHT: u64 = 5;
    const UNIT: u64 = 6;
    let fraction = |bytes: &[u8]| f64::from(word(bytes, 0) as i32) / word(bytes, 4) as f64;
    let distance = fraction(&planes.bytes(source, 0..1)?).abs();
    let axis = if distance > 0.0 { "z" } else { "t" };
    let mut meaning = Meaning::of_axes(&[(axis, planes.count.max(1))]);
    meaning.omission = Omission::Always;
    let Some(field) = directory
        .field(tag::METAMORPH_SETTINGS)
        .filter(|field| field.count > 1)
    else {
        return Ok(meaning);
    };
    // Each setting is an id, and a value or the offset of one.
    let settings = source.bytes(field.offset(), 8 * field.count.min(1024))?;
    let setting = |id: u64| {
        let mut pairs = settings.chunks(8);
        pairs
            .find(|pair| word(pair, 0) == id)
            .map(|pair| word(pair, 4))
    };
    if let [Some(1..), Some(width), Some(height), Some(unit)] =
        [IS_CALIBRATED, PIXEL_WIDTH, PIXEL_HEIGHT, UNIT].map(setting)
    {
        let length = word(&source.bytes(unit, 4)?, 0).min(64);
        let unit = latin(&source.bytes(unit + 4, length)?);
        meaning.scales = vec![
            AxisScale::new("x", fraction(&source.bytes(width, 8)?), &unit),
            AxisScale::new("y", fraction(&source.bytes(height, 8)?), &unit),
            AxisScale::new("z", distance, &unit),
        ];
    }
    Ok(meaning)
}

/// ScanImage since 2016. Channels alternate fastest. A slow stack takes all frames of one section
/// before the next, and a fast one takes whole volumes.
fn scanimage(keys: &Keys, count: u64) -> Meaning {
    let saved = keys.text("SI.hChannels.channelSave").unwrap_or_default();
    let numbers = saved.split(|each: char| !each.is_ascii_digit());
    let channels = (numbers.filter(|number| !number.is_empty()).count() as u64).max(1);
    let first_of = |names: &[&str]| {
        let mut numbers = names
            .iter()
            .filter_map(|name| keys.get::<u64>(&format!("SI.{name}")));
        numbers.find(|&number| number > 0)
    };
    let mut sections = first_of(&["hStackManager.actualNumSlices", "hStackManager.numSlices"]);
    if keys.text("SI.hStackManager.enable") == Some("false") {
        sections = None;
    }
    let sections = sections.unwrap_or(1);
    let averaged = first_of(&["hScan2D.logAverageFactor"]).unwrap_or(1);
    let repeats = (first_of(&["hStackManager.framesPerSlice"]).unwrap_or(1) / averaged).max(1);
    let is_fast = keys.text("SI.hFastZ.enable") == Some("true");
    let with_flyback = first_of(&[
        "hStackManager.numFramesPerVolumeWithFlyback",
        "hFastZ.numFramesPerVolume",
    ]);
    let per_volume = with_flyback.filter(|_| is_fast).unwrap_or(sections);
    let frames = count / channels;
    let mut warnings = Vec::new();
    let mut meaning = if !count.is_multiple_of(channels) {
        warnings.push(format!(
            "its {count} pages are not whole frames of ScanImage's {channels} channels; all are \
             taken as z"
        ));
        Meaning::default()
    } else if sections == 1 {
        Meaning::of_axes(&[("t", frames), ("c", channels)])
    } else if !is_fast && sections.checked_mul(repeats) == Some(frames) {
        Meaning::of_axes(&[("z", sections), ("t", repeats), ("c", channels)])
    } else if repeats == 1 && frames.is_multiple_of(per_volume) {
        if per_volume > sections {
            warnings.push(format!(
                "only the first {sections} of its {per_volume} sections are images; ScanImage \
                 took the others while the focus flew back"
            ));
        }
        Meaning::of_axes(&[
            ("t", frames / per_volume),
            ("z", per_volume),
            ("c", channels),
        ])
    } else {
        warnings.push(format!(
            "its {frames} frames are not whole volumes of ScanImage's {sections} sections; all \
             are taken as t"
        ));
        Meaning::of_axes(&[("t", frames), ("c", channels)])
    };
    meaning.warnings = warnings;
    let step = ["actualStackZStepSize", "stackZStepSize"]
        .iter()
        .find_map(|name| keys.get::<f64>(&format!("SI.hStackManager.{name}")));
    if let Some(step) = step.filter(|_| sections > 1) {
        meaning.scales.push(AxisScale::new("z", step.abs(), "um"));
    }
    meaning
}

/// The pixel size that FEI's and Zeiss' scanning electron microscopes note among their settings.
pub(super) fn sem_pixel(
    source: &dyn ByteSource,
    directory: &Directory,
) -> Result<Option<[AxisScale; 2]>> {
    let settings = |tag| -> Result<Keys> {
        let bytes = directory.bytes(source, tag)?;
        let text: String = bytes.iter().map(|&byte| char::from(byte)).collect();
        Ok(Keys::of_lines(text.split(['\n', '\0'])))
    };
    for tag in [tag::FEI_HELIOS, tag::FEI_SFEG] {
        let keys = settings(tag)?;
        if let Some(width) = keys.get("PixelWidth") {
            let height = keys.get("PixelHeight").unwrap_or(width);
            return Ok(Some([("x", width), ("y", height)].map(|(axis, metres)| {
                AxisScale::new(axis, converted(metres, Unit::Meter, Unit::Nanometer), "nm")
            })));
        }
    }
    // The plain "Pixel Size" is that of the screen, unless the other is absent.
    let keys = settings(tag::ZEISS_SEM)?;
    let size = keys.text("Image Pixel Size").or(keys.text("Pixel Size"));
    let (size, unit) = size
        .and_then(|size| size.split_once(' '))
        .unwrap_or_default();
    Ok(size
        .parse()
        .ok()
        .map(|size| square_pixel(size, unit.trim())))
}
