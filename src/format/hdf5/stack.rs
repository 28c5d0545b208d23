//! An image that is stored as one `z,y,x` dataset for each time point and channel.

use std::sync::Arc;

use super::dataset::{self, Dataset, Opening};
use super::mosaic::{Mosaic, Part, Parts, Pattern, first_part};
use super::object::Object;
use crate::error::{Result, fail};
use crate::index::{Axis, Dtype, Position, Region};

/// Finds the dataset of a time point and a channel. `None` is a view that was never recorded.
pub(super) type FindVolume = Box<dyn Fn(u64, u64) -> Result<Option<Object>> + Send + Sync>;

pub(super) struct Stack {
    pub(super) time_points: u64,
    pub(super) channels: u64,
    /// The size of each volume, slowest axis first.
    pub(super) size: [u64; 3],
    /// The datasets may be larger than the volumes.
    pub(super) is_padded: bool,
    pub(super) opening: Opening,
    pub(super) find: FindVolume,
}

/// A stack whose volumes are known to have one type.
struct Volumes {
    stack: Stack,
    dtype: Option<Dtype>,
}

impl Stack {
    /// `t` and `c` are left out if their length is 1. `owner` is named in errors.
    pub(super) fn open(self, owner: &Object) -> Result<(Arc<dyn Dataset>, Vec<Axis>)> {
        let (mut axes, mut shape) = (Vec::new(), Position::new());
        for (name, len) in [("t", self.time_points), ("c", self.channels)] {
            if len > 1 {
                axes.push(Axis::named(name));
                shape.push(len);
            }
        }
        let file_axes = axes.len();
        axes.extend(Axis::defaults(3));
        shape.extend(self.size);

        let count = self.time_points.saturating_mul(self.channels);
        let mut volumes = Volumes {
            stack: self,
            dtype: None,
        };
        let Some(first) = first_part(&volumes, 0..count)? else {
            fail!(Corrupt, "{owner}: it holds no voxels; restore the file");
        };
        let form = first.form_for(&shape);
        form.check_limits(owner)?;
        volumes.dtype = Some(form.coding.voxel.dtype);
        Ok((Arc::new(Mosaic::new(form, volumes, file_axes)), axes))
    }

    /// The lengths of those of `t` and `c` that are shown.
    fn leading_shape(&self) -> Position {
        let lengths = [self.time_points, self.channels];
        lengths.into_iter().filter(|len| *len > 1).collect()
    }
}

impl Parts for Volumes {
    fn under(&self, region: &Region) -> Vec<u64> {
        let all = Region::whole(&self.stack.leading_shape());
        let some =
            Region::from_ranges((0..all.rank()).map(|axis| region.start[axis]..region.end[axis]));
        some.positions().map(|at| all.number_of(&at)).collect()
    }

    fn open(&self, number: u64) -> Result<Option<Part>> {
        let stack = &self.stack;
        let Some(object) = (stack.find)(number / stack.channels, number % stack.channels)? else {
            return Ok(None);
        };
        let dataset = dataset::open(&object, stack.opening)?;
        let (shape, dtype) = (
            &dataset.form().grid.shape,
            dataset.form().coding.voxel.dtype,
        );
        let fits = shape.len() == 3 && (stack.is_padded || shape[..] == stack.size);
        if !fits || stack.size.contains(&0) || self.dtype.is_some_and(|usual| usual != dtype) {
            fail!(
                Corrupt,
                "{object}: it is {shape:?} {dtype}, unlike the rest of its image; mount it by \
                 this path"
            );
        }
        let source: Vec<_> = stack.size.map(|len| Pattern::run(0, len)).into();
        let leading = Region::whole(&stack.leading_shape()).nth(number);
        let mut target: Vec<_> = leading.iter().map(|at| Pattern::run(*at, 1)).collect();
        target.extend(&source);
        Part::new(object.to_string(), dataset, target, source).map(Some)
    }
}
