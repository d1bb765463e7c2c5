//! Runs operations on one shared runtime, which exists only while it is in use.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::runtime::{Builder, Runtime};
use tokio_util::sync::CancellationToken;

use super::limits::LimitSettings;
use super::progress::{Progress, Shown};
use super::session::{Cache, Session};
use crate::base::error::{Context, Result};
use crate::data::fault::{Fallible, Fault};
use crate::os::host::Facts;

/// How long the runtime and its connections wait for another operation.
const LINGER: Duration = Duration::from_secs(2);

/// Each detached operation holds it for reading, until its thread has cleared up.
static UNDER_WAY: tokio::sync::RwLock<()> = tokio::sync::RwLock::const_new(());

#[derive(Default)]
pub struct Engine {
    pub shown: Shown,
    facts: Arc<Facts>,
    settings: LimitSettings,
    cache: Arc<Cache>,
    /// A flag, as the cache may be locked by a thread that waits for a volume.
    are_credentials_stale: AtomicBool,
    /// Each running operation holds a clone.
    runtime: Mutex<Option<Arc<Runtime>>>,
    operation_ended: Condvar,
}

impl Engine {
    pub fn new(facts: &Facts, settings: LimitSettings) -> Self {
        Self { facts: facts.clone().into(), settings, ..Self::default() }
    }

    pub fn facts(&self) -> Arc<Facts> {
        self.facts.clone()
    }

    /// The next operation starts by looking for credentials again.
    pub fn forget_credentials(&self) {
        self.are_credentials_stale.store(true, Relaxed);
    }

    /// Runs `work` on a thread of its own, and cancels it if the future is dropped.
    pub async fn detach<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Session) -> Fallible<T> + Send + 'static,
    ) -> Result<T> {
        let (engine, cancel) = (self.clone(), CancellationToken::new());
        let _cancel_on_drop = cancel.clone().drop_guard();
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let under_way = UNDER_WAY.read().await;
        let thread = move || {
            let result = engine.operate(cancel, work);
            let succeeded = result.is_ok();
            if !succeeded {
                // Libraries may have left tasks running, which only the runtime's end stops.
                engine.retire_after(Duration::ZERO);
            }
            drop(under_way);
            release_heap();
            // Nobody listens after a cancellation.
            let _ = sender.send(result);
            if succeeded {
                engine.retire_after(LINGER);
            }
            drop(engine);
            release_heap();
        };
        let builder = std::thread::Builder::new().name("data".into());
        builder.spawn(thread).or_infrastructure("cannot start a thread")?;
        receiver.await.or_infrastructure("the transfer ended abnormally")?
    }

    /// Runs one operation on this thread.
    pub fn run<T>(
        self,
        cancel: CancellationToken,
        work: impl FnOnce(&Session) -> Fallible<T>,
    ) -> Result<T> {
        let result = self.operate(cancel, work);
        self.retire_after(Duration::ZERO);
        result
    }

    fn operate<T>(
        &self,
        cancel: CancellationToken,
        work: impl FnOnce(&Session) -> Fallible<T>,
    ) -> Result<T> {
        prepare_heap();
        if self.are_credentials_stale.swap(false, Relaxed) {
            self.cache.lock().clear();
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let runtime = self.runtime(cores)?;
        let _context = runtime.enter();
        let session = Session {
            runtime: runtime.handle().clone(),
            progress: Progress::new(self.shown.clone()).into(),
            buffers: Default::default(),
            cores,
            facts: self.facts.clone(),
            limits: LimitSettings::default().resolve(&Facts::default(), &[])?,
            agreement: None,
            settings: self.settings,
            cache: self.cache.clone(),
            cancel,
        };
        work(&session).map_err(Fault::into_error).inspect_err(|_| self.forget_credentials())
    }

    fn runtime(&self, cores: usize) -> Result<Arc<Runtime>> {
        let mut current = self.runtime.lock();
        if let Some(runtime) = &*current {
            return Ok(runtime.clone());
        }
        let runtime = Builder::new_multi_thread()
            .worker_threads(cores.clamp(2, 16))
            .thread_name("data-net")
            .enable_all()
            .build()
            .or_infrastructure("cannot start the transfer's threads")?;
        Ok(current.insert(runtime.into()).clone())
    }

    /// Ends the runtime if it is still idle after `linger`. If another operation ends meanwhile,
    /// its thread takes this task over.
    fn retire_after(&self, linger: Duration) {
        let mut current = self.runtime.lock();
        self.operation_ended.notify_all();
        if !linger.is_zero() && !self.operation_ended.wait_for(&mut current, linger).timed_out() {
            return;
        }
        // Under the lock, so that no new operation picks up a connection that is being closed.
        if let Some(idle) =
            current.take_if(|it| Arc::strong_count(it) == 1).and_then(Arc::into_inner)
        {
            // Only a name look-up can take longer, and its thread ends by itself.
            idle.shutdown_timeout(Duration::from_millis(200));
        }
    }
}

/// Gives cancelled operations a moment to withdraw what they had half sent.
pub async fn let_cancelled_clear_up() {
    // After that, the leftovers only waste room.
    let _ = tokio::time::timeout(Duration::from_secs(1), UNDER_WAY.write()).await;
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
pub fn release_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: both calls take the allocator's lock, and touch only memory that is free.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 128 << 10);
        libc::malloc_trim(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::transfer::limits::CONNECTIONS;

    #[tokio::test]
    async fn operations_share_a_runtime_until_one_fails() {
        let engine = Arc::new(Engine::new(&Facts::default(), LimitSettings::default()));
        // Stands for an operation that is still running.
        let held = engine.runtime(2).unwrap();
        assert_eq!(engine.detach(|session| Ok(session.runtime.id())).await, Ok(held.handle().id()));
        let left_running = held.spawn(std::future::pending::<()>());
        engine.detach(|_| Err::<(), _>(Fault::Cancelled)).await.unwrap_err();
        assert!(!left_running.is_finished());
        drop(held);
        engine.detach(|_| Err::<(), _>(Fault::Cancelled)).await.unwrap_err();
        assert!(left_running.await.unwrap_err().is_cancelled());
    }

    #[tokio::test]
    async fn credentials_are_kept_until_an_operation_fails_or_they_are_forgotten() {
        let engine = Arc::new(Engine::new(&Facts::default(), LimitSettings::default()));
        let find = async |new: u8| engine.detach(move |it| it.cached((), (), || Ok(new))).await;
        assert_eq!([find(1).await, find(2).await], [Ok(1), Ok(1)]);
        engine.forget_credentials();
        assert_eq!([find(3).await, find(4).await], [Ok(3), Ok(3)]);
        engine.detach(|_| Err::<(), _>(Fault::Cancelled)).await.unwrap_err();
        assert_eq!(find(5).await, Ok(5));
    }

    #[test]
    fn a_sources_variable_overrules_the_setting_which_overrules_the_inherited_one() {
        let var = |value: &str| vec![(CONNECTIONS.into(), value.into())];
        for (connections, own, found) in
            [(None, vec![], 1), (Some(2), vec![], 2), (Some(2), var("3"), 3)]
        {
            let settings = LimitSettings { connections, ..LimitSettings::default() };
            let engine = Engine::new(&Facts::default().with_env(&var("1")), settings);
            let limits =
                engine.run(Default::default(), |session| Ok(session.with_env(&own)?.limits));
            assert_eq!(limits.unwrap().connections, found);
        }
    }
}
