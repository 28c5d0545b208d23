//! The flags that `mount` and `run` share, and the plan that they make.

use std::path::PathBuf;
use std::time::Duration;

use clap::{CommandFactory, Parser};

use super::option_list;
use crate::cli::daemon::Plan;
use crate::cli::units::{parse_seconds, parse_size, parse_umask};
use crate::cli::usage_error;
use crate::error::{IoContext, Result, fail};
use crate::storage::Policy;
use crate::volume::Settings;
use crate::{fuse, tree};

#[derive(Parser, Clone, Default)]
#[command(no_binary_name = true, args_override_self = true, about = None, long_about = None)]
pub(in crate::cli) struct Flags {
    /// Allow writing
    #[arg(long)]
    rw: bool,
    /// Allow writing, and keep what is written in this folder or bucket; SOURCE is never written
    #[arg(long, value_name = "DIR")]
    edits: Option<String>,
    /// Keep the coarser levels of pyramids up to date with the finest, and make them read-only
    #[arg(long)]
    downsample: bool,
    /// View terms to apply to every dataset, such as tif or xz+tif
    #[arg(long, value_name = "TERMS")]
    view: Option<String>,
    /// The most memory to use [default: 2G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    cache_size: Option<u64>,
    /// Where the journal, rejected files and logs are kept [default: ~/.local/state/slicefs]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Disk for the journal and spill together [default: 20G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    disk_size: Option<u64>,
    /// Where chunk layers wider than the cache are spilled [default: $TMPDIR, else /var/tmp]
    #[arg(long, value_name = "DIR")]
    spill_dir: Option<PathBuf>,
    /// The most threads that decode or encode [default: one per core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// How long other programs' changes may take to show [default: 2, or 60 for URLs]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    refresh: Option<Duration>,
    /// Always go through the kernel's page cache, as on Linux before 6.6
    #[arg(long)]
    buffered: bool,
    /// Stay attached to the terminal, and log to it
    #[arg(long)]
    foreground: bool,
    /// Let other users in, as far as the files' modes allow
    #[arg(long)]
    allow_other: bool,
    /// Serve several people through a file server: each store's own owner and mode apply, and only whole saves are stored
    #[arg(long)]
    share: bool,
    /// The user id that owns the files [default: yours]
    #[arg(long, value_name = "ID")]
    uid: Option<u32>,
    /// The group id of the files [default: yours]
    #[arg(long, value_name = "ID")]
    gid: Option<u32>,
    /// Permissions to take away from the files, in octal [default: 022]
    #[arg(long, value_name = "MASK", value_parser = parse_umask)]
    umask: Option<u16>,
    /// Log to this file [default: in the state directory's logs folder]
    #[arg(long, value_name = "FILE")]
    log_file: Option<PathBuf>,
    /// These flags as mount(8) spells them, such as rw,view=tif,cache_size=2G
    #[arg(short = 'o', value_name = "OPTIONS")]
    options: Vec<String>,
    /// Unknown options are ignored.
    #[arg(skip)]
    is_sloppy: bool,
}

impl Flags {
    pub(in crate::cli) fn writable() -> Self {
        Self {
            rw: true,
            ..Self::default()
        }
    }

    pub(super) fn from_options(options: Vec<String>, is_sloppy: bool) -> Self {
        Self {
            options,
            is_sloppy,
            ..Self::default()
        }
    }

    pub(in crate::cli) fn plan(self, source: String, mountpoint: PathBuf) -> Result<Plan> {
        let flags = self.with_options()?;
        let writable = flags.rw || flags.edits.is_some();
        if flags.downsample && !writable {
            fail!(
                Usage,
                "--downsample writes the coarser levels; add --rw or --edits"
            );
        }
        let usual_view = if flags.share { "menu" } else { "" };
        let tree = tree::Options {
            settings: flags.settings()?,
            share: flags.share,
            writable,
            view: flags.view.unwrap_or(usual_view.to_owned()),
            downsample: flags.downsample,
            state_dir: flags.state_dir,
        };
        let options = fuse::Options {
            tree,
            allow_other: flags.allow_other || flags.share,
            buffered: flags.buffered,
            uid: flags.uid,
            gid: flags.gid,
            umask: flags.umask,
        };
        let mut policy = Policy::current();
        policy.inherit_owner = flags.share;
        if options.allow_other {
            policy.confine_to(&source)?;
        }
        Ok(Plan {
            source,
            edits: flags.edits,
            mountpoint,
            options,
            log_file: flags.log_file,
            is_foreground: flags.foreground,
            policy,
        })
    }

    /// Adds what `-o` says. A flag wins over its option.
    fn with_options(self) -> Result<Self> {
        let listed = option_list::parse(&self.options, &Self::command(), self.is_sloppy)?;
        let options = Self::try_parse_from(listed.arguments)
            .map_err(|wrong| usage_error(&wrong).within("-o"))?;
        let edits = self.edits.or(options.edits);
        if listed.has_ro && self.rw {
            fail!(
                Usage,
                "--rw and -o ro contradict each other; give one of them"
            );
        }
        if listed.has_ro && edits.is_some() {
            fail!(
                Usage,
                "--edits and -o ro contradict each other; \
                 to look at edits, give their DIR as SOURCE"
            );
        }
        Policy::update(|policy| {
            policy.instance_metadata |= listed.instance_metadata;
            policy.absent_on_403 |= listed.absent_on_403;
        });
        Ok(Self {
            rw: self.rw || options.rw,
            edits,
            downsample: self.downsample || options.downsample,
            view: self.view.or(options.view),
            cache_size: self.cache_size.or(options.cache_size),
            state_dir: self.state_dir.or(options.state_dir),
            disk_size: self.disk_size.or(options.disk_size),
            spill_dir: self.spill_dir.or(options.spill_dir),
            threads: self.threads.or(options.threads),
            refresh: self.refresh.or(options.refresh),
            buffered: self.buffered || options.buffered,
            foreground: self.foreground || options.foreground,
            allow_other: self.allow_other || options.allow_other,
            share: self.share || options.share,
            uid: self.uid.or(options.uid),
            gid: self.gid.or(options.gid),
            umask: self.umask.or(options.umask),
            log_file: self.log_file.or(options.log_file),
            options: Vec::new(),
            is_sloppy: self.is_sloppy,
        })
    }

    fn settings(&self) -> Result<Settings> {
        let usual = Settings::default();
        let spill_dir = self.spill_dir.as_ref().unwrap_or(&usual.spill_dir);
        Ok(Settings {
            cache_bytes: self.cache_size.unwrap_or(usual.cache_bytes),
            disk_bytes: self.disk_size.unwrap_or(usual.disk_bytes),
            spill_dir: std::path::absolute(spill_dir).at("--spill-dir")?,
            threads: self.threads.map_or(usual.threads, usize::from),
            refresh: self.refresh,
            ..usual
        })
    }
}
