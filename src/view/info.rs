//! The fields of `.info.json` that depend on the view. Scripts rely on them.

use serde_json::{Map, Value, json};

use super::layout::Layout;
use super::{View, menu, piece};
use crate::index::{Axis, Channel};

pub(super) fn describe(view: &View) -> Map<String, Value> {
    let geometry = &view.geometry;
    let mut axes: Vec<Axis> = Vec::new();
    for (axis, dimension) in geometry.dimensions().iter().enumerate() {
        axes.push(dimension.shown(geometry.span(axis), 0));
    }
    let each = |value: fn(&Axis) -> Value| axes.iter().map(value).collect::<Value>();
    let voxel_size = each(|axis| json!(axis.scale.as_ref().map(|scale| scale.step)));
    let origin = each(|axis| json!(axis.scale.as_ref().map(|scale| scale.origin())));
    let unit = each(|axis| json!(axis.scale.as_ref().and_then(|scale| scale.unit.as_ref())));
    let byte_order = if view.big_endian { "big" } else { "little" };

    let mut info = Map::new();
    let mut add = |key: &str, value: Value| info.insert(key.into(), value);
    add("shape", json!(geometry.shape()));
    add("axes", each(|axis| json!(axis.name)));
    add("dtype", json!(view.values.dtype().name()));
    add("byte_order", json!(byte_order));
    add("voxel_size", voxel_size);
    add("origin", origin);
    add("unit", unit);
    add("voxel_offset", each(|axis| json!(axis.voxel_offset)));
    if let Some(channels) = piece::channels(view, geometry.selection()) {
        add("channels", channels.iter().map(describe_channel).collect());
    }
    if geometry.is_tiled() {
        let tiling = &view.tiling;
        add(
            "tile",
            (0..axes.len()).map(|axis| tiling.size(axis)).collect(),
        );
        add(
            "halo",
            (0..axes.len()).map(|axis| tiling.halo(axis)).collect(),
        );
    }
    add("views", json!(names_that_work(view)));
    info
}

fn describe_channel(channel: Channel) -> Value {
    let hex = |[red, green, blue]: [u8; 3]| format!("{red:02X}{green:02X}{blue:02X}");
    json!({ "name": channel.name, "color": channel.color.map(hex), "range": channel.range })
}

fn names_that_work(view: &View) -> Vec<String> {
    let fitting = Layout::all().filter(|layout| view.check_layout(layout).is_ok());
    let mut names: Vec<String> = fitting.filter_map(Layout::term).map(Into::into).collect();
    names.push("menu".into());
    names.extend(menu::side_planes(view).map(String::from));
    names.extend(menu::volume_names(view));
    names
}
