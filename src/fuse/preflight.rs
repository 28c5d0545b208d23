//! What is checked before mounting, so that each obstacle is named with its remedy.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::{Options, control, mount, table};
use crate::error::{Error, IoContext, Result, error, fail};

/// Returns the mount point's canonical path. A dead slicefs mount on it is cleared away.
pub(super) fn check_mountpoint(mountpoint: &Path, source_address: &str) -> Result<PathBuf> {
    let shown = mountpoint.display();
    while let Some(mounted) = table::find(mountpoint)? {
        if !control::is_dead(&mounted) {
            fail!(
                Busy,
                "{shown}: {} is already mounted there; run `slicefs unmount {shown}` first",
                mounted.source
            );
        }
        log::warn!("{shown}: clearing away a mount whose daemon has died");
        mount::detach(&mounted.path, true)?;
    }
    let path = mountpoint
        .canonicalize()
        .map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => error!(
                NotFound,
                "{shown}: the mount point does not exist; create it with mkdir"
            ),
            _ => unusable(mountpoint, cause),
        })?;
    if !path
        .metadata()
        .map_err(|cause| unusable(mountpoint, cause))?
        .is_dir()
    {
        fail!(
            NotDirectory,
            "{shown}: the mount point is not a folder; give an empty folder"
        );
    }
    if path.starts_with(source_address) {
        fail!(
            Invalid,
            "{shown}: the mount point is inside its own source; \
             give a folder outside {source_address}"
        );
    }
    if path.read_dir().at(&shown)?.next().is_some() {
        fail!(
            Exists,
            "{shown}: the mount point is not empty; give an empty folder"
        );
    }
    Ok(path)
}

fn unusable(mountpoint: &Path, cause: std::io::Error) -> Error {
    let shown = mountpoint.display();
    match cause.kind() {
        ErrorKind::NotConnected => {
            error!(
                Io,
                "{shown}: another program left a dead mount there; \
                 remove it with `fusermount3 -uz {shown}`"
            )
        }
        _ => Error::io(&shown, cause),
    }
}

/// The daemon would wait on itself if it kept files inside its own mount.
pub(crate) fn check_outside(mountpoint: &Path, flag: &str, place: &Path) -> Result<()> {
    let Ok(mountpoint) = mountpoint.canonicalize() else {
        return Ok(());
    };
    let absolute = std::path::absolute(place).at(place.display())?;
    let existing = absolute
        .ancestors()
        .find_map(|ancestor| ancestor.canonicalize().ok());
    if existing.is_some_and(|real| real.starts_with(mountpoint)) {
        fail!(
            Invalid,
            "{}: {flag} is inside the mount point; give a place outside it",
            place.display()
        );
    }
    Ok(())
}

/// Explains why the kernel or `fusermount3` would not mount.
pub(super) fn explain_refusal(
    mountpoint: &Path,
    options: &Options,
    cause: &std::io::Error,
) -> Error {
    const CONTAINER: &str = "start the container with --device /dev/fuse --cap-add SYS_ADMIN";
    let is_root = rustix::process::geteuid().is_root();
    let device = std::fs::OpenOptions::new()
        .read(true)
        .write(true)
        .open("/dev/fuse")
        .map(drop)
        .map_err(|cause| cause.kind());
    let cause = cause.to_string().trim().replace('\n', "; ");
    let load_module = format!("run `modprobe fuse` as root, or {CONTAINER}");
    let (obstacle, remedy) = match device {
        Err(ErrorKind::NotFound) => ("/dev/fuse does not exist", &*load_module),
        Err(ErrorKind::PermissionDenied) if !is_root => (
            "this user may not open /dev/fuse",
            "have an administrator run `chmod 666 /dev/fuse`",
        ),
        Err(_) => ("/dev/fuse cannot be opened", CONTAINER),
        Ok(()) if cause.contains("mount helper") && !is_root => (
            "fusermount3 is not installed",
            "install the fuse3 package (`sudo apt install fuse3`)",
        ),
        Ok(()) if options.allow_other && cause.contains("user_allow_other") => (
            "--allow-other is not permitted",
            "have an administrator add the line user_allow_other to /etc/fuse.conf",
        ),
        Ok(()) if is_root => (
            &*cause,
            "if this is a container, start it with --cap-add SYS_ADMIN",
        ),
        Ok(()) if cause.contains("Operation not permitted") => (
            &*cause,
            "fusermount3 has to be setuid root, and a container needs --cap-add SYS_ADMIN",
        ),
        Ok(()) => (
            &*cause,
            "the mount point has to be a folder that you may write to",
        ),
    };
    error!(
        Denied,
        "cannot mount on {}: {obstacle}; {remedy}",
        mountpoint.display()
    )
}
