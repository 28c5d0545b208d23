//! NRRD, with its samples attached (`.nrrd`) or in other files (`.nhdr`).

use super::expand::Compression;
use super::kind::{Parser, agrees_with};
use super::orientation::{Frame, WorldAxes};
use super::samples::{DataFiles, Samples, Start};
use super::text::{Fields, Lines, axis_name};
use super::{ByteSource, Header, ImageFile, Options, damaged};
use crate::error::{Result, fail};
use crate::index::Dtype;

const MAGIC: &[u8] = b"NRRD000";

pub(super) const PARSER: Parser = Parser {
    name: "an NRRD",
    format: Some("nrrd"),
    endings: &[".nrrd", ".nhdr"],
    may_start_with: |start| agrees_with(start, &[MAGIC]),
    recognises: |start| start.starts_with(MAGIC),
    parse,
};

fn parse(source: &dyn ByteSource, _: Options) -> Result<ImageFile> {
    let mut lines = Lines::new(source);
    let fields = read_fields(&mut lines)?;
    let dtype = dtype(fields.required("type")?)?;
    let lengths = fields.lengths("dimension", "sizes")?;
    let directions = match fields.get("space directions") {
        Some(text) => Some(vectors(text, lengths.len())?),
        None => None,
    };
    let names = axis_names(&fields, lengths.len(), directions.as_deref());
    let axes: Vec<_> = names.iter().map(String::as_str).zip(lengths).collect();
    let mut header = Header::from_fastest(&axes, dtype);
    match directions {
        Some(directions) => place(&fields, &names, directions, &mut header)?,
        None => space_out(&fields, &names, &mut header)?,
    }
    samples(&fields, &mut lines, dtype)?.into_file(source, header)
}

/// Reads up to the blank line, or up to a list of data files.
fn read_fields(lines: &mut Lines) -> Result<Fields> {
    let mut fields = Fields::default();
    lines.next()?;
    while let Some(line) = lines.next()?.filter(|line| !line.is_empty()) {
        if line.starts_with('#') || line.trim().is_empty() {
            continue;
        }
        let Some((key, value)) = line.split_once(':') else {
            return Err(damaged("a line of its header is no field"));
        };
        // `key:=value` is a note of the writer's own.
        if !value.starts_with('=') {
            fields.insert(key, value);
        }
        if fields.get("data file").is_some_and(is_list) {
            break;
        }
    }
    Ok(fields)
}

fn is_list(data_file: &str) -> bool {
    data_file.split_whitespace().next() == Some("LIST")
}

fn dtype(name: &str) -> Result<Dtype> {
    let name = name.to_lowercase();
    Ok(match name.strip_suffix("_t").unwrap_or(&name) {
        "int8" | "signed char" => Dtype::I8,
        "uint8" | "uchar" | "unsigned char" => Dtype::U8,
        "int16" | "short" | "short int" | "signed short" | "signed short int" => Dtype::I16,
        "uint16" | "ushort" | "unsigned short" | "unsigned short int" => Dtype::U16,
        "int32" | "int" | "signed int" => Dtype::I32,
        "uint32" | "uint" | "unsigned int" => Dtype::U32,
        "int64" | "longlong" | "long long" | "long long int" => Dtype::I64,
        "signed long long" | "signed long long int" => Dtype::I64,
        "uint64" | "ulonglong" | "unsigned long long" | "unsigned long long int" => Dtype::U64,
        "float" => Dtype::F32,
        "double" => Dtype::F64,
        _ => fail!(
            Unsupported,
            "the NRRD type '{name:.40}' is not supported; save it as integers or floats"
        ),
    })
}

fn samples(fields: &Fields, lines: &mut Lines, dtype: Dtype) -> Result<Samples> {
    let encoding = fields.required("encoding")?.to_lowercase();
    let compression = match &*encoding {
        "raw" => None,
        "gzip" | "gz" => Some(Compression::Deflate),
        "bzip2" | "bz2" => Some(Compression::Bzip2),
        _ => fail!(
            Unsupported,
            "the NRRD encoding '{encoding:.40}' is not supported; save it as raw or gzip"
        ),
    };
    let big_endian = match fields.get("endian").map(str::to_lowercase).as_deref() {
        Some("big") => true,
        Some("little") => false,
        _ if dtype.size() == 1 => false,
        _ => return Err(damaged("it states no byte order")),
    };
    if fields.number("line skip")?.unwrap_or(0u64) != 0 {
        fail!(
            Unsupported,
            "NRRD's 'line skip' is not supported; state it as 'byte skip'"
        );
    }
    let (files, header_bytes) = match fields.get("data file") {
        Some(text) if is_list(text) => (DataFiles::named(lines.rest()?), 0),
        Some(text) => (DataFiles::parse(text), 0),
        None => (DataFiles::Own, lines.end()?),
    };
    // With compression, `byte skip` counts expanded bytes.
    let skip: i64 = fields.number("byte skip")?.unwrap_or(0);
    let (start, skipped_bytes) = match u64::try_from(skip) {
        Err(_) => (Start::FromEnd, 0),
        Ok(skip) if compression.is_some() => (Start::At(header_bytes), skip),
        Ok(skip) => (Start::At(header_bytes + skip), 0),
    };
    Ok(Samples {
        files,
        start,
        compression,
        skipped_bytes,
        big_endian,
        fortran_order: false,
    })
}

