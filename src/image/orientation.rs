//! Where the axes of a file point in the world, as NRRD, MetaImage and NIfTI state it.

use super::Header;

/// A direction counts as along an axis if its other parts are smaller than this share of it.
const TOLERANCE: f64 = 1e-4;

/// The directions in which the world's coordinates grow.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Frame {
    /// Left, posterior, superior, as in ITK. A file that names no frame is taken for this too.
    Lps,
    Las,
    Ras,
}

impl Frame {
    fn to_lps(self, vector: &[f64]) -> Vec<f64> {
        let signs: &[f64] = match self {
            Self::Lps => &[],
            Self::Las => &[1.0, -1.0],
            Self::Ras => &[-1.0, -1.0],
        };
        let mut vector = vector.to_vec();
        for (part, sign) in vector.iter_mut().zip(signs) {
            *part *= sign;
        }
        vector
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Orientation {
    /// The step from one voxel to the next, for each of the file's axes that lies in the world.
    /// Fastest axis first, and always in LPS.
    pub(crate) directions: Vec<Vec<f64>>,
}

/// The axis of the world that an axis of the file runs along.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Along {
    pub(crate) world_axis: usize,
    pub(crate) reversed: bool,
}

impl Orientation {
    /// One for each direction. `None` if any is oblique.
    pub(crate) fn alignment(&self) -> Option<Vec<Along>> {
        self.directions.iter().map(|step| along(step)).collect()
    }
}

fn length(vector: &[f64]) -> f64 {
    vector.iter().fold(0.0, |sum: f64, part| sum.hypot(*part))
}

fn along(step: &[f64]) -> Option<Along> {
    let least = TOLERANCE * length(step);
    let mut parts = (0..step.len()).filter(|&axis| step[axis].abs() > least);
    match (parts.next(), parts.next()) {
        (Some(world_axis), None) => Some(Along {
            world_axis,
            reversed: step[world_axis] < 0.0,
        }),
        _ => None,
    }
}

/// A file's axes in the world, in the file's own frame.
pub(super) struct WorldAxes<'a> {
    pub(super) frame: Frame,
    /// Name, direction and unit, fastest axis first.
    pub(super) axes: Vec<(&'a str, Vec<f64>, Option<&'a str>)>,
    /// The centre of the first voxel.
    pub(super) origin: Vec<f64>,
}

impl WorldAxes<'_> {
    /// Sets the orientation and the calibration. A store's axes can only run along the world's,
    /// so a file whose axes do not keeps its voxel size alone, and gets a warning.
    pub(super) fn apply(&self, header: &mut Header) {
        let stated = Orientation {
            directions: self.axes.iter().map(|axis| axis.1.clone()).collect(),
        };
        let in_lps = Orientation {
            directions: (self.axes.iter().map(|axis| self.frame.to_lps(&axis.1))).collect(),
        };
        let origin = if self.difference(&stated, header).is_none() {
            self.origin.clone()
        } else if let Some(difference) = self.difference(&in_lps, header) {
            header.warnings.push(format!(
                "its axes are {difference} in the world; the voxels are taken in the file's order, \
                 without that orientation and without the origin"
            ));
            Vec::new()
        } else {
            self.frame.to_lps(&self.origin)
        };
        for (number, (name, direction, unit)) in self.axes.iter().enumerate() {
            let centre = origin.get(number).copied().unwrap_or(0.0);
            header.calibrate(name, length(direction), centre, *unit);
        }
        header.orientation = Some(in_lps);
    }

    /// How the axes differ from the world's, if they do.
    fn difference(&self, orientation: &Orientation, header: &Header) -> Option<&'static str> {
        let Some(alignment) = orientation.alignment() else {
            return Some("oblique");
        };
        let mut difference = None;
        for (number, along) in alignment.iter().enumerate() {
            if along.world_axis != number {
                return Some("swapped");
            }
            if along.reversed && header.length_of(self.axes[number].0) > 1 {
                difference = Some("flipped");
            }
        }
        difference
    }
}
