//! The coarser levels of an image: in SubIFDs as OME writes them, or as further pages as slide
//! scanners, vips and GDAL do.

use std::cmp::Reverse;

use super::coding::Form;
use super::directory::{Directory, tag};
use super::page::Page;
use super::pages::Pages;
use super::scan::Group;
use crate::error::{Kind, Result};
use crate::image::{Body, ByteSource, Header, Level};

const MAX_LEVELS: u64 = 64;

/// The images that the groups make up, each as its levels, finest first. There is at least one.
/// Previews are left out: what is marked so, and with `has_previews` every further page in strips.
pub(super) fn sort(groups: &[Group], has_previews: bool) -> Vec<Vec<&Group>> {
    let mut pyramids: Vec<Vec<&Group>> = Vec::new();
    for group in groups {
        if let Some(levels) = pyramids
            .iter_mut()
            .find(|levels| is_level(group, levels[0]))
        {
            levels.push(group);
            continue;
        }
        let is_preview = has_previews && !group.is_tiled && !pyramids.is_empty();
        if !group.is_reduced && !is_preview {
            pyramids.push(vec![group]);
        }
    }
    if pyramids.is_empty() {
        pyramids.push(vec![&groups[0]]);
    }
    for levels in &mut pyramids {
        levels.sort_by_key(|group| Reverse(group.form.bytes()));
    }
    pyramids
}

fn is_level(group: &Group, finest: &Group) -> bool {
    group.is_tiled
        && (group.is_reduced || finest.is_tiled)
        && group.count() == finest.count()
        && is_reduction(&group.form, &finest.form)
}

/// Whether one factor of at least 1.5 leads to both sizes, give or take their rounding.
fn is_reduction(form: &Form, finest: &Form) -> bool {
    let least = |full: u64, small: u64| full as f64 / (small + 1) as f64;
    let most = |full: u64, small: u64| full as f64 / (small - 1) as f64;
    let least = least(finest.rows, form.rows).max(least(finest.columns, form.columns));
    let most = most(finest.rows, form.rows).min(most(finest.columns, form.columns));
    let resized = Form {
        rows: finest.rows,
        columns: finest.columns,
        ..form.clone()
    };
    resized == *finest && form.bytes() < finest.bytes() && least.max(1.5) <= most
}

/// The level of `pages`, and those in the SubIFDs of its first `directory`.
pub(super) fn with_sub_levels(
    source: &dyn ByteSource,
    directory: &Directory,
    mut header: Header,
    pages: Pages,
) -> Result<Vec<Level>> {
    let offsets = directory.numbers(source, tag::SUB_DIRECTORIES, MAX_LEVELS)?;
    let mut coarser = Vec::new();
    for (number, offset) in (0..).zip(offsets) {
        let sub_directory = Directory::read(source, directory.variant, offset);
        let page = match sub_directory.and_then(|found| Page::read(source, &found)) {
            Err(error) if matches!(error.kind(), Kind::Corrupt | Kind::Unsupported) => {
                header
                    .warnings
                    .push(format!("its SubIFD {number} is left out: {error}"));
                continue;
            }
            page => page?,
        };
        let (form, finest) = (&page.coding.form, pages.form());
        if is_reduction(form, finest) {
            coarser.push(pages.in_sub_directory(number, &page));
        } else if form.rows >= finest.rows && form.columns >= finest.columns {
            header.warnings.push(format!(
                "its SubIFD {number} holds a further image of {form}, which is left out"
            ));
        }
    }
    coarser.sort_by_key(|pages| Reverse(pages.form().bytes()));
    let coarser = coarser
        .into_iter()
        .map(|pages| coarser_level(&header, pages));
    let mut levels: Vec<_> = coarser.collect();
    let body = Body::Tiff(pages);
    levels.insert(0, Level { header, body });
    Ok(levels)
}

pub(super) fn coarser_level(finest: &Header, pages: Pages) -> Level {
    let form = pages.form();
    let sizes = [
        (finest.length_of("y"), form.rows),
        (finest.length_of("x"), form.columns),
    ];
    let mut header = finest.clone();
    for (axis, length) in header.axes.iter_mut().zip(&mut header.shape) {
        let (full, small) = match &*axis.name {
            "y" => sizes[0],
            "x" => sizes[1],
            _ => continue,
        };
        *length = small;
        if let Some(scale) = &mut axis.scale {
            let factor = whole_factor(sizes).unwrap_or(full as f64 / small as f64);
            scale.centre += scale.step * (factor - 1.0) / 2.0;
            scale.step *= factor;
        }
    }
    let body = Body::Tiff(pages);
    Level { header, body }
}

/// The whole number that gives each small size from its full one, rounded up or down. Powers of
/// two are the usual ones, so they are tried first.
fn whole_factor(sizes: [(u64, u64); 2]) -> Option<f64> {
    let (full, small) = sizes[0].max(sizes[1]);
    let ratio = full as f64 / small as f64;
    let fits = |factor: &f64| {
        let misfit = |&(full, small): &(u64, u64)| (full as f64 / factor - small as f64).abs();
        sizes.iter().all(|size| misfit(size) < 1.0)
    };
    [ratio.log2().round().exp2(), ratio.round()]
        .into_iter()
        .find(fits)
}
