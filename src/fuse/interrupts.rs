//! Letting a program give up on a request that waits for a store.
//!
//! The kernel keeps a caller asleep until its request is answered, even after `kill -9`. So the
//! reply to a request that only reads is kept here while the work goes on, where an interrupt can
//! reach it. Whoever takes it first answers: the worker with its result, or the interrupt with
//! EINTR.
//!
//! Programs do not expect EINTR from a file, and in a mapping it becomes SIGBUS. So only a signal
//! that asks the program to end counts, and not a timer's or a child's.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fuser::{
    Errno, ReplyAttr, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEntry, ReplyOpen,
    Request, RequestId,
};
use parking_lot::Mutex;

use super::caller_of;
use crate::tree::Caller;

/// If the caller's signals cannot be seen, any signal ends a request that has waited this long.
const LONG_WAIT: Duration = Duration::from_millis(500);

/// A reply, until somebody takes it to answer.
pub(super) struct UnsentReply<Reply> {
    reply: Mutex<Option<Reply>>,
    /// Tells the worker that an interrupt has answered.
    abandoned: AtomicBool,
}

/// A reply of any type that has not been sent yet.
pub(super) trait Unsent: Send + Sync {
    fn fail(&self, errno: Errno);
}

macro_rules! can_fail {
    ($($reply:ty),+) => {$(
        impl Unsent for UnsentReply<$reply> {
            fn fail(&self, errno: Errno) {
                if let Some(reply) = self.reply.lock().take() {
                    self.abandoned.store(true, Relaxed);
                    reply.error(errno);
                }
            }
        }
    )+};
}

can_fail!(
    ReplyAttr,
    ReplyData,
    ReplyDirectory,
    ReplyDirectoryPlus,
    ReplyEntry,
    ReplyOpen
);

struct Waiting {
    caller: Caller,
    since: Instant,
    reply: Arc<dyn Unsent>,
}

/// The requests that can be interrupted.
#[derive(Clone, Default)]
pub(super) struct Interrupts(Arc<Mutex<HashMap<RequestId, Waiting>>>);

impl Interrupts {
    pub(super) fn allow<Reply: 'static>(
        &self,
        request: &Request,
        reply: Reply,
    ) -> Interruptible<Reply>
    where
        UnsentReply<Reply>: Unsent,
    {
        let unsent = Arc::new(UnsentReply {
            reply: Mutex::new(Some(reply)),
            abandoned: AtomicBool::new(false),
        });
        let waiting = Waiting {
            caller: caller_of(request),
            since: Instant::now(),
            reply: unsent.clone(),
        };
        self.0.lock().insert(request.request_id(), waiting);
        Interruptible {
            interrupts: self.clone(),
            id: request.request_id(),
            unsent,
        }
    }

    /// The kernel tells of a request's first signal only. EAGAIN makes fuser call again, at least
    /// once a second, until the request is answered.
    pub(super) fn interrupt(&self, id: RequestId) -> Result<(), Errno> {
        let (caller, since, reply) = match self.0.lock().get(&id) {
            Some(waiting) => (waiting.caller, waiting.since, waiting.reply.clone()),
            None => return Err(Errno::EAGAIN),
        };
        let gives_up = caller.is_told_to_end();
        if !gives_up.unwrap_or(since.elapsed() >= LONG_WAIT) {
            return Err(Errno::EAGAIN);
        }
        reply.fail(Errno::EINTR);
        Ok(())
    }
}

/// The worker's hold on a reply.
pub(super) struct Interruptible<Reply> {
    interrupts: Interrupts,
    id: RequestId,
    unsent: Arc<UnsentReply<Reply>>,
}

impl<Reply> Interruptible<Reply> {
    /// `None` if the request was interrupted. The worker then has to undo what it did for the
    /// kernel.
    pub(super) fn take(self) -> Option<Reply> {
        self.unsent.reply.lock().take()
    }

    pub(super) fn abandoned(&self) -> &AtomicBool {
        &self.unsent.abandoned
    }

    /// Adds to a reply that is built in steps. `None` if the request was interrupted.
    pub(super) fn fill<T>(&self, add: impl FnOnce(&mut Reply) -> T) -> Option<T> {
        self.unsent.reply.lock().as_mut().map(add)
    }
}

impl<Reply> Drop for Interruptible<Reply> {
    fn drop(&mut self) {
        self.interrupts.0.lock().remove(&self.id);
    }
}
