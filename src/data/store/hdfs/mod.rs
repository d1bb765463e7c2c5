//! Chooses how a Hadoop URL is reached: natively, through the `hadoop` command, or by its mounts.

mod account;
mod command;
mod either;
mod faults;
mod kerberos;
mod mount_table;
mod native;
mod path;
mod rest;
mod site;
mod tokens;
mod viewfs;

use std::sync::Arc;

use self::command::program::{HadoopCommand, Why};
use self::command::sink::CommandSink;
use self::command::source::CommandSource;
use self::either::Either;
use self::mount_table::MountTable;
use self::native::file_system::FileSystem;
use self::native::namenodes::NameNodes;
use self::native::rpc::Rpc;
use self::native::sink::NativeSink;
use self::native::source::NativeSource;
use self::native::web::Web;
use self::path::normalised;
use self::site::Site;
use super::reading::Store;
use super::sink::Sink;
use super::url::{Address, StoreUrl};
use crate::base::error::Error;
use crate::data::fault::Fallible;
use crate::data::request::Request;
use crate::data::transfer::Session;

const CLIENT_CHOICE: &str = "TRAINIT_HDFS_CLIENT";

enum Route {
    Native(Arc<dyn FileSystem>),
    /// With the NameNodes, if they may still be asked which files are open.
    Command(Box<HadoopCommand>, Option<Box<NameNodes>>),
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

impl HadoopUrl {
    /// The command, if there is one, for where the native client fails.
    fn fallback(&self, session: &Session) -> Fallible<(Option<HadoopCommand>, Why)> {
        let cluster = (&self.0.scheme, &self.0.authority);
        let why: Why = session.cached(cluster, (), || Ok(Why::default()))?;
        Ok((HadoopCommand::find(&self.0, session, why.clone()).ok(), why))
    }
}

impl StoreUrl for HadoopUrl {
    fn identity(&self) -> String {
        self.0.identity()
    }

    fn open(&self, request: &Request, session: &Session) -> Fallible<Box<dyn Store>> {
        let path = normalised(&self.0.path);
        Ok(match route(self, session)? {
            Route::Native(files) => {
                let native = Box::new(NativeSource::new(files.clone(), path.clone()));
                let (command, why) = self.fallback(session)?;
                let command =
                    command.map(|it| Box::new(CommandSource::new(it.into(), path, None)) as _);
                Box::new(Either::<dyn Store>::new(files, native, command, why))
            }
            Route::Command(command, namenodes) => {
                Box::new(CommandSource::new(command.into(), path, namenodes.map(|it| *it)))
            }
            Route::Mounts(table, follow) => {
                viewfs::open(table, &path, |at| follow(at).open(request, session))?
            }
        })
    }

    fn sink(&self, session: &Session) -> Fallible<Box<dyn Sink>> {
        let path = normalised(&self.0.path);
        Ok(match route(self, session)? {
            Route::Native(files) => {
                let native = Box::new(NativeSink::new(files.clone(), path.clone()));
                let (command, why) = self.fallback(session)?;
                let command = command.map(|it| Box::new(CommandSink::new(it, path)) as _);
                Box::new(Either::<dyn Sink>::new(files, native, command, why))
            }
            Route::Command(command, _) => Box::new(CommandSink::new(*command, path)),
            Route::Mounts(table, follow) => follow(&table.only_target(&path)?).sink(session)?,
        })
    }
}

fn route(&HadoopUrl(ref at, mount_target): &HadoopUrl, session: &Session) -> Fallible<Route> {
    let facts = &session.facts;
    let command = |why: String, namenodes: Option<NameNodes>| {
        let found = HadoopCommand::find(at, session, Why::new(why.into()))?;
        Ok(Route::Command(found.into(), namenodes.map(Box::new)))
    };
    let is_web = matches!(at.scheme.as_str(), "webhdfs" | "swebhdfs");
    if !is_web && !matches!(at.scheme.as_str(), "hdfs" | "viewfs") {
        return command(format!("trainit does not itself speak {}://", at.scheme), None);
    }
    let chosen = match facts.var(CLIENT_CHOICE).map(str::trim) {
        None | Some("auto") => None,
        Some("hadoop") => Some(format!("{CLIENT_CHOICE} is `hadoop`")),
        Some(other) => {
            let error = Error::settings(format!("{CLIENT_CHOICE} is `{other}`"));
            return Err(error.hint("choose `auto` or `hadoop`").into());
        }
    };
    let has_command = HadoopCommand::program(facts).is_some();
    let site = match Site::load(facts) {
        Ok(site) => site,
        // The command reads the configuration itself, and perhaps better.
        Err(_) if chosen.is_some() => Site::default(),
        Err(error) if is_web && has_command => return command(error.message, None),
        Err(error) => return Err(error.into()),
    };
    let is_secure = site.uses_kerberos();
    let may_have_zones = has_command && (is_secure || is_web) && site.has_key_provider();
    let why = chosen.or(may_have_zones.then(|| "the cluster may have encryption zones".into()));
    if is_web {
        return match why {
            Some(why) => command(why, None),
            None => Ok(Route::Native(Arc::new(Web::new(at, &site, facts, session.limits)?))),
        };
    }
    if let Some(name) = MountTable::name_in(at, &site) {
        // Where the command is in use, only Hadoop's configuration may hold the other stores' keys.
        let is_hadoops = why.is_some() || (is_secure && has_command);
        let find: MountTarget = if is_hadoops { |_| None } else { mount_target };
        let follow =
            move |at: &Address| find(at).unwrap_or_else(|| parse(at.clone(), mount_target));
        return match MountTable::load(&name, &normalised(&at.path), &site) {
            Ok(table) => Ok(Route::Mounts(table, Box::new(follow))),
            Err(beyond_us) => command(why.unwrap_or(beyond_us), None),
        };
    }
    let namenodes = NameNodes::new(at, site, facts, session.limits);
    match why {
        Some(why) => command(why, namenodes.ok().filter(|_| !is_secure)),
        None => Ok(Route::Native(Arc::new(Rpc::new(namenodes?)))),
    }
}
