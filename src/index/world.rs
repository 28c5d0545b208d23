//! Axis names and world coordinates.

/// What a store says about one axis.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Axis {
    /// Lower case, and unique within its dataset.
    pub(crate) name: String,
    pub(crate) scale: Option<Scale>,
    /// The store's own voxel coordinate of position 0: precomputed's `voxel_offset`, WKW's box.
    pub(crate) voxel_offset: i64,
}

impl Axis {
    pub(crate) fn named(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            scale: None,
            voxel_offset: 0,
        }
    }

    /// The axes of a store that names none: the tail of `t c z y x`, with `d0 d1 ...` in front.
    pub(crate) fn defaults(rank: usize) -> Vec<Self> {
        const USUAL: [&str; 5] = ["t", "c", "z", "y", "x"];
        let usual_count = rank.min(USUAL.len());
        let mut axes = Vec::new();
        for number in 0..rank - usual_count {
            axes.push(Self::named(format!("d{number}")));
        }
        for name in &USUAL[USUAL.len() - usual_count..] {
            axes.push(Self::named(*name));
        }
        axes
    }
}

/// The calibration of one axis: voxel `i` has its centre at `centre + i * step`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Scale {
    /// Finite and not 0. Negative only along a flipped view.
    pub(crate) step: f64,
    pub(crate) centre: f64,
    /// As the store spells it. No unit is ever made up.
    pub(crate) unit: Option<String>,
    /// The format states origins as voxel corners, so [`Self::origin`] does too.
    pub(crate) from_corner: bool,
}

impl Scale {
    /// The position of voxel 0 in the format's own convention.
    pub(crate) fn origin(&self) -> f64 {
        if self.from_corner {
            self.centre - self.step / 2.0
        } else {
            self.centre
        }
    }

    pub(crate) fn length_unit(&self) -> Option<Unit> {
        self.unit.as_deref().and_then(Unit::parse)
    }
}

/// A unit of length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    Picometer,
    Angstrom,
    Nanometer,
    Micrometer,
    Millimeter,
    Centimeter,
    Meter,
}

impl Unit {
    const ALL: [Self; 7] = [
        Self::Picometer,
        Self::Angstrom,
        Self::Nanometer,
        Self::Micrometer,
        Self::Millimeter,
        Self::Centimeter,
        Self::Meter,
    ];
    /// In bytes, with room to spare.
    const LONGEST_NAME: usize = 16;

    /// Symbol, OME-NGFF name, and size as a power of ten in metres.
    const fn facts(self) -> (&'static str, &'static str, i32) {
        match self {
            Self::Picometer => ("pm", "picometer", -12),
            Self::Angstrom => ("A", "angstrom", -10),
            Self::Nanometer => ("nm", "nanometer", -9),
            Self::Micrometer => ("um", "micrometer", -6),
            Self::Millimeter => ("mm", "millimeter", -3),
            Self::Centimeter => ("cm", "centimeter", -2),
            Self::Meter => ("m", "meter", 0),
        }
    }

    /// Takes symbols and names as stores spell them: `nm`, `µm`, `Micrometers`, `micron`, `Å`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        // Every lookup and header asks, and a store's text may be of any length.
        let text = text.trim();
        if text.len() > Self::LONGEST_NAME {
            return None;
        }
        let text = text.to_lowercase().replace(['µ', 'μ'], "u");
        let text = text.replace('å', "a").replace("metre", "meter");
        let singular = text.strip_suffix('s').unwrap_or(&text);
        if singular == "micron" {
            return Some(Self::Micrometer);
        }
        let is_meant =
            |unit: &Self| unit.symbol().eq_ignore_ascii_case(&text) || unit.name() == singular;
        Self::ALL.into_iter().find(is_meant)
    }

    pub(crate) const fn symbol(self) -> &'static str {
        self.facts().0
    }

    pub(crate) const fn name(self) -> &'static str {
        self.facts().1
    }

    /// `length` in this unit, expressed in `other`.
    pub(crate) fn convert(self, length: f64, other: Self) -> f64 {
        // Dividing by an exact power of ten rounds once; multiplying by its inverse would twice.
        let power = self.facts().2 - other.facts().2;
        if power >= 0 {
            length * 10f64.powi(power)
        } else {
            length / 10f64.powi(-power)
        }
    }
}
