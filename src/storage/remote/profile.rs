//! The chosen profile of `~/.aws/config` and `~/.aws/credentials`.

use std::collections::HashMap;

use crate::error::{IoContext, Result, fail};
use crate::storage::settings::Settings;

const QUOTES: [char; 2] = ['"', '\''];
/// The keys whose values may hold spaces. After any other value, a space starts a comment.
const WHOLE_LINE_KEYS: [&str; 2] = ["credential_process", "ca_bundle"];

type Section = HashMap<String, String>;

pub(super) struct Profile {
    pub(super) name: String,
    values: Section,
}

impl Profile {
    /// Reads both files afresh. Where they disagree, the credentials file wins.
    pub(super) fn read(settings: &Settings) -> Result<Self> {
        let chosen = settings
            .get("AWS_PROFILE")
            .or(settings.get("AWS_DEFAULT_PROFILE"));
        let name = chosen.unwrap_or("default");
        let mut profile: Option<Section> = None;
        let mut services = Section::new();
        for (variable, in_home) in [
            ("AWS_CONFIG_FILE", ".aws/config"),
            ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials"),
        ] {
            let path = settings.path_or_in_home(variable, in_home);
            let Some(path) = path.filter(|path| path.is_file()) else {
                continue;
            };
            let bytes = std::fs::read(&path).at(path.display())?;
            // A comment may be in any encoding.
            let text = String::from_utf8_lossy(&bytes);
            if let Some(section) = read_section(&text, name) {
                profile.get_or_insert_default().extend(section);
            }
            if let Some(title) = profile.as_ref().and_then(|values| values.get("services"))
                && let Some(section) = read_section(&text, &format!("services {title}"))
            {
                services.extend(section);
            }
        }
        if profile.is_none() && chosen.is_some() {
            fail!(
                Invalid,
                "there is no AWS profile '{name}'; correct AWS_PROFILE or run `aws configure`"
            );
        }
        let mut values = profile.unwrap_or_default();
        values.extend(services);
        Ok(Self {
            name: name.to_owned(),
            values,
        })
    }

    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }
}

/// The values under `[name]` or `[profile name]`; `None` if there is no such heading.
///
/// A key with no value, such as `s3 =`, heads an indented block of one service's settings. Those of
/// `s3` count as the section's own, and the others are left out.
pub(super) fn read_section(text: &str, name: &str) -> Option<Section> {
    let mut section = None;
    let mut is_inside = false;
    // The service and the indentation of the key that heads the current block.
    let mut block: Option<(String, usize)> = None;
    for line in text.trim_start_matches('\u{feff}').split(['\r', '\n']) {
        let indent = line.len() - line.trim_start().len();
        let line = line.trim();
        if let Some((title, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            let title = title.trim();
            let title = title.strip_prefix("profile ").unwrap_or(title);
            is_inside = title.trim().trim_matches(QUOTES) == name;
            block = None;
            if is_inside && section.is_none() {
                section = Some(Section::new());
            }
            continue;
        }
        if !is_inside || line.starts_with(['#', ';']) {
            continue;
        }
        let (Some(values), Some((key, value))) = (&mut section, line.split_once('=')) else {
            continue;
        };
        let key = key.trim().to_ascii_lowercase();
        block = block.filter(|(_, depth)| indent > *depth);
        let Some(first_word) = value.split_whitespace().next() else {
            block = block.or(Some((key, indent)));
            continue;
        };
        if block.as_ref().is_some_and(|(service, _)| service != "s3") {
            continue;
        }
        let value = if WHOLE_LINE_KEYS.contains(&&*key) {
            value.trim()
        } else {
            first_word.trim_matches(QUOTES)
        };
        values.insert(key, value.to_owned());
    }
    section
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profiles_are_read_as_people_save_them() {
        let text = "\u{feff}[profile  lab ] # ours\r\nREGION = eu-west-1 ; near\r\n# region = x\r\n\
            key=a=b\r\ncredential_process = \"/my tools/get\" --as 'me'\r\n[labs]\r\nkey=c";
        assert_eq!(read_section(text, "other"), None);
        let section = read_section(text, "lab").unwrap();
        assert_eq!(section["region"], "eu-west-1");
        assert_eq!(section["key"], "a=b");
        assert_eq!(section["credential_process"], "\"/my tools/get\" --as 'me'");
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
        let settings = Settings::new(variables.map(|(name, value)| (name.into(), value.into())));
        let profile = Profile::read(&settings).unwrap();
        assert_eq!(profile.get("region"), Some("eu-west-1"));
        assert_eq!(profile.get("endpoint_url"), Some("for-s3"));
    }
}
