//! The life of a mount: recover, serve, and publish at the end however that comes.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use fuser::{Config, MountOption, Session, SessionACL};
use parking_lot::Mutex;
use rustix::fs::Access;
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use super::adapter::{Adapter, request_threads};
use super::handover::{self, Notice};
use super::{Options, control, mappings, preflight, table};
use crate::error::{IoContext, Kind, Result, error, fail};
use crate::format::Source;
use crate::tree::Tree;
use crate::view::View;
use crate::volume::{Engine, Held, Settings, StateDir, WriteBack};

const TICK: Duration = Duration::from_millis(200);
const MOST_WAITING_TO_REOPEN: usize = 1024;

/// A store that is being served. Dropping it unmounts, but only [`Mount::unmount`] tells whether
/// everything was stored.
pub struct Mount {
    shared: Arc<Shared>,
    control: control::Server,
    warnings: Vec<String>,
}

pub(super) struct Shared {
    pub(super) tree: Arc<Tree>,
    path: PathBuf,
    notice: Option<Notice>,
    /// Tells this mount from a later one on the same path, and finds it if a parent is renamed.
    device: String,
    /// The kernel then gives the device to other mounts.
    is_detached: Mutex<bool>,
    /// What was not stored, once the mount has ended.
    failures: OnceLock<Vec<String>>,
}

impl Shared {
    /// Unmounts unless files are in use, and returns what was not stored.
    pub(super) fn unmount(&self) -> Result<&[String]> {
        // A file that has just been closed counts as open until the kernel has released it.
        for attempts_left in (0..10).rev() {
            match self.detach(false) {
                Err(error) if error.kind() == Kind::Busy && attempts_left > 0 => {
                    std::thread::sleep(TICK / 4)
                }
                Err(error) => return self.tree.sync().and(Err(error)),
                Ok(()) => break,
            }
        }
        Ok(self.finish())
    }

    fn present_path(&self) -> Result<Option<PathBuf>> {
        let mut mounts = table::all()?;
        mounts.retain(|mounted| mounted.device == self.device);
        Ok(mounts
            .iter()
            .find(|mounted| mounted.path == self.path)
            .or(mounts.first())
            .map(|found| found.path.clone()))
    }

    fn detach(&self, is_lazy: bool) -> Result<()> {
        let mut is_detached = self.is_detached.lock();
        if !*is_detached && let Some(path) = self.present_path()? {
            detach(&path, is_lazy)?;
        }
        *is_detached = true;
        Ok(())
    }

    fn finish(&self) -> &[String] {
        self.failures
            .get_or_init(|| Notice::end_with(self.notice.as_ref(), || self.tree.close()))
    }

    /// Ends the mount even if files are in use.
    fn stop(&self) -> &[String] {
        self.detach(true)
            .unwrap_or_else(|error| log::error!("{error}"));
        self.finish()
    }
}

impl Mount {
    /// Returns once the mount is serving.
    pub(crate) fn start(source: Source, mountpoint: &Path, options: &Options) -> Result<Self> {
        View::check_terms(&options.view)
            .map_err(|error| error.within("--view").with_kind(Kind::Usage))?;
        let address = source.address();
        let path = preflight::check_mountpoint(mountpoint, &address)?;
        let spill_dir = &options.settings.spill_dir;
        Self::check_outside(&path, "--spill-dir", spill_dir)?;
        if *spill_dir != Settings::default().spill_dir {
            if spill_dir.metadata().is_ok_and(|found| !found.is_dir()) {
                fail!(
                    NotDirectory,
                    "--spill-dir {}: this is a file; give a folder",
                    spill_dir.display()
                );
            }
            std::fs::create_dir_all(spill_dir)
                .at(format_args!("--spill-dir {}", spill_dir.display()))?;
        }
        let engine = Engine::new(options.settings.clone());
        let state = StateDir::new(options.state_dir.as_deref());
        state
            .iter()
            .for_each(|state| handover::wait_for_unmounted(state, Some(&address)));
        let mut warnings = Vec::new();
        let writeback = if options.writable {
            let state = state?;
            Self::check_outside(&path, "--state-dir", state.path())?;
            state.folder("journals")?;
            if Path::new(&address).is_dir()
                && rustix::fs::access(&address, Access::WRITE_OK).is_err()
            {
                warnings.push(format!("{address}: you may not write to this folder; unless you may to its datasets, saves will stay in the journal"));
            }
            Some(WriteBack::new(engine.clone(), state))
        } else {
            let abandoned = state
                .ok()
                .filter(StateDir::has_abandoned_writes)
                .map(|state| state.path().display().to_string());
            warnings.extend(abandoned.map(|state| format!("{state} holds writes that are not published, and that a read-only mount does not show; run `slicefs recover`")));
            None
        };
        let tree = Arc::new(Tree::new(
            source,
            engine.clone(),
            writeback.clone(),
            &options.view,
        )?);
        if let Some(writeback) = &writeback {
            for reason in writeback.recover(Held::Keep)?.held {
                engine.report(&error!(
                    Conflict,
                    "an earlier write is held back: {reason}; see `slicefs recover`"
                ));
            }
        }

        let session = Session::new(
            Adapter::new(tree.clone(), options),
            &path,
            &config(&address, options),
        );
        let session =
            session.map_err(|cause| preflight::explain_refusal(&path, options, &cause))?;
        let notice = writeback
            .as_ref()
            .and_then(|writeback| Notice::post(&writeback.state, &path, &address));
        let mounted = table::all()?
            .into_iter()
            .rfind(|mounted| mounted.path == path);
        let device = mounted
            .ok_or_else(|| error!(NotFound, "{}: it was unmounted at once", path.display()))?
            .device;
        let shared = Arc::new(Shared {
            tree,
            path,
            notice,
            device,
            is_detached: false.into(),
            failures: OnceLock::new(),
        });
        let control = control::Server::start(&shared.path, shared.clone())?;
        writeback.iter().try_for_each(WriteBack::start_publishing)?;
        let (ticking, serving) = (shared.clone(), shared.clone());
        let (outdated, to_reopen) = mpsc::sync_channel(MOST_WAITING_TO_REOPEN);
        spawn("mappings", move || mappings::reopen_all(&to_reopen))?;
        spawn("tick", move || {
            while ticking.failures.get().is_none() {
                let files = ticking.tree.tick();
                if !files.is_empty()
                    && let Ok(Some(root)) = ticking.present_path()
                {
                    files
                        .iter()
                        .for_each(|file| drop(outdated.send(root.join(&**file))));
                }
                std::thread::sleep(TICK);
            }
        })?;
        spawn("serve", move || {
            match session.run() {
                Ok(()) => *serving.is_detached.lock() = true,
                Err(cause) => log::error!(
                    "{}: the connection to the kernel failed: {cause}",
                    serving.path.display()
                ),
            }
            serving.stop();
        })?;
        Ok(Self {
            shared,
            control,
            warnings,
        })
    }

