//! Lets a store that has only `put` stand in as a sink.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;

use super::sink::{Draft, Outgoing, Sink};
use super::{Object, Store};
use crate::data::fault::Attempt;
use crate::data::progress::Progress;

pub struct Adapter(pub Box<dyn Store>);

struct Waiting<'a>(&'a dyn Store, Arc<Outgoing>, PathBuf);

#[async_trait]
impl Sink for Adapter {
    async fn try_writing(&self) -> Attempt<()> {
        Ok(())
    }

    async fn stored(&self, names: &[&Path]) -> Attempt<Vec<Option<Object>>> {
        Ok(vec![None; names.len()])
    }

    async fn holds(&self, _: &Object, _: &Arc<Outgoing>) -> Attempt<bool> {
        Ok(false)
    }

    async fn send<'a>(
        &'a self,
        file: &Arc<Outgoing>,
        name: &Path,
        _: &(dyn Fn(u64) + Sync),
    ) -> Attempt<Box<dyn Draft + 'a>> {
        Ok(Box::new(Waiting(&*self.0, file.clone(), name.into())))
    }

    async fn set_aside(&self, _: &Path, _: &Path) -> Attempt<()> {
        Ok(())
    }

    async fn remove(&self, _: &Path) -> Attempt<()> {
        Ok(())
    }
}

#[async_trait]
impl Draft for Waiting<'_> {
    async fn publish(&mut self) -> Attempt<()> {
        self.0.put(&self.1.path, &self.2, &Progress::default()).await
    }

    async fn discard(self: Box<Self>) {}
}
