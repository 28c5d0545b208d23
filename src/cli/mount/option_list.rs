//! `-o rw,cache_size=2G`: flags as mount(8) and fstab spell them.

use crate::error::{Error, Result, error, fail};

/// What mount(8), systemd and autofs pass to every file system. These change nothing here.
const GENERIC: &str = "defaults auto noauto atime noatime diratime nodiratime relatime norelatime \
    strictatime nostrictatime lazytime nolazytime dev nodev suid nosuid exec noexec async user \
    users nouser owner group iversion noiversion nomand silent loud _netdev nofail nobootwait \
    comment default_permissions symfollow nosymfollow";

#[derive(Default)]
pub(super) struct Listed {
    /// The options that are flags of `mount`, spelled as flags.
    pub(super) arguments: Vec<String>,
    pub(super) has_ro: bool,
    // These two are flags of every command, so `mount` does not list them as its own.
    pub(super) instance_metadata: bool,
    pub(super) absent_on_403: bool,
}

/// With `is_sloppy`, an option that is none of `command`'s flags is ignored.
pub(super) fn parse(lists: &[String], command: &clap::Command, is_sloppy: bool) -> Result<Listed> {
    let flags: Vec<&str> = command
        .get_arguments()
        .filter_map(clap::Arg::get_long)
        .collect();
    let mut listed = Listed::default();
    for option in lists.iter().flat_map(|list| split(list)) {
        let (name, value) = option.split_at(option.find('=').unwrap_or(option.len()));
        let flag = name.replace('_', "-");
        match flag.as_str() {
            "ro" => {
                listed.has_ro = true;
                listed.arguments.retain(|argument| argument != "--rw");
            }
            "remount" => fail!(
                Usage,
                "-o remount: a mount cannot be changed; unmount it and mount it again"
            ),
            "instance-metadata" if value.is_empty() => listed.instance_metadata = true,
            "absent-on-403" if value.is_empty() => listed.absent_on_403 = true,
            flag if flags.contains(&flag) => {
                let value = value.replace('"', "");
                listed.arguments.push(format!("--{flag}{value}"));
            }
            _ if is_sloppy || is_generic(name) => {}
            _ => return Err(unknown(name, &flags)),
        }
    }
    Ok(listed)
}

/// Splits at commas, except those within quotes or a view's brackets.
fn split(list: &str) -> impl Iterator<Item = &str> {
    let (mut in_quotes, mut in_brackets) = (false, false);
    let is_separator = move |character| {
        match character {
            '"' => in_quotes = !in_quotes,
            '[' => in_brackets = true,
            ']' => in_brackets = false,
            _ => {}
        }
        character == ',' && !in_quotes && !in_brackets
    };
    list.split(is_separator).filter(|option| !option.is_empty())
}

fn is_generic(name: &str) -> bool {
    let is_for_another_program = matches!(name.as_bytes(), [b'x' | b'X', b'-' | b'_', ..]);
    is_for_another_program || GENERIC.split(' ').any(|generic| generic == name)
}

fn unknown(name: &str, flags: &[&str]) -> Error {
    let as_flag = name.replace('_', "-");
    let distance = |flag: &str| strsim::damerau_levenshtein(flag, &as_flag);
    let mut hint = String::new();
    if let Some(nearest) = flags.iter().min_by_key(|flag| distance(flag))
        && distance(nearest) <= name.len() / 2
    {
        hint = format!("; the nearest is '{}'", nearest.replace('-', "_"));
    }
    error!(
        Usage,
        "-o: '{name}' is not an option{hint}; see `slicefs mount --help`"
    )
}
