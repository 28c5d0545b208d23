//! What slicefs keeps in a store beside the voxels, under each dataset's `.slicefs/`.
//!
//! Reading voxels needs none of it. Writing calls on `marks` and `appending` before objects are
//! replaced, and on `out` after all the objects of a commit have been.

pub(super) mod appending;
pub(super) mod claim;
pub(crate) mod marks;
mod note;
pub(super) mod out;
