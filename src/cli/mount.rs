//! `slicefs mount`, the flags that it shares with `run`, and its other spelling, `mount.slicefs`.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser};

use super::daemon::Plan;
use super::greeting::greeting;
use super::output::print_lines;
use super::units::{parse_seconds, parse_size, parse_umask};
use crate::error::{IoContext, Result, fail};
use crate::fuse::Options;
use crate::storage::Policy;
use crate::volume::Settings;

/// Show each dataset of a store as a folder of slice files
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slicefs mount scan.zarr mnt --rw --view tif")]
pub(super) struct Args {
    /// A path or URL of a store, a group, a dataset, or a folder of stores
    pub(super) source: String,
    /// An empty folder
    pub(super) mountpoint: PathBuf,
    #[command(flatten)]
    pub(super) flags: Flags,
}

#[derive(Parser, Clone, Default)]
#[command(no_binary_name = true, args_override_self = true, about = None, long_about = None)]
pub(super) struct Flags {
    /// Allow writing
    #[arg(long)]
    pub(super) rw: bool,
    /// Allow writing, and keep what is written in this folder or bucket; SOURCE is never written
    #[arg(long, value_name = "DIR")]
    edits: Option<String>,
    /// Keep the coarser levels of pyramids up to date with the finest, and make them read-only
    #[arg(long)]
    downsample: bool,
    /// View terms to apply to every dataset, such as tif or xz+tif
    #[arg(long, value_name = "TERMS")]
    view: Option<String>,
    /// Memory for voxels [default: 2G]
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

/// Options that mount(8), systemd and autofs pass to every file system, and that change nothing here.
const GENERIC: &str = "defaults auto noauto atime noatime diratime nodiratime relatime norelatime strictatime \
    nostrictatime lazytime nolazytime dev nodev suid nosuid exec noexec async user users nouser owner group \
    iversion noiversion nomand silent loud _netdev nofail nobootwait comment default_permissions \
    symfollow nosymfollow";

/// Splits at commas, except those within quotes or a view's brackets.
fn split_options(list: &str) -> impl Iterator<Item = &str> {
    let (mut in_quotes, mut in_brackets) = (false, false);
    let is_separator = move |character| {
        in_quotes ^= character == '"';
        in_brackets = character == '[' || (in_brackets && character != ']');
        character == ',' && !in_quotes && !in_brackets
    };
    list.split(is_separator).filter(|option| !option.is_empty())
}

impl Flags {
    /// The flags that `-o` spells.
    fn spelled(&self) -> Result<Self> {
        let known = Self::command();
        let known: Vec<_> = known
            .get_arguments()
            .filter_map(|flag| flag.get_long())
            .collect();
        let mut arguments: Vec<String> = Vec::new();
        for option in self.options.iter().flat_map(|list| split_options(list)) {
            let (name, value) = option.split_at(option.find('=').unwrap_or(option.len()));
            let flag = name.replace('_', "-");
            match &*flag {
                "ro" if self.rw => fail!(
                    Usage,
                    "--rw and -o ro contradict each other; give one of them"
                ),
                "ro" => arguments.retain(|argument| argument != "--rw"),
                "remount" => fail!(
                    Usage,
                    "-o remount: a mount cannot be changed; unmount it and mount it again"
                ),
                "instance-metadata" if value.is_empty() => {
                    Policy::update(|policy| policy.instance_metadata = true)
                }
                "absent-on-403" if value.is_empty() => {
                    Policy::update(|policy| policy.absent_on_403 = true)
                }
                flag if known.contains(&flag) => {
                    arguments.push(format!("--{flag}{}", value.replace('"', "")))
                }
                _ if self.is_sloppy || flag.to_ascii_lowercase().starts_with("x-") => {}
                _ if GENERIC.split(' ').any(|generic| generic == name) => {}
                _ => {
                    let distance = |known: &&&str| strsim::damerau_levenshtein(known, &flag);
                    let nearest = known
                        .iter()
                        .min_by_key(distance)
                        .filter(|known| distance(known) <= flag.len() / 2);
                    let hint = nearest
                        .map(|flag| format!("; the nearest is '{}'", flag.replace('-', "_")));
                    fail!(
                        Usage,
                        "-o: '{name}' is not an option{}; see `slicefs mount --help`",
                        hint.unwrap_or_default()
                    )
                }
            }
        }
        Self::try_parse_from(arguments).map_err(|wrong| super::usage_error(&wrong).within("-o"))
    }

