//! Attaching a tree to the kernel, and closing it at the end however that comes.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use fuser::{Config, MountOption, Session, SessionACL};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use super::adapter::Adapter;
use super::connection::kernel_threads;
use super::forgetting::{Batch, Forgetter};
use super::handover::{self, Notice};
use super::preflight::{self, check_outside};
use super::table::{self, Mounted};
use super::{Options, control, mappings};
use crate::error::{IoContext, Kind, Result, error, fail};
use crate::format::Source;
use crate::tree::{self, Started, Tree};
use crate::view::View;
use crate::volume::StateDir;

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
    forgetter: Arc<Forgetter>,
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

    /// Whether the mount has ended, and the kernel has given its device to another.
    pub(super) fn has_lost_its_device(&self) -> bool {
        let is_detached = *self.is_detached.lock();
        is_detached && matches!(self.present_path(), Ok(Some(_)))
    }

    fn detach(&self, is_lazy: bool) -> Result<()> {
        let mut is_detached = self.is_detached.lock();
        let _paused = (!is_lazy).then(|| self.forgetter.pause());
        if !*is_detached && let Some(path) = self.present_path()? {
            detach(&path, is_lazy)?;
        }
        *is_detached = true;
        self.forgetter.stop();
        Ok(())
    }

    fn finish(&self) -> &[String] {
        self.failures
            .get_or_init(|| Notice::end_with(self.notice.as_ref(), || self.tree.close()))
    }

    fn serve(&self, session: Session<Adapter>) {
        match session.run() {
            Ok(()) => *self.is_detached.lock() = true,
            Err(cause) => log::error!(
                "{}: the connection to the kernel failed: {cause}",
                self.path.display()
            ),
        }
        self.stop();
    }

    /// Lets the tree do its timed work, and passes on the names that the kernel should forget.
    fn tick_until_the_end(&self, surplus: &mpsc::Sender<Batch>) {
        let mut clock = RunningClock(Instant::now());
        while self.failures.get().is_none() {
            self.tree.tick(clock.now());
            if self.forgetter.is_idle()
                && let paths = self.tree.surplus_names()
                && !paths.is_empty()
                && let Ok(Some(root)) = self.present_path()
            {
                self.forgetter.note_batch();
                // Nobody receives it once the mount is detached.
                let _ = surplus.send((root, paths));
            }
            std::thread::sleep(TICK);
        }
    }

    /// Passes on the open files whose pages are out of date. Finding them may wait for a store.
    fn watch_pages_until_the_end(&self, outdated: &mpsc::SyncSender<PathBuf>) {
        while self.failures.get().is_none() {
            let files = self.tree.outdated_files();
            if !files.is_empty()
                && let Ok(Some(root)) = self.present_path()
            {
                for file in files {
                    // Nobody receives it on a kernel that is too old.
                    let _ = outdated.send(root.join(&*file));
                }
            }
            std::thread::sleep(TICK);
        }
    }

    /// Ends the mount even if files are in use.
    fn stop(&self) -> &[String] {
        if let Err(error) = self.detach(true) {
            log::error!("{error}");
        }
        self.finish()
    }
}

/// The time for the tree's waits. If the machine has stood still, writers have had no chance to go
/// on, so the clock then falls behind and catches up only gradually.
struct RunningClock(Instant);

impl RunningClock {
    /// To be called once for each tick.
    fn now(&mut self) -> Instant {
        self.0 = Instant::now().min(self.0 + 2 * TICK);
        self.0
    }
}

