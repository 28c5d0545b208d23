//! The environment variables and the policy under which a storage is opened.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use super::Policy;
use crate::error::{Result, error};

/// The daemon leaves its working directory, but renews credentials from files that were named
/// relative to it.
static FIRST_DIRECTORY: LazyLock<PathBuf> =
    LazyLock::new(|| std::env::current_dir().unwrap_or_default());

#[derive(Clone)]
pub(super) struct Settings {
    variables: HashMap<String, String>,
    /// What relative paths in the variables start from.
    pub(super) directory: &'static Path,
    pub(super) policy: Policy,
    pub(super) endpoint: Endpoint,
}

/// Which server holds a bucket.
#[derive(Clone)]
pub(super) enum Endpoint {
    FromEnvironment,
    /// As in a [`super::Location`]: `None` is Amazon's or Google's own.
    Recorded(Option<String>),
}

impl Settings {
    pub(super) fn new(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let variables = variables
            .into_iter()
            .map(|(name, value)| (name, value.trim().to_owned()))
            .collect();
        Self {
            variables,
            directory: &FIRST_DIRECTORY,
            policy: Policy::current(),
            endpoint: Endpoint::FromEnvironment,
        }
    }

    pub(super) fn from_environment() -> Self {
        let mut variables = Vec::new();
        for (name, value) in std::env::vars_os() {
            if let (Ok(name), Ok(value)) = (name.into_string(), value.into_string()) {
                variables.push((name, value));
            }
        }
        Self::new(variables)
    }

    /// An empty variable counts as unset.
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        let value = self.variables.get(name)?;
        (!value.is_empty()).then_some(value)
    }

    pub(super) fn is_on(&self, name: &str) -> bool {
        let value = self.get(name).unwrap_or_default().to_ascii_lowercase();
        matches!(&*value, "1" | "true" | "yes" | "y" | "on")
    }

    /// Whether the user vouches that nothing else writes to the store.
    pub(super) fn is_single_writer(&self) -> bool {
        self.is_on("SLICEFS_SINGLE_WRITER")
    }

    pub(super) fn seconds(&self, name: &str, default: f64) -> Result<Duration> {
        match self.get(name).map_or(Ok(default), str::parse) {
            Ok(seconds) if (0.0..=1e6).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
            _ => Err(error!(
                Invalid,
                "set {name} to a number of seconds, such as 20"
            )),
        }
    }

    /// The absolute path that a variable names.
    pub(super) fn path(&self, name: &str) -> Option<PathBuf> {
        Some(self.directory.join(self.get(name)?))
    }

    /// The path that a variable names, or else that place in the home directory.
    pub(super) fn path_or_in_home(&self, name: &str, in_home: &str) -> Option<PathBuf> {
        self.path(name)
            .or_else(|| Some(self.path("HOME")?.join(in_home)))
    }
}
