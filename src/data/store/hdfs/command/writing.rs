//! The steps of an upload as runs of `hadoop fs`, each for many files.

use std::collections::{HashMap, HashSet};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::{StreamExt, stream};
use indexmap::IndexMap;
use parking_lot::Mutex;

use super::pool::{Answers, for_all};
use super::program::{ARGUMENTS_AT_ONCE, HadoopCommand, escaped};
use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::store::hdfs::faults::{folder_gone, in_the_way, judge};
use crate::data::store::hdfs::path::parent;
use crate::data::store::object::split_key;
use crate::data::store::sink::Outgoing;
use crate::data::transfer::buffers::read_fully;

/// An upload slower than this, in bytes a second, counts as stalled.
const SLOWEST_UPLOAD: u64 = 256 << 10;
const FOLDERS_AT_ONCE: usize = 4;
/// Hadoop asks five times whether a file is complete, each time waiting twice as long: 12 s in all.
/// Ten times makes it 7 minutes.
const PATIENT_CLOSE: &str = "-Ddfs.client.block.write.locateFollowingBlock.retries=10";
const LONGEST_CLOSE: Duration = Duration::from_secs(7 * 60);

pub struct Writing {
    pub command: Arc<HadoopCommand>,
    folders_made: Mutex<HashSet<String>>,
    /// Until the command or the file system has objected.
    keeps_times: AtomicBool,
}

#[derive(Clone)]
pub struct Move {
    pub from: String,
    pub to: String,
    pub replaces: bool,
}

#[derive(Clone, Copy)]
pub enum Moved {
    Now,
    /// It may not replace what is there.
    Taken,
    Gone {
        size_at_target: Option<u64>,
    },
}

impl Writing {
    pub fn new(command: HadoopCommand) -> Self {
        Self { command: command.into(), folders_made: Mutex::default(), keeps_times: true.into() }
    }

    /// Copies files into the new folder `hidden`, each under the name given with it if that can be.
    /// Returns where each is.
    pub async fn send(&self, hidden: &str, files: Vec<(String, Arc<Outgoing>)>) -> Answers<String> {
        self.make_folders([parent(hidden)]).await?;
        let links = tempfile::tempdir().writing(std::env::temp_dir())?;
        let places = link(links.path(), &files).writing(links.path())?;
        let drafts: Vec<_> = places.iter().map(|place| format!("{hidden}/{place}")).collect();
        let time = time_to_copy(files.len(), files.iter().map(|(_, file)| file.size).sum());
        let Err(fault) = self.copy_folder(links.path(), hidden, time).await else {
            return Ok(drafts.into_iter().map(Ok).collect());
        };
        // The command goes on after a file has failed, and names a file only when it is whole.
        let rows = self.command.look_at(&drafts).await.unwrap_or_default();
        if rows.is_empty() {
            // The first error is the one to report.
            let _ = self.remove(&["-r"], vec![hidden.into()]).await;
        }
        let arrived =
            |draft| if rows.contains_key(&draft) { Ok(draft) } else { Err(fault.clone()) };
        Ok(drafts.into_iter().map(arrived).collect())
    }

    /// Writes one byte below `folders` in the new folder `hidden`.
    pub async fn send_probe(&self, hidden: &str, folders: &str) -> Fallible<()> {
        let local = tempfile::tempdir().writing(std::env::temp_dir())?;
        let folder = local.path().join(folders.trim_start_matches('/'));
        std::fs::create_dir_all(&folder).writing(&folder)?;
        std::fs::write(folder.join("probe"), "\n").writing(&folder)?;
        self.copy_folder(local.path(), hidden, time_to_copy(1, 1)).await
    }

    async fn copy_folder(&self, local: &Path, to: &str, time: Duration) -> Fallible<()> {
        let from = format!("file://{}", escaped(&local.to_string_lossy()));
        let (paths, dated) = (vec![from, self.command.literal(to)], self.keeps_times.load(Relaxed));
        let result = self.copy(paths.clone(), dated, time).await;
        if result.is_err() && dated && !self.keeps_times.load(Relaxed) {
            // A second copy would land inside the first.
            self.remove(&["-r"], vec![to.into()]).await?;
            return self.copy(paths, false, time).await;
        }
        result
    }

