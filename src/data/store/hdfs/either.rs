//! The native client, or the `hadoop` command where that turns out to be needed.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use tokio::sync::OnceCell;

use super::command::program::Why;
use super::faults::is_beyond_us;
use super::native::file_system::FileSystem;
use crate::data::fault::{Fallible, Fault};
use crate::data::folders::Time;
use crate::data::store::digest::Digest;
use crate::data::store::object::{Listing, Object};
use crate::data::store::reading::{Body, Store};
use crate::data::store::sink::{Child, Drafted, OnSent, Outgoing, Pace, Reader, Sink};

pub struct Either<T: ?Sized> {
    files: Arc<dyn FileSystem>,
    native: Box<T>,
    command: Option<Box<T>>,
    /// Is set when the native client has failed, and is shared by all who use this cluster.
    why: Why,
    /// The choice. A source keeps it, as the two list files differently.
    uses_command: OnceCell<bool>,
}

impl<T: ?Sized> Either<T> {
    pub fn new(
        files: Arc<dyn FileSystem>,
        native: Box<T>,
        command: Option<Box<T>>,
        why: Why,
    ) -> Self {
        Self { files, native, command, why, uses_command: OnceCell::new() }
    }

    fn has_fallback(&self) -> bool {
        self.command.is_some() && self.files.may_need_java()
    }

    async fn chosen(&self) -> Fallible<&T> {
        let choose = || async {
            if self.why.get().is_none() {
                match self.files.connect().await {
                    // An outage is no reason to change, and by now the command may have no ticket.
                    Err(fault @ Fault::Retryable(_)) if self.files.has_connected() => {
                        return Err(fault);
                    }
                    Err(fault) if self.has_fallback() => _ = self.why.set(fault.to_string()),
                    connected => connected?,
                }
            }
            Ok::<_, Fault>(self.why.get().is_some())
        };
        self.uses_command.get_or_try_init(choose).await?;
        Ok(self.so_far())
    }

    fn so_far(&self) -> &T {
        match (self.uses_command.get(), &self.command) {
            (Some(true), Some(command)) => command,
            _ => &self.native,
        }
    }

    /// Notes a fault that calls for the command, such as an encryption zone's, and says if it does.
    fn watcher(&self) -> impl Fn(&Fault) -> bool + Clone + Send + use<T> {
        let why = self.has_fallback().then(|| self.why.clone());
        move |fault| {
            let why = why.as_ref().filter(|_| is_beyond_us(fault));
            why.map(|why| why.get_or_init(|| fault.to_string())).is_some()
        }
    }
}

impl Either<dyn Sink> {
    /// A sink may change its way between two files.
    fn current(&self) -> &dyn Sink {
        self.why.get().and(self.command.as_deref()).unwrap_or(&*self.native)
    }

    async fn connected(&self) -> Fallible<&dyn Sink> {
        self.chosen().await.map(|_| self.current())
    }
}

#[deny(clippy::missing_trait_methods)]
#[async_trait]
impl Store for Either<dyn Store> {
    async fn list(&self) -> Fallible<Listing> {
        self.chosen().await?.list().await
    }

    async fn expect(&self, objects: &[&Object]) -> Fallible<()> {
        self.so_far().expect(objects).await
    }

    async fn read(&self, object: &Object, range: Range<u64>) -> Fallible<Body> {
        // The source is then opened and listed again.
        let calls_for_command = self.watcher();
        let sort = move |fault| if calls_for_command(&fault) { Fault::Changed } else { fault };
        Ok(self.so_far().read(object, range).await.map_err(&sort)?.map_err(sort).boxed())
    }

    async fn confirm(&self, object: &Object) -> Fallible<()> {
        self.so_far().confirm(object).await
    }

    async fn confirm_all(&self, objects: &[Object]) -> Fallible<()> {
        self.so_far().confirm_all(objects).await
    }

    fn open_local(&self, object: &Object) -> Fallible<Option<File>> {
        self.so_far().open_local(object)
    }

    fn is_encoded(&self, object: &Object) -> bool {
        self.so_far().is_encoded(object)
    }

    fn is_streamed(&self, object: &Object) -> bool {
        self.so_far().is_streamed(object)
    }

    fn time(&self, object: &Object) -> Option<Time> {
        self.so_far().time(object)
    }

    fn digest(&self, object: &Object) -> Option<Digest> {
        self.so_far().digest(object)
    }

    fn refuse_to_overwrite(&self, path_in_dest: &Path) -> Fallible<()> {
        self.so_far().refuse_to_overwrite(path_in_dest)
    }

    fn connections(&self, allowed: usize) -> usize {
        self.native.connections(allowed)
    }

    fn silence(&self, idle_timeout: Duration) -> Duration {
        self.so_far().silence(idle_timeout)
    }
}

#[deny(clippy::missing_trait_methods)]
#[async_trait]
impl Sink for Either<dyn Sink> {
    async fn try_writing(&self, folder: &Path) -> Fallible<()> {
        match self.connected().await?.try_writing(folder).await {
            Err(fault) if self.watcher()(&fault) => self.current().try_writing(folder).await,
            result => result,
        }
    }

    async fn stored(&self, names: &[&Path]) -> Fallible<Vec<Option<Object>>> {
        self.connected().await?.stored(names).await
    }

    async fn holds(&self, stored: &Object, file: &Arc<Outgoing>) -> Fallible<bool> {
        self.connected().await?.holds(stored, file).await
    }

    async fn send(
        &self,
        file: &Arc<Outgoing>,
        name: &Path,
        draft: Option<&Path>,
        sent: OnSent<'_>,
    ) -> Drafted<'_> {
        match self.connected().await?.send(file, name, draft, sent).await {
            Err(fault) if self.watcher()(&fault) => {
                self.current().send(file, name, draft, sent).await
            }
            result => result,
        }
    }

    async fn remove_draft(&self, draft: &Path, name: &Path) -> Fallible<()> {
        self.connected().await?.remove_draft(draft, name).await
    }

    async fn children(&self, folder: &Path) -> Fallible<Vec<Child>> {
        self.connected().await?.children(folder).await
    }

    async fn reader(&self) -> Fallible<Reader> {
        self.connected().await?.reader().await
    }

    fn takes(&self, name: &Path) -> bool {
        self.current().takes(name)
    }

    async fn guards_names(&self) -> Fallible<bool> {
        self.current().guards_names().await
    }

    async fn remove_empty_folders(&self, folders: &[&Path]) {
        self.current().remove_empty_folders(folders).await
    }

    async fn set_aside(&self, name: &Path, to: &Path) -> Fallible<()> {
        self.connected().await?.set_aside(name, to).await
    }

    async fn remove(&self, name: &Path) -> Fallible<()> {
        self.connected().await?.remove(name).await
    }

    async fn date_folders(&self, folders: &[(PathBuf, Time)]) {
        self.current().date_folders(folders).await
    }

    fn pace(&self) -> Pace {
        self.current().pace()
    }
}
