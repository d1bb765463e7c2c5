//! Chooses how a Hadoop URL is reached: natively, through the `hadoop` command, or by its mounts.

mod command;
mod faults;
mod mount_table;
mod native;
mod path;
mod site;
mod viewfs;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::OnceCell;

use self::command::program::HadoopCommand;
use self::command::sink::CommandSink;
use self::command::source::CommandSource;
use self::mount_table::MountTable;
use self::native::namenodes::NameNodes;
use self::native::sink::NativeSink;
use self::native::source::NativeSource;
use self::path::normalised;
use self::site::Site;
use super::digest::Digest;
use super::object::{Listing, Object};
use super::reading::{Body, Store};
use super::sink::{Child, Drafted, OnSent, Outgoing, Pace, Reader, Sink};
use super::url::{Address, StoreUrl};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};
use crate::data::folders::Time;
use crate::data::request::Request;
use crate::data::transfer::Session;

const CLIENT_CHOICE: &str = "TRAINIT_HDFS_CLIENT";
const KERBEROS: &str = "the cluster requires Kerberos, which a static binary cannot load";

enum Route {
    Native(Arc<NameNodes>),
    /// With the NameNodes, if they may still be asked which files are open.
    Command(Box<HadoopCommand>, Option<NameNodes>),
    Mounts(MountTable, Box<FollowMount>),
}

/// Finds the store that serves a mount's target. `None` leaves it to Hadoop.
type MountTarget = fn(&Address) -> Option<Box<dyn StoreUrl>>;

type FollowMount = dyn Fn(&Address) -> Box<dyn StoreUrl>;

#[derive(Debug)]
struct HadoopUrl(Address, MountTarget);

pub fn parse(at: Address, mount_target: MountTarget) -> Box<dyn StoreUrl> {
    Box::new(HadoopUrl(at, mount_target))
}

impl StoreUrl for HadoopUrl {
    fn identity(&self) -> String {
        self.0.identity()
    }

    fn open(&self, request: &Request, session: &Session) -> Fallible<Box<dyn Store>> {
        let path = normalised(&self.0.path);
        Ok(match route(self, session)? {
            Route::Native(namenodes) => {
                let native = NativeSource::new(namenodes.clone(), path.clone());
                let command = HadoopCommand::find(&self.0, session, KERBEROS)
                    .map(|command| Box::new(CommandSource::new(command.into(), path, None)) as _);
                Box::new(Either::<dyn Store>::new(namenodes, Box::new(native), command))
            }
            Route::Command(command, namenodes) => {
                Box::new(CommandSource::new(command.into(), path, namenodes))
            }
            Route::Mounts(table, follow) => {
                viewfs::open(table, &path, |at| follow(at).open(request, session))?
            }
        })
    }

    fn sink(&self, session: &Session) -> Fallible<Box<dyn Sink>> {
        let path = normalised(&self.0.path);
        Ok(match route(self, session)? {
            Route::Native(namenodes) => {
                let native = NativeSink { namenodes: namenodes.clone(), root: path.clone() };
                let command = HadoopCommand::find(&self.0, session, KERBEROS)
                    .map(|command| Box::new(CommandSink::new(command, path)) as _);
                Box::new(Either::<dyn Sink>::new(namenodes, Box::new(native), command))
            }
            Route::Command(command, _) => Box::new(CommandSink::new(*command, path)),
            Route::Mounts(table, follow) => follow(&table.only_target(&path)?).sink(session)?,
        })
    }
}

