//! The way of written voxels into the store.
//!
//! 1. *Commit* (`commit`): the voxels lie in a payload file of the journal, and one entry in its log
//!    says where they belong. From then on they survive the daemon.
//! 2. *Pending* (`pending`): the commit waits on each object that it changes, and reads lay it over
//!    what is stored (`overlay`).
//! 3. *Publish* (`publish`): when an object is complete or idle, or on `sync`, it is rewritten with
//!    all the commits that wait on it (`rewrite`, `compose`, `staged`). Stale marks come before that, and
//!    `out` records after.
//! 4. *Settle*: once all its objects have it, the commit's payload is deleted.
//!
//! [`WriteBack`] is what a mount uses for all this, and `background` publishes unasked. `recovery`
//! puts the commits of a dead mount back at step 2. The library and `import` need no journal, and
//! rewrite objects at once (`direct`).
//!
//! Lock order: a dataset's `Publisher` or `Committer`; the list of `Active` datasets; a dataset's
//! `Pending`; a journal's log. None of these is taken under a lock of `Metadata`, `Records` or the
//! cache.

mod background;
mod commit;
mod compose;
mod direct;
mod overlay;
mod patch;
mod pending;
mod publish;
mod recovery;
mod rewrite;
mod staged;
mod waiting;
mod writeback;

pub(super) use commit::Committer;
pub(crate) use commit::{Commit, NewCommit};
pub(super) use direct::store;
pub(super) use overlay::Overlay;
pub(crate) use patch::Patch;
pub(super) use pending::Pending;
pub(super) use publish::Publisher;
pub(crate) use recovery::Held;
pub(crate) use writeback::WriteBack;
