//! Whether this user can mount on this machine.

use std::fs::{self, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::Report;
use crate::MountOptions;
use crate::error::{IoContext, Result};

const DEVICE: &str = "/dev/fuse";
const HELPER: &str = "fusermount3";
/// The first version of Linux that lets a file with direct I/O be mapped.
const FAST_KERNEL: (u32, u32) = (6, 6);

pub(super) fn check(report: &mut Report) {
    check_device(report);
    check_helper(report);
    if !report.has_problems() {
        // Capabilities, seccomp and AppArmor can still be in the way.
        match try_mounting() {
            Ok(()) => report.ok("mounting", "a trial mount worked"),
            Err(error) => {
                report.failure("mounting", error, "set TMPDIR to a local folder of yours")
            }
        }
    }
    if let Ok(release) = fs::read_to_string("/proc/sys/kernel/osrelease") {
        check_kernel(report, release.trim());
    }
}

fn check_device(report: &mut Report) {
    const CONTAINER: &str = "start the container with --device /dev/fuse --cap-add SYS_ADMIN";
    match OpenOptions::new().read(true).write(true).open(DEVICE) {
        Ok(_) => report.ok(DEVICE, "it can be opened"),
        Err(cause) if cause.kind() == ErrorKind::NotFound => report.problem(
            DEVICE,
            "it does not exist",
            &format!("run `sudo modprobe fuse`, or {CONTAINER}"),
        ),
        Err(cause) if cause.raw_os_error() == Some(libc::EACCES) => report.problem(
            DEVICE,
            "you may not open it",
            "have an administrator run `chmod 666 /dev/fuse`",
        ),
        Err(cause) => report.problem(DEVICE, format!("it cannot be opened: {cause}"), CONTAINER),
    }
}

fn check_helper(report: &mut Report) {
    const INSTALL: &str = "install the system's fuse3 package (`sudo apt install fuse3`)";
    if rustix::process::geteuid().is_root() {
        report.ok(HELPER, "root does not need it");
        return;
    }
    let Some(path) = find_helper() else {
        report.problem(HELPER, "it is not installed", INSTALL);
        return;
    };
    let is_setuid_root = path
        .metadata()
        .is_ok_and(|file| file.uid() == 0 && file.mode() & libc::S_ISUID != 0);
    if is_setuid_root {
        report.ok(HELPER, path.display());
    } else {
        // In a user namespace it may work all the same, so the trial mount decides.
        report.warning(
            HELPER,
            format!("{} is not setuid root", path.display()),
            &format!("{INSTALL}, and keep other copies, such as conda's, behind it on PATH"),
        );
    }
}

/// Looks where the `fuser` crate does.
fn find_helper() -> Option<PathBuf> {
    if let Some(chosen) = std::env::var_os("FUSERMOUNT_PATH") {
        return Some(chosen.into());
    }
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let mut folders: Vec<PathBuf> = std::env::split_paths(&search_path).collect();
    folders.extend(["/sbin".into(), "/bin".into()]);
    for name in [HELPER, "fusermount"] {
        for folder in &folders {
            if folder.join(name).is_file() {
                return Some(folder.join(name));
            }
        }
    }
    None
}

/// Mounts an empty Zarr group, and unmounts it.
fn try_mounting() -> Result<()> {
    let scratch = tempfile::Builder::new().prefix("slicefs-doctor-").tempdir();
    let scratch = scratch.at(std::env::temp_dir().display())?;
    let (store, mountpoint) = (scratch.path().join("store"), scratch.path().join("mnt"));
    for folder in [&store, &mountpoint] {
        fs::create_dir(folder).at(folder.display())?;
    }
    fs::write(store.join(".zgroup"), r#"{"zarr_format": 2}"#).at(store.display())?;
    let options = MountOptions::default().state_dir(scratch.path().join("state"));
    crate::Store::open(store.to_string_lossy())?
        .mount(&mountpoint, &options)?
        .unmount()
}

fn check_kernel(report: &mut Report, release: &str) {
    let mut numbers = release.split(['.', '-']).map(|part| part.parse().ok());
    match (numbers.next().flatten(), numbers.next().flatten()) {
        (Some(major), Some(minor)) if (major, minor) < FAST_KERNEL => report.warning(
            "kernel",
            format!("on Linux {release} all files go through the page cache, which is slower"),
            "nothing, unless speed matters; then use Linux 6.6 or later",
        ),
        _ => report.ok("kernel", format!("Linux {release}")),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    #[test]
    fn kernels_are_compared_by_number() {
        for (release, level) in [
            ("4.18.0-553.el8_10.x86_64", Level::Warning),
            ("6.5-rc1", Level::Warning),
            ("6.6.0", Level::Ok),
            ("6.12.9+deb13-amd64", Level::Ok),
        ] {
            let mut report = Report::default();
            check_kernel(&mut report, release);
            assert_eq!(report.0[0].level, level, "{release}");
        }
    }
}
