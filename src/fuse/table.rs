//! The kernel's table of mounts. It is read rather than the mounts themselves, which may be dead.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use crate::error::{IoContext, Result};

pub(super) const SUBTYPE: &str = "slicefs";

#[derive(Clone, Debug)]
pub(crate) struct Mounted {
    pub(crate) path: PathBuf,
    pub(crate) source: String,
    /// `major:minor`.
    pub(super) device: String,
    pub(crate) owner: u32,
}

/// The table writes a space as `\040`.
fn unescape(field: &[u8]) -> OsString {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes)
}

fn parse(line: &[u8]) -> Option<Mounted> {
    let fields: Vec<&[u8]> = line.split(|byte| *byte == b' ').collect();
    let &[_, _, device, _, path, .., kind, source, options] = &fields[..] else {
        return None;
    };
    let options = String::from_utf8_lossy(options);
    (kind.strip_prefix(b"fuse.")? == SUBTYPE.as_bytes()).then_some(Mounted {
        path: unescape(path).into(),
        source: unescape(source).to_string_lossy().into_owned(),
        device: String::from_utf8_lossy(device).into_owned(),
        owner: options
            .split(',')
            .find_map(|option| option.strip_prefix("user_id=")?.parse().ok())?,
    })
}

/// Every slicefs mount, oldest first.
pub(crate) fn all() -> Result<Vec<Mounted>> {
    const TABLE: &str = "/proc/self/mountinfo";
    Ok(std::fs::read(TABLE)
        .at(TABLE)?
        .split(|byte| *byte == b'\n')
        .filter_map(parse)
        .collect())
}

pub(crate) fn find(mountpoint: &Path) -> Result<Option<Mounted>> {
    let absolute =
        std::path::absolute(mountpoint).at(format_args!("'{}'", mountpoint.display()))?;
    let beside = absolute
        .parent()
        .zip(absolute.file_name())
        .and_then(|(parent, name)| Some(parent.canonicalize().ok()?.join(name)));
    let mounts = all()?;
    let at = |path: PathBuf| mounts.iter().rfind(|mounted| mounted.path == path).cloned();
    // Resolving the last component asks the mount, so that comes last.
    Ok(beside
        .and_then(at)
        .or_else(|| absolute.canonicalize().ok().and_then(at)))
}
