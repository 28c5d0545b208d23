//! `slicefs recover`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::output::{complain, print, publishing_progress};
use crate::error::{Result, fail};
use crate::fuse::handover;
use crate::volume::{Engine, Held, Settings, StateDir, WriteBack};

/// Publish the writes that a dead mount left in its journal
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slicefs recover\n  slicefs recover --apply")]
pub(super) struct Args {
    /// The state directory of that mount [default: ~/.local/state/slicefs]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Publish held writes too, over whatever was written since
    #[arg(long, conflicts_with = "discard")]
    apply: bool,
    /// Delete held writes
    #[arg(long)]
    discard: bool,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    super::logging::silence();
    let state = StateDir::new(args.state_dir.as_deref())?;
    if args.state_dir.is_some() && !state.path().is_dir() {
        fail!(
            NotFound,
            "{}: there is no such state directory; give the one that the mount used",
            state.path().display()
        );
    }
    let policy = if args.apply {
        Held::Apply
    } else if args.discard {
        Held::Discard
    } else {
        Held::Keep
    };
    handover::wait_for_unmounted(&state, None);
    let writeback = WriteBack::new(Engine::new(Settings::default()), state);
    let recovered = writeback.recover(policy, None)?;
    let published = std::thread::scope(|scope| {
        let (publisher, progress) = (scope.spawn(|| writeback.sync(None)), publishing_progress());
        while !publisher.is_finished() {
            progress(writeback.pending_objects());
            std::thread::sleep(Duration::from_millis(20));
        }
        publisher
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    writeback.close();
    for reason in &recovered.held {
        print(format_args!(
            "{}: {reason}",
            if args.discard { "discarded" } else { "held" }
        ))?;
    }
    let overtaken = recovered.overtaken();
    for reason in &overtaken {
        print(format_args!("held: {reason}"))?;
    }
    published.map_err(|error| error.within("the journal is kept, because publishing failed"))?;
    let holds_nothing = recovered.held.is_empty() && overtaken.is_empty();
    match recovered.writes.saturating_sub(overtaken.len()) {
        0 if holds_nothing => print("Nothing to recover.")?,
        count => print(format_args!(
            "Published {count} write{}.",
            if count == 1 { "" } else { "s" }
        ))?,
    };
    match policy {
        _ if holds_nothing => return Ok(ExitCode::SUCCESS),
        Held::Discard if overtaken.is_empty() => return Ok(ExitCode::SUCCESS),
        Held::Apply => complain(
            "what is still held cannot be applied; if its store or folder of edits was moved, put \
             that back and run `slicefs recover`; otherwise `slicefs recover --discard` deletes it",
        ),
        Held::Keep | Held::Discard => complain(
            "some writes are held back; run again with --apply to publish them, or --discard to delete them",
        ),
    }
    Ok(ExitCode::FAILURE)
}
