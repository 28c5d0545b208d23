//! Turns the settings into the address, the region and the credentials of one bucket.

use std::sync::Arc;

use object_store::aws::AwsAuthorizer;
use object_store::client::{HttpRequest, HttpRequestBody};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use url::Url;

use super::credentials::{AwsIssuer, Credentials, GoogleIssuer, Issuer, Secret};
use super::failure::Failure;
use super::profile::Profile;
use super::transport::{Transport, header};
use crate::error::{Result, error, fail};
use crate::storage::settings::{Endpoint, Settings};

const GOOGLE: &str = "https://storage.googleapis.com";
/// Variables, and the headers of an upload that they set.
const ENCRYPTION: [(&str, &str); 2] = [
    ("AWS_SERVER_SIDE_ENCRYPTION", "x-amz-server-side-encryption"),
    (
        "AWS_SSE_KMS_KEY_ID",
        "x-amz-server-side-encryption-aws-kms-key-id",
    ),
];

pub(super) struct Bucket {
    /// What keys are appended to.
    pub(super) url: String,
    /// The server, unless it is Amazon's or Google's own.
    pub(super) endpoint: Option<String>,
    pub(super) api: Api,
    /// `None` if every request is anonymous.
    pub(super) credentials: Option<Arc<Credentials>>,
    pub(super) read_only_reason: Option<&'static str>,
    /// Headers by which the user asks for uploads to be encrypted.
    pub(super) encryption: HeaderMap,
}

pub(super) enum Api {
    S3 {
        region: String,
        requester_pays: bool,
    },
    /// Its XML API, which is S3's but for versions, conditions and ACLs.
    Google,
}

impl Bucket {
    pub(super) fn s3(name: &str, settings: &Settings) -> Result<(Self, Transport)> {
        let profile = Profile::read(settings)?;
        let ca_bundle = settings.get("AWS_CA_BUNDLE").or(profile.get("ca_bundle"));
        let ca_bundle = ca_bundle.map(|path| settings.directory.join(path));
        let transport = Transport::for_bucket(settings, ca_bundle.as_deref())?;
        let endpoint = s3_endpoint(settings, &profile)?;
        let url_in = |region: &str| match &endpoint {
            Some(endpoint) => format!("{endpoint}/{name}"),
            None => aws_url(name, region),
        };

        let configured = settings
            .get("AWS_REGION")
            .or(settings.get("AWS_DEFAULT_REGION"))
            .or(profile.get("region"));
        let mut region = configured.unwrap_or("us-east-1").to_owned();
        if !is_plain_name(&region) {
            fail!(
                Invalid,
                "'{region}' is not a region; correct AWS_REGION or the profile"
            );
        }
        // One's own region says nothing of where somebody else's bucket is.
        if endpoint.is_none() || configured.is_none() {
            region = region_of(&url_in(&region), &transport)?.unwrap_or(region);
        }

        let (mut credentials, mut read_only_reason) = (None, None);
        if !settings.is_on("AWS_SKIP_SIGNATURE") {
            match AwsIssuer::find(settings, &profile, &region, &transport) {
                Some(issuer) => credentials = Some(Credentials::new(Issuer::Aws(issuer))),
                None => {
                    read_only_reason = Some(
                        "no credentials were found; set AWS_ACCESS_KEY_ID and \
                         AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
                    );
                }
            }
        }
        let requester_pays = settings.get("AWS_REQUEST_PAYER") == Some("requester")
            || settings.is_on("AWS_REQUEST_PAYER");
        let bucket = Self {
            url: url_in(&region),
            endpoint,
            api: Api::S3 {
                region,
                requester_pays,
            },
            credentials,
            read_only_reason,
            encryption: encryption_headers(settings)?,
        };
        Ok((bucket, transport))
    }

    pub(super) fn google(name: &str, settings: &Settings) -> Result<(Self, Transport)> {
        let transport = Transport::for_bucket(settings, None)?;
        let server = match &settings.endpoint {
            Endpoint::FromEnvironment => settings.get("GOOGLE_BASE_URL"),
            Endpoint::Recorded(endpoint) => endpoint.as_deref(),
        };
        let server = parse_endpoint(server.unwrap_or(GOOGLE), "GOOGLE_BASE_URL")?;
        let (mut credentials, mut read_only_reason) = (None, None);
        if !settings.is_on("GOOGLE_SKIP_SIGNATURE") {
            match GoogleIssuer::find(settings, &transport) {
                Some(issuer) => credentials = Some(Credentials::new(Issuer::Google(issuer))),
                None => {
                    read_only_reason =
                        Some("no credentials were found; set GOOGLE_APPLICATION_CREDENTIALS");
                }
            }
        }
        let bucket = Self {
            url: format!("{server}/{name}"),
            endpoint: (server != GOOGLE).then_some(server),
            api: Api::Google,
            credentials,
            read_only_reason,
            encryption: HeaderMap::new(),
        };
        Ok((bucket, transport))
    }

