//! Runs operations on a checkpoint's URL, each on the threads of the node's client.

use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;

use super::download::{self, Damage, Wanted};
use super::history::{self, History};
use super::objects::Objects;
use super::together::{Local, Locals, source_id};
use crate::base::error::{Error, Result};
use crate::base::secret::redact_url;
use crate::data::fault::{Fallible, Fault};
use crate::data::generation::Generation;
use crate::data::location::Location;
use crate::data::names::Name;
use crate::data::share::Sharing;
use crate::data::store::Object;
use crate::data::transfer::Engine;

#[derive(Clone)]
pub struct Vault {
    engine: Arc<Engine>,
    /// `None` for a path, which other nodes read no more slowly.
    sharing: Option<Arc<Sharing>>,
    url: String,
    /// Fit for a log.
    pub name: String,
    /// The same for the same place, however it was signed.
    pub identity: String,
    history: Arc<tokio::sync::Mutex<History>>,
    pub run: String,
}

/// What a job finds at its URL.
#[derive(Default)]
pub struct Found {
    /// `None` also if it is damaged, and another has been asked for.
    pub latest: Option<Generation>,
    pub latest_number: Option<u64>,
    /// The generation that was asked for by its number.
    pub asked: Option<Generation>,
}

impl Vault {
    pub fn new(engine: Arc<Engine>, sharing: Option<Arc<Sharing>>, url: &str) -> Result<Self> {
        let location = Location::parse(url)?;
        let sharing = sharing.filter(|it| it.is_on() && location.path().is_none());
        let (identity, history) = (location.identity(), History::new());
        let (run, history) = (history.run.clone(), Arc::new(history.into()));
        Ok(Self { engine, sharing, url: url.into(), name: redact_url(url), identity, history, run })
    }

    /// With `patience` it gives up that soon and logs nothing, for a caller that tries again.
    pub async fn with<T: Send + 'static>(
        &self,
        patience: Option<Duration>,
        work: impl AsyncFnOnce(&Objects) -> Fallible<T> + Send + 'static,
    ) -> Result<T> {
        let url = self.url.clone();
        let run = move |session: &_| {
            let objects = Objects::open(session, &url, patience)?;
            session.block_on(work(&objects))
        };
        self.engine.detach(run).await
    }

    pub async fn with_history<T: Send + 'static>(
        &self,
        patience: Option<Duration>,
        work: impl AsyncFnOnce(&Objects, &mut History) -> Fallible<T> + Send + 'static,
    ) -> Result<T> {
        let history = self.history.clone();
        self.with(patience, async move |objects| work(objects, &mut *history.lock().await).await)
            .await
    }

    pub async fn try_out(&self) -> Result<()> {
        let tried = self.with(None, async |objects| objects.try_out().await).await;
        tried.map_err(|why| why.context(format_args!("cannot keep checkpoints at {}", self.name)))
    }

    /// Reads the latest generation, and the one that is `asked` for. Unless it `needs_latest`, that
    /// one may be damaged. `fence` is as for `History::open`.
    pub async fn open(&self, asked: Option<u64>, needs_latest: bool, fence: bool) -> Result<Found> {
        let name = self.name.clone();
        let open = async move |objects: &Objects, history: &mut History| {
            let (taken, mut found) = (history.open(objects, fence).await?, Found::default());
            let read = async |number| match history::read(objects, number).await {
                Err(Fault::Fatal(why))
                    if why.hint.is_none() && Fault::Fatal(why.clone()).is_about_data() =>
                {
                    let sound = history::sound_before(objects, number, &[]).await?;
                    Err(Fault::Fatal(damaged(&name, number, &why.message, sound)))
                }
                read => read
                    .map_err(|fault| fault.context(format_args!("generation {number} at {name}"))),
            };
            for &number in taken.iter().rev() {
                match read(number).await {
                    Ok(None) => continue,
                    Err(fault) if !needs_latest && fault.is_about_data() => {}
                    latest => found.latest = latest?,
                }
                found.latest_number = Some(number);
                break;
            }
            if let Some(number) = asked {
                found.asked = if taken.contains(&number) { read(number).await? } else { None };
                if found.asked.is_none() {
                    return Err(absent(objects, &name, number, &taken).await.into());
                }
            }
            Ok(found)
        };
        self.with_history(None, open).await
    }

    pub async fn fetch(&self, wanted: Vec<Wanted>) -> Result<Vec<Damage>> {
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let (url, doing) = (self.url.clone(), format!("checkpoint: fetching from {}", self.name));
        let bytes = ByteSize(wanted.iter().map(|file| file.size).sum());
        let (sharing, source) = (self.sharing.clone(), source_id(&self.identity));
        let fetch = move |session: &crate::data::transfer::Session| {
            let _report = session.progress.report(doing, bytes.as_u64());
            download::run(session, &url, &wanted, sharing.as_deref().map(|it| (it, source)))
        };
        self.engine.detach(fetch).await
    }

    pub fn expects_latecomers(&self) -> bool {
        self.sharing.as_ref().is_some_and(|sharing| sharing.expects_latecomers())
    }

    /// Lets other nodes restore these files from this one.
    pub fn offer(&self, files: Vec<Local>) {
        if let Some(sharing) = &self.sharing {
            let object = |name, size| Object { name, size: Some(size), ..Object::default() };
            sharing.offer(source_id(&self.identity), Box::new(Locals::new(files, object)));
        }
    }

    /// The error for a generation whose objects at `keys` are damaged.
    pub async fn damaged(&self, number: u64, how: &str, keys: Vec<Name>) -> Error {
        let sound = self.with(None, async move |it| history::sound_before(it, number, &keys).await);
        damaged(&self.name, number, how, sound.await.ok().flatten())
    }
}

fn damaged(url: &str, number: u64, how: &str, sound: Option<u64>) -> Error {
    Error::data(format!("generation {number} at {url} is damaged: {how}")).hint(match sound {
        Some(sound) => format!("go on from the one before it with `--resume {sound}`"),
        None => "no earlier generation is complete; repair it, or start anew with `--resume none`"
            .into(),
    })
}

async fn absent(objects: &Objects, url: &str, number: u64, taken: &[u64]) -> Error {
    let mut kept = Vec::new();
    for &other in taken.iter().rev().take(10) {
        if let Ok(Some(_)) = history::read(objects, other).await {
            kept.push(other.to_string());
        }
    }
    Error::data(format!("{url} has no generation {number}")).hint(match kept.is_empty() {
        true => "it has none at all: check the URL, or drop --resume".into(),
        false => format!("the newest that --resume can take are {}", kept.join(", ")),
    })
}