fn route(&HadoopUrl(ref at, mount_target): &HadoopUrl, session: &Session) -> Fallible<Route> {
    let facts = &session.facts;
    let command = |why: &str, namenodes| {
        HadoopCommand::find(at, session, why).map(|found| Route::Command(found.into(), namenodes))
    };
    if !matches!(at.scheme.as_str(), "hdfs" | "viewfs") {
        return command(&format!("trainit does not itself speak {}://", at.scheme), None);
    }
    let chosen = match facts.var(CLIENT_CHOICE).map(str::trim) {
        None | Some("auto") => None,
        Some("hadoop") => Some(format!("{CLIENT_CHOICE} is `hadoop`")),
        Some(other) => {
            let error = Error::settings(format!("{CLIENT_CHOICE} is `{other}`"));
            return Err(error.hint("choose `auto` or `hadoop`").into());
        }
    };
    // The command reads the configuration itself, and perhaps better.
    let site =
        Site::load(facts).or_else(|error| chosen.as_ref().map(|_| Site::default()).ok_or(error))?;
    let kerberos = site.uses_kerberos();
    let why = chosen.or(kerberos.then(|| KERBEROS.into()));
    if let Some(name) = MountTable::name_in(at, &site) {
        // Where the command is needed, only Hadoop's configuration may hold the other stores' keys.
        let find: MountTarget = if why.is_some() { |_| None } else { mount_target };
        let follow =
            move |at: &Address| find(at).unwrap_or_else(|| parse(at.clone(), mount_target));
        return match MountTable::load(&name, &normalised(&at.path), &site) {
            Ok(table) => Ok(Route::Mounts(table, Box::new(follow))),
            Err(beyond_us) => command(&why.unwrap_or(beyond_us), None),
        };
    }
    let namenodes = NameNodes::new(at, site, facts, session.limits);
    match why {
        Some(why) => command(&why, namenodes.ok().filter(|_| !kerberos)),
        None => Ok(Route::Native(Arc::new(namenodes?))),
    }
}

/// The native client, or the command for a cluster that turns out to need Kerberos although no
/// site configuration said so.
struct Either<T: ?Sized> {
    namenodes: Arc<NameNodes>,
    native: Box<T>,
    command: Result<Box<T>, Error>,
    needs_kerberos: OnceCell<bool>,
}

impl<T: ?Sized> Either<T> {
    fn new(namenodes: Arc<NameNodes>, native: Box<T>, command: Fallible<Box<T>>) -> Self {
        let command = command.map_err(Fault::into_error);
        Self { namenodes, native, command, needs_kerberos: OnceCell::new() }
    }

    async fn chosen(&self) -> Fallible<&T> {
        match self.needs_kerberos.get_or_try_init(|| self.namenodes.need_kerberos()).await? {
            true => self.command.as_deref().map_err(|error| error.clone().into()),
            false => Ok(&self.native),
        }
    }

    fn so_far(&self) -> &T {
        match (self.needs_kerberos.get(), &self.command) {
            (Some(true), Ok(command)) => command,
            _ => &self.native,
        }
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
        self.so_far().read(object, range).await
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
        self.chosen().await?.try_writing(folder).await
    }

    async fn stored(&self, names: &[&Path]) -> Fallible<Vec<Option<Object>>> {
        self.chosen().await?.stored(names).await
    }

    async fn holds(&self, stored: &Object, file: &Arc<Outgoing>) -> Fallible<bool> {
        self.chosen().await?.holds(stored, file).await
    }

    async fn send(
        &self,
        file: &Arc<Outgoing>,
        name: &Path,
        draft: Option<&Path>,
        sent: OnSent<'_>,
    ) -> Drafted<'_> {
        self.chosen().await?.send(file, name, draft, sent).await
    }

    async fn remove_draft(&self, draft: &Path, name: &Path) -> Fallible<()> {
        self.chosen().await?.remove_draft(draft, name).await
    }

    async fn children(&self, folder: &Path) -> Fallible<Vec<Child>> {
        self.chosen().await?.children(folder).await
    }

    async fn reader(&self) -> Fallible<Reader> {
        self.chosen().await?.reader().await
    }

    fn takes(&self, name: &Path) -> bool {
        self.so_far().takes(name)
    }

    async fn guards_names(&self) -> Fallible<bool> {
        self.so_far().guards_names().await
    }

    async fn remove_empty_folders(&self, folders: &[&Path]) {
        self.so_far().remove_empty_folders(folders).await
    }

    async fn set_aside(&self, name: &Path, to: &Path) -> Fallible<()> {
        self.chosen().await?.set_aside(name, to).await
    }

    async fn remove(&self, name: &Path) -> Fallible<()> {
        self.chosen().await?.remove(name).await
    }

    async fn date_folders(&self, folders: &[(PathBuf, Time)]) {
        self.so_far().date_folders(folders).await
    }

    fn pace(&self) -> Pace {
        self.so_far().pace()
    }
}
