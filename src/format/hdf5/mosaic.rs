//! A dataset that is put together from others: a virtual dataset, or the time points and channels
//! of an Imaris or BigDataViewer image.
//!
//! Each *part* shows some voxels of another dataset, and is opened when it is first read. The mosaic
//! takes its chunk shape and its coding from one part, so that most of its chunks are simply chunks
//! of a part, and are handed on as they are stored. Any other chunk is assembled from decoded ones.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;

use super::dataset::{Dataset, Form};
use super::datatype::convert;
use super::is_lasting;
use crate::budget::Indexes;
use crate::error::{Result, fail};
use crate::format::SourceFile;
use crate::index::{Position, Region, fill};

/// About what an open part keeps in memory.
const PART_BYTES: usize = 2048;

/// Positions along one axis: `count` blocks of `block` positions, which start `stride` apart.
/// Blocks do not overlap, and no number is 0 but `start`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Pattern {
    pub(super) start: u64,
    pub(super) stride: u64,
    pub(super) count: u64,
    pub(super) block: u64,
}

impl Pattern {
    /// `len` positions side by side; at least one.
    pub(super) fn run(start: u64, len: u64) -> Self {
        Self {
            start,
            stride: len.max(1),
            count: 1,
            block: len.max(1),
        }
    }

    pub(super) fn len(self) -> u64 {
        self.count * self.block
    }

    fn nth(self, number: u64) -> u64 {
        self.start + number / self.block * self.stride + number % self.block
    }

    fn count_below(self, position: u64) -> u64 {
        let distance = position.saturating_sub(self.start);
        let count = distance / self.stride * self.block + (distance % self.stride).min(self.block);
        count.min(self.len())
    }

    /// The numbers of the positions that lie in `range`.
    pub(super) fn numbers_in(self, range: Range<u64>) -> Range<u64> {
        self.count_below(range.start)..self.count_below(range.end)
    }
}

/// Says which datasets a mosaic is made of.
pub(super) trait Parts: Send + Sync {
    /// The numbers of the parts that have voxels in `region`. Later ones cover earlier ones.
    fn under(&self, region: &Region) -> Vec<u64>;

    /// `None` if the file says that this part does not exist.
    fn open(&self, number: u64) -> Result<Option<Part>>;
}

pub(super) struct Part {
    /// For messages.
    name: String,
    dataset: Arc<dyn Dataset>,
    /// Where the part lies, for each axis of the mosaic.
    target: Vec<Pattern>,
    /// What it shows, for each axis of its dataset.
    source: Vec<Pattern>,
    /// For each axis of the mosaic, the axis of the dataset that runs along it.
    axes: Vec<Option<usize>>,
}

impl Part {
    /// The target and the source must have the same shape, but for axes of length 1.
    pub(super) fn new(
        name: String,
        dataset: Arc<dyn Dataset>,
        target: Vec<Pattern>,
        source: Vec<Pattern>,
    ) -> Result<Self> {
        let long_axes = |patterns: &[Pattern]| -> (Vec<usize>, Vec<u64>) {
            let lengths = patterns.iter().map(|pattern| pattern.len()).enumerate();
            lengths.filter(|(_, len)| *len > 1).unzip()
        };
        let (target_axes, target_shape) = long_axes(&target);
        let (source_axes, source_shape) = long_axes(&source);
        if target_shape != source_shape || source.len() != dataset.form().grid.shape.len() {
            fail!(
                Unsupported,
                "{name}: {source_shape:?} of its voxels are to be shown as {target_shape:?}, and \
                 slicefs cannot reshape them; copy the virtual dataset into a plain one"
            );
        }
        let mut axes = vec![None; target.len()];
        for (target_axis, source_axis) in target_axes.into_iter().zip(source_axes) {
            axes[target_axis] = Some(source_axis);
        }
        Ok(Self {
            name,
            dataset,
            target,
            source,
            axes,
        })
    }

