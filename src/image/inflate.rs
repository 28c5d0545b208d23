//! Decoding a whole zlib or gzip stream with libdeflate, which is faster than any streaming decoder.

use libdeflate_sys as sys;

#[derive(Clone, Copy)]
pub(crate) enum Wrapper {
    Gzip,
    Zlib,
}

/// Decodes into the start of `out`, and gives the length. `None` unless `encoded` is exactly one
/// stream that fits and has the right checksum. The caller then uses a streaming decoder, which
/// takes the rarer forms and says what is wrong with a damaged one.
pub(crate) fn inflate(wrapper: Wrapper, encoded: &[u8], out: &mut [u8]) -> Option<usize> {
    let decode = match wrapper {
        Wrapper::Gzip => sys::libdeflate_gzip_decompress_ex,
        Wrapper::Zlib => sys::libdeflate_zlib_decompress_ex,
    };
    let (mut taken, mut len) = (0, 0);
    // SAFETY: the decompressor is not null, is used by this call alone, and is freed once.
    // libdeflate stays within the lengths that it is given for the two buffers.
    let result = unsafe {
        let decompressor = sys::libdeflate_alloc_decompressor();
        if decompressor.is_null() {
            return None;
        }
        let (from, to) = (encoded.as_ptr().cast(), out.as_mut_ptr().cast());
        let result = decode(
            decompressor,
            from,
            encoded.len(),
            to,
            out.len(),
            &mut taken,
            &mut len,
        );
        sys::libdeflate_free_decompressor(decompressor);
        result
    };
    (result == sys::libdeflate_result_LIBDEFLATE_SUCCESS && taken == encoded.len()).then_some(len)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn only_one_whole_and_sound_stream_is_taken() {
        let mut whole = Vec::new();
        let mut encoder = flate2::bufread::GzEncoder::new(&b"voxels"[..], Default::default());
        encoder.read_to_end(&mut whole).unwrap();
        let mut wrong_checksum = whole.clone();
        wrong_checksum[whole.len() - 8] ^= 1;
        let cases = [
            (&whole[..], 9, Some(6)),
            (&whole, 5, None),
            (&whole[..whole.len() - 1], 6, None),
            (&whole.repeat(2), 6, None),
            (&wrong_checksum, 6, None),
            (&[], 6, None),
        ];
        for (encoded, room, expected) in cases {
            assert_eq!(
                inflate(Wrapper::Gzip, encoded, &mut vec![0; room]),
                expected
            );
        }
    }
}
