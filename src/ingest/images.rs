//! Finds the images of a store, each by its finest level.

use std::sync::Arc;

use crate::error::{Error, Kind, Result, fail};
use crate::format::{Array, Node, Source};
use crate::limits::MAX_NESTING;
use crate::storage::join;

/// How many images a message names.
const NAMED: usize = 4;

/// The dataset that a source is, or else all below it that are no coarser level of another.
#[derive(Default)]
struct Search {
    images: Vec<Arc<dyn Array>>,
    /// Why some datasets are not among them. Tables of strings often lie beside an image.
    unsupported: Vec<Error>,
}

impl Search {
    fn of(source: &Source) -> Result<Self> {
        let mut search = Self::default();
        search.walk(source, "")?;
        Ok(search)
    }

    fn walk(&mut self, source: &Source, path: &str) -> Result<()> {
        match source.node(path)? {
            Some(Node::Array(array)) if path.is_empty() || level_of(&*array).unwrap_or(0) == 0 => {
                self.images.push(array);
            }
            Some(Node::Group) if path.matches('/').count() < MAX_NESTING => {
                for child in source.children(path)? {
                    self.walk(source, &join(path, &child))?;
                }
            }
            Some(Node::Broken(error)) if error.kind() == Kind::Unsupported && !path.is_empty() => {
                self.unsupported.push(error);
            }
            Some(Node::Broken(error)) => return Err(error),
            _ => {}
        }
        Ok(())
    }
}

fn level_of(array: &dyn Array) -> Option<usize> {
    let pyramid = array.description().pyramid.as_ref();
    pyramid.map(|pyramid| pyramid.level)
}

/// The dataset that `source` is, or else all below it that are no coarser level of another.
pub(super) fn find_images(source: &Source) -> Result<Vec<Arc<dyn Array>>> {
    let search = Search::of(source)?;
    for error in search.unsupported {
        log::warn!("{error} (it is passed over)");
    }
    Ok(search.images)
}

/// The multiscale image whose levels lie directly in `source`.
pub(super) fn own_image(source: &Source) -> Result<Option<Arc<dyn Array>>> {
    let mut found = Vec::new();
    if let Some(Node::Group) = source.node("")? {
        for child in source.children("")? {
            if let Some(Node::Array(array)) = source.node(&child)?
                && level_of(&*array) == Some(0)
            {
                found.push(array);
            }
        }
    }
    Ok(found.pop().filter(|_| found.is_empty()))
}

/// The image that `source` stands for: its own and not its labels or layers, or else the only one.
pub(super) fn find_image(source: &Source) -> Result<Arc<dyn Array>> {
    if let Some(image) = own_image(source)? {
        return Ok(image);
    }
    let images = find_images(source)?;
    if images.is_empty() {
        fail!(
            NotFound,
            "{}: it holds no image; name one, or add one with --append --layer",
            source.address()
        );
    }
    only_one(source, images)
}

/// Like [`find_image`], for a group that is to be imported. Numbers and lists beside an image do
/// not count. It also gives a warning about what is left out, if there is cause.
pub(super) fn find_main_image(source: &Source) -> Result<(Arc<dyn Array>, Option<String>)> {
    if let Some(image) = own_image(source)? {
        let mut groups = Vec::new();
        for child in source.children("")? {
            // bioformats2raw keeps its XML in a group of this name.
            if child != "OME" && matches!(source.node(&child)?, Some(Node::Group)) {
                groups.push(child);
            }
        }
        let warning = groups.first().map(|name| {
            format!("'{name}' beside it is not imported; add its images with --append --layer")
        });
        return Ok((image, warning));
    }
    let Search {
        mut images,
        unsupported,
    } = Search::of(source)?;
    images.retain(|array| {
        array
            .description()
            .shape()
            .iter()
            .filter(|len| **len > 1)
            .count()
            > 1
    });
    if images.is_empty() {
        if let [only] = &unsupported[..] {
            return Err(only.clone());
        }
        fail!(
            NotFound,
            "{}: it holds no image that can be read; `slicefs info` lists what it holds",
            source.address()
        );
    }
    let warning = unsupported.first().map(|error| {
        let count = unsupported.len();
        format!("datasets that cannot be read are passed over: {count}, such as {error}")
    });
    Ok((only_one(source, images)?, warning))
}

fn only_one(source: &Source, mut images: Vec<Arc<dyn Array>>) -> Result<Arc<dyn Array>> {
    if images.len() == 1 {
        return Ok(images.remove(0));
    }
    let named: Vec<_> = images
        .iter()
        .take(NAMED)
        .map(|array| array.address())
        .collect();
    fail!(
        Invalid,
        "{}: it holds {} images; name one, such as {}",
        source.address(),
        images.len(),
        named.join(" or ")
    )
}
