//! NumPy's `.npy`. It is not padded like the others, because NumPy refuses a header over 10,000 bytes.

use super::bytes::Window;
use super::save::{Pages, Parsed};
use super::{Body, Contents, Layout, Names, Roles, SaveRules};
use crate::image::FileKind;

pub(super) static NPY: Layout = Layout {
    extension: "npy",
    names: Names::VolumeAndSlices { term: "npy" },
    is_in_menu: false,
    holds_levels: false,
    may_be_empty: true,
    order: Roles::unchanged,
    dtype: |dtype| dtype,
    body: Body::Plain,
    measure: |contents| Ok(header(contents).len() as u64),
    compute: |contents, offset, out, _| {
        Window::new(offset, out).put(0, &header(contents));
        Ok(())
    },
    saves: SaveRules::Parsed(Parsed {
        kind: FileKind::Npy,
        pages: Pages::Shaped,
        world_axes: None,
    }),
};

const MAGIC_AND_VERSION: &[u8] = b"\x93NUMPY\x01\x00";
const ALIGNMENT: usize = 64;

fn header(contents: &Contents) -> Vec<u8> {
    let lengths: Vec<String> = contents.image.shape.iter().map(u64::to_string).collect();
    let shape = lengths.join(", ") + if lengths.len() == 1 { "," } else { "" };
    let fields = format!(
        "{{'descr': '{}', 'fortran_order': False, 'shape': ({shape}), }}",
        contents.dtype.type_string()
    );
    let before_text = MAGIC_AND_VERSION.len() + size_of::<u16>();
    let text_bytes = (before_text + fields.len() + 1).next_multiple_of(ALIGNMENT) - before_text;
    let text = format!("{fields:width$}\n", width = text_bytes - 1);
    let length = (text_bytes as u16).to_le_bytes();
    [MAGIC_AND_VERSION, &length, text.as_bytes()].concat()
}
