//! The command line. Exit status: 0 done, 1 failed, 2 wrong usage.

mod cat;
mod control;
mod create;
mod daemon;
mod demo;
mod design;
mod doctor;
mod downsample;
mod edits;
mod greeting;
mod import;
mod info;
mod logging;
mod manuals;
mod mount;
mod output;
mod prometheus;
mod recover;
mod run;
mod status;
mod tiles;
mod units;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use clap::error::ErrorKind;

use crate::error::{Error, Kind, Result, error};
use crate::storage::Policy;

/// Mounts chunked volumes (Zarr, HDF5, Imaris, N5, WKW and others) as folders of slice files
#[derive(Parser)]
#[command(name = "slicefs", version, after_help = "Example:\n  slicefs demo")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// If a bucket has no other credentials, ask the cloud machine's metadata service for them
    #[arg(long, global = true, display_order = 100)]
    instance_metadata: bool,
    /// Take a server's 403 to mean that a chunk is absent, for buckets that may be read but not listed
    #[arg(long, global = true, display_order = 101)]
    absent_on_403: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    Mount(mount::Args),
    Unmount(control::UnmountArgs),
    Sync(control::SyncArgs),
    Status(status::Args),
    Recover(recover::Args),
    Run(run::Args),
    Info(info::Args),
    Cat(cat::Args),
    Tiles(tiles::Args),
    Create(create::Args),
    Import(import::Args),
    Downsample(downsample::Args),
    Edits(edits::Args),
    Demo(demo::Args),
    Doctor(doctor::Args),
    Manuals(manuals::Args),
}

fn run(cli: Cli) -> Result<ExitCode> {
    Policy::update(|policy| {
        policy.instance_metadata = cli.instance_metadata;
        policy.absent_on_403 = cli.absent_on_403;
    });
    match cli.command {
        Command::Mount(args) => mount::run(args),
        Command::Unmount(args) => control::unmount(args),
        Command::Sync(args) => control::sync(args),
        Command::Status(args) => status::run(args),
        Command::Recover(args) => recover::run(args),
        Command::Run(args) => run::run(args),
        Command::Info(args) => info::run(args),
        Command::Cat(args) => cat::run(args),
        Command::Tiles(args) => tiles::run(args),
        Command::Create(args) => create::run(args),
        Command::Import(args) => import::run(args),
        Command::Downsample(args) => downsample::run(args),
        Command::Edits(args) => edits::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Manuals(args) => manuals::run(args),
    }
}

/// The `slicefs` binary. This is not part of the library's interface.
#[doc(hidden)]
pub fn main() -> ExitCode {
    tune_process();
    logging::start();
    let mut arguments = std::env::args_os().map(PathBuf::from);
    let program = arguments.next().unwrap_or_default();
    let outcome = match program.file_name().and_then(OsStr::to_str) {
        Some(daemon::NAME) => daemon::run(arguments.next().unwrap_or_default()),
        Some("mount.slicefs" | "mount.fuse.slicefs") => parse().and_then(mount::run_helper),
        _ => parse().and_then(run),
    };
    outcome.unwrap_or_else(|error| {
        output::complain(&error);
        ExitCode::from(if error.kind() == Kind::Usage { 2 } else { 1 })
    })
}

/// Exits after printing the help or the version, if that was asked for.
fn parse<Arguments: Parser>() -> Result<Arguments> {
    Arguments::try_parse().map_err(|wrong| {
        if !wrong.use_stderr()
            || wrong.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
        {
            wrong.exit()
        }
        let mut words = std::env::args_os().skip(1);
        if words.next().is_some_and(|word| word == "run") && !words.any(|word| word == "--") {
            return error!(
                Usage,
                "put -- before the command: slicefs run SOURCE [OPTIONS] -- COMMAND..."
            );
        }
        usage_error(&wrong)
    })
}

/// What clap has to say, on one line like every other message.
fn usage_error(wrong: &clap::Error) -> Error {
    let text = wrong.to_string();
    let mut causes = Vec::new();
    for paragraph in text.trim_start_matches("error: ").split("\n\n") {
        if paragraph.starts_with("Usage:") || paragraph.starts_with("For more") {
            break;
        }
        let words: Vec<&str> = paragraph.split_whitespace().collect();
        causes.push(words.join(" "));
    }
    error!(Usage, "{}; see --help", causes.join("; "))
}

fn tune_process() {
    use rustix::process::{Resource, getrlimit, setrlimit};
    // Each file that is being written through the mount takes a descriptor here too.
    let mut descriptors = getrlimit(Resource::Nofile);
    let wanted = descriptors.maximum.min(Some(1 << 16));
    descriptors.current = descriptors.current.max(wanted);
    let _ = setrlimit(Resource::Nofile, descriptors);
    // A write past `ulimit -f` then fails, and does not kill the process. A handler, unlike an
    // ignored signal, is not inherited by the command of `run`.
    let _ = signal_hook::flag::register(libc::SIGXFSZ, Default::default());
    crate::budget::tune_allocator();
}