    /// Publishes everything that has been written, and waits for it.
    ///
    /// # Errors
    /// If the store refuses. The writes then stay in the journal, and a later call tries again.
    pub fn sync(&self) -> Result<()> {
        self.shared.tree.sync()
    }

    /// Unmounts, even if files are still open, and publishes.
    ///
    /// # Errors
    /// If anything that was written is not in the store. The message says where it is kept.
    pub fn unmount(self) -> Result<()> {
        match self.shared.stop() {
            [] => Ok(()),
            failures => fail!(Io, "{}", failures.join("; ")),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.shared.path
    }

    /// What whoever mounted should be told.
    pub(crate) fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Gives another thread the means to end the mount, as [`Self::unmount`] would.
    pub(crate) fn stopper(&self) -> impl Fn() + Send + use<> {
        let shared = self.shared.clone();
        move || _ = shared.stop()
    }

    /// Waits for the mount to end, and returns what was not stored.
    pub(crate) fn wait(&self) -> &[String] {
        self.shared.failures.wait()
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        self.shared.stop();
        self.control.stop();
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new()
        .name(name.into())
        .spawn(work)
        .map(drop)
        .at("a new thread")
}

fn config(address: &str, options: &Options) -> Config {
    let mut config = Config::default();
    config.mount_options = vec![
        MountOption::FSName(crate::error::printable(address)),
        // As root, fuser passes the subtype on only in this form.
        MountOption::CUSTOM(format!("subtype={}", table::SUBTYPE)),
        if options.writable {
            MountOption::RW
        } else {
            MountOption::RO
        },
        MountOption::NoAtime,
    ];
    if options.allow_other {
        config.acl = SessionACL::All;
        config.mount_options.push(MountOption::DefaultPermissions);
    }
    config.n_threads = Some(request_threads(options));
    config
}

/// Takes a mount out of the file system. If `is_lazy`, open files do not prevent it.
pub(crate) fn detach(path: &Path, is_lazy: bool) -> Result<()> {
    let busy = || {
        error!(
            Busy,
            "{0}: the mount is busy; close its files and leave its folders (see `fuser -vm {0}`), then try again",
            path.display()
        )
    };
    match rustix::mount::unmount(
        path,
        if is_lazy {
            UnmountFlags::DETACH
        } else {
            UnmountFlags::empty()
        },
    ) {
        Err(Errno::BUSY) => Err(busy()),
        Err(Errno::PERM) => {
            let mut command = Command::new("fusermount3");
            let output = command
                .env("LC_ALL", "C")
                .arg(if is_lazy { "-uz" } else { "-u" })
                .arg(path)
                .output()
                .at("fusermount3")?;
            match String::from_utf8_lossy(&output.stderr).trim() {
                _ if output.status.success() => Ok(()),
                message if message.contains("busy") => Err(busy()),
                message => fail!(Denied, "{}: cannot unmount: {message}", path.display()),
            }
        }
        outcome => outcome.at(path.display()),
    }
}
