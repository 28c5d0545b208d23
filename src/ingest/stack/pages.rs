//! The axes of the pages of a file that describes more planes than it has.
//!
//! A file of an OME-TIFF set describes the whole set, and a hyperstack that was cut describes what
//! it once was. Its pages take the described axes that the files' names do not give, so that `t`
//! and `c` never pass for `z`.

use crate::error::{Result, fail};
use crate::image::Header;
use crate::index::{Axis, Position, element_count};

/// An axis that the file does not have. A lone section may still state the step along z.
pub(super) fn axis(header: &Header, name: &str) -> Axis {
    Axis {
        scale: header.depth.clone().filter(|_| name == "z"),
        ..Axis::named(name)
    }
}

/// `from_names` are the axes that the files lie along.
pub(super) fn name_pages(
    header: &mut Header,
    from_names: &[(String, u64)],
    has_pattern: bool,
) -> Result<()> {
    let described = std::mem::take(&mut header.described_pages);
    let mut own = described.clone();
    if has_pattern {
        own.retain(|(name, _)| from_names.iter().all(|(taken, _)| taken != name));
    }
    if own.iter().all(|(name, _)| name == "z") {
        return Ok(());
    }
    let pages = header.plane_count();
    let mut shape: Position = own.iter().map(|(_, length)| *length).collect();
    if has_pattern && element_count(&shape) == Some(pages) {
        let page_rank = header.shape.len() - header.plane_rank;
        let axes: Vec<_> = own.iter().map(|(name, _)| axis(header, name)).collect();
        header.axes.splice(..page_rank, axes);
        shape.extend_from_slice(&header.shape[page_rank..]);
        header.shape = shape;
        return Ok(());
    }
    // One plane, or exactly one stack of sections, may have been taken out on purpose.
    let mut sections = pages;
    if !has_pattern {
        let files = from_names.iter().map(|(_, length)| *length);
        sections = files.fold(pages, u64::saturating_mul);
    }
    if sections == 1 || described.contains(&("z".into(), sections)) {
        return Ok(());
    }
    let axes = described
        .iter()
        .map(|(name, length)| format!("{name}={length}"));
    fail!(
        Invalid,
        "it describes {} but has {pages} of these planes; import all files of the set with \
         --pattern, such as 't{{t}}_c{{c}}', or copy it again",
        axes.collect::<Vec<_>>().join(", ")
    )
}
