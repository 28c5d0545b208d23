//! Random numbers, for names that must not collide and for uneven pauses. They keep no secret.

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

pub(crate) fn number() -> u64 {
    // Each `RandomState` has other keys, but a forked process goes on with those of its parent.
    RandomState::new().hash_one((std::process::id(), SystemTime::now()))
}