    /// The form of a mosaic of `shape` whose chunks are those of this part.
    pub(super) fn form_for(&self, shape: &[u64]) -> Form {
        let mut form = self.dataset.form().clone();
        let along = |axis: &Option<usize>| axis.map_or(1, |axis| form.grid.cell[axis]);
        let cell: Position = self.axes.iter().map(along).collect();
        form.grid = crate::index::Grid::new(shape, &cell);
        form
    }

    /// For each axis of the mosaic, which of the part's positions lie in `region`.
    fn numbers_in(&self, region: &Region) -> Region {
        Region::from_ranges(
            (0..region.rank())
                .map(|axis| self.target[axis].numbers_in(region.start[axis]..region.end[axis])),
        )
    }

    /// The box of the dataset that holds these positions, of which there are some.
    fn source_hull(&self, numbers: &Region) -> Result<Region> {
        let mut hull = Region::from_ranges(self.source.iter().map(|it| it.start..it.start + 1));
        for (axis, source_axis) in self.axes.iter().enumerate() {
            if let Some(source_axis) = *source_axis {
                let pattern = self.source[source_axis];
                hull.start[source_axis] = pattern.nth(numbers.start[axis]);
                hull.end[source_axis] = pattern.nth(numbers.end[axis] - 1) + 1;
            }
        }
        let shape = &self.dataset.form().grid.shape;
        if hull.end.iter().zip(shape).any(|(end, len)| end > len) {
            fail!(
                Corrupt,
                "{}: its shape {shape:?} is too small for the image that it belongs to; restore it",
                self.name
            );
        }
        Ok(hull)
    }

    /// The dataset's chunk that is, byte for byte, the chunk of `mosaic` that covers `region`.
    fn same_chunk(&self, mosaic: &Form, region: &Region) -> Result<Option<Position>> {
        let own = self.dataset.form();
        let numbers = self.numbers_in(region);
        let hull = self.source_hull(&numbers)?;
        let is_aligned = |(start, len): (&u64, &u64)| start.is_multiple_of(*len);
        let is_same = own.coding == mosaic.coding
            && numbers.shape() == region.shape()
            && hull.count() == region.count()
            && hull.start.iter().zip(&own.grid.cell).all(is_aligned)
            && own.chunk_bytes() == mosaic.chunk_bytes()
            && self.form_for(&mosaic.grid.shape).grid.cell == mosaic.grid.cell;
        Ok(is_same.then(|| own.grid.cells_of(&hull).start))
    }

    /// Copies the part's voxels in `region` into `voxels`, the chunk of `mosaic` that covers it.
    fn paint(&self, mosaic: &Form, region: &Region, voxels: &mut [u8]) -> Result<()> {
        let own = self.dataset.form();
        let (from, to) = (own.coding.voxel.dtype, mosaic.coding.voxel.dtype);
        if from != to && (from.kind() == 'c' || to.kind() == 'c') {
            fail!(Unsupported, "{}: {from} cannot be shown as {to}", self.name);
        }
        let wanted = self.numbers_in(region);
        let mut decoded = vec![0; own.chunk_bytes()];
        for chunk in own.grid.cells_of(&self.source_hull(&wanted)?).positions() {
            let source_region = own.grid.region(&chunk);
            let held = Region::from_ranges(self.axes.iter().map(|axis| match *axis {
                Some(axis) => {
                    self.source[axis].numbers_in(source_region.start[axis]..source_region.end[axis])
                }
                None => 0..1,
            }));
            let Some(numbers) = held.intersect(&wanted) else {
                continue;
            };
            for fetched in self.dataset.fetch(std::slice::from_ref(&chunk))? {
                match fetched? {
                    Some(encoded) => {
                        let outcome = own.coding.decode(&encoded, &mut decoded);
                        outcome.map_err(|error| error.within(&self.name))?;
                    }
                    None => fill(&mut decoded, &own.fill),
                }
            }
            let source = Chunk {
                corner: &source_region.start,
                cell: &own.grid.cell,
            };
            let target = Chunk {
                corner: &region.start,
                cell: &mosaic.grid.cell,
            };
            let converted = (from != to).then(|| convert(from, &decoded, to));
            let source_voxels = converted.as_deref().unwrap_or(&decoded);
            let size = to.size();
            self.for_each_run(&numbers, &source, &target, |from, to, len| {
                voxels[to * size..][..len * size]
                    .copy_from_slice(&source_voxels[from * size..][..len * size]);
            });
        }
        Ok(())
    }

