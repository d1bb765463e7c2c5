//! Chooses how a Hadoop URL is reached: natively, through the `hadoop` command, or by its mounts.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::OnceCell;

use super::hadoop_command::HadoopCommand;
use super::hadoop_config::Site;
use super::hadoop_sink::CommandSink;
use super::hadoop_source::CommandSource;
use super::hdfs_path::normalised;
use super::hdfs_sink::NativeSink;
use super::hdfs_source::NativeSource;
use super::mount_table::MountTable;
use super::namenodes::NameNodes;
use super::sink::{Draft, Outgoing, Pace, Sink};
use super::{Body, Listing, Object, Store, viewfs};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};
use crate::data::location::{Address, Location};
use crate::data::request::Request;
use crate::data::transfer::limits::Limits;
use crate::os::host::Facts;

const CLIENT_CHOICE: &str = "TRAINIT_HDFS_CLIENT";
const KERBEROS: &str = "the cluster requires Kerberos, which a static binary cannot load";

enum Route {
    Native(Arc<NameNodes>),
    /// With the NameNodes, if they may still be asked which files are open.
    Command(Box<HadoopCommand>, Option<NameNodes>),
    Mounts(MountTable),
}

pub fn open(
    at: &Address,
    request: &Request,
    facts: &Facts,
    limits: Limits,
) -> Fallible<Box<dyn Store>> {
    let path = normalised(&at.path);
    Ok(match route(at, facts, limits)? {
        Route::Native(namenodes) => {
            let native = NativeSource::new(namenodes.clone(), path.clone(), limits);
            let command = HadoopCommand::find(at, facts, limits, KERBEROS)
                .map(|command| Box::new(CommandSource::new(command, path, None)) as _);
            Box::new(Either::<dyn Store>::new(namenodes, Box::new(native), command))
        }
        Route::Command(command, namenodes) => {
            Box::new(CommandSource::new(*command, path, namenodes))
        }
        Route::Mounts(table) => {
            viewfs::open(table, &path, |target| super::open(target, request, facts, limits))?
        }
    })
}

pub fn sink(at: &Address, facts: &Facts, limits: Limits) -> Fallible<Box<dyn Sink>> {
    let path = normalised(&at.path);
    Ok(match route(at, facts, limits)? {
        Route::Native(namenodes) => {
            let native = NativeSink::new(namenodes.clone(), path.clone(), limits);
            let command = HadoopCommand::find(at, facts, limits, KERBEROS)
                .map(|command| Box::new(CommandSink::new(command, path)) as _);
            Box::new(Either::<dyn Sink>::new(namenodes, Box::new(native), command))
        }
        Route::Command(command, _) => Box::new(CommandSink::new(*command, path)),
        Route::Mounts(table) => super::sink(&table.only_target(&path)?, facts, limits)?,
    })
}

fn route(at: &Address, facts: &Facts, limits: Limits) -> Fallible<Route> {
    let command = |why: &str, namenodes| {
        HadoopCommand::find(at, facts, limits, why)
            .map(|found| Route::Command(found.into(), namenodes))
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
        // Whoever uses the command keeps the keys of other stores where only Hadoop finds them.
        let locate = if why.is_some() { Location::Hadoop } else { viewfs::native_location };
        return match MountTable::load(&name, &normalised(&at.path), &site, locate) {
            Ok(table) => Ok(Route::Mounts(table)),
            Err(beyond_us) => command(&why.unwrap_or(beyond_us), None),
        };
    }
    let namenodes = NameNodes::new(at, site, facts, limits);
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

    fn connections(&self, allowed: usize) -> usize {
        self.native.connections(allowed)
    }

    fn silence(&self, idle_timeout: Duration) -> Duration {
        self.so_far().silence(idle_timeout)
    }
}

#[async_trait]
impl Sink for Either<dyn Sink> {
    async fn try_writing(&self) -> Fallible<()> {
        self.chosen().await?.try_writing().await
    }

    async fn stored(&self, names: &[&Path]) -> Fallible<Vec<Option<Object>>> {
        self.chosen().await?.stored(names).await
    }

    async fn holds(&self, stored: &Object, file: &Arc<Outgoing>) -> Fallible<bool> {
        self.chosen().await?.holds(stored, file).await
    }

    async fn send<'a>(
        &'a self,
        file: &Arc<Outgoing>,
        name: &Path,
        sent: &(dyn Fn(u64) + Sync),
    ) -> Fallible<Box<dyn Draft + 'a>> {
        self.chosen().await?.send(file, name, sent).await
    }

    async fn set_aside(&self, name: &Path, to: &Path) -> Fallible<()> {
        self.chosen().await?.set_aside(name, to).await
    }

    async fn remove(&self, name: &Path) -> Fallible<()> {
        self.chosen().await?.remove(name).await
    }

    fn pace(&self) -> Pace {
        self.so_far().pace()
    }
}
