//! Serving a mount until it ends, in this process or in a detached copy of it.
//!
//! The copy runs under the name [`NAME`]. It reads its plan from standard input and, once it is
//! serving or has failed, writes one report to standard output. Only then does the launcher exit.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::{logging, output};
use crate::error::{Error, IoContext, Kind, Result, error};
use crate::format::Source;
use crate::fuse::{Mount, Options, check_outside};
use crate::storage::Policy;
use crate::volume::StateDir;

pub(super) const NAME: &str = "slicefs-daemon";

#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    pub(super) source: String,
    pub(super) edits: Option<String>,
    /// Passed as the daemon's argument, where `ps` shows it and it need not be UTF-8.
    #[serde(skip)]
    pub(super) mountpoint: PathBuf,
    pub(super) options: Options,
    pub(super) log_file: Option<PathBuf>,
    pub(super) is_foreground: bool,
    pub(super) policy: Policy,
}

#[derive(Serialize, Deserialize)]
enum Report {
    Serving,
    Failed { message: String, is_usage: bool },
}

impl Plan {
    pub(super) fn carry_out(&self) -> Result<ExitCode> {
        if self.is_foreground {
            self.serve(|| ())
        } else {
            self.launch()
        }
    }

    /// Puts the policy in force for this process, and opens the source under it.
    pub(super) fn open_source(&self) -> Result<Source> {
        Policy::update(|policy| *policy = self.policy.clone());
        let source = if self.options.tree.share {
            Source::open_even_if_empty(&self.source)?
        } else {
            Source::open(&self.source)?
        };
        let Some(edits) = &self.edits else {
            return Ok(source);
        };
        if !edits.contains("://") {
            check_outside(&self.mountpoint, "--edits", edits.as_ref())?;
        }
        source.with_edits(edits)
    }

    /// Mounts in this process. Until the mount is serving, whoever asked for it sees its log too.
    pub(super) fn start(&self, source: Source) -> Result<Mount> {
        if let Some(path) = &self.log_file {
            check_outside(&self.mountpoint, "--log-file", path)?;
            logging::use_file(path)?;
        }
        Mount::start(source, &self.mountpoint, &self.options).inspect(|_| logging::leave_stderr())
    }

    fn serve(&self, announce: impl FnOnce()) -> Result<ExitCode> {
        // While a server is being waited for, Ctrl-C still ends the process.
        let source = self.open_source()?;
        // A handler would undo nohup.
        let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
        let mut signals =
            Signals::new([SIGTERM, SIGINT].into_iter().chain(hangup)).at("signal handlers")?;
        let mount = self.start(source)?;
        let stop = mount.stopper();
        std::thread::spawn(move || {
            for _ in signals.forever() {
                stop();
            }
        });
        // Staying would keep the launcher's file system busy.
        let _ = std::env::set_current_dir("/");
        for warning in mount.warnings() {
            output::complain(warning);
        }
        announce();
        let failures = mount.wait();
        // After a plain umount, nobody else is there to be told.
        for failure in failures {
            logging::keep(failure);
        }
        Ok(output::conclude(failures))
    }

    fn launch(&self) -> Result<ExitCode> {
        let plan = serde_json::to_vec(self).at("the mount's options")?;
        let mut command = Command::new(std::env::current_exe().at("the slicefs program")?);
        command.arg0(NAME).arg(&self.mountpoint);
        // SAFETY: a bare system call is safe between fork and exec.
        unsafe {
            command.pre_exec(|| {
                // A pipe that the daemon inherited would keep its reader waiting.
                libc::syscall(
                    libc::SYS_close_range,
                    3,
                    u32::MAX,
                    libc::CLOSE_RANGE_CLOEXEC,
                );
                Ok(())
            });
        }
        let mut daemon = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .at("the daemon")?;
        if let Some(mut input) = daemon.stdin.take() {
            input.write_all(&plan).at("the daemon")?;
        }
        let line = daemon
            .stdout
            .take()
            .and_then(|output| BufReader::new(output).lines().next()?.ok());
        match line.and_then(|line| serde_json::from_str(&line).ok()) {
            Some(Report::Serving) => Ok(ExitCode::SUCCESS),
            Some(Report::Failed { message, is_usage }) => Err(Error::new(
                if is_usage { Kind::Usage } else { Kind::Io },
                message,
            )),
            None => {
                let status = daemon.wait().at("the daemon")?;
                Err(error!(
                    Io,
                    "the daemon ended before it was serving ({status}); try again with --foreground"
                ))
            }
        }
    }
}

/// The daemon's side of [`Plan::launch`].
pub(super) fn run(mountpoint: PathBuf) -> Result<ExitCode> {
    let plan = Plan {
        mountpoint,
        ..serde_json::from_reader(std::io::stdin()).at("the plan on standard input")?
    };
    let null = std::fs::OpenOptions::new()
        .write(true)
        .open("/dev/null")
        .at("/dev/null")?;
    if plan.log_file.is_none() {
        // Reading needs no state directory, and writing complains of it by itself.
        let _ = StateDir::new(plan.options.tree.state_dir.as_deref()).and_then(|state| {
            check_outside(&plan.mountpoint, "--state-dir", state.path())?;
            logging::use_usual_file(&state, &plan.mountpoint)
        });
    }
    std::panic::set_hook(Box::new(|panic| log::error!("{panic}")));
    let report = |report: Report| {
        // If the launcher has gone, the mount goes on without it.
        let _ = output::print(serde_json::json!(report));
    };
    let outcome = plan.serve(|| {
        // No sooner: autofs makes every process group but its own wait at the mount point until
        // something is mounted there, so the daemon would wait for itself.
        let _ = rustix::process::setsid();
        // SAFETY: both descriptors are open, and standard error stays so.
        unsafe { libc::dup2(null.as_raw_fd(), libc::STDERR_FILENO) };
        report(Report::Serving);
    });
    outcome.or_else(|error| {
        report(Report::Failed {
            message: error.to_string(),
            is_usage: error.kind() == Kind::Usage,
        });
        Ok(ExitCode::FAILURE)
    })
}

pub(super) fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
