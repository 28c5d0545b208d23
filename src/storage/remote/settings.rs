//! Environment variables and AWS profiles.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use url::Url;

use crate::error::{IoContext, Result, error, fail};
use crate::storage::Policy;

pub(in crate::storage) struct Settings {
    variables: HashMap<String, String>,
    pub(super) instance_metadata: bool,
    pub(super) fixed_endpoint: Option<Option<String>>,
}

const QUOTES: [char; 2] = ['"', '\''];

pub(super) type Profile = HashMap<String, String>;

impl Settings {
    pub(in crate::storage) fn new(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let variables = variables
            .into_iter()
            .map(|(name, value)| (name, value.trim().to_owned()))
            .collect();
        Self {
            variables,
            instance_metadata: Policy::current().instance_metadata,
            fixed_endpoint: None,
        }
    }

    pub(in crate::storage) fn from_environment() -> Self {
        let text = std::env::vars_os()
            .map(|(name, value)| (name.into_string().ok(), value.into_string().ok()));
        Self::new(text.filter_map(|(name, value)| name.zip(value)))
    }

    pub(in crate::storage) fn with_endpoint(mut self, endpoint: Option<String>) -> Self {
        self.variables
            .insert("AWS_ALLOW_HTTP".into(), "true".into());
        self.fixed_endpoint = Some(endpoint);
        self
    }

    /// An empty variable counts as unset.
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.variables
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    pub(super) fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| {
            matches!(
                &*value.to_ascii_lowercase(),
                "1" | "true" | "yes" | "y" | "on"
            )
        })
    }

    pub(super) fn seconds(&self, name: &str, default: f64) -> Result<Duration> {
        let seconds = self
            .get(name)
            .map_or(Ok(default), str::parse)
            .ok()
            .filter(|value| (0.0..=1e6).contains(value));
        seconds
            .map(Duration::from_secs_f64)
            .ok_or_else(|| error!(Invalid, "set {name} to a number of seconds, such as 20"))
    }

    /// The file that the variable names, or else the one at that place in the home directory.
    pub(super) fn file(&self, name: &str, in_home: &str) -> Option<PathBuf> {
        self.get(name)
            .map(PathBuf::from)
            .or_else(|| Some(PathBuf::from(self.get("HOME")?).join(in_home)))
    }

    /// The chosen profile of AWS's two files; the credentials file wins.
    pub(super) fn aws_profile(&self) -> Result<Profile> {
        let chosen = self.get("AWS_PROFILE").or(self.get("AWS_DEFAULT_PROFILE"));
        let name = chosen.unwrap_or("default");
        let (mut profile, mut services) = (None, None);
        let files = [
            ("AWS_CONFIG_FILE", ".aws/config"),
            ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials"),
        ];
        for path in files
            .iter()
            .filter_map(|(name, in_home)| self.file(name, in_home))
            .filter(|path| path.is_file())
        {
            // A comment may be in any encoding.
            let text =
                String::from_utf8_lossy(&std::fs::read(&path).at(path.display())?).into_owned();
            read_profile(&text, name, &mut profile);
            if let Some(section) = profile.as_ref().and_then(|profile| profile.get("services")) {
                read_profile(&text, &format!("services {section}"), &mut services);
            }
        }
        if profile.is_none() && chosen.is_some() {
            fail!(
                Invalid,
                "there is no AWS profile '{name}'; correct AWS_PROFILE or run `aws configure`"
            );
        }
        Ok(profile.into_iter().chain(services).flatten().collect())
    }
}

fn read_profile(text: &str, name: &str, profile: &mut Option<Profile>) {
    let (mut inside, mut block) = (false, None);
    for line in text.trim_start_matches('\u{feff}').split(['\r', '\n']) {
        let (indent, line) = (line.len() - line.trim_start().len(), line.trim());
        if let Some((section, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            let section = section.trim();
            inside = section
                .strip_prefix("profile ")
                .unwrap_or(section)
                .trim()
                .trim_matches(QUOTES)
                == name;
            block = None;
            if inside {
                profile.get_or_insert_default();
            }
        } else if inside
            && let Some((key, value)) = line
                .split_once('=')
                .filter(|_| !line.starts_with(['#', ';']))
        {
            let key = key.trim().to_ascii_lowercase();
            // A key with no value, such as `s3 =`, heads a block of one service's settings.
            block = block.filter(|(_, depth)| indent > *depth);
            // No value that is used holds a space, so what follows one is a comment.
            match value.split_whitespace().next() {
                None => block = block.or(Some((key, indent))),
                Some(value) if block.as_ref().is_none_or(|(service, _)| service == "s3") => {
                    profile
                        .get_or_insert_default()
                        .insert(key, value.trim_matches(QUOTES).to_owned());
                }
                Some(_) => {}
            }
        }
    }
}

/// Whether a bucket or region can stand in a URL as it is.
pub(super) fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

/// The server's address in the form that `object_store` can append to without a panic.
pub(super) fn endpoint(text: &str, variable: &str) -> Result<String> {
    let is_plain =
        |url: &Url| url.username().is_empty() && url.password().is_none() && url.query().is_none();
    Url::parse(text)
        .ok()
        .filter(|url| {
            matches!(url.scheme(), "http" | "https") && is_plain(url) && url.fragment().is_none()
        })
        .filter(|url| url.as_str().parse::<http::Uri>().is_ok())
        .map(|url| url.as_str().trim_end_matches('/').to_owned())
        .ok_or_else(|| {
            error!(
                Invalid,
                "write {variable} as https://HOST[:PORT], with no login or query"
            )
        })
}

/// `object_store` panics on a credential that cannot go into a header.
pub(super) fn credential(value: &str) -> Result<String> {
    if !value.bytes().all(|byte| byte.is_ascii_graphic()) {
        fail!(
            Invalid,
            "a key or token holds a space, a line break or a non-ASCII character; copy it again"
        );
    }
    Ok(value.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profiles_are_read_as_people_save_them() {
        let text = "\u{feff}[profile  lab ] # ours\r\nREGION = eu-west-1 ; near\r\n# region = x\r\nkey=a=b\r\n[labs]\r\nkey=c";
        let mut profile = None;
        read_profile(text, "other", &mut profile);
        assert_eq!(profile, None);
        read_profile(text, "lab", &mut profile);
        let profile = profile.unwrap();
        assert_eq!(
            (&*profile["region"], &*profile["key"]),
            ("eu-west-1", "a=b")
        );
    }

    #[test]
    fn a_profile_finds_its_own_endpoint_for_s3() {
        let config = tempfile::NamedTempFile::new().unwrap();
        let text = b"# caf\xe9\r[profile lab]\rregion = \"eu-west-1\"\rendpoint_url = all\rservices = ours\r\
            [services ours]\ns3 =\n  endpoint_url = 'for-s3'\nsts =\n  endpoint_url = for-sts\n";
        std::fs::write(&config, text).unwrap();
        let variables = [
            ("AWS_PROFILE", "lab"),
            ("AWS_CONFIG_FILE", config.path().to_str().unwrap()),
        ];
        let profile = Settings::new(variables.map(|(name, value)| (name.into(), value.into())))
            .aws_profile()
            .unwrap();
        assert_eq!(
            (&*profile["region"], &*profile["endpoint_url"]),
            ("eu-west-1", "for-s3")
        );
    }
}
