//! The XML file of a BigDataViewer dataset.

use std::collections::BTreeMap;
use std::sync::Arc;

use quick_xml::escape::unescape;
use quick_xml::events::Event;

use crate::error::{Error, Result, error, fail};
use crate::format::SourceFile;

/// More than a microscope records, and few enough to list.
const MAX_TIME_POINTS: usize = 1 << 20;

/// Deeper than any element that is of use here.
const MAX_DEPTH: usize = 64;

#[derive(Default)]
pub(super) struct SpimData {
    /// Such as `bdv.hdf5`.
    pub(super) loader: String,
    /// The HDF5 file, from the XML file's folder.
    pub(super) data_file: Option<String>,
    pub(super) setups: BTreeMap<u64, Setup>,
    /// Ascending. Empty if the file does not say.
    pub(super) time_points: Vec<u64>,
}

/// One channel, tile or angle.
#[derive(Clone, Default)]
pub(super) struct Setup {
    pub(super) name: Option<String>,
    /// As written, with x first.
    pub(super) voxel_size: Option<String>,
    pub(super) unit: Option<String>,
}

impl SpimData {
    /// Whether a file that starts with `head` is meant to be one.
    pub(super) fn starts(head: &[u8]) -> bool {
        head.windows(9).any(|window| window == b"<SpimData")
    }

    pub(super) fn read(file: &SourceFile) -> Result<Arc<Self>> {
        file.parsed(0, || {
            let bytes = file.read(0..file.len())?;
            let parsed = Self::parse(&String::from_utf8_lossy(&bytes));
            let parsed = parsed.map_err(|error| error.within(file.address()))?;
            let held = 8 * parsed.time_points.len() + 256 * parsed.setups.len();
            Ok((parsed, held))
        })
    }

    pub(super) fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let mut reader = quick_xml::Reader::from_str(text);
        let mut parsed = Self::default();
        let (mut path, mut base_path) = (Vec::<String>::new(), String::new());
        let (mut setup, mut setup_id) = (Setup::default(), None);
        let (mut first, mut last) = (None, None);
        // Where the text of the innermost open element begins.
        let mut text_start = 0;
        loop {
            let text_end = reader.buffer_position() as usize;
            match reader.read_event().map_err(malformed)? {
                Event::Start(element) => {
                    let name = String::from_utf8_lossy(element.name().as_ref()).into_owned();
                    if name == "ImageLoader"
                        && let Some(format) =
                            element.try_get_attribute("format").map_err(malformed)?
                    {
                        parsed.loader = String::from_utf8_lossy(&format.value).into_owned();
                    }
                    path.push(name);
                    if path.len() > MAX_DEPTH {
                        return Err(malformed("it is nested too deep"));
                    }
                    text_start = reader.buffer_position() as usize;
                }
                Event::End(_) => {
                    let content = || -> Result<String> {
                        let raw = text.get(text_start..text_end).unwrap_or_default();
                        Ok(unescape(raw.trim()).map_err(malformed)?.into_owned())
                    };
                    let names: Vec<_> = path.iter().map(String::as_str).collect();
                    match names[..] {
                        ["SpimData", "BasePath"] => base_path = content()?,
                        [.., "ImageLoader", "hdf5"] => parsed.data_file = Some(content()?),
                        [.., "ViewSetup", "id"] => setup_id = Some(number(&content()?)?),
                        [.., "ViewSetup", "name"] => setup.name = Some(content()?),
                        [.., "voxelSize", "unit"] => setup.unit = Some(content()?),
                        [.., "voxelSize", "size"] => setup.voxel_size = Some(content()?),
                        [.., "ViewSetup"] => {
                            let id = setup_id
                                .take()
                                .ok_or_else(|| malformed("a setup has no id"))?;
                            parsed.setups.insert(id, std::mem::take(&mut setup));
                        }
                        [.., "Timepoints", "first"] => first = Some(content()?),
                        [.., "Timepoints", "last"] => last = Some(content()?),
                        [.., "Timepoints", "integerpattern"] => {
                            parsed.time_points = time_points(&content()?)?;
                        }
                        _ => {}
                    }
                    path.pop();
                }
                Event::Eof if path.is_empty() => break,
                Event::Eof => return Err(malformed("it is cut short")),
                _ => {}
            }
        }
        if let (Some(first), Some(last)) = (first, last) {
            parsed.time_points = time_points(&format!("{first}-{last}"))?;
        }
        if let Some(name) = &mut parsed.data_file
            && !matches!(&*base_path, "" | ".")
            && !name.starts_with('/')
        {
            *name = format!("{base_path}/{name}");
        }
        Ok(parsed)
    }
}

/// Expands a list such as `0-10:2, 15`, where a colon gives the step.
fn time_points(pattern: &str) -> Result<Vec<u64>> {
    let mut points = Vec::new();
    for item in pattern.split(',').filter(|item| !item.trim().is_empty()) {
        let (range, step) = item.split_once(':').unwrap_or((item, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let range = (number(first)?..=number(last)?).step_by(number(step)?.max(1) as usize);
        points.extend(range.take(MAX_TIME_POINTS + 1));
        if points.len() > MAX_TIME_POINTS {
            fail!(
                Unsupported,
                "it is over the limit of {MAX_TIME_POINTS} time points"
            );
        }
    }
    points.sort_unstable();
    points.dedup();
    Ok(points)
}

fn number(text: &str) -> Result<u64> {
    match text.trim().parse::<u32>() {
        Ok(number) => Ok(number.into()),
        Err(_) => Err(malformed(format_args!("'{text:.40}' is not a number"))),
    }
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    error!(
        Corrupt,
        "its BigDataViewer XML cannot be read ({cause}); restore it"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_points_are_expanded_within_a_limit() {
        assert_eq!(time_points("7, 0-5:2,2").unwrap(), [0, 2, 4, 7]);
        assert!(time_points("0-4000000000").is_err());
        assert!(time_points("first").is_err());
    }

    #[test]
    fn a_byte_order_mark_and_escapes_change_nothing() {
        let text = "<SpimData><BasePath>a b</BasePath><ImageLoader format=\"bdv.hdf5\">\
                    <hdf5>\r\n größe&amp;.h5</hdf5></ImageLoader></SpimData>";
        for text in [text.to_owned(), format!("\u{feff}{text}")] {
            let parsed = SpimData::parse(&text).unwrap();
            assert_eq!(parsed.data_file.unwrap(), "a b/größe&.h5");
            assert_eq!(parsed.loader, "bdv.hdf5");
        }
        assert!(SpimData::parse(&text[..text.len() - 11]).is_err());
    }
}
