//! NumPy's `.npy`. It is not padded like the others, because NumPy refuses a header over 10,000 bytes.

use super::Contents;

pub(super) fn header(contents: &Contents) -> Vec<u8> {
    const PREAMBLE: usize = 10;
    let lengths: Vec<String> = contents.image.shape.iter().map(u64::to_string).collect();
    let shape = lengths.join(", ") + if lengths.len() == 1 { "," } else { "" };
    let fields = format!(
        "{{'descr': '{}', 'fortran_order': False, 'shape': ({shape}), }}",
        contents.dtype.type_string()
    );
    let width = (PREAMBLE + fields.len() + 1).next_multiple_of(64) - PREAMBLE - 1;
    [
        b"\x93NUMPY\x01\x00",
        &(width as u16 + 1).to_le_bytes()[..],
        format!("{fields:width$}\n").as_bytes(),
    ]
    .concat()
}
