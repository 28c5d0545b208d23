//! Keeps the credentials of a bucket current for as long as it is open.
//!
//! An [`Issuer`] starts from the user's files each time it is asked, so a new login takes effect in
//! a running mount. Its answer is a [`Grant`]. A grant that will expire is replaced in the
//! background beforehand, and one that the server refuses is replaced at once. Only one renewal runs
//! at a time, and a failed one is not repeated for some seconds, because it may run a slow command.

mod aws;
mod command;
mod google;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use object_store::RetryConfig;
use object_store::aws::AwsCredential;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::failure::Failure;
use crate::error::{Result, error, fail};
pub(super) use aws::AwsIssuer;
pub(super) use google::GoogleIssuer;

/// How long before its expiry a grant is replaced.
const MARGIN: Duration = Duration::from_secs(300);
/// Taken for a token whose issuer does not tell us. It is renewed half way through.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(480);
/// The least time between two renewals that bring nothing usable.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// The same while the grant is still good, and may only lack the right to one object.
const PAUSE_WHILE_USABLE: Duration = Duration::from_secs(60);

pub(super) enum Secret {
    AwsKeys(AwsCredential),
    BearerToken(String),
}

pub(super) struct Issued {
    secret: Secret,
    expires: Option<SystemTime>,
}

pub(super) enum Issuer {
    Aws(AwsIssuer),
    Google(GoogleIssuer),
}

/// One answer of the issuer, and what the server has made of it.
pub(super) struct Grant {
    pub(super) secret: Result<Secret, Failure>,
    expires: Option<SystemTime>,
    was_accepted: AtomicBool,
    was_rejected: AtomicBool,
}

pub(super) struct Credentials {
    issuer: Issuer,
    latest: Mutex<Option<Latest>>,
    /// Held for the length of a renewal.
    renewal: tokio::sync::Mutex<()>,
    ever_accepted: AtomicBool,
}

struct Latest {
    grant: Arc<Grant>,
    /// When the issuer last answered.
    asked: Instant,
    /// When to ask again in the background.
    due: Option<SystemTime>,
}

impl Grant {
    fn new(issued: Result<Issued, Failure>) -> Self {
        // If a new secret looks expired, this machine's clock is wrong, and the server must judge.
        let expires = issued.as_ref().ok().and_then(|issued| issued.expires);
        Self {
            expires: expires.filter(|time| *time > SystemTime::now()),
            secret: issued
                .map(|issued| issued.secret)
                .map_err(Failure::of_login),
            was_accepted: AtomicBool::new(false),
            was_rejected: AtomicBool::new(false),
        }
    }

    pub(super) fn is_usable(&self) -> bool {
        self.secret.is_ok()
            && !self.was_rejected.load(Relaxed)
            && self.expires.is_none_or(|time| time > SystemTime::now())
    }

    fn renewal_time(&self) -> Option<SystemTime> {
        let expires = self.expires?;
        let left = expires.duration_since(SystemTime::now()).ok()?;
        Some(expires - MARGIN.min(left / 2))
    }
}

impl Credentials {
    /// The issuer is first asked for the first request.
    pub(super) fn new(issuer: Issuer) -> Arc<Self> {
        Arc::new(Self {
            issuer,
            latest: Mutex::new(None),
            renewal: tokio::sync::Mutex::new(()),
            ever_accepted: AtomicBool::new(false),
        })
    }

    /// Waits for the issuer only if it has never answered.
    pub(super) async fn current(self: &Arc<Self>) -> Arc<Grant> {
        if let Some(latest) = &mut *self.latest.lock() {
            if latest.due.is_some_and(|time| time <= SystemTime::now()) {
                latest.due = None;
                self.start_renewal(Some(latest.grant.clone()));
            }
            return latest.grant.clone();
        }
        finish(self.start_renewal(None)).await
    }

