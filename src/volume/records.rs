//! What slicefs keeps in a store beside the voxels, under each dataset's `.slicefs/`.
//!
//! Reading voxels needs none of it. Writing calls it at two points: `marks` before objects are
//! replaced, and `out` after all the objects of a commit have been.

pub(crate) mod marks;
mod note;
pub(super) mod out;
