//! `slicefs manuals`: man pages and shell completions, made from the definitions of the commands.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use super::Cli;
use super::mount::HelperArgs;
use crate::error::{IoContext, Result};

/// Write the man pages, and completions for bash, zsh and fish
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slicefs manuals ~/.local/share")]
pub(super) struct Args {
    /// A share folder, such as ~/.local/share or /usr/local/share
    folder: PathBuf,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    for command in cli.get_subcommands().chain([&cli]) {
        write_page(&args.folder, command.clone(), "1")?;
    }
    write_page(&args.folder, HelperArgs::command(), "8")?;
    for (shell, path) in [
        (Shell::Bash, "bash-completion/completions/slicefs"),
        (Shell::Zsh, "zsh/site-functions/_slicefs"),
        (Shell::Fish, "fish/vendor_completions.d/slicefs.fish"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::command(), "slicefs", &mut script);
        write(&args.folder.join(path), &script)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn write_page(share: &Path, command: Command, section: &str) -> Result<()> {
    let examples = command
        .get_after_help()
        .map(ToString::to_string)
        .unwrap_or_default();
    let man = Man::new(command.after_help(None))
        .section(section)
        .source(concat!("slicefs ", env!("CARGO_PKG_VERSION")));
    let path = share
        .join(format!("man/man{section}"))
        .join(man.get_filename());
    let mut page = Vec::new();
    man.render(&mut page).at(path.display())?;
    // As plain text, the examples would be run together into one paragraph.
    let mut roff = clap_mangen::roff::Roff::new();
    roff.control("SH", ["EXAMPLE"]).control("nf", []);
    for line in examples.lines().skip(1) {
        roff.text([clap_mangen::roff::roman(line.trim_start())]);
    }
    roff.control("fi", [])
        .to_writer(&mut page)
        .at(path.display())?;
    write(&path, &page)
}

fn write(path: &Path, content: &[u8]) -> Result<()> {
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder).at(folder.display())?;
    }
    std::fs::write(path, content).at(path.display())
}