    /// A newer grant than `refused`, or that same one if it is too soon to ask again.
    ///
    /// The caller says whether its own request failed to log in, because a late answer to an
    /// earlier one may have made the grant look usable again.
    pub(super) async fn renew(
        self: &Arc<Self>,
        refused: &Arc<Grant>,
        is_login_failure: bool,
    ) -> Arc<Grant> {
        let pause = if refused.is_usable() && !is_login_failure {
            PAUSE_WHILE_USABLE
        } else if refused.was_accepted.load(Relaxed) {
            Duration::ZERO
        } else {
            PAUSE_AFTER_FAILURE
        };
        if let Some(latest) = &*self.latest.lock()
            && latest.asked.elapsed() < pause
        {
            return latest.grant.clone();
        }
        finish(self.start_renewal(Some(refused.clone()))).await
    }

    /// Takes note of the server's answer to a request that was signed with `grant`.
    pub(super) fn record(&self, grant: &Grant, failure: Option<&Failure>) {
        if failure.is_none_or(Failure::is_not_found) {
            grant.was_accepted.store(true, Relaxed);
            grant.was_rejected.store(false, Relaxed);
            self.ever_accepted.store(true, Relaxed);
        } else if failure.is_some_and(|failure| failure.is_login_failure) {
            grant.was_rejected.store(true, Relaxed);
        }
    }

    pub(super) fn ever_accepted(&self) -> bool {
        self.ever_accepted.load(Relaxed)
    }

    /// A task of its own lets the renewal finish even if the request that needed it gives up.
    fn start_renewal(self: &Arc<Self>, old: Option<Arc<Grant>>) -> JoinHandle<Arc<Grant>> {
        let credentials = self.clone();
        let started = Instant::now();
        tokio::spawn(async move { credentials.replace(old, started).await })
    }

    async fn replace(&self, old: Option<Arc<Grant>>, started: Instant) -> Arc<Grant> {
        let _only_renewal = self.renewal.lock().await;
        if let Some(latest) = &*self.latest.lock() {
            let is_old = old
                .as_ref()
                .is_some_and(|old| Arc::ptr_eq(old, &latest.grant));
            if !is_old || latest.asked > started {
                return latest.grant.clone();
            }
        }
        let issued = match &self.issuer {
            Issuer::Aws(issuer) => issuer.issue().await,
            Issuer::Google(issuer) => issuer.issue().await,
        };
        let (grant, due) = match (issued, old) {
            (Err(failure), Some(old)) if old.is_usable() => {
                log::warn!("the credentials could not be renewed: {failure}");
                (old, Some(SystemTime::now() + PAUSE_WHILE_USABLE))
            }
            (issued, _) => {
                let grant = Arc::new(Grant::new(issued));
                let due = grant.renewal_time();
                (grant, due)
            }
        };
        *self.latest.lock() = Some(Latest {
            grant: grant.clone(),
            asked: Instant::now(),
            due,
        });
        grant
    }
}

async fn finish(renewal: JoinHandle<Arc<Grant>>) -> Arc<Grant> {
    renewal.await.unwrap_or_else(|_| {
        let error = error!(Io, "the renewal was cut short; try again");
        Arc::new(Grant::new(Err(error.into())))
    })
}

/// A time as RFC 3339 writes it. If it is missing or malformed, a short life is assumed.
fn expiry(text: Option<&str>) -> Option<SystemTime> {
    match text.map(chrono::DateTime::parse_from_rfc3339) {
        Some(Ok(time)) => Some(time.into()),
        _ => Some(SystemTime::now() + ASSUMED_LIFETIME),
    }
}

/// A key or token that can go into a header. `object_store` panics on any other.
fn header_text(value: &str) -> Result<String> {
    if !value.bytes().all(|byte| byte.is_ascii_graphic()) {
        fail!(
            Invalid,
            "a key or token holds a space, a line break or a non-ASCII character; copy it again"
        );
    }
    Ok(value.to_owned())
}

/// For `object_store`, since the transport does the retrying.
fn no_retries() -> RetryConfig {
    RetryConfig {
        max_retries: 0,
        ..Default::default()
    }
}
