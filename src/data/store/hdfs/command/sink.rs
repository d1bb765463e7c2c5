//! Writes through the `hadoop` command. Calls that wait at the same time share a JVM.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;

use super::pool::Pool;
use super::program::{HadoopCommand, parse_row};
use super::source::CommandSource;
use super::writing::{Move, Moved, Writing};
use crate::base::error::Error;
use crate::data::fault::Fallible;
use crate::data::store::hdfs::faults::{draft_gone, in_the_way, is_in_the_way};
use crate::data::store::hdfs::path::{folder_for_draft, hidden_in, is_usable, upwards, with_slash};
use crate::data::store::object::{Object, below, split_key};
use crate::data::store::sink::{Child, Draft, Drafted, OnSent, Outgoing, Pace, Reader, Sink};
use crate::data::transfer::within;

const TRANSFERS_AT_ONCE: usize = 4;
/// In bytes. A JVM writes its files in turn and waits for each, so many are shared among several.
const COST_OF_A_FILE: u64 = 4 << 20;
const CLEARING_UP: Duration = Duration::from_secs(15);

type Named = (String, Arc<Outgoing>);

pub struct CommandSink {
    writing: Arc<Writing>,
    root: String,
    looks: Pool<String, Option<u64>>,
    comparisons: Pool<Named, bool>,
    /// Each file comes with a name for the hidden folder, and the first one's is taken.
    sends: Pool<(String, Named), (Arc<DraftFolder>, String)>,
    moves: Pool<Move, Moved>,
    removals: Pool<String, ()>,
    clearances: Pool<String, ()>,
}

/// The hidden folder of the drafts that went up together. The last of them clears it away.
struct DraftFolder {
    folder: String,
    drafts: AtomicUsize,
}

struct CommandDraft<'a> {
    sink: &'a CommandSink,
    home: Arc<DraftFolder>,
    step: Move,
    size: u64,
}

impl CommandSink {
    pub fn new(command: HadoopCommand, root: String) -> Self {
        Self {
            writing: Arc::new(Writing::new(command)),
            root,
            looks: Pool::new(1),
            comparisons: Pool::new(TRANSFERS_AT_ONCE),
            sends: Pool::new(TRANSFERS_AT_ONCE),
            moves: Pool::new(1),
            removals: Pool::new(1),
            clearances: Pool::new(1),
        }
    }

    /// Refuses a colon, for which the command would give up on all the files that share its JVM.
    fn path(&self, name: &Path) -> Fallible<String> {
        let colon = || Error::settings("Hadoop takes no `:` in a name").hint("rename it").into();
        Some(below(&self.root, name)?).filter(|path| !path.contains(':')).ok_or_else(colon)
    }

    async fn size_at(&self, path: String) -> Fallible<Option<u64>> {
        let writing = self.writing.clone();
        let look = |paths: Vec<String>| async move {
            let rows = writing.command.look_at(&paths).await?;
            Ok(paths.iter().map(|path| Ok(rows.get(path).and_then(|row| row.size))).collect())
        };
        self.looks.call(path, 0, look).await
    }

    async fn carry_out(&self, step: Move) -> Fallible<Moved> {
        let writing = self.writing.clone();
        self.moves.call(step, 0, |steps| async move { Ok(writing.move_all(steps).await) }).await
    }

    async fn leave(&self, home: &DraftFolder) {
        if home.drafts.fetch_sub(1, SeqCst) == 1 {
            self.clear_away(home.folder.clone()).await;
        }
    }

    /// What cannot be removed is hidden, and only wastes room.
    async fn clear_away(&self, hidden: String) {
        let writing = self.writing.clone();
        let remove = |folders| async move { writing.remove(&["-r"], folders).await };
        let _ = within(CLEARING_UP, self.clearances.call(hidden, 0, remove)).await;
    }
}

#[async_trait]
impl Sink for CommandSink {
    /// Tries the folders that are missing too, but inside a hidden one.
    async fn try_writing(&self, folder: &Path) -> Fallible<()> {
        let folder = self.path(folder)?;
        let paths: Vec<_> = upwards(&folder).map(String::from).collect();
        let rows = self.writing.command.look_at(&paths).await?;
        let nearest = upwards(&folder).find(|&path| rows.contains_key(path)).unwrap_or("/");
        if rows.get(nearest).is_some_and(|row| row.size.is_some()) {
            return Err(in_the_way(nearest, "file"));
        }
        let hidden = hidden_in(nearest);
        let result = self.writing.send_probe(&hidden, &folder[nearest.len()..]).await;
        self.clear_away(hidden).await;
        result
    }

    async fn stored(&self, names: &[&Path]) -> Fallible<Vec<Option<Object>>> {
        let stored = |index: usize| async move {
            // Such a name fails when its own file is sent.
            let Ok(path) = self.path(names[index]) else { return Ok(None) };
            let base = path[..path.len() - names[index].as_os_str().len()].into();
            let object = Object { name: names[index].into(), base, ..Object::default() };
            Ok(self.size_at(path).await?.map(|size| Object { size: Some(size), ..object }))
        };
        futures::future::try_join_all((0..names.len()).map(stored)).await
    }

