//! Compares the header of a saved file with the file that it replaces: first the type, then the
//! shape, then the order of the axes and where they point.

use super::recode::{ChannelMove, Recoding, SampleChange};
use super::{Pages, Parsed};
use crate::error::{Error, Result, error, fail};
use crate::image::Header;
use crate::index::{Dtype, element_count};
use crate::view::layout::Contents;
use crate::view::layout::calibration::WorldAxis;

const KEEP_ORIENTATION: &str =
    "keep the orientation of the file that was read, as CopyInformation does in ITK";

pub(super) struct Comparison<'a> {
    rules: Parsed,
    wanted: &'a Contents,
    found: &'a Header,
}

impl<'a> Comparison<'a> {
    pub(super) fn new(rules: Parsed, wanted: &'a Contents, found: &'a Header) -> Self {
        Self {
            rules,
            wanted,
            found,
        }
    }

    /// Checks everything, and says what has to be done to the samples.
    pub(super) fn check(&self) -> Result<Recoding> {
        let sample = self.check_type()?;
        self.check_shape()?;
        self.check_page_order()?;
        self.check_page_names()?;
        self.check_orientation()?;
        Ok(Recoding {
            sample,
            channels: self.channel_move(),
        })
    }

    /// Checks what can be told before all pages are there.
    pub(super) fn check_one_plane(&self) -> Result<()> {
        self.check_type()?;
        let (_, plane) = self.found_shape();
        if !squeezed(&self.wanted.file_shape()).ends_with(&squeezed(&plane)) {
            return Err(self.wrong_shape());
        }
        Ok(())
    }

    fn check_type(&self) -> Result<SampleChange> {
        let (header, wanted) = (self.found, self.wanted.dtype);
        if header.widened {
            fail!(
                Invalid,
                "the file has packed samples, not {wanted}; save it at full depth"
            );
        }
        if header.indexed {
            fail!(
                Invalid,
                "the file holds indexes into a palette of colours, not the values; save it as \
                 greyscale"
            );
        }
        if let Some(rescale) = header.rescale {
            fail!(
                Invalid,
                "the file's samples are scaled, with slope {} and intercept {}; save the values \
                 themselves, as {wanted}",
                rescale.slope,
                rescale.intercept
            );
        }
        // The file that is replaced may show the image in a wider type.
        let (found, in_image) = (header.value_dtype(), self.wanted.image.dtype);
        match (found, wanted, in_image) {
            (Dtype::I16, Dtype::I16, _) if header.shifted => Ok(SampleChange::Unshift),
            (Dtype::U8, Dtype::U16, Dtype::U8) => Ok(SampleChange::Widen),
            (Dtype::I8, Dtype::U16, Dtype::U8) => fail!(
                Invalid,
                "the file is in MRC mode 0, whose sign programs disagree on; save it as uint16 \
                 (mode 6), or as .tif"
            ),
            (Dtype::Bool, _, Dtype::Bool) => Ok(SampleChange::None),
            (Dtype::Bool, ..) => fail!(
                Invalid,
                "the file has one bit a pixel, not {wanted}; save it as {wanted}"
            ),
            (found, wanted, _) if found == wanted => Ok(SampleChange::None),
            // Converting a file from an `ids` view would store its small numbers in place of the ids.
            (found, wanted, _) => fail!(
                Invalid,
                "the file holds {found}, not {wanted}; save it into the folder that it was opened \
                 from, with its ids or as_ term. Only if it holds the dataset's own values, save \
                 it as {wanted}, or through an as_{found} view"
            ),
        }
    }

    fn channel_move(&self) -> ChannelMove {
        let axes = &self.found.axes;
        let [first, _, last] = &axes[axes.len() - self.found.plane_rank..] else {
            return ChannelMove::None;
        };
        let may_separate = self.rules.pages == Pages::ShapedWithChannelsAnywhere
            && self.wanted.channel_count() > 1;
        if self.wanted.image.rgb && first.name != "y" {
            ChannelMove::Interleave
        } else if may_separate && last.name == "c" {
            ChannelMove::Separate
        } else {
            ChannelMove::None
        }
    }

    /// The shape of the saved file's pages and that of its planes, once the channels are moved.
    fn found_shape(&self) -> (Vec<u64>, Vec<u64>) {
        let (pages, plane) = self.found.split_shape();
        let (mut pages, mut plane) = (pages.to_vec(), plane.to_vec());
        match self.channel_move() {
            ChannelMove::None => {}
            ChannelMove::Interleave => plane.rotate_left(1),
            ChannelMove::Separate => {
                let channel_axis = self.wanted.roles.channel.unwrap_or(0);
                let slower_axes = squeezed(&self.wanted.file_shape()[..channel_axis]).len();
                pages.insert(slower_axes.min(pages.len()), plane.pop().unwrap_or(1));
            }
        }
        (pages, plane)
    }

    fn check_shape(&self) -> Result<()> {
        let (contents, wanted) = (self.wanted, self.wanted.file_shape());
        let (pages, plane) = self.found_shape();
        if squeezed(&[&pages[..], &plane].concat()) == squeezed(&wanted) {
            return Ok(());
        }
        let plane_rank = 2 + usize::from(contents.image.rgb);
        let (wanted_pages, wanted_plane) = wanted.split_at(wanted.len().saturating_sub(plane_rank));
        let has_all_pages = element_count(&pages) == element_count(wanted_pages);
        let (t, z) = (contents.frame_count(), contents.depth());
        let c = contents.channel_count();
        let pages_fit = match self.rules.pages {
            Pages::Shaped | Pages::ShapedWithChannelsAnywhere => false,
            Pages::ShapedWithOneTime => squeezed(&pages) == squeezed(&[c, t, z]),
            Pages::Sections | Pages::Images => has_all_pages,
            Pages::Hyperstack => {
                (has_all_pages && pages.len() == 1) || squeezed(&pages) == squeezed(&[t, z, c])
            }
        };
        if !pages_fit || plane != wanted_plane {
            return Err(self.wrong_shape());
        }
        Ok(())
    }