    /// Calls `copy` with the voxel offsets in the two chunks, and the length, of each run.
    fn for_each_run(
        &self,
        numbers: &Region,
        source: &Chunk,
        target: &Chunk,
        mut copy: impl FnMut(usize, usize, usize),
    ) {
        // Whole rows go at once where they have no gaps on either side.
        let (mut firsts, mut run_len) = (numbers.clone(), 1);
        if let Some(Some(source_axis)) = self.axes.last()
            && source_axis + 1 == self.source.len()
            && self.source[*source_axis].count == 1
            && self.target[numbers.rank() - 1].count == 1
        {
            let last = numbers.rank() - 1;
            run_len = (numbers.end[last] - numbers.start[last]) as usize;
            firsts.end[last] = firsts.start[last] + 1;
        }
        let mut from: Position = self.source.iter().map(|pattern| pattern.start).collect();
        for mut to in firsts.positions() {
            for axis in 0..to.len() {
                if let Some(source_axis) = self.axes[axis] {
                    from[source_axis] = self.source[source_axis].nth(to[axis]);
                }
                to[axis] = self.target[axis].nth(to[axis]);
            }
            copy(source.offset_of(&from), target.offset_of(&to), run_len);
        }
    }
}

/// Where a decoded chunk lies in its dataset.
struct Chunk<'a> {
    corner: &'a [u64],
    cell: &'a [u64],
}

impl Chunk<'_> {
    fn offset_of(&self, voxel: &[u64]) -> usize {
        let mut offset = 0;
        for (axis, position) in voxel.iter().enumerate() {
            offset = offset * self.cell[axis] + (position - self.corner[axis]);
        }
        offset as usize
    }
}

pub(super) struct Mosaic {
    form: Form,
    parts: Box<dyn Parts>,
    file_axes: usize,
    /// By `generation` and number.
    opened: Indexes<(u64, u64), Option<Arc<Part>>>,
    /// Goes up when a linked file has changed, which leaves the opened parts unused.
    generation: AtomicU64,
}

/// How one chunk of a mosaic is read.
enum Plan {
    /// As this chunk of this part.
    HandOn(Arc<Part>, Position),
    Assemble(Vec<Arc<Part>>),
}

impl Mosaic {
    /// Along all but the first `file_axes` axes, each part spans the whole mosaic.
    pub(super) fn new(form: Form, parts: impl Parts + 'static, file_axes: usize) -> Self {
        Self {
            form,
            parts: Box::new(parts),
            file_axes,
            opened: Indexes::default(),
            generation: AtomicU64::new(0),
        }
    }

    fn part(&self, number: u64) -> Result<Option<Arc<Part>>> {
        let key = (self.generation.load(Relaxed), number);
        if let Some(known) = self.opened.get(&key) {
            return Ok(known);
        }
        let part = self.parts.open(number)?.map(Arc::new);
        self.opened.insert(key, part.clone(), PART_BYTES);
        Ok(part)
    }

    fn plan(&self, region: &Region) -> Result<Plan> {
        let mut parts = Vec::new();
        for number in self.parts.under(region) {
            parts.extend(self.part(number)?);
        }
        if let [part] = &parts[..]
            && let Some(chunk) = part.same_chunk(&self.form, region)?
        {
            return Ok(Plan::HandOn(part.clone(), chunk));
        }
        Ok(Plan::Assemble(parts))
    }

