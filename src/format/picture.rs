//! Chunks that are stored as PNG or JPEG images, in Hub and precomputed.

use std::io::Cursor;

use image::codecs::png::{CompressionType, FilterType, PngEncoder};
use image::{ExtendedColorType, ImageDecoder, ImageEncoder, ImageFormat, ImageReader};

use crate::error::{Result, error, fail};

pub(super) const LOSSY: &str = "JPEG loses data at every write; to edit it, mount it with --edits DIR, or import it into a new store";

/// Decodes an image of any shape whose pixels fill `out` exactly. Samples are interleaved.
pub(super) fn decode(
    format: ImageFormat,
    file: &[u8],
    channels: usize,
    item_size: usize,
    out: &mut [u8],
) -> Result<()> {
    let damaged = |cause| {
        error!(
            Corrupt,
            "damaged image ({cause}); restore it or overwrite all of it"
        )
    };
    // The decoder would paint the missing rows grey.
    if format == ImageFormat::Jpeg
        && !file
            .rsplit(|byte| *byte == 0xD9)
            .skip(1)
            .any(|run| run.ends_with(&[0xFF]))
    {
        fail!(Corrupt, "its JPEG image is cut short; restore it");
    }
    let decoder = ImageReader::with_format(Cursor::new(file), format)
        .into_decoder()
        .map_err(damaged)?;
    let color = decoder.color_type();
    let found = (
        color.channel_count().into(),
        color.bytes_per_pixel().into(),
        decoder.total_bytes(),
    );
    if found != (channels, channels * item_size, out.len() as u64) {
        let (width, height) = decoder.dimensions();
        fail!(
            Corrupt,
            "its {width} x {height} {color:?} image does not fit the chunk; restore it"
        );
    }
    decoder.read_image(out).map_err(damaged)
}

pub(super) fn encode_png(
    pixels: &[u8],
    width: u64,
    channels: usize,
    item_size: usize,
) -> Result<Vec<u8>> {
    use ExtendedColorType::*;
    let color = [[L8, La8, Rgb8, Rgba8], [L16, La16, Rgb16, Rgba16]][item_size - 1][channels - 1];
    let height = pixels.len() / (width as usize * channels * item_size);
    let mut file = Vec::new();
    PngEncoder::new_with_quality(&mut file, CompressionType::Default, FilterType::Adaptive)
        .write_image(pixels, width as u32, height as u32, color)
        .map_err(|cause| error!(Io, "a chunk could not be encoded as PNG: {cause}"))?;
    Ok(file)
}
