//! What a file says about its samples: axes, type, calibration and channels.

use super::orientation::Orientation;
use crate::error::{Result, fail};
use crate::index::{Axis, Channel, Dtype, Position, Scale, Unit, element_count};
use crate::limits::{MAX_FILE_BYTES, MAX_RANK};

/// Axes are in the file's own order, and none in front of the plane has length 1.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Header {
    pub(crate) shape: Position,
    pub(crate) axes: Vec<Axis>,
    /// Of the samples as they are stored. See [`Self::value_dtype`].
    pub(crate) dtype: Dtype,
    /// A plane is this many last axes: `y x`, with or without a `c` among them.
    pub(crate) plane_rank: usize,
    /// A TIFF or MRC file says what its pages are, so `z` is not a guess.
    pub(crate) named_axes: bool,
    /// The pages that the description names, if the file has another number: it is one of a set,
    /// or cut short.
    pub(crate) described_pages: Vec<(String, u64)>,
    /// The scale along z, which a lone section may state too.
    pub(crate) depth: Option<Scale>,
    /// Empty, or one for each index of `c`, or one if there is no `c`.
    pub(crate) channels: Vec<Channel>,
    /// `None` if the file does not say where its axes point.
    pub(crate) orientation: Option<Orientation>,
    /// `None` if the samples are the values.
    pub(crate) rescale: Option<Rescale>,
    /// The samples had fewer bits than their type.
    pub(crate) widened: bool,
    /// ImageJ saved int16 as uint16, with 32768 added.
    pub(crate) shifted: bool,
    /// The samples are places in a list of the greys that occur, and not the greys themselves.
    pub(crate) indexed: bool,
    /// What the file states that the fields above do not express. Whoever reads it says these.
    pub(crate) warnings: Vec<String>,
}

/// A value is `slope * sample + intercept`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rescale {
    pub(crate) slope: f64,
    pub(crate) intercept: f64,
}

impl Rescale {
    /// `None` if it changes nothing. A slope of 0 is how files say that they have none.
    pub(super) fn new(slope: f64, intercept: f64) -> Option<Self> {
        let intercept = if intercept.is_finite() {
            intercept
        } else {
            0.0
        };
        (slope.is_normal() && (slope, intercept) != (1.0, 0.0)).then_some(Self { slope, intercept })
    }
}

impl Header {
    pub(super) fn new(pages: &[(&str, u64)], plane: &[(&str, u64)], dtype: Dtype) -> Self {
        let kept_pages = pages.iter().filter(|(_, length)| *length != 1);
        let (axes, shape) = kept_pages
            .chain(plane)
            .map(|&(name, length)| (Axis::named(name), length))
            .unzip();
        Self {
            shape,
            axes,
            dtype,
            plane_rank: plane.len(),
            named_axes: false,
            described_pages: Vec::new(),
            depth: None,
            channels: Vec::new(),
            orientation: None,
            rescale: None,
            widened: false,
            shifted: false,
            indexed: false,
            warnings: Vec::new(),
        }
    }

    /// For the formats that list their axes fastest first. `x` comes before `y`, if they are there.
    pub(super) fn from_fastest(axes: &[(&str, u64)], dtype: Dtype) -> Self {
        let mut axes = axes.to_vec();
        axes.retain(|&(name, length)| length != 1 || matches!(name, "x" | "y"));
        for missing in ["x", "y"] {
            if axes.iter().all(|&(name, _)| name != missing) {
                axes.push((missing, 1));
            }
        }
        axes.reverse();
        let rows = axes.iter().position(|&(name, _)| name == "y");
        let (pages, plane) = axes.split_at(rows.unwrap_or(0));
        Self::new(pages, plane, dtype)
    }

    /// A step that is not a length above zero is how files say "unknown".
    pub(super) fn calibrate(&mut self, name: &str, step: f64, centre: f64, unit: Option<&str>) {
        if !(step.is_finite() && step > 0.0 && centre.is_finite()) {
            return;
        }
        let scale = Some(Scale {
            step,
            // Adding 0 turns -0 into 0.
            centre: centre + 0.0,
            unit: unit.and_then(unit_name),
            from_corner: false,
        });
        if name == "z" {
            self.depth = scale.clone();
        }
        if let Some(axis) = self.axes.iter_mut().find(|axis| axis.name == name) {
            axis.scale = scale;
        }
    }

    /// Takes them if they say anything, and are as many as the image has.
    pub(super) fn set_channels(&mut self, channels: &[Channel]) {
        let says_something = |channel: &Channel| {
            channel.name.is_some() || channel.color.is_some() || channel.range.is_some()
        };
        if channels.len() as u64 == self.length_of("c") && channels.iter().any(says_something) {
            self.channels = channels.to_vec();
        }
    }

