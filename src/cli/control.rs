//! `slicefs unmount` and `sync`: the commands that make a running mount publish.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::output::{complain, conclude, publishing_progress};
use crate::error::{Result, fail};
use crate::fuse::control::{self, Request};
use crate::fuse::table::{self, Mounted};

/// Publish, unmount and wait; fails if anything was not stored
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slicefs unmount mnt")]
pub(super) struct UnmountArgs {
    /// Where the store is mounted
    mountpoint: PathBuf,
}

/// Publish everything that has been written, and wait for it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slicefs sync mnt")]
pub(super) struct SyncArgs {
    /// Where the store is mounted
    mountpoint: PathBuf,
}

pub(super) fn find(mountpoint: &Path) -> Result<Mounted> {
    if let Some(mounted) = table::find(mountpoint)? {
        return Ok(mounted);
    }
    let place = mountpoint.canonicalize().unwrap_or_default();
    let shown = mountpoint.display();
    let mounts = table::all()?;
    if let Some(around) = mounts.iter().rfind(|mount| place.starts_with(&mount.path)) {
        fail!(
            NotFound,
            "{shown}: this is inside a mount; give its mount point, {}",
            around.path.display()
        );
    }
    fail!(
        NotFound,
        "{shown}: slicefs is not mounted there; `slicefs status` lists your mounts"
    )
}

fn publish(mounted: &Mounted, request: Request) -> Result<ExitCode> {
    let progress = publishing_progress();
    let reply = control::ask(mounted, request, &mut |status| {
        progress(status.pending_objects)
    })?;
    drop(progress);
    // They do not fail a sync. An unmount has them among its failures.
    if matches!(request, Request::Sync) {
        for refusal in &reply.status.rejected {
            complain(format_args!("warning: {refusal}"));
        }
    }
    Ok(conclude(&reply.failures.unwrap_or_default()))
}

pub(super) fn sync(args: SyncArgs) -> Result<ExitCode> {
    publish(&find(&args.mountpoint)?, Request::Sync)
}

pub(super) fn unmount(args: UnmountArgs) -> Result<ExitCode> {
    let mounted = find(&args.mountpoint)?;
    if control::is_dead(&mounted) {
        crate::fuse::detach(&mounted.path, true)?;
        fail!(
            Io,
            "{}: unmounted, but its daemon had died; run `slicefs recover` with the same \
             --state-dir to publish what it left",
            mounted.path.display()
        );
    }
    publish(&mounted, Request::Unmount)
}