    /// `-put -p` would set the owner too, which only a superuser may.
    async fn copy(&self, paths: Vec<String>, dated: bool, time: Duration) -> Fallible<()> {
        let verb = [PATIENT_CLOSE, "-cp", "-f", "-pt"];
        let judge = |stderr: &str| {
            let objections = ["option -pt", "`-pt'", "Access time", "setTimes"];
            if dated && objections.iter().any(|words| stderr.contains(words)) {
                self.keeps_times.store(false, Relaxed);
                return Fault::Retryable("times cannot be kept there".into());
            }
            judge(stderr)
        };
        let verb = &verb[..verb.len() - usize::from(!dated)];
        self.command.start(verb, paths, time)?.output(judge).await.map(drop)
    }

    async fn make_folders(&self, folders: impl IntoIterator<Item = &str>) -> Fallible<()> {
        let is_new = |folder: &&str| *folder != "/" && !self.folders_made.lock().contains(*folder);
        let folders: HashSet<_> = folders.into_iter().filter(is_new).collect();
        if !folders.is_empty() {
            self.command.run(&["-mkdir", "-p"], self.command.literals(&folders)).await?;
            self.folders_made.lock().extend(folders.into_iter().map(String::from));
        }
        Ok(())
    }

    /// One run moves any number of files, if they go into one folder and keep their names.
    pub async fn move_all(&self, moves: Vec<Move>) -> Vec<Fallible<Moved>> {
        let mut groups = IndexMap::<&str, Vec<usize>>::new();
        for (index, step) in moves.iter().enumerate() {
            groups.entry(step.target()).or_default().push(index);
        }
        // If one of them cannot be made, each group finds out for itself.
        let folders: Vec<_> = moves.iter().map(|step| parent(&step.to)).collect();
        let _ = self.make_folders(folders).await;
        let moves = &moves;
        let run = |indices: Vec<usize>| async move {
            let group: Vec<_> = indices.iter().map(|&index| &moves[index]).collect();
            let results = self.move_group(&group).await;
            indices.into_iter().zip(results.unwrap_or_else(|fault| for_all(&fault, group.len())))
        };
        let groups: Vec<_> = groups.into_values().collect();
        let runs = stream::iter(groups).map(run).buffer_unordered(FOLDERS_AT_ONCE);
        let mut results: Vec<_> = runs.collect::<Vec<_>>().await.into_iter().flatten().collect();
        results.sort_by_key(|(index, _)| *index);
        results.into_iter().map(|(_, result)| result).collect()
    }

    async fn move_group(&self, group: &[&Move]) -> Answers<Moved> {
        let (folder, target) = (parent(&group[0].to), group[0].target());
        let paths = |moves: &[&Move]| {
            self.command.literals(moves.iter().map(|step| &*step.from).chain([target]))
        };
        self.make_folders([folder]).await?;
        // Under another name a file might be moved into a folder of that name, so look first.
        let mut failure = None;
        if target != group[0].to {
            match self.command.run(&["-mv"], paths(group)).await {
                Ok(_) => return Ok(group.iter().map(|_| Ok(Moved::Now)).collect()),
                Err(fault) => failure = Some(fault),
            }
        }
        let both_ends: Vec<_> =
            group.iter().flat_map(|it| [it.from.clone(), it.to.clone()]).collect();
        let rows = self.command.look_at(&both_ends).await?;
        let (mut results, mut replacing) = (HashMap::new(), HashMap::<bool, Vec<&Move>>::new());
        for &step in group {
            let result = match (rows.get(&step.from), rows.get(&step.to), &failure) {
                (None, to, _) => Ok(Moved::Gone { size_at_target: to.and_then(|row| row.size) }),
                (_, None, Some(fault)) if fault.is_about_data() => {
                    self.folders_made.lock().remove(folder);
                    Err(folder_gone())
                }
                (_, Some(_), _) if !step.replaces => Ok(Moved::Taken),
                (_, None, Some(fault)) => Err(fault.clone()),
                (_, None, None) => {
                    self.command.run(&["-mv"], paths(&[step])).await.map(|_| Moved::Now)
                }
                (_, Some(to), _) if to.size.is_none() => Err(in_the_way(&step.to, "folder")),
                (from, to, _) => {
                    // Staging knows a version by its time and size, so these must not stay the same.
                    let dated = from != to && self.keeps_times.load(Relaxed);
                    replacing.entry(dated).or_default().push(step);
                    continue;
                }
            };
            results.insert(&step.from, result);
        }
        // `-mv` replaces nothing. `-cp -f` does, once the new file is whole beside the old.
        for (dated, steps) in replacing {
            let bytes = steps.iter().filter_map(|step| rows.get(&step.from)?.size).sum();
            let result = self.copy(paths(&steps), dated, time_to_copy(steps.len(), bytes)).await;
            let result = result.map(|()| Moved::Now);
            results.extend(steps.into_iter().map(|step| (&step.from, result.clone())));
        }
        let result = |step: &&Move| results.get(&step.from).cloned().unwrap_or(Err(Fault::Changed));
        Ok(group.iter().map(result).collect())
    }

