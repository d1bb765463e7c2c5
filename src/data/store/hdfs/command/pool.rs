//! Lets calls that wait at the same time share one run of the `hadoop` command.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinSet;

use crate::data::fault::{Fallible, Fault};

/// Calls are gathered until none has come for this long. A JVM takes far longer to start.
const LULL: Duration = Duration::from_millis(40);
const MOST_CALLS: usize = 500;
/// A larger run saves little more of the JVM's start, and makes small files wait for large ones.
const MOST_BYTES: u64 = 256 << 20;

/// An answer to each question of a run, or a failure for all.
pub type Answers<A> = Fallible<Vec<Fallible<A>>>;

pub struct Pool<Q, A> {
    waiting: Arc<Mutex<VecDeque<Call<Q, A>>>>,
    runs: Arc<Semaphore>,
    /// Dropping them kills their commands.
    tasks: Mutex<JoinSet<()>>,
}

struct Call<Q, A> {
    question: Q,
    bytes: u64,
    caller: oneshot::Sender<Fallible<A>>,
}

impl<Q: Send + 'static, A: Send + 'static> Pool<Q, A> {
    pub fn new(runs_at_once: usize) -> Self {
        let runs = Arc::new(Semaphore::new(runs_at_once));
        Self { waiting: Arc::default(), runs, tasks: Mutex::default() }
    }

    /// `run` gets the questions of any callers.
    pub async fn call<F>(
        &self,
        question: Q,
        bytes: u64,
        run: impl FnOnce(Vec<Q>) -> F + Send + 'static,
    ) -> Fallible<A>
    where
        F: Future<Output = Answers<A>> + Send,
    {
        let (caller, answer) = oneshot::channel();
        self.waiting.lock().push_back(Call { question, bytes, caller });
        let (waiting, runs) = (self.waiting.clone(), self.runs.clone());
        while self.tasks.lock().try_join_next().is_some() {}
        // A task of its own, so that a caller who gives up does not take the others along.
        self.tasks.lock().spawn(async move {
            let _run = runs.acquire().await;
            let (questions, callers) = gather(&waiting).await;
            if questions.is_empty() {
                return;
            }
            let answers =
                run(questions).await.unwrap_or_else(|fault| for_all(&fault, callers.len()));
            for (caller, answer) in callers.into_iter().zip(answers) {
                let _ = caller.send(answer);
            }
        });
        answer.await.map_err(|_| Fault::Cancelled)?
    }
}

async fn gather<Q, A>(
    waiting: &Mutex<VecDeque<Call<Q, A>>>,
) -> (Vec<Q>, Vec<oneshot::Sender<Fallible<A>>>) {
    let mut seen = 0;
    while seen < MOST_CALLS && waiting.lock().len() > seen {
        seen = waiting.lock().len();
        tokio::time::sleep(LULL).await;
    }
    let mut waiting = waiting.lock();
    waiting.retain(|call| !call.caller.is_closed());
    let mut total = 0;
    let fitting = waiting.iter().take(MOST_CALLS).take_while(|call| {
        total += call.bytes;
        total <= MOST_BYTES
    });
    let count = fitting.count().max(1).min(waiting.len());
    waiting.drain(..count).map(|call| (call.question, call.caller)).unzip()
}

pub fn for_all<A>(fault: &Fault, count: usize) -> Vec<Fallible<A>> {
    (0..count).map(|_| Err(fault.clone())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_run_outlasts_its_caller_but_not_the_pool() {
        let (pool, (running, mut signs)) = (Pool::<(), ()>::new(1), tokio::sync::mpsc::channel(1));
        let run = |_| async move {
            running.send(()).await.unwrap();
            std::future::pending().await
        };
        tokio::select! { _ = pool.call((), 0, run) => panic!(), _ = signs.recv() => {} }
        tokio::task::yield_now().await;
        assert!(!signs.is_closed());
        drop(pool);
        assert_eq!(signs.recv().await, None);
    }
}