    pub(super) fn plan(&self, source: String, mountpoint: PathBuf) -> Result<Plan> {
        let (flags, spelled, usual) = (self.clone(), self.spelled()?, Settings::default());
        let spill_dir = flags.spill_dir.or(spelled.spill_dir);
        let settings = Settings {
            tuning: usual.tuning,
            cache_bytes: flags
                .cache_size
                .or(spelled.cache_size)
                .unwrap_or(usual.cache_bytes),
            disk_bytes: flags
                .disk_size
                .or(spelled.disk_size)
                .unwrap_or(usual.disk_bytes),
            spill_dir: std::path::absolute(spill_dir.unwrap_or(usual.spill_dir))
                .at("--spill-dir")?,
            threads: flags
                .threads
                .or(spelled.threads)
                .map_or(usual.threads, usize::from),
            refresh: flags.refresh.or(spelled.refresh),
        };
        let share = flags.share || spelled.share;
        let usual_view = || if share { "menu" } else { "" }.to_owned();
        let edits = flags.edits.or(spelled.edits);
        let mut listed = self.options.iter().flat_map(|list| split_options(list));
        if edits.is_some() && listed.any(|option| option == "ro") {
            fail!(
                Usage,
                "--edits and -o ro contradict each other; to look at edits, give their DIR as SOURCE"
            );
        }
        let tree = crate::tree::Options {
            share,
            writable: flags.rw || spelled.rw || edits.is_some(),
            view: flags.view.or(spelled.view).unwrap_or_else(usual_view),
            downsample: flags.downsample || spelled.downsample,
            settings,
            state_dir: flags.state_dir.or(spelled.state_dir),
        };
        if tree.downsample && !tree.writable {
            fail!(
                Usage,
                "--downsample writes the coarser levels; add --rw or --edits"
            );
        }
        let options = Options {
            tree,
            allow_other: flags.allow_other || spelled.allow_other || share,
            buffered: flags.buffered || spelled.buffered,
            uid: flags.uid.or(spelled.uid),
            gid: flags.gid.or(spelled.gid),
            umask: flags.umask.or(spelled.umask),
        };
        let (log_file, is_foreground) = (
            flags.log_file.or(spelled.log_file),
            flags.foreground || spelled.foreground,
        );
        let mut policy = Policy::current();
        policy.inherit_owner = share;
        if options.allow_other {
            policy.confine_to(&source)?;
        }
        Ok(Plan {
            source,
            edits,
            mountpoint,
            options,
            log_file,
            is_foreground,
            policy,
        })
    }
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let plan = args.flags.plan(args.source, args.mountpoint)?;
    let status = plan.carry_out()?;
    if !plan.is_foreground && std::io::stdout().is_terminal() {
        print_lines(greeting(&plan.source, &plan.mountpoint))?;
    }
    Ok(status)
}

/// Mount a chunked volume for mount(8), fstab, systemd or autofs
#[derive(Parser)]
#[command(name = "mount.slicefs", version)]
#[command(
    after_help = "Example:\n  mount -t slicefs -o ro,allow_other,view=tif /data/scan.zarr /mnt/scan"
)]
pub(super) struct HelperArgs {
    /// A path or URL of a store, a group, a dataset, or a folder of stores
    source: String,
    /// An empty folder
    mountpoint: PathBuf,
    /// The flags of slicefs-mount(1), as in ro,view=tif,cache_size=2G. mount(8) passes rw unless it is given ro
    #[arg(short = 'o', value_name = "OPTIONS")]
    options: Vec<String>,
    /// Ignore unknown options
    #[arg(short = 's')]
    is_sloppy: bool,
    /// Check the options, and do not mount
    #[arg(short = 'f')]
    is_fake: bool,
    /// Ignored: there is no mtab to leave alone
    #[arg(short = 'n')]
    _no_mtab: bool,
    /// Ignored
    #[arg(short = 'v')]
    _verbose: bool,
    /// Ignored: the type is always fuse.slicefs
    #[arg(short = 't', value_name = "TYPE")]
    _type: Option<String>,
}

pub(super) fn run_helper(args: HelperArgs) -> Result<ExitCode> {
    let flags = Flags {
        options: args.options,
        is_sloppy: args.is_sloppy,
        ..Flags::default()
    };
    let plan = flags.plan(args.source, args.mountpoint)?;
    if args.is_fake {
        Ok(ExitCode::SUCCESS)
    } else {
        plan.carry_out()
    }
}