    pub(super) fn is_google(&self) -> bool {
        matches!(self.api, Api::Google)
    }

    /// `digest` is the SHA-256 of the request's body, if it has one.
    pub(super) fn sign(
        &self,
        request: &mut HttpRequest,
        secret: &Secret,
        digest: Option<&[u8]>,
    ) -> Result<(), Failure> {
        match (secret, &self.api) {
            (
                Secret::AwsKeys(keys),
                Api::S3 {
                    region,
                    requester_pays,
                },
            ) => {
                AwsAuthorizer::new(keys, "s3", region)
                    .with_request_payer(*requester_pays)
                    .try_authorize(request, digest)?;
            }
            (Secret::BearerToken(token), _) => {
                let value = HeaderValue::try_from(format!("Bearer {token}"));
                let value = value.map_err(http::Error::from)?;
                request.headers_mut().insert(AUTHORIZATION, value);
            }
            (Secret::AwsKeys(_), Api::Google) => {
                return Err(error!(Invalid, "gs:// takes no AWS keys; write s3://").into());
            }
        }
        Ok(())
    }
}

/// Whether a bucket or region can stand in a URL as it is.
pub(super) fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

fn s3_endpoint(settings: &Settings, profile: &Profile) -> Result<Option<String>> {
    let text = match &settings.endpoint {
        // The user allowed it when it was recorded, encrypted or not.
        Endpoint::Recorded(endpoint) => return Ok(endpoint.clone()),
        Endpoint::FromEnvironment => settings
            .get("AWS_ENDPOINT_URL_S3")
            .or(settings.get("AWS_ENDPOINT_URL"))
            .or(profile.get("endpoint_url"))
            .or(settings.get("AWS_ENDPOINT")),
    };
    let Some(text) = text else { return Ok(None) };
    let endpoint = parse_endpoint(text, "AWS_ENDPOINT_URL")?;
    if endpoint.starts_with("http:") && !settings.is_on("AWS_ALLOW_HTTP") {
        fail!(
            Invalid,
            "the endpoint is not encrypted; use https://, or set AWS_ALLOW_HTTP=true"
        );
    }
    Ok(Some(endpoint))
}

/// A server's address in one spelling, with no slash at its end.
fn parse_endpoint(text: &str, variable: &str) -> Result<String> {
    if let Ok(url) = Url::parse(text)
        && matches!(url.scheme(), "http" | "https")
        && url.username().is_empty()
        && url.password().is_none()
        && url.query().is_none()
        && url.fragment().is_none()
    {
        return Ok(url.as_str().trim_end_matches('/').to_owned());
    }
    fail!(
        Invalid,
        "write {variable} as https://HOST[:PORT], with no login or query"
    )
}

fn aws_url(bucket: &str, region: &str) -> String {
    let domain = if region.starts_with("cn-") {
        "amazonaws.com.cn"
    } else {
        "amazonaws.com"
    };
    // Other names are no host names, or not ones that Amazon's certificate covers.
    let is_host_name = bucket
        .bytes()
        .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    if is_host_name && !bucket.starts_with("xn--") {
        format!("https://{bucket}.s3.{region}.{domain}")
    } else {
        format!("https://s3.{region}.{domain}/{bucket}")
    }
}

fn encryption_headers(settings: &Settings) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (variable, name) in ENCRYPTION {
        if let Some(text) = settings.get(variable) {
            let value = HeaderValue::from_str(text)
                .map_err(|_| error!(Invalid, "{variable} holds a control character; correct it"))?;
            headers.insert(name, value);
        }
    }
    Ok(headers)
}

/// S3 names a bucket's region even when it refuses or redirects the request.
fn region_of(url: &str, transport: &Transport) -> Result<Option<String>> {
    let region = transport.run(async || {
        let request = http::Request::head(url).body(HttpRequestBody::empty())?;
        let reply = transport.exchange(request).await?;
        let region = header(reply.headers(), "x-amz-bucket-region");
        let region = region.filter(|name| is_plain_name(name)).map(str::to_owned);
        if !reply.status().is_success() {
            let failure = transport.failure_of(reply).await;
            if failure.may_pass {
                return Err(failure);
            }
        }
        Ok(region)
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