    fn assemble(&self, region: &Region, parts: &[Arc<Part>]) -> Result<Option<Bytes>> {
        if parts.is_empty() {
            return Ok(None);
        }
        let mut voxels = self.filled(&self.form.fill);
        for part in parts {
            part.paint(&self.form, region, &mut voxels)?;
        }
        Ok(Some(self.form.coding.without_filters(voxels)))
    }

    /// A chunk that a part lacks shows the part's fill value, and not the mosaic's.
    fn hand_on(&self, part: &Part, chunks: &[Position]) -> Result<Vec<Result<Option<Bytes>>>> {
        let mut fetched = part.dataset.fetch(chunks)?;
        let own_fill = &part.dataset.form().fill;
        for chunk in fetched.iter_mut().flatten() {
            if chunk.is_none() && *own_fill != self.form.fill {
                *chunk = Some(self.form.coding.without_filters(self.filled(own_fill)));
            }
        }
        Ok(fetched)
    }

    fn filled(&self, value: &[u8]) -> Vec<u8> {
        let mut voxels = vec![0; self.form.chunk_bytes()];
        fill(&mut voxels, value);
        voxels
    }
}

impl Dataset for Mosaic {
    fn form(&self) -> &Form {
        &self.form
    }

    fn fetch(&self, chunks: &[Position]) -> Result<Vec<Result<Option<Bytes>>>> {
        let mut fetched = vec![Ok(None); chunks.len()];
        // Chunks that one part hands on are fetched together, so that they can share requests.
        let mut handed_on = Vec::new();
        for (number, chunk) in chunks.iter().enumerate() {
            let region = self.form.grid.region(chunk);
            fetched[number] = match self.plan(&region) {
                Ok(Plan::HandOn(part, chunk)) => {
                    handed_on.push((part, chunk, number));
                    continue;
                }
                Ok(Plan::Assemble(parts)) => self.assemble(&region, &parts),
                Err(error) => Err(error),
            };
            if let Err(error) = &fetched[number]
                && !is_lasting(error)
            {
                return Err(error.clone());
            }
        }
        for batch in handed_on.chunk_by(|a, b| Arc::ptr_eq(&a.0, &b.0)) {
            let chunks: Vec<_> = batch.iter().map(|(_, chunk, _)| chunk.clone()).collect();
            for ((_, _, number), chunk) in batch.iter().zip(self.hand_on(&batch[0].0, &chunks)?) {
                fetched[*number] = chunk;
            }
        }
        Ok(fetched)
    }

    fn add_files(&self, region: &Region, files: &mut Vec<Arc<SourceFile>>) -> Result<()> {
        for number in self.parts.under(region) {
            let part = match self.part(number) {
                Ok(Some(part)) => part,
                Err(error) if !is_lasting(&error) => return Err(error),
                Ok(None) | Err(_) => continue,
            };
            let shape = &part.dataset.form().grid.shape;
            let hull = part.source_hull(&part.numbers_in(region));
            let hull = hull.unwrap_or_else(|_| Region::whole(shape));
            part.dataset.add_files(&hull, files)?;
        }
        Ok(())
    }

    fn file_axes(&self) -> usize {
        self.file_axes
    }

    fn forget_links(&self) {
        self.generation.fetch_add(1, Relaxed);
    }
}

/// The first of the parts `numbers` that opens, which lends a mosaic its chunks and its coding.
/// Otherwise the first error, if there was one.
pub(super) fn first_part(parts: &dyn Parts, numbers: Range<u64>) -> Result<Option<Part>> {
    /// Each failure may have cost a request.
    const MAX_FAILURES: usize = 4;
    let mut failures = Vec::new();
    for number in numbers {
        match parts.open(number) {
            Ok(Some(part)) => return Ok(Some(part)),
            Ok(None) => {}
            Err(error) if is_lasting(&error) => failures.push(error),
            Err(error) => return Err(error),
        }
        if failures.len() == MAX_FAILURES {
            break;
        }
    }
    failures.into_iter().next().map_or(Ok(None), Err)
}
