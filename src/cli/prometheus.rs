//! `status --prometheus`: the numbers of `status --json`, in Prometheus' text format.

use serde_json::Value;

use crate::fuse::table::Mounted;

enum Type {
    /// Only rises while the mount lives.
    Counter,
    Gauge,
}

/// The field of `status --json`, and what it means. A list counts as its length.
const METRICS: &[(&str, Type, &str)] = &[
    ("writable", Type::Gauge, "1 if the mount takes saves"),
    ("open_files", Type::Gauge, "Files that are open"),
    (
        "bytes_served",
        Type::Counter,
        "Bytes that programs have read",
    ),
    ("cache_bytes", Type::Gauge, "Memory that holds voxels"),
    ("cache_limit", Type::Gauge, "The cache size in bytes"),
    (
        "cache_hits",
        Type::Counter,
        "Requests for a chunk that the cache answered",
    ),
    (
        "cache_misses",
        Type::Counter,
        "Requests for a chunk that the cache could not answer",
    ),
    (
        "spill_bytes",
        Type::Gauge,
        "Decoded voxels in the spill folder",
    ),
    (
        "prefetched_bytes",
        Type::Counter,
        "Voxels decoded before they were asked for",
    ),
    (
        "prefetch_unused_bytes",
        Type::Gauge,
        "Prefetched voxels that nobody has read",
    ),
    ("chunks_decoded", Type::Counter, "Chunks decoded"),
    ("chunks_encoded", Type::Counter, "Chunks encoded"),
    (
        "pending_bytes",
        Type::Gauge,
        "Writes that are not in the store yet",
    ),
    (
        "pending_objects",
        Type::Gauge,
        "Chunks or shards that wait for those writes",
    ),
    (
        "oldest_pending_seconds",
        Type::Gauge,
        "The age of the oldest of those writes",
    ),
    (
        "refusals",
        Type::Gauge,
        "Refused saves that no good save has followed",
    ),
    ("errors", Type::Gauge, "Recent distinct errors"),
];

/// Each mount comes with its status as JSON, or with `None` if its daemon does not answer.
pub(super) fn render(mounts: &[(Mounted, Option<Value>)]) -> String {
    let mut text = heading("up", "gauge", "1 if the mount's daemon answers");
    for (mounted, status) in mounts {
        text += &sample("up", mounted, f64::from(u8::from(status.is_some())));
    }
    for (field, kind, help) in METRICS {
        let (name, kind) = match kind {
            Type::Counter => (format!("{field}_total"), "counter"),
            Type::Gauge => (field.to_string(), "gauge"),
        };
        text += &heading(&name, kind, help);
        for (mounted, status) in mounts {
            if let Some(status) = status {
                text += &sample(&name, mounted, number(&status[field]));
            }
        }
    }
    text
}

fn heading(name: &str, kind: &str, help: &str) -> String {
    format!("# HELP slicefs_{name} {help}\n# TYPE slicefs_{name} {kind}\n")
}

fn sample(name: &str, mounted: &Mounted, value: f64) -> String {
    let mountpoint = escape(&mounted.path.to_string_lossy());
    let source = escape(&mounted.source);
    format!("slicefs_{name}{{mountpoint=\"{mountpoint}\",source=\"{source}\"}} {value}\n")
}

fn escape(label: &str) -> String {
    crate::error::printable(label)
        .replace('\\', r"\\")
        .replace('"', "\\\"")
}

/// With no unpublished write, the age of the oldest is null, and counts as 0.
fn number(value: &Value) -> f64 {
    match value {
        Value::Array(items) => items.len() as f64,
        Value::Bool(is_set) => f64::from(u8::from(*is_set)),
        other => other.as_f64().unwrap_or(0.0),
    }
}
