//! One operation's share of the client: its variables, limits, progress and cancellation.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::buffers::Buffers;
use super::limits::{LimitSettings, Limits};
use super::progress::Progress;
use crate::base::error::Result;
use crate::data::fault::{Fallible, Fault};
use crate::os::host::Facts;

/// Keeps HTTP clients and credentials from one operation to the next: by the hash of a value's
/// type and name, the hash of its inputs and the value.
pub(super) type Cache = Mutex<HashMap<u64, (u64, Box<dyn Any + Send>)>>;

/// Lets the nodes of a job read one revision of something that may move, such as a branch.
#[async_trait]
pub trait Agreement: Send + Sync {
    /// Gets the revision that this node has found, and returns the one for all.
    async fn settle(&self, name: &str, revision: String) -> String;
}

#[derive(Clone)]
pub struct Session {
    pub runtime: Handle,
    pub progress: Arc<Progress>,
    pub buffers: Buffers,
    pub cores: usize,
    pub facts: Arc<Facts>,
    /// The defaults, until `with_env` applies the settings.
    pub limits: Limits,
    pub agreement: Option<Arc<dyn Agreement>>,
    pub(super) settings: LimitSettings,
    pub(super) cache: Arc<Cache>,
    pub(super) cancel: CancellationToken,
}

impl Session {
    /// The same session for one source or output, with the variables that apply to it alone.
    pub fn with_env(&self, env: &[(String, String)]) -> Result<Self> {
        let facts = Arc::new(self.facts.with_env(env));
        Ok(Self { limits: self.settings.resolve(&facts, env)?, facts, ..self.clone() })
    }

    pub fn with_agreement(&self, agreement: Option<Arc<dyn Agreement>>) -> Self {
        Self { agreement, ..self.clone() }
    }

    /// What an earlier operation with the same variables made under this name, or else what `make`
    /// makes. `inputs` are the contents of the files that it is made from. A failure is not kept,
    /// as a set-up step may remove its cause. `make` must not use the cache.
    pub fn cached<T: Clone + Send + 'static>(
        &self,
        name: impl Hash,
        inputs: impl Hash,
        make: impl FnOnce() -> Fallible<T>,
    ) -> Fallible<T> {
        let mut values = self.cache.lock();
        let key = values.hasher().hash_one((TypeId::of::<T>(), name, &self.facts.env));
        let inputs = values.hasher().hash_one(inputs);
        match values.get(&key).and_then(|(made_from, it)| Some((made_from, it.downcast_ref()?))) {
            Some((made_from, value)) if *made_from == inputs => return Ok(T::clone(value)),
            // Other values may have been made from this one.
            Some(_) => values.clear(),
            None => {}
        }
        let value = make()?;
        values.insert(key, (inputs, Box::new(value.clone())));
        Ok(value)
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
