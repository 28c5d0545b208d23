//! MetaImage, with its samples attached (`.mha`) or in other files (`.mhd`).

use super::expand::Compression;
use super::header::Rescale;
use super::kind::Parser;
use super::orientation::{Frame, WorldAxes};
use super::samples::{DataFiles, Samples, Start};
use super::text::{Fields, Lines, axis_name};
use super::{ByteSource, Header, ImageFile, Options, damaged};
use crate::error::{Result, fail};
use crate::index::Dtype;

/// The last field of every header.
const DATA_FILE: &str = "ElementDataFile";

pub(super) const PARSER: Parser = Parser {
    name: "a MetaImage",
    format: Some("metaimage"),
    endings: &[".mha", ".mhd"],
    may_start_with,
    recognises: |start| start.starts_with(b"ObjectType = Image") || start.starts_with(b"NDims = "),
    parse,
};

/// There is no magic number, but the first line is a word, `=` and a value.
fn may_start_with(start: &[u8]) -> bool {
    let start = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start);
    let key = start.split(|&byte| byte == b'=').next().unwrap_or_default();
    let is_letter = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    key.trim_ascii().iter().all(is_letter)
}

fn parse(source: &dyn ByteSource, _: Options) -> Result<ImageFile> {
    let mut lines = Lines::new(source);
    let mut fields = Fields::default();
    while fields.get(DATA_FILE).is_none() {
        let Some(line) = lines.next()? else {
            return Err(damaged("it is cut short within its header"));
        };
        if let Some((key, value)) = line.split_once('=') {
            fields.insert(key, value);
        }
    }
    let lengths = fields.lengths("NDims", "DimSize")?;
    let names: Vec<_> = (0..lengths.len()).map(axis_name).collect();
    let mut axes = vec![("c", fields.number("ElementNumberOfChannels")?.unwrap_or(1))];
    axes.extend(names.iter().map(String::as_str).zip(lengths));
    let dtype = dtype(fields.required("ElementType")?)?;
    let mut header = Header::from_fastest(&axes, dtype);
    place(&fields, &names, &mut header)?;
    header.rescale = Rescale::new(
        (fields.number("ElementToIntensityFunctionSlope")?).unwrap_or(1.0),
        (fields.number("ElementToIntensityFunctionOffset")?).unwrap_or(0.0),
    );
    samples(&fields, &mut lines)?.into_file(source, header)
}

fn dtype(name: &str) -> Result<Dtype> {
    Ok(match name.strip_suffix("_ARRAY").unwrap_or(name) {
        "MET_CHAR" => Dtype::I8,
        "MET_UCHAR" => Dtype::U8,
        "MET_SHORT" => Dtype::I16,
        "MET_USHORT" => Dtype::U16,
        "MET_INT" | "MET_LONG" => Dtype::I32,
        "MET_UINT" | "MET_ULONG" => Dtype::U32,
        "MET_LONG_LONG" => Dtype::I64,
        "MET_ULONG_LONG" => Dtype::U64,
        "MET_FLOAT" => Dtype::F32,
        "MET_DOUBLE" => Dtype::F64,
        _ => fail!(
            Unsupported,
            "the MetaImage type '{name:.40}' is not supported; save it as integers or floats"
        ),
    })
}

fn flag(fields: &Fields, key: &str) -> Option<bool> {
    Some(fields.get(key)?.starts_with(['T', 't', '1']))
}

fn samples(fields: &Fields, lines: &mut Lines) -> Result<Samples> {
    if flag(fields, "BinaryData") == Some(false) {
        fail!(
            Unsupported,
            "its samples are written as text; save it with BinaryData = True"
        );
    }
    let data_file = fields.get(DATA_FILE).unwrap_or_default();
    let (files, header_bytes) = match data_file.split_whitespace().next() {
        _ if data_file.eq_ignore_ascii_case("LOCAL") => (DataFiles::Own, lines.end()?),
        Some("LIST") => (DataFiles::named(lines.rest()?), 0),
        _ => (DataFiles::parse(data_file), 0),
    };
    let start = match fields.number::<i64>("HeaderSize")? {
        Some(bytes) if bytes < 0 => Start::FromEnd,
        Some(bytes) if bytes > 0 => Start::At(bytes as u64),
        _ => Start::At(header_bytes),
    };
    let is_compressed = flag(fields, "CompressedData") == Some(true);
    let big_endian = flag(fields, "BinaryDataByteOrderMSB").or(flag(fields, "ElementByteOrderMSB"));
    Ok(Samples {
        files,
        start,
        compression: is_compressed.then_some(Compression::Deflate),
        skipped_bytes: 0,
        big_endian: big_endian == Some(true),
        fortran_order: false,
    })
}

fn place(fields: &Fields, names: &[String], header: &mut Header) -> Result<()> {
    let rank = names.len();
    // Several fields have more than one name.
    let numbers = |keys: &[&str], count: usize| -> Result<Option<Vec<f64>>> {
        match keys.iter().find(|key| fields.get(key).is_some()) {
            Some(key) => fields.numbers(key, count),
            None => Ok(None),
        }
    };
    let spacings = numbers(&["ElementSpacing", "ElementSize"], rank)?;
    let matrix = numbers(&["TransformMatrix", "Rotation", "Orientation"], rank * rank)?;
    let origin = numbers(&["Offset", "Position", "Origin"], rank)?;
    if spacings.is_none() && matrix.is_none() {
        return Ok(());
    }
    let mut axes = Vec::new();
    for (axis, name) in names.iter().enumerate() {
        let spacing = spacings.as_ref().map_or(1.0, |all| all[axis]);
        let part = |world_axis: usize| match &matrix {
            Some(matrix) => matrix[axis * rank + world_axis] * spacing,
            None if world_axis == axis => spacing,
            None => 0.0,
        };
        let unit = fields.get("Unit").filter(|_| axis < 3);
        axes.push((name.as_str(), (0..rank).map(part).collect(), unit));
    }
    let world_axes = WorldAxes {
        frame: Frame::Lps,
        axes,
        origin: origin.unwrap_or_default(),
    };
    world_axes.apply(header);
    Ok(())
}
