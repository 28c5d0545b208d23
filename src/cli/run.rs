//! `slicefs run`. This process serves the mount. It passes signals on to the command, so that the
//! mount lasts until the command has ended.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::daemon::is_ignored;
use super::mount::Flags;
use super::output::complain;
use crate::error::{IoContext, Result};
use crate::fuse::Mount;

type Signals = SignalsInfo<WithRawSiginfo>;

// Exit statuses, as a shell gives them.
const CANNOT_EXECUTE: u8 = 126;
const COMMAND_NOT_FOUND: u8 = 127;
/// The number of the signal is added.
const SIGNALLED: u8 = 128;

/// Mount for one command, and publish when it ends
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slicefs run scan.zarr -- cp {}/0/z0100.tif .")]
pub(super) struct Args {
    /// A path or URL of a store or a part of one, a folder of stores, or an HDF5, TIFF or MRC file
    source: String,
    #[command(flatten)]
    flags: Flags,
    /// The command. {} stands for the mount point, which is also in $SLICEFS_MOUNT
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let mut plan = args.flags.plan(args.source, PathBuf::new())?;
    // While a server is being waited for, a signal still ends the process.
    let source = plan.open_source()?;
    // A handler would undo nohup for the command.
    let passed_on = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]
        .into_iter()
        .filter(|&signal| !is_ignored(signal));
    let mut signals = Signals::new(passed_on.chain([SIGCHLD])).at("signal handlers")?;
    // Kept, because removing it with its contents could reach into the mount.
    plan.mountpoint = tempfile::Builder::new()
        .prefix("slicefs-")
        .tempdir()
        .at("a mount point in $TMPDIR")?
        .keep();
    let mounted = plan.start(source);
    let status = mounted.and_then(|mount| run_and_unmount(mount, &args.command, &mut signals));
    let _ = std::fs::remove_dir(&plan.mountpoint);
    status.map(ExitCode::from)
}

/// The command's status, or 1 if it succeeded and something was not stored.
fn run_and_unmount(mount: Mount, command: &[OsString], signals: &mut Signals) -> Result<u8> {
    for warning in mount.warnings() {
        complain(warning);
    }
    let status = supervise(command, mount.path(), signals);
    if let Err(error) = mount.unmount() {
        complain(error);
        return Ok(status?.max(1));
    }
    status
}

/// Runs the command, and gives its status as a shell would.
fn supervise(command: &[OsString], mountpoint: &Path, signals: &mut Signals) -> Result<u8> {
    if let Some(early) = signals.pending().find(|signal| signal.si_signo != SIGCHLD) {
        return Ok(SIGNALLED + early.si_signo as u8);
    }
    let mut words = command.iter().map(|word| fill_in(word, mountpoint));
    let program = words.next().unwrap_or_default();
    let mut launcher = Command::new(&program);
    launcher.args(words).env("SLICEFS_MOUNT", mountpoint);
    let mut child = match launcher.spawn() {
        Ok(child) => child,
        Err(cause) => {
            let program = program.display();
            complain(format!("{program}: {cause}; check the command after --"));
            return Ok(match cause.kind() {
                ErrorKind::NotFound => COMMAND_NOT_FOUND,
                _ => CANNOT_EXECUTE,
            });
        }
    };
    loop {
        // Nothing is sent once the child is reaped, when its id could be another's.
        if let Some(status) = child.try_wait().at(program.display())? {
            return Ok(match status.signal() {
                Some(signal) => SIGNALLED + signal as u8,
                None => status.code().unwrap_or(1) as u8,
            });
        }
        for received in signals.wait().filter(|signal| signal.si_signo != SIGCHLD) {
            // The terminal has sent these to the command too, and many programs take a second
            // Ctrl-C to mean that they should not clean up.
            let is_typed = received.si_code == libc::SI_KERNEL
                && matches!(received.si_signo, SIGINT | SIGQUIT);
            if !is_typed && let Some(signal) = Signal::from_named_raw(received.si_signo) {
                let _ = kill_process(Pid::from_child(&child), signal);
            }
        }
    }
}

/// Replaces each `{}` with the mount point.
fn fill_in(word: &OsStr, mountpoint: &Path) -> OsString {
    let (mut filled, mut rest) = (Vec::new(), word.as_bytes());
    while let Some(at) = rest.windows(2).position(|pair| pair == b"{}") {
        filled.extend([&rest[..at], mountpoint.as_os_str().as_bytes()].concat());
        rest = &rest[at + 2..];
    }
    OsString::from_vec([&filled, rest].concat())
}