    pub(super) fn set_indexed(&mut self) {
        self.indexed = true;
        self.warnings.push(
            "its samples are places in a list of greys, and those places are taken as its values; \
             save it as greyscale to get the greys"
                .into(),
        );
    }

    /// 1 for an axis that is not there.
    pub(crate) fn length_of(&self, name: &str) -> u64 {
        let axis = self.axes.iter().position(|axis| axis.name == name);
        axis.map_or(1, |axis| self.shape[axis])
    }

    /// For a file that has another number of pages than it describes.
    pub(crate) fn page_count_warning(&self) -> Option<String> {
        if self.described_pages.is_empty() {
            return None;
        }
        let axes = self.described_pages.iter();
        let axes: Vec<_> = axes.map(|(name, len)| format!("{name}={len}")).collect();
        Some(format!(
            "it describes {} but has {} pages, which are taken as z",
            axes.join(", "),
            self.plane_count()
        ))
    }

    /// Once this has passed, no product of lengths overflows.
    pub(super) fn check(&self) -> Result<()> {
        let shape = &self.shape;
        if shape.contains(&0) || shape.len() > MAX_RANK {
            fail!(
                Unsupported,
                "an image of shape {shape:?} is empty or has over {MAX_RANK} axes"
            );
        }
        let size = self.value_dtype().size() as u64;
        let bytes = element_count(shape).and_then(|count| count.checked_mul(size));
        if bytes.is_none_or(|bytes| bytes > MAX_FILE_BYTES) {
            return Err(super::damaged(format_args!(
                "no file can hold the shape {shape:?}"
            )));
        }
        Ok(())
    }

    /// The shape of the pages, and that of one plane.
    pub(crate) fn split_shape(&self) -> (&[u64], &[u64]) {
        self.shape.split_at(self.shape.len() - self.plane_rank)
    }

    pub(crate) fn plane_count(&self) -> u64 {
        self.split_shape().0.iter().product()
    }

    pub(crate) fn plane_bytes(&self) -> u64 {
        self.split_shape().1.iter().product::<u64>() * self.dtype.size() as u64
    }

    pub(super) fn bytes(&self) -> u64 {
        self.plane_count() * self.plane_bytes()
    }

    /// The type of the values that the samples stand for.
    pub(crate) fn value_dtype(&self) -> Dtype {
        match self.dtype {
            _ if self.shifted => Dtype::I16,
            dtype if self.rescale.is_none() => dtype,
            dtype if dtype.size() <= 2 || dtype == Dtype::F32 => Dtype::F32,
            _ => Dtype::F64,
        }
    }

    /// Sets `values` to what the samples stand for, which `read` puts in the buffer that it is given.
    pub(super) fn read_values(
        &self,
        values: &mut [u8],
        read: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let Some(Rescale { slope, intercept }) = self.rescale else {
            read(values)?;
            if self.shifted {
                for high_byte in values.iter_mut().skip(1).step_by(2) {
                    *high_byte ^= 0x80;
                }
            }
            return Ok(());
        };
        let (sample_size, value_size) = (self.dtype.size(), self.value_dtype().size());
        let mut samples = vec![0; values.len() / value_size * sample_size];
        read(&mut samples)?;
        let places = values.chunks_exact_mut(value_size);
        for (sample, place) in samples.chunks_exact(sample_size).zip(places) {
            let value = slope * real_number(self.dtype, sample) + intercept;
            if value_size == 4 {
                place.copy_from_slice(&(value as f32).to_le_bytes());
            } else {
                place.copy_from_slice(&value.to_le_bytes());
            }
        }
        Ok(())
    }
}

/// A little-endian integer, float32 or float64.
fn real_number(dtype: Dtype, sample: &[u8]) -> f64 {
    let is_negative = dtype.kind() == 'i' && sample[sample.len() - 1] >= 0x80;
    let mut wide = [if is_negative { 0xff } else { 0 }; 8];
    wide[..sample.len()].copy_from_slice(sample);
    let bits = u64::from_le_bytes(wide);
    match dtype {
        Dtype::F32 => f32::from_bits(bits as u32).into(),
        Dtype::F64 => f64::from_bits(bits),
        _ if is_negative => bits as i64 as f64,
        _ => bits as f64,
    }
}

/// The shortest decimal that gives this float32: 0.1, not 0.10000000149.
pub(super) fn decimal(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(f64::NAN)
}

/// A unit as OME-NGFF spells it, where it is known.
fn unit_name(unit: &str) -> Option<String> {
    let name = match unit {
        "" | "pixel" | "pixels" | "frame" | "reference frame" => return None,
        "s" | "sec" => "second",
        "ms" | "msec" => "millisecond",
        "us" | "µs" => "microsecond",
        "min" => "minute",
        "h" | "hr" => "hour",
        other => Unit::parse(other).map_or(other, |unit| unit.name()),
    };
    Some(name.into())
}
