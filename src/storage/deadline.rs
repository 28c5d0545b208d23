//! A short limit on waiting, for checks that the caller can do without.

use std::sync::{Arc, Weak};

/// Limits the requests of the storage handles that were made [with it](super::Storage::limited).
///
/// Each such request gives up within seconds, or at once if the server has just failed another.
/// The limit ends when this value is dropped. So a dataset that was opened during a check may be
/// kept, and its later reads wait as long as any others.
pub(crate) struct Deadline(Arc<()>);

impl Deadline {
    pub(crate) fn brief() -> Self {
        Self(Arc::new(()))
    }

    pub(super) fn watch(&self) -> DeadlineWatch {
        DeadlineWatch(Arc::downgrade(&self.0))
    }
}

/// A handle's view of its deadline. The default has none.
#[derive(Clone, Debug, Default)]
pub(super) struct DeadlineWatch(Weak<()>);

impl DeadlineWatch {
    pub(super) fn applies(&self) -> bool {
        self.0.strong_count() > 0
    }
}
