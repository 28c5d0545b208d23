//! Turns the settings into a connection to one bucket.

use std::sync::Arc;

use object_store::aws::{AmazonS3Builder, AwsAuthorizer, AwsCredential, AwsCredentialProvider};
use object_store::client::{HttpRequest, HttpRequestBody};
use object_store::gcp::{GcpCredential, GcpCredentialProvider, GoogleCloudStorageBuilder};
use object_store::list::PaginatedListStore;
use object_store::{ObjectStore, RetryConfig, StaticCredentialProvider};
use reqwest::header::{AUTHORIZATION, HeaderValue};

use super::settings::{Profile, Settings, credential, endpoint, is_plain_name};
use super::transport::{Failure, Transport};
use crate::error::{Result, error, fail};

pub(super) trait Store: ObjectStore + PaginatedListStore {}
impl<T: ObjectStore + PaginatedListStore> Store for T {}

pub(super) struct Bucket {
    pub(super) store: Box<dyn Store>,
    /// What keys are appended to.
    pub(super) url: String,
    pub(super) endpoint: Option<String>,
    pub(super) is_google: bool,
    pub(super) read_only_reason: Option<&'static str>,
    signer: Signer,
}

enum Signer {
    Anonymous,
    Aws {
        credentials: AwsCredentialProvider,
        region: String,
        requester_pays: bool,
    },
    Google(GcpCredentialProvider),
}

/// Variables that go to `object_store` as they are.
const PASSED_ON: [&str; 6] = [
    "AWS_SERVER_SIDE_ENCRYPTION",
    "AWS_SSE_KMS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_ROLE_ARN",
    "AWS_ROLE_SESSION_NAME",
    "AWS_ENDPOINT_URL_STS",
];
/// These name a container's metadata service, so they count only with `--instance-metadata`.
const CONTAINER: [&str; 3] = [
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
];

/// The transport retries, so that it knows when an upload was sent twice.
fn no_retries() -> RetryConfig {
    RetryConfig {
        max_retries: 0,
        ..Default::default()
    }
}

