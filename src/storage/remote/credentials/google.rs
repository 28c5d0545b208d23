//! Finds a Google access token: in the environment, by a credentials file, or from the cloud machine.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use object_store::gcp::GoogleCloudStorageBuilder;
use serde_json::{Value, json};

use super::{Issued, Secret, command, expiry, header_text, no_retries};
use crate::error::{Error, Result, error};
use crate::storage::remote::failure::Failure;
use crate::storage::remote::transport::{SMALL_REPLY_BYTES, Transport};
use crate::storage::settings::Settings;

const FILE_VARIABLE: &str = "GOOGLE_APPLICATION_CREDENTIALS";
const TOKEN_SERVICE: &str = "https://oauth2.googleapis.com/token";
const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

pub(in crate::storage::remote) struct GoogleIssuer {
    origin: Origin,
    directory: &'static Path,
    transport: Transport,
}

enum Origin {
    Token(String),
    File(PathBuf),
    CloudMachine,
}

struct Token {
    text: String,
    expires: Option<SystemTime>,
}

impl GoogleIssuer {
    /// `None` if the user has set up no credentials.
    pub(in crate::storage::remote) fn find(
        settings: &Settings,
        transport: &Transport,
    ) -> Option<Self> {
        let login = settings
            .path_or_in_home("CLOUDSDK_CONFIG", ".config/gcloud")
            .map(|folder| folder.join("application_default_credentials.json"))
            .filter(|path| path.exists());
        let origin = if let Some(token) = settings.get("GOOGLE_BEARER_TOKEN") {
            Origin::Token(token.to_owned())
        } else if let Some(path) = settings.path(FILE_VARIABLE).or(login) {
            Origin::File(path)
        } else if settings.policy.instance_metadata {
            Origin::CloudMachine
        } else {
            return None;
        };
        Some(Self {
            origin,
            directory: settings.directory,
            transport: transport.clone(),
        })
    }

    pub(super) async fn issue(&self) -> Result<Issued, Failure> {
        let token = match &self.origin {
            Origin::Token(text) => Token {
                text: text.clone(),
                expires: None,
            },
            Origin::File(path) => self.token_by_file(path).await?,
            Origin::CloudMachine => self.token_by_library(None).await?,
        };
        Ok(Issued {
            secret: Secret::BearerToken(header_text(&token.text)?),
            expires: token.expires,
        })
    }

    async fn token_by_file(&self, path: &Path) -> Result<Token, Failure> {
        let bytes = std::fs::read(path).map_err(|_| unreadable())?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let file: Value = serde_json::from_slice(text).map_err(|_| unreadable())?;
        let is_impersonating = field(&file, "type")? == "impersonated_service_account";
        let account = if is_impersonating {
            &file["source_credentials"]
        } else {
            &file
        };
        let token = match field(account, "type")? {
            "service_account" => self.token_by_library(Some(account)).await?,
            "authorized_user" => self.token_of_user(account).await?,
            // Federated identities come in many kinds, and Google's own command knows them all.
            _ => return Ok(self.token_by_gcloud().await?),
        };
        if is_impersonating {
            self.impersonate(&file, &token).await
        } else {
            Ok(token)
        }
    }

    /// Of a service account or, with none, of the cloud machine.
    async fn token_by_library(&self, account: Option<&Value>) -> Result<Token, Failure> {
        let mut builder = GoogleCloudStorageBuilder::new()
            .with_bucket_name("unused")
            .with_retry(no_retries())
            .with_http_connector(self.transport.clone());
        if let Some(account) = account {
            builder = builder.with_service_account_key(account.to_string());
        }
        let store = builder.build().map_err(|_| unreadable())?;
        let credential = store.credentials().get_credential().await?;
        Ok(Token {
            text: credential.bearer.clone(),
            expires: expiry(None),
        })
    }

    async fn token_of_user(&self, user: &Value) -> Result<Token, Failure> {
        let mut fields = vec![("grant_type", "refresh_token")];
        for name in ["client_id", "client_secret", "refresh_token"] {
            fields.push((name, field(user, name)?));
        }
        let form = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(fields)
            .finish();
        let request = http::Request::post(user["token_uri"].as_str().unwrap_or(TOKEN_SERVICE))
            .header("content-type", "application/x-www-form-urlencoded");
        let (text, reply) = self.post(request, form, "access_token").await?;
        let expires = match reply["expires_in"].as_u64() {
            Some(seconds) => SystemTime::now().checked_add(Duration::from_secs(seconds)),
            None => expiry(None),
        };
        Ok(Token { text, expires })
    }

    /// Trades the user's own token for one of the service account that `file` names.
    async fn impersonate(&self, file: &Value, own: &Token) -> Result<Token, Failure> {
        let delegates = file["delegates"].as_array().cloned().unwrap_or_default();
        let body = json!({"delegates": delegates, "scope": [SCOPE], "lifetime": "3600s"});
        let request = http::Request::post(field(file, "service_account_impersonation_url")?)
            .header("content-type", "application/json")
            .header("authorization", format!("Bearer {}", own.text));
        let (text, reply) = self.post(request, body.to_string(), "accessToken").await?;
        Ok(Token {
            text,
            expires: expiry(reply["expireTime"].as_str()),
        })
    }

    async fn token_by_gcloud(&self) -> Result<Token> {
        let words = [
            "gcloud",
            "auth",
            "application-default",
            "print-access-token",
        ];
        let printed = command::output_of(words.map(str::to_owned).into(), self.directory).await?;
        Ok(Token {
            text: String::from_utf8_lossy(&printed).trim().to_owned(),
            expires: expiry(None),
        })
    }

    /// Asks a token service. Gives the token, which is under `name`, and the whole reply.
    async fn post(
        &self,
        request: http::request::Builder,
        body: String,
        name: &str,
    ) -> Result<(String, Value), Failure> {
        const REMEDY: &str = "run `gcloud auth application-default login`";
        let mut reply = match self.transport.send(request.body(body.into())?).await {
            Err(Failure {
                status: Some(status),
                may_pass: false,
                ..
            }) => {
                return Err(
                    error!(Io, "Google's token service answered {status}; {REMEDY}").into(),
                );
            }
            reply => reply?,
        };
        let body = self.transport.body(&mut reply, SMALL_REPLY_BYTES).await?;
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        let Some(token) = reply[name].as_str() else {
            return Err(error!(Io, "Google's token service sent no token; {REMEDY}").into());
        };
        Ok((token.to_owned(), reply))
    }
}

fn field<'a>(object: &'a Value, name: &str) -> Result<&'a str> {
    object[name].as_str().ok_or_else(unreadable)
}

/// Names neither the path nor the cause: the variable may hold a key where a path belongs, and a
/// parser's message may quote the file.
fn unreadable() -> Error {
    error!(
        Invalid,
        "Google's credentials cannot be read; set {FILE_VARIABLE} to the path of a JSON key file, \
         or run `gcloud auth application-default login`"
    )
}