/// Axes that lie in the world are x, y, z and t by their order, whatever their labels, so that a
/// plane is always `y x`. The others hold channels.
fn axis_names(
    fields: &Fields,
    rank: usize,
    directions: Option<&[Option<Vec<f64>>]>,
) -> Vec<String> {
    let kinds = fields.get("kinds").unwrap_or_default().to_lowercase();
    let kinds: Vec<_> = kinds.split_whitespace().take(rank).collect();
    let labels = quoted(fields.get("labels"));
    let is_time = |axis: usize| kinds.get(axis) == Some(&"time") || labels.get(axis) == Some(&"t");
    let is_channel = |axis: usize| match kinds.get(axis).copied() {
        Some("domain" | "space" | "time") => false,
        None | Some("???" | "none") => directions.is_some_and(|all| all[axis].is_none()),
        Some(_) => true,
    };
    let mut channels_left = (0..rank).filter(|&axis| is_channel(axis)).count();
    let (mut names, mut in_world) = (Vec::new(), 0);
    for axis in 0..rank {
        if is_channel(axis) {
            channels_left -= 1;
            names.push(match channels_left {
                0 => "c".into(),
                1 => "s".into(),
                number => format!("s{number}"),
            });
        } else {
            // A series of planes has no z.
            if in_world == 2 && is_time(axis) {
                in_world += 1;
            }
            names.push(axis_name(in_world));
            in_world += 1;
        }
    }
    names
}

/// The texts of a list such as `"um" "um" ""`.
fn quoted(list: Option<&str>) -> Vec<&str> {
    let parts = list.unwrap_or_default().split('"');
    parts.skip(1).step_by(2).collect()
}

/// Parses a list such as `none (0.5, 0) (0, 0.5)`.
fn vectors(mut text: &str, count: usize) -> Result<Vec<Option<Vec<f64>>>> {
    let wrong = || damaged("a direction or the origin is unreadable");
    let mut vectors = Vec::new();
    while vectors.len() < count {
        text = text.trim_start();
        if let Some(rest) = text.strip_prefix("none") {
            vectors.push(None);
            text = rest;
            continue;
        }
        let inside = text.strip_prefix('(').and_then(|text| text.split_once(')'));
        let (parts, rest) = inside.ok_or_else(wrong)?;
        let parts = parts.split(',').map(|part| part.trim().parse::<f64>());
        let parts = parts.collect::<Result<Vec<_>, _>>().map_err(|_| wrong())?;
        // pynrrd writes a row of NaN for `none`.
        vectors.push(Some(parts).filter(|parts| parts.iter().all(|part| part.is_finite())));
        text = rest;
    }
    Ok(vectors)
}

fn place(
    fields: &Fields,
    names: &[String],
    directions: Vec<Option<Vec<f64>>>,
    header: &mut Header,
) -> Result<()> {
    let space = fields.get("space").unwrap_or_default().to_lowercase();
    let frame = match space.trim_end_matches("-time") {
        "right-anterior-superior" | "ras" | "rast" => Frame::Ras,
        "left-anterior-superior" | "las" | "last" => Frame::Las,
        _ => Frame::Lps,
    };
    let units = quoted(fields.get("space units"));
    let mut axes = Vec::new();
    for (name, direction) in names.iter().zip(directions) {
        if let Some(direction) = direction {
            axes.push((name.as_str(), direction, units.get(axes.len()).copied()));
        }
    }
    let origin = match fields.get("space origin") {
        Some(text) => vectors(text, 1)?.swap_remove(0).unwrap_or_default(),
        None => Vec::new(),
    };
    let world_axes = WorldAxes {
        frame,
        axes,
        origin,
    };
    world_axes.apply(header);
    Ok(())
}

/// For a file with `spacings` in place of directions. A negative one is a flip.
fn space_out(fields: &Fields, names: &[String], header: &mut Header) -> Result<()> {
    let spacings: Vec<f64> = fields.numbers("spacings", names.len())?.unwrap_or_default();
    let units = quoted(fields.get("units"));
    let stated: Vec<_> = (0..spacings.len())
        .filter(|&axis| spacings[axis].is_normal())
        .collect();
    let mut axes = Vec::new();
    for (world_axis, &axis) in stated.iter().enumerate() {
        let mut direction = vec![0.0; stated.len()];
        direction[world_axis] = spacings[axis];
        axes.push((names[axis].as_str(), direction, units.get(axis).copied()));
    }
    if !axes.is_empty() {
        let world_axes = WorldAxes {
            frame: Frame::Lps,
            axes,
            origin: Vec::new(),
        };
        world_axes.apply(header);
    }
    Ok(())
}
