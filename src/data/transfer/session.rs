//! The threads and the runtime of one transfer. They exist only while it lasts.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;

use super::buffers::Buffers;
use super::limits::Limits;
use super::progress::Progress;
use crate::base::error::{Context, Result};
use crate::data::fault::{Fallible, Fault};
use crate::os::host::Facts;

/// Each detached transfer holds it for reading, until its thread has cleared up.
static UNDER_WAY: tokio::sync::RwLock<()> = tokio::sync::RwLock::const_new(());

#[derive(Clone)]
pub struct Session {
    pub runtime: Handle,
    pub progress: Arc<Progress>,
    pub buffers: Buffers,
    pub cores: usize,
    pub limits: Limits,
    cancel: CancellationToken,
}

/// Runs `work` on a thread of its own, and cancels it if the future is dropped.
pub async fn detach<T: Send + 'static>(
    work: impl FnOnce(&Session) -> Fallible<T> + Send + 'static,
) -> Result<T> {
    let cancel = CancellationToken::new();
    let _cancel_on_drop = cancel.clone().drop_guard();
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let under_way = UNDER_WAY.read().await;
    std::thread::Builder::new()
        .name("data".into())
        .spawn(move || {
            let result = run(cancel, work);
            drop(under_way);
            release_heap();
            // Nobody listens after a cancellation.
            let _ = sender.send(result);
        })
        .or_infrastructure("cannot start a thread")?;
    receiver.await.or_infrastructure("the transfer ended abnormally")?
}

/// Gives cancelled transfers a moment to withdraw what they had half sent.
pub async fn let_cancelled_clear_up() {
    // After that, the leftovers only waste room.
    let _ = tokio::time::timeout(Duration::from_secs(1), UNDER_WAY.write()).await;
}

/// Runs `work` on this thread.
pub fn run<T>(cancel: CancellationToken, work: impl FnOnce(&Session) -> Fallible<T>) -> Result<T> {
    prepare_heap();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = Builder::new_multi_thread()
        .worker_threads(cores.clamp(2, 16))
        .thread_name("data-net")
        .enable_all()
        .build()
        .or_infrastructure("cannot start the transfer's threads")?;
    let session = Session {
        runtime: runtime.handle().clone(),
        progress: Arc::default(),
        buffers: Buffers::default(),
        cores,
        limits: Limits::from(&Facts::default())?,
        cancel,
    };
    let result = {
        let _context = runtime.enter();
        work(&session)
    };
    // Only a name look-up can take longer, and its thread ends by itself.
    runtime.shutdown_timeout(Duration::from_millis(200));
    result.map_err(Fault::into_error)
}

impl Session {
    /// The same session, under the limits that these variables set.
    pub fn limited_by(&self, facts: &Facts) -> Result<Self> {
        Ok(Self { limits: Limits::from(facts)?, ..self.clone() })
    }

    pub fn check(&self) -> Fallible<()> {
        if self.cancel.is_cancelled() { Err(Fault::Cancelled) } else { Ok(()) }
    }

    pub fn block_on<T>(&self, work: impl Future<Output = Fallible<T>>) -> Fallible<T> {
        self.runtime.block_on(self.cancel.run_until_cancelled(work)).ok_or(Fault::Cancelled)?
    }

    /// Calls `work` for each item on up to `threads` threads, each with a state of its own.
    /// The first failure stops the others.
    pub fn for_each<T: Sync, S>(
        &self,
        items: &[T],
        threads: usize,
        state: impl Fn() -> Fallible<S> + Sync,
        work: impl Fn(&Session, &mut S, &T) -> Fallible<()> + Sync,
    ) -> Fallible<()> {
        let session = Self { cancel: self.cancel.child_token(), ..self.clone() };
        let (next, first_fault) = (AtomicUsize::new(0), Mutex::new(None));
        let take_turns = || {
            let mut state = state()?;
            while let Some(item) = items.get(next.fetch_add(1, Relaxed)) {
                session.check()?;
                work(&session, &mut state, item)?;
            }
            Ok(())
        };
        let worker = || {
            if let Err(fault) = take_turns() {
                first_fault.lock().get_or_insert(fault);
                session.cancel.cancel();
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..threads.min(items.len()) {
                // Under a limit on threads, those that did start share the work.
                let _ = std::thread::Builder::new().spawn_scoped(scope, worker);
            }
            worker();
        });
        first_fault.into_inner().map_or(Ok(()), Err)
    }
}

/// Keeps freed buffers while a transfer lasts, in the one arena that can be trimmed completely.
fn prepare_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt only sets the allocator's parameters, under its lock.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 16 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
    }
}

/// The supervisor lives for days after staging, and should not keep the memory.
fn release_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: both calls take the allocator's lock, and touch only memory that is free.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 128 << 10);
        libc::malloc_trim(0);
    }
}