    fn wrong_shape(&self) -> Error {
        let order = match self.wanted_page_axes()[..] {
            [] | [_] => String::new(),
            ref names => format!(", with the axes {}", spelt(names)),
        };
        error!(
            Invalid,
            "the file has shape {:?}, not {:?}; save the whole image at its own size{order}",
            self.found.shape,
            self.wanted.file_shape()
        )
    }

    /// The axes that the pages of a hyperstack run through, slowest first. Other formats have none.
    fn wanted_page_axes(&self) -> Vec<&'static str> {
        if self.rules.pages != Pages::Hyperstack {
            return Vec::new();
        }
        let contents = self.wanted;
        let lengths = [
            contents.frame_count(),
            contents.depth(),
            contents.channel_count(),
        ];
        let axes = ["t", "z", "c"].into_iter().zip(lengths);
        axes.filter_map(|(name, len)| (len != 1).then_some(name))
            .collect()
    }

    /// Programs make up names for axes that they were told nothing about. So another name is no
    /// fault, unless it puts an axis in the place of one that is as long.
    fn check_page_names(&self) -> Result<()> {
        let (lengths, _) = self.found.split_shape();
        let wanted = self.wanted_page_axes();
        if !self.found.named_axes || lengths.len() != 2 || wanted.len() != 2 {
            return Ok(());
        }
        let found = [0, 1].map(|axis| self.found.axes[axis].name.as_str());
        if lengths[0] == lengths[1] && (found[0] == wanted[1] || found[1] == wanted[0]) {
            fail!(
                Invalid,
                "the file says that its axes are {}; save it with the axes {}, in that order",
                spelt(&found),
                spelt(&wanted)
            );
        }
        Ok(())
    }

    /// Where lengths are equal, the shape does not show that two axes have changed places.
    fn check_page_order(&self) -> Result<()> {
        let axes = &self.found.axes;
        let page_axes = axes[..axes.len() - self.found.plane_rank].iter();
        let place = |name: &str| ["t", "z", "c"].into_iter().position(|each| each == name);
        let places = page_axes.filter_map(|axis| place(&axis.name));
        if self.rules.world_axes.is_none() && self.found.named_axes && !places.is_sorted() {
            fail!(
                Invalid,
                "the file's pages are in another order; save them with c fastest, then z, then t"
            );
        }
        if self.rules.world_axes.is_some() && self.has_channels_on_another_axis() {
            fail!(
                Invalid,
                "the file has its channels on another axis; keep the order of the file that was \
                 read"
            );
        }
        Ok(())
    }

    fn has_channels_on_another_axis(&self) -> bool {
        let (contents, roles) = (self.wanted, &self.wanted.roles);
        let has_channels = contents.channel_count() * contents.samples() > 1;
        if !has_channels || self.channel_move() != ChannelMove::None {
            return false;
        }
        let mut wanted_axes = contents.order.clone();
        wanted_axes.retain(|&axis| contents.image.shape[axis] != 1);
        let found_axes = self.found.axes.iter().zip(&self.found.shape);
        let found_names = found_axes.filter_map(|(axis, &len)| (len != 1).then_some(&axis.name));
        found_names.zip(wanted_axes).any(|(name, axis)| {
            name == "c" && ![roles.channel, roles.samples].contains(&Some(axis))
        })
    }

    /// A file that says nothing about its orientation is taken in its own order, as a raw one is.
    fn check_orientation(&self) -> Result<()> {
        let (Some(world_axes), Some(orientation)) =
            (self.rules.world_axes, &self.found.orientation)
        else {
            return Ok(());
        };
        let Some(alignment) = orientation.alignment() else {
            fail!(Invalid, "the file's axes are oblique; {KEEP_ORIENTATION}");
        };
        let wanted = world_axes(self.wanted);
        for (number, along) in alignment.into_iter().enumerate() {
            let wanted = wanted.get(number).copied().unwrap_or(WorldAxis::SINGLE);
            // One voxel is the same whichever way it points.
            let name = ["x", "y", "z", "t"].get(number);
            if wanted.len == 1 && name.is_some_and(|name| self.found.length_of(name) == 1) {
                continue;
            }
            if along.world_axis != number {
                fail!(Invalid, "the file's axes are permuted; {KEEP_ORIENTATION}");
            }
            if along.reversed != wanted.is_reversed {
                fail!(
                    Invalid,
                    "the file is flipped along {}; {KEEP_ORIENTATION}",
                    name.unwrap_or(&"an axis")
                );
            }
        }
        Ok(())
    }
}

/// Such as `ZCYX`, as tifffile takes it.
fn spelt(page_axes: &[&str]) -> String {
    format!("{}YX", page_axes.concat().to_uppercase())
}

/// Axes of length 1 move no voxel, and programs add and drop them freely.
fn squeezed(shape: &[u64]) -> Vec<u64> {
    let mut shape = shape.to_vec();
    shape.retain(|&length| length != 1);
    shape
}
