//! Finds AWS keys: in the environment, a profile, a command, a web identity or the cloud machine.

use std::time::SystemTime;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential};
use serde::Deserialize;

use super::{Issued, Secret, command, expiry, header_text, no_retries};
use crate::error::{Result, error, fail};
use crate::storage::remote::failure::Failure;
use crate::storage::remote::profile::Profile;
use crate::storage::remote::transport::Transport;
use crate::storage::settings::Settings;

/// The key's id, the secret key and the session token. A profile has them in lower case.
const KEY_NAMES: [&str; 3] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
];
/// Profile keys for a role or single sign-on. They win over keys in the same profile.
const ROLE_KEYS: [&str; 4] = ["role_arn", "sso_session", "sso_account_id", "sso_start_url"];
const TOKEN_FILE: &str = "AWS_WEB_IDENTITY_TOKEN_FILE";
/// Variables that `object_store` needs to ask a token service or a container for keys.
const PASSED_ON: [&str; 6] = [
    "AWS_ROLE_ARN",
    "AWS_ROLE_SESSION_NAME",
    "AWS_ENDPOINT_URL_STS",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
];

pub(in crate::storage::remote) struct AwsIssuer {
    settings: Settings,
    region: String,
    transport: Transport,
}

/// Where the keys come from.
enum Origin<'a> {
    /// In the order of [`KEY_NAMES`].
    Keys([Option<&'a str>; 3]),
    /// The profile's `credential_process`.
    Process(&'a str),
    /// Amazon's own command, which knows every kind of profile and shares its logins with us.
    AwsCommand,
    /// A web identity, a container or a cloud machine.
    Service,
}

/// What a `credential_process` prints.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PrintedKeys {
    version: u32,
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<String>,
}

impl AwsIssuer {
    /// `None` if the user has set up no credentials.
    pub(in crate::storage::remote) fn find(
        settings: &Settings,
        profile: &Profile,
        region: &str,
        transport: &Transport,
    ) -> Option<Self> {
        origin(settings, profile)?;
        Some(Self {
            settings: settings.clone(),
            region: region.to_owned(),
            transport: transport.clone(),
        })
    }

    pub(super) async fn issue(&self) -> Result<Issued, Failure> {
        let profile = Profile::read(&self.settings)?;
        let words = match origin(&self.settings, &profile) {
            Some(Origin::Keys(keys)) => return Ok(issued(keys, None)?),
            Some(Origin::Service) => return self.ask_service().await,
            Some(Origin::Process(line)) => shlex::split(line).ok_or_else(|| {
                error!(
                    Invalid,
                    "credential_process has an unmatched quote; correct the profile"
                )
            })?,
            Some(Origin::AwsCommand) => vec![
                "aws".to_owned(),
                "configure".to_owned(),
                "export-credentials".to_owned(),
                "--format=process".to_owned(),
                format!("--profile={}", profile.name),
            ],
            None => {
                return Err(error!(Io, "the profile has no keys any more; log in again").into());
            }
        };
        let printed = command::output_of(words, self.settings.directory).await;
        let keys = printed.and_then(|printed| parse_printed(&printed));
        Ok(keys.map_err(|error| error.within(format!("the AWS profile '{}'", profile.name)))?)
    }

    async fn ask_service(&self) -> Result<Issued, Failure> {
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name("unused")
            .with_region(&self.region)
            .with_retry(no_retries())
            .with_http_connector(self.transport.clone());
        if let Some(path) = self.settings.path(TOKEN_FILE) {
            builder = builder.with_config(
                AmazonS3ConfigKey::WebIdentityTokenFile,
                path.to_string_lossy(),
            );
        }
        if let Some(endpoint) = self.settings.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") {
            builder = builder.with_metadata_endpoint(endpoint.trim_end_matches('/'));
        }
        for variable in PASSED_ON {
            if let Some(value) = self.settings.get(variable) {
                builder = builder.with_config(variable.to_ascii_lowercase().parse()?, value);
            }
        }
        let store = builder.build()?;
        let keys = store.credentials().get_credential().await?;
        let keys = [
            Some(&*keys.key_id),
            Some(&*keys.secret_key),
            keys.token.as_deref(),
        ];
        Ok(issued(keys, expiry(None))?)
    }
}

fn origin<'a>(settings: &'a Settings, profile: &'a Profile) -> Option<Origin<'a>> {
    let has_a_key = |keys: &[Option<&str>; 3]| keys[0].is_some() || keys[1].is_some();
    let in_environment = KEY_NAMES.map(|name| settings.get(name));
    let in_profile = KEY_NAMES.map(|name| profile.get(&name.to_ascii_lowercase()));
    let has_web_identity =
        settings.get(TOKEN_FILE).is_some() && settings.get("AWS_ROLE_ARN").is_some();
    if has_a_key(&in_environment) {
        Some(Origin::Keys(in_environment))
    } else if ROLE_KEYS.iter().any(|key| profile.get(key).is_some()) {
        Some(Origin::AwsCommand)
    } else if has_a_key(&in_profile) {
        Some(Origin::Keys(in_profile))
    } else if let Some(line) = profile.get("credential_process") {
        Some(Origin::Process(line))
    } else if profile.get("login_session").is_some() {
        Some(Origin::AwsCommand)
    } else if has_web_identity || settings.policy.instance_metadata {
        Some(Origin::Service)
    } else {
        None
    }
}

fn parse_printed(printed: &[u8]) -> Result<Issued> {
    // The parser's own message could quote a key.
    let Ok(keys @ PrintedKeys { version: 1, .. }) = serde_json::from_slice(printed) else {
        fail!(
            Io,
            "its command did not print keys as JSON of Version 1; run that command by hand to see why"
        );
    };
    let expires = match &keys.expiration {
        Some(text) => expiry(Some(text)),
        None => None,
    };
    let keys = [
        Some(&*keys.access_key_id),
        Some(&*keys.secret_access_key),
        keys.session_token.as_deref(),
    ];
    issued(keys, expires)
}

fn issued(keys: [Option<&str>; 3], expires: Option<SystemTime>) -> Result<Issued> {
    let [Some(key_id), Some(secret_key), token] = keys else {
        fail!(
            Invalid,
            "only one of {} and {} is set; set both or neither",
            KEY_NAMES[0],
            KEY_NAMES[1]
        );
    };
    let token = token.filter(|token| !token.is_empty());
    let secret = Secret::AwsKeys(AwsCredential {
        key_id: header_text(key_id)?,
        secret_key: secret_key.to_owned(),
        token: token.map(header_text).transpose()?,
    });
    Ok(Issued { secret, expires })
}
