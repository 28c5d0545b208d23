//! The voxels alone.

use super::{Body, Layout, Names, Roles, SaveRules};

pub(super) static RAW: Layout = Layout {
    extension: "raw",
    names: Names::VolumeAndSlices { term: "raw" },
    is_in_menu: true,
    holds_levels: false,
    may_be_empty: true,
    order: Roles::unchanged,
    dtype: |dtype| dtype,
    body: Body::Plain,
    measure: |_| Ok(0),
    compute: |_, _, _, _| Ok(()),
    saves: SaveRules::Raw,
};