impl Bucket {
    pub(super) fn s3(name: &str, settings: &Settings, transport: &Transport) -> Result<Self> {
        let profile = settings.aws_profile()?;
        let setting = |variables: [&str; 2], key: &str| {
            variables
                .iter()
                .find_map(|name| settings.get(name))
                .or(profile.get(key).map(String::as_str))
        };
        let server = setting(["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url")
            .or(settings.get("AWS_ENDPOINT"));
        let server = settings
            .fixed_endpoint
            .as_ref()
            .map_or(server, Option::as_deref)
            .map(|text| endpoint(text, "AWS_ENDPOINT_URL"))
            .transpose()?;
        if server
            .as_ref()
            .is_some_and(|server| server.starts_with("http:"))
            && !settings.is_on("AWS_ALLOW_HTTP")
        {
            fail!(
                Invalid,
                "the endpoint is not encrypted; use https://, or set AWS_ALLOW_HTTP=true"
            );
        }
        let url_in = |region: &str| match &server {
            Some(server) => format!("{server}/{name}"),
            None => aws_url(name, region),
        };
        let unsigned = settings.is_on("AWS_SKIP_SIGNATURE");
        let keys = if unsigned {
            None
        } else {
            aws_keys(settings, &profile)?
        };
        let has_role = settings
            .get("AWS_WEB_IDENTITY_TOKEN_FILE")
            .and(settings.get("AWS_ROLE_ARN"))
            .is_some();
        let anonymous = unsigned || !(keys.is_some() || has_role || settings.instance_metadata);

        let configured = setting(["AWS_REGION", "AWS_DEFAULT_REGION"], "region");
        let mut region = configured.unwrap_or("us-east-1").to_owned();
        if !is_plain_name(&region) {
            fail!(
                Invalid,
                "'{region}' is not a region; correct AWS_REGION or the profile"
            );
        }
        // One's own region says nothing of where somebody else's bucket is.
        if server.is_none() || configured.is_none() {
            region = region_of(&url_in(&region), transport)?.unwrap_or(region);
        }
        let url = url_in(&region);

        let requester_pays = settings.get("AWS_REQUEST_PAYER") == Some("requester")
            || settings.is_on("AWS_REQUEST_PAYER");
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name(name)
            .with_region(&region)
            // In this style the endpoint is taken as the whole address of the bucket.
            .with_virtual_hosted_style_request(true)
            .with_endpoint(&url)
            .with_skip_signature(anonymous)
            .with_request_payer(requester_pays)
            .with_disable_bulk_delete(true)
            .with_retry(no_retries())
            .with_http_connector(transport.clone());
        for variable in PASSED_ON
            .iter()
            .chain(CONTAINER.iter().filter(|_| settings.instance_metadata))
        {
            if let (Some(value), Ok(key)) = (
                settings.get(variable),
                variable.to_ascii_lowercase().parse(),
            ) {
                builder = builder.with_config(key, value);
            }
        }
        // Given no credentials at all, the builder would fall back on instance metadata.
        let blank = || AwsCredential {
            key_id: String::new(),
            secret_key: String::new(),
            token: None,
        };
        if let Some(keys) = keys.or_else(|| anonymous.then(blank)) {
            builder = builder.with_credentials(Arc::new(StaticCredentialProvider::new(keys)));
        }
        let store = builder
            .build()
            .map_err(|cause| error!(Invalid, "{cause}; correct the AWS_ variables"))?;
        let credentials = store.credentials().clone();
        Ok(Self {
            store: Box::new(store),
            url,
            endpoint: server,
            is_google: false,
            read_only_reason: (anonymous && !unsigned).then_some(
                "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
            ),
            signer: if anonymous { Signer::Anonymous } else { Signer::Aws { credentials, region, requester_pays } },
        })
    }

    pub(super) fn gcs(name: &str, settings: &Settings, transport: &Transport) -> Result<Self> {
        const KEY_FILE: &str = "GOOGLE_APPLICATION_CREDENTIALS";
        const GOOGLE: &str = "https://storage.googleapis.com";
        let server = settings
            .fixed_endpoint
            .as_ref()
            .map_or(settings.get("GOOGLE_BASE_URL"), Option::as_deref)
            .unwrap_or(GOOGLE);
        let server = endpoint(server, "GOOGLE_BASE_URL")?;
        let unsigned = settings.is_on("GOOGLE_SKIP_SIGNATURE");
        let token = settings
            .get("GOOGLE_BEARER_TOKEN")
            .map(credential)
            .transpose()?;
        let file = settings.file(
            KEY_FILE,
            ".config/gcloud/application_default_credentials.json",
        );
        let file = file
            .filter(|path| settings.get(KEY_FILE).is_some() || path.exists())
            .unwrap_or_default();
        let has_file = !file.as_os_str().is_empty();
        let anonymous = unsigned || !(token.is_some() || has_file || settings.instance_metadata);

        let mut builder = GoogleCloudStorageBuilder::new()
            .with_bucket_name(name)
            .with_base_url(&server)
            .with_skip_signature(anonymous)
            .with_retry(no_retries())
            .with_http_connector(transport.clone());
        // Given no credentials at all, the builder would fall back on instance metadata.
        if let Some(bearer) = token.or_else(|| anonymous.then(String::new)) {
            builder =
                builder.with_credentials(Arc::new(StaticCredentialProvider::new(GcpCredential {
                    bearer,
                })));
        } else if has_file {
            builder = builder.with_application_credentials(file.to_string_lossy());
        }
        // The cause may quote the file, and the variable may hold a key where a path belongs.
        let store = builder.build().map_err(|_| {
            error!(Invalid, "Google's credentials cannot be read; set {KEY_FILE} to the path of a service account's or user's JSON file")
        })?;
        Ok(Self {
            url: format!("{server}/{name}"),
            endpoint: (server != GOOGLE).then_some(server),
            is_google: true,
            read_only_reason: (anonymous && !unsigned)
                .then_some("no credentials were found; set GOOGLE_APPLICATION_CREDENTIALS"),
            signer: if anonymous {
                Signer::Anonymous
            } else {
                Signer::Google(store.credentials().clone())
            },
            store: Box::new(store),
        })
    }

    pub(super) async fn sign(&self, request: &mut HttpRequest) -> Result<(), Failure> {
        match &self.signer {
            Signer::Anonymous => {}
            Signer::Aws {
                credentials,
                region,
                requester_pays,
            } => {
                let keys = credentials
                    .get_credential()
                    .await
                    .map_err(Failure::of_login)?;
                AwsAuthorizer::new(&keys, "s3", region)
                    .with_request_payer(*requester_pays)
                    .try_authorize(request, None)?;
            }
            Signer::Google(credentials) => {
                let token = credentials
                    .get_credential()
                    .await
                    .map_err(Failure::of_login)?;
                let value = HeaderValue::try_from(format!("Bearer {}", token.bearer));
                let value = value
                    .map_err(|_| error!(Denied, "Google's token is malformed; log in again"))?;
                request.headers_mut().insert(AUTHORIZATION, value);
            }
        }
        Ok(())
    }
}

fn aws_url(bucket: &str, region: &str) -> String {
    let domain = if region.starts_with("cn-") {
        "amazonaws.com.cn"
    } else {
        "amazonaws.com"
    };
    // Other names are no host names, or not ones that Amazon's certificate covers.
    if bucket
        .bytes()
        .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && !bucket.starts_with("xn--")
    {
        format!("https://{bucket}.s3.{region}.{domain}")
    } else {
        format!("https://s3.{region}.{domain}/{bucket}")
    }
}

fn aws_keys(settings: &Settings, profile: &Profile) -> Result<Option<AwsCredential>> {
    let names = [
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
    ];
    let mut values = names.map(|name| settings.get(name));
    if values[0].or(values[1]).is_none() {
        if let Some(key) = ["role_arn", "sso_account_id", "credential_process"]
            .iter()
            .find(|key| profile.contains_key(**key))
        {
            fail!(
                Unsupported,
                "AWS profiles with {key} are not supported; run `eval \"$(aws configure export-credentials --format env)\"`, \
                 or set AWS_SKIP_SIGNATURE=true for public data"
            );
        }
        values = names.map(|name| profile.get(&name.to_ascii_lowercase()).map(String::as_str));
    }
    match values {
        [None, None, _] => Ok(None),
        [Some(key_id), Some(secret_key), token] => Ok(Some(AwsCredential {
            key_id: credential(key_id)?,
            secret_key: secret_key.to_owned(),
            token: token.map(credential).transpose()?,
        })),
        _ => fail!(
            Invalid,
            "only one of {} and {} is set; set both or neither",
            names[0],
            names[1]
        ),
    }
}

/// S3 names a bucket's region even when it refuses or redirects the request.
fn region_of(url: &str, transport: &Transport) -> Result<Option<String>> {
    let region = transport.persist(async || {
        let request = http::Request::head(url).body(HttpRequestBody::empty())?;
        let reply = transport.exchange(request).await?;
        let region = reply
            .headers()
            .get("x-amz-bucket-region")
            .and_then(|value| value.to_str().ok());
        let region = region
            .filter(|region| is_plain_name(region))
            .map(str::to_owned);
        match transport.accept(reply).await {
            Err(failure) if failure.may_pass => Err(failure),
            _ => Ok(region),
        }
    });
    region.map_err(|failure| failure.error)
}

#[cfg(test)]
mod tests {
    #[test]
    fn buckets_that_are_no_host_names_go_in_the_path() {
        assert_eq!(
            super::aws_url("lab-1", "eu-west-1"),
            "https://lab-1.s3.eu-west-1.amazonaws.com"
        );
        assert_eq!(
            super::aws_url("lab.org", "cn-north-1"),
            "https://s3.cn-north-1.amazonaws.com.cn/lab.org"
        );
    }
}
