//! Finds the images of a store, each by its finest level.

use std::sync::Arc;

use crate::error::{Kind, Result, fail};
use crate::format::{Array, Node, Source};
use crate::limits::MAX_NESTING;
use crate::storage::join;

/// The dataset that `source` is, or else all below it that are no coarser level of another.
pub(super) fn find_images(source: &Source) -> Result<Vec<Arc<dyn Array>>> {
    fn walk(source: &Source, path: &str, found: &mut Vec<Arc<dyn Array>>) -> Result<()> {
        match source.node(path)? {
            Some(Node::Array(array))
                if path.is_empty()
                    || array
                        .description()
                        .pyramid
                        .as_ref()
                        .is_none_or(|all| all.level == 0) =>
            {
                found.push(array);
            }
            Some(Node::Group) if path.matches('/').count() < MAX_NESTING => {
                source
                    .children(path)?
                    .iter()
                    .try_for_each(|child| walk(source, &join(path, child), found))?;
            }
            // Tables of strings often lie beside an image.
            Some(Node::Broken(error)) if error.kind() == Kind::Unsupported && !path.is_empty() => {
                log::warn!("{error} (it is passed over)");
            }
            Some(Node::Broken(error)) => return Err(error),
            _ => {}
        }
        Ok(())
    }
    let mut found = Vec::new();
    walk(source, "", &mut found).map(|()| found)
}

/// The multiscale image whose levels lie directly in `source`.
pub(super) fn own_image(source: &Source) -> Result<Option<Arc<dyn Array>>> {
    let mut found = Vec::new();
    if let Some(Node::Group) = source.node("")? {
        for child in source.children("")? {
            if let Some(Node::Array(array)) = source.node(&child)?
                && array
                    .description()
                    .pyramid
                    .as_ref()
                    .is_some_and(|pyramid| pyramid.level == 0)
            {
                found.push(array);
            }
        }
    }
    Ok(found.pop().filter(|_| found.is_empty()))
}

/// The image that `source` stands for: its own, rather than its labels or layers, or else the only one.
pub(super) fn find_image(source: &Source) -> Result<Arc<dyn Array>> {
    if let Some(image) = own_image(source)? {
        return Ok(image);
    }
    match &find_images(source)?[..] {
        [image] => Ok(image.clone()),
        [] => fail!(
            NotFound,
            "{}: it holds no image; name one, or add one with --append --layer",
            source.address()
        ),
        all @ [first, ..] => {
            fail!(
                Invalid,
                "{}: it holds {} images; name one, such as {}",
                source.address(),
                all.len(),
                first.address()
            )
        }
    }
}
