//! `create`, `import` and `downsample`. They write whole objects and need no journal: metadata is
//! stored last, so no reader sees an image or a level before it is complete.

mod create;
mod design;
mod destination;
mod downsample;
mod edits;
mod growth;
mod images;
mod import;
mod input;
mod layer;
mod names;
mod numbers;
mod pending;
mod reduce;
mod stack;
mod transfer;
mod work;

pub(crate) use create::{Create, create};
pub(crate) use design::{Design, Length};
pub(crate) use downsample::{Downsample, downsample, refresh_levels};
pub(crate) use edits::{Difference, apply_edits, discard_edits, discard_part, list_edits};
pub(crate) use import::{Import, import};
pub(crate) use names::Pattern;
pub(crate) use reduce::Method;
pub(crate) use work::{Resources, Share};
