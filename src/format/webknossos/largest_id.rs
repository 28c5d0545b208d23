//! A segmentation layer's `largestSegmentId`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde_json::{Value, json};

use super::layer_number;
use crate::error::{Result, fail};
use crate::format::{MetadataEdit, json};
use crate::index::Dtype;
use crate::storage::Storage;

/// Keeps a layer's `largestSegmentId` at least as large as every id written. webKnossos hands out
/// new ids above it, so one that is too small merges objects.
pub(in crate::format) struct LargestId {
    document: String,
    layer: String,
    seen: AtomicU64,
}

impl LargestId {
    pub(super) fn new(document: String, layer: &str) -> Self {
        Self {
            document,
            layer: layer.to_owned(),
            seen: 0.into(),
        }
    }

    pub(in crate::format) fn observe(&self, dtype: Dtype, voxels: &[u8]) {
        fn largest<const N: usize, T: Ord + TryInto<u64>>(
            voxels: &[u8],
            parse: impl Fn([u8; N]) -> T,
        ) -> u64 {
            voxels
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(parse)
                .max()
                .and_then(|id| id.try_into().ok())
                .unwrap_or(0)
        }
        let id = match dtype {
            Dtype::U8 => largest(voxels, u8::from_le_bytes),
            Dtype::U16 => largest(voxels, u16::from_le_bytes),
            Dtype::U32 => largest(voxels, u32::from_le_bytes),
            Dtype::U64 => largest(voxels, u64::from_le_bytes),
            Dtype::I8 => largest(voxels, i8::from_le_bytes),
            Dtype::I16 => largest(voxels, i16::from_le_bytes),
            Dtype::I32 => largest(voxels, i32::from_le_bytes),
            Dtype::I64 => largest(voxels, i64::from_le_bytes),
            _ => 0,
        };
        self.seen.fetch_max(id, Relaxed);
    }

    pub(in crate::format) fn edit(&self, storage: &dyn Storage) -> Result<Option<MetadataEdit>> {
        let seen = self.seen.load(Relaxed);
        let Some((mut properties, state)) = json::read_with_state(storage, &self.document)? else {
            fail!(
                Io,
                "{}: it is gone, so largestSegmentId cannot be kept; restore it",
                storage.address(&self.document)
            );
        };
        let Some(number) = layer_number(&properties, &self.layer) else {
            return Ok(None);
        };
        if !raise_id(&mut properties["dataLayers"][number], seen) {
            return Ok(None);
        }
        let bytes = format!("{properties:#}\n").into_bytes();
        Ok(Some(MetadataEdit {
            key: self.document.clone(),
            expected: Some(state.version().clone()),
            bytes,
        }))
    }
}

/// Makes the `largestSegmentId` of `layer` at least `id`, and says whether that changed it. Null says
/// that nobody knows, which a write does not change.
pub(super) fn raise_id(layer: &mut Value, id: u64) -> bool {
    const EXACT_IN_JAVASCRIPT: u64 = (1 << 53) - 1;
    let Some(stated) = layer.get_mut("largestSegmentId") else {
        return false;
    };
    let as_text = || stated.get("value").unwrap_or(stated).as_str()?.parse().ok();
    let as_number = stated.as_number().and_then(|known| {
        known
            .as_i128()
            .or(known.as_f64().map(|known| known as i128))
    });
    let known = as_number.or_else(as_text);
    let is_low = known.is_some_and(|known| known < id.into());
    if is_low {
        *stated = match id {
            0..=EXACT_IN_JAVASCRIPT => id.into(),
            _ => json!({"customJsonEncoding": "bigint", "value": id.to_string()}),
        };
    }
    is_low
}