    async fn holds(&self, stored: &Object, file: &Arc<Outgoing>) -> Fallible<bool> {
        let writing = self.writing.clone();
        let compare = |pairs| async move { writing.compare(pairs).await };
        self.comparisons.call((stored.key(), file.clone()), file.size, compare).await
    }

    async fn send(
        &self,
        file: &Arc<Outgoing>,
        name: &Path,
        draft: Option<&Path>,
        _: OnSent<'_>,
    ) -> Drafted<'_> {
        let to = self.path(name)?;
        let folder = match draft {
            // The folder of an earlier try may still be there.
            Some(draft) => format!("{}{:x}", self.path(draft)?, rand::random::<u32>()),
            None => hidden_in(folder_for_draft(&self.root, &to)),
        };
        let writing = self.writing.clone();
        let send = |files: Vec<(String, _)>| async move {
            let folder = files[0].0.clone();
            let files = files.into_iter().map(|(_, file)| file).collect();
            let drafts = writing.send(&folder, files).await?;
            let home = DraftFolder { folder, drafts: drafts.iter().flatten().count().into() };
            let home = Arc::new(home);
            Ok(drafts.into_iter().map(|path| Ok((home.clone(), path?))).collect())
        };
        let question = (folder, (split_key(&to).1.to_owned(), file.clone()));
        let (home, from) = self.sends.call(question, file.size + COST_OF_A_FILE, send).await?;
        Ok(Box::new(CommandDraft {
            sink: self,
            home,
            step: Move { from, to, replaces: true },
            size: file.size,
        }))
    }

    async fn remove_draft(&self, draft: &Path, _name: &Path) -> Fallible<()> {
        self.clear_away(self.path(draft)?).await;
        Ok(())
    }

    async fn children(&self, folder: &Path) -> Fallible<Vec<Child>> {
        let (command, folder) = (&self.writing.command, self.path(folder)?);
        let output = match command.run(&["-ls"], command.literals([&folder])).await {
            Err(fault) if fault.is_about_data() || is_in_the_way(&fault) => Vec::new(),
            output => output?,
        };
        let output = String::from_utf8_lossy(&output);
        // A file lists as itself.
        let rows = output.lines().filter_map(parse_row).filter(|(path, _)| *path != folder);
        let rows = rows.map(|(path, row)| (split_key(path).1.into(), row.size.is_none()));
        Ok(rows.map(|(name, is_folder)| Child { name, is_folder }).collect())
    }

    async fn reader(&self) -> Fallible<Reader> {
        let store = CommandSource::new(self.writing.command.clone(), self.root.clone(), None);
        Ok(Reader {
            store: Box::new(store),
            base: with_slash(&self.root).into(),
            has_ranges: false,
        })
    }

    fn takes(&self, name: &Path) -> bool {
        is_usable(name)
    }

    async fn remove_empty_folders(&self, folders: &[&Path]) {
        let folders: Vec<_> = folders.iter().filter_map(|folder| self.path(folder).ok()).collect();
        let _ = self.writing.remove_empty_folders(&folders).await;
    }

    async fn set_aside(&self, name: &Path, to: &Path) -> Fallible<()> {
        let (from, to) = (below(&self.root, name)?, below(&self.root, to)?);
        self.carry_out(Move { from, to, replaces: true }).await.map(drop)
    }

    async fn remove(&self, name: &Path) -> Fallible<()> {
        let writing = self.writing.clone();
        let remove = |paths| async move { writing.remove(&[], paths).await };
        match self.removals.call(below(&self.root, name)?, 0, remove).await {
            Err(fault) if is_in_the_way(&fault) => Ok(()),
            result => result,
        }
    }

    /// Each file that goes in turn costs a JVM.
    fn pace(&self) -> Pace {
        Pace { at_once: 256, one_by_one: 2, ..Pace::USUAL }
    }
}

impl CommandDraft<'_> {
    async fn rename(&self, replaces: bool) -> Fallible<bool> {
        match self.sink.carry_out(Move { replaces, ..self.step.clone() }).await? {
            Moved::Now => {}
            Moved::Taken => return Ok(false),
            // An earlier call may have succeeded, and only its answer been lost.
            Moved::Gone { size_at_target } if size_at_target == Some(self.size) => {}
            Moved::Gone { .. } => return Err(draft_gone(&self.step.from)),
        }
        self.sink.leave(&self.home).await;
        Ok(true)
    }
}

#[async_trait]
impl Draft for CommandDraft<'_> {
    async fn publish(&mut self) -> Fallible<()> {
        self.rename(true).await.map(drop)
    }

    async fn publish_if_free(&mut self) -> Fallible<bool> {
        match self.rename(false).await {
            Err(fault) if is_in_the_way(&fault) => Ok(false),
            result => result,
        }
    }

    async fn discard(self: Box<Self>) {
        self.sink.leave(&self.home).await;
    }
}