    pub async fn remove(&self, options: &[&str], paths: Vec<String>) -> Answers<()> {
        let verb = [&["-rm", "-f", "-skipTrash"], options].concat();
        self.command.run(&verb, self.command.literals(&paths)).await?;
        Ok(paths.iter().map(|_| Ok(())).collect())
    }

    pub async fn remove_empty_folders(&self, folders: &[String]) -> Fallible<()> {
        self.folders_made.lock().clear();
        for folders in folders.chunks(ARGUMENTS_AT_ONCE) {
            let verb = ["-rmdir", "--ignore-fail-on-non-empty"];
            match self.command.run(&verb, self.command.literals(folders)).await {
                Err(fault) if !fault.is_refusal() => return Err(fault),
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether each stored file has the bytes of its local one. They arrive back to back.
    pub async fn compare(&self, pairs: Vec<(String, Arc<Outgoing>)>) -> Answers<bool> {
        let mut cat = self.command.cat(pairs.iter().map(|(path, _)| path))?;
        let (mut same, mut stored) = (Vec::new(), bytes::Bytes::new());
        for (_, file) in &pairs {
            let (mut offset, mut equal) = (0, true);
            while offset < file.size {
                if stored.is_empty() {
                    stored = cat.next(judge).await?.ok_or(Fault::Changed)?;
                }
                let piece = stored.split_to((file.size - offset).min(stored.len() as u64) as usize);
                let mut own = vec![0; piece.len()];
                let length = read_fully(&mut file.reader(offset), &mut own).reading(&file.path)?;
                equal &= own[..length] == piece;
                offset += piece.len() as u64;
                if !equal && pairs.len() == 1 {
                    return Ok(vec![Ok(false)]);
                }
            }
            same.push(equal);
        }
        let aligned = stored.is_empty() && cat.next(judge).await?.is_none();
        Ok(same.into_iter().map(|equal| Ok(equal && aligned)).collect())
    }
}

impl Move {
    /// What the command is given as the destination.
    fn target(&self) -> &str {
        let (folder, name) = split_key(&self.to);
        if name == split_key(&self.from).1 { folder } else { &self.to }
    }
}

fn time_to_copy(files: usize, bytes: u64) -> Duration {
    LONGEST_CLOSE + Duration::from_secs(bytes / SLOWEST_UPLOAD + files as u64)
}

/// Fills `folder` with links to the very files that were opened, whatever has their names by now.
fn link(folder: &Path, files: &[(String, Arc<Outgoing>)]) -> std::io::Result<Vec<String>> {
    let descriptors = Path::new("/proc/self/fd").canonicalize()?;
    let (mut places, mut seen) = (Vec::new(), HashMap::<&str, usize>::new());
    for (name, file) in files {
        // Hadoop would take `.NAME.crc` for its own checksum of NAME, and leave it out.
        let name = if name.starts_with('.') && name.ends_with(".crc") { "checksum" } else { name };
        let namesakes = seen.entry(name).or_default();
        let place = format!("{namesakes}/{name}");
        std::fs::create_dir_all(folder.join(namesakes.to_string()))?;
        let descriptor = descriptors.join(file.file.as_raw_fd().to_string());
        std::os::unix::fs::symlink(descriptor, folder.join(&place))?;
        *namesakes += 1;
        places.push(place);
    }
    Ok(places)
}