impl Mount {
    /// Returns once the mount is serving.
    pub(crate) fn start(source: Source, mountpoint: &Path, options: &Options) -> Result<Self> {
        if let Err(error) = View::check_terms(&options.tree.view) {
            fail!(Usage, "--view: {error}");
        }
        let address = source.address();
        let path = preflight::check_mountpoint(mountpoint, &address)?;
        if let Some(original) = source.original() {
            preflight::check_mountpoint(mountpoint, &original.address())?;
        }
        check_outside(&path, "--spill-dir", &options.tree.settings.spill_dir)?;
        // If there is none, a writable tree says so when it starts.
        let mut state = StateDir::new(options.tree.state_dir.as_deref()).ok();
        if let Some(state) = &state {
            handover::wait_for_unmounted(state, Some(&address));
        }
        if !options.tree.writable {
            state = None;
        }
        if let Some(state) = &state {
            check_outside(&path, "--state-dir", state.path())?;
        }

        let Started { tree, mut warnings } =
            tree::start(source, &options.tree, crate::ingest::refresh_levels)?;
        warnings.extend(wider_access_warning(&tree, options));
        let forgetter = Arc::new(Forgetter::default());
        let attached = attach(
            Adapter::new(tree.clone(), options, forgetter.clone()),
            &path,
            &address,
            options,
        );
        let (session, mounted) = attached.inspect_err(|_| _ = tree.close())?;
        let shared = Arc::new(Shared {
            tree,
            forgetter: forgetter.clone(),
            notice: state.and_then(|state| Notice::post(&state, &path, &address)),
            path,
            device: mounted.device.clone(),
            is_detached: false.into(),
            failures: OnceLock::new(),
        });
        let mount = Self {
            control: control::Server::start(&mounted, shared.clone())?,
            shared: shared.clone(),
            warnings,
        };
        let (outdated, to_reopen) = mpsc::sync_channel(MOST_WAITING_TO_REOPEN);
        spawn("mappings", move || mappings::reopen_all(&to_reopen))?;
        let (watching, ticking) = (shared.clone(), shared.clone());
        spawn("pages", move || {
            watching.watch_pages_until_the_end(&outdated)
        })?;
        let (surplus, to_forget) = mpsc::channel();
        spawn("forget", move || forgetter.run(&to_forget))?;
        spawn("tick", move || ticking.tick_until_the_end(&surplus))?;
        spawn("serve", move || shared.serve(session))?;
        Ok(mount)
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

/// `--allow-other` shows every store with the same owner and mode, whatever its own are.
fn wider_access_warning(tree: &Tree, options: &Options) -> Option<String> {
    if !options.allow_other || options.tree.share {
        return None;
    }
    let store = tree.store_closed_to(options.ownership())?;
    Some(format!(
        "{store}: --allow-other opens this store to people whom its own mode keeps out; \
         use --share, or narrow the mount with --gid and --umask"
    ))
}

/// Puts the mount into the kernel's table. Requests wait until the session runs.
fn attach(
    adapter: Adapter,
    path: &Path,
    address: &str,
    options: &Options,
) -> Result<(Session<Adapter>, Mounted)> {
    let session = Session::new(adapter, path, &config(address, options))
        .map_err(|cause| preflight::explain_refusal(path, options, &cause))?;
    match table::all()?
        .into_iter()
        .rfind(|mounted| mounted.path == path)
    {
        Some(mounted) => Ok((session, mounted)),
        None => fail!(NotFound, "{}: it was unmounted at once", path.display()),
    }
}

fn config(address: &str, options: &Options) -> Config {
    let mut config = Config::default();
    config.mount_options = vec![
        MountOption::FSName(crate::error::printable(address)),
        // As root, fuser passes the subtype on only in this form.
        MountOption::CUSTOM(format!("subtype={}", table::SUBTYPE)),
        if options.tree.writable {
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
    config.n_threads = Some(kernel_threads(options));
    config
}

/// Takes a mount out of the file system. If `is_lazy`, open files do not prevent it.
pub(crate) fn detach(path: &Path, is_lazy: bool) -> Result<()> {
    let busy = || {
        error!(
            Busy,
            "{0}: the mount is busy; \
             close its files and leave its folders (see `fuser -vm {0}`), then try again",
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
