//! The folder `menu`, which lists the names that others only resolve, for people who can only click.

use super::layout::Layout;
use super::{View, names, piece};

pub(super) const INFO: &str = "info.json";
pub(super) const README: &str = "README.txt";

/// Each name, and whether it is a folder.
pub(super) fn entries(view: &View) -> Vec<(String, bool)> {
    let mut entries = Vec::new();
    for layout in Layout::all().filter(|layout| layout.is_in_menu) {
        if let Some(term) = layout.term()
            && view.check_layout(layout).is_ok()
        {
            entries.push((term.to_owned(), true));
        }
    }
    // A side plane is a menu too. If it listed side planes, a search of the folder would never end.
    if !view.geometry.is_side_plane() {
        entries.extend(side_planes(view).map(|term| (term.to_owned(), true)));
    }
    entries.extend(volume_names(view).map(|name| (name, false)));
    entries.extend([INFO, README].map(|name| (name.to_owned(), false)));
    entries
}

/// The terms of the side planes whose axes the view has.
pub(super) fn side_planes(view: &View) -> impl Iterator<Item = &'static str> {
    let has_axes = |term: &&str| {
        let mut names = [&term[..1], &term[1..]].into_iter();
        names.all(|name| view.geometry.find_axis(name).is_some())
    };
    ["xz", "yz"].into_iter().filter(has_axes)
}

/// The `volume.*` files whose layouts can hold the view.
pub(super) fn volume_names(view: &View) -> impl Iterator<Item = String> {
    Layout::all()
        .filter(|layout| layout.has_volume() && piece::fits_as_volume(view, layout))
        .map(|layout| format!("{}.{}", names::VOLUME, layout.extension))
}

/// Explains the folder, with examples that work in this view.
pub(super) fn readme(view: &View) -> String {
    let geometry = &view.geometry;
    let (mut whole, mut halves) = (Vec::new(), Vec::new());
    for (dimension, len) in geometry.dimensions().iter().zip(geometry.shape()) {
        whole.push(format!("{}_0..{len}", dimension.name()));
        halves.push(format!("{}_0..{}", dimension.name(), len.div_ceil(2)));
    }
    let mut text = String::from(
        "This folder shows one dataset. Its files are made when you open them.\n\
         \n\
         volume.*     everything as one file; pick the ending that your program reads\n\
         tif, raw     one file for each slice\n\
         ome          the same as tiled OME-TIFF, for slices that are very large\n\
         xz, yz       the dataset seen from the side, if it has those axes\n\
         info.json    its size, type and voxel size\n",
    );
    if let Some(last) = geometry.dimensions().last() {
        let (axis, whole) = (last.name(), whole.join("+"));
        let corner = halves[halves.len().saturating_sub(2)..].join("+");
        text += &format!(
            "\nTo work on a part, type a crop after this folder's name in the address bar or the\n\
             file dialog. It opens as a folder like this one, although it is not listed.\n\
             \n\
             {whole}\n    everything; positions count from 0, and the last one named is left out\n\
             {corner}\n    one corner\n\
             {axis}_0..end\n    from a position to the end\n\
             {axis}_0..endby2\n    every second position\n\
             \n\
             Where the dataset is writable, saving over a file changes the voxels that it shows.\n"
        );
    }
    text
}
