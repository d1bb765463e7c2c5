//! The living processes below a given one, from `/proc`.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, setfsgid, setfsuid};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub pid: Pid,
    pub parent: Pid,
    pub group: Pid,
    /// The leader of its session, if that has a terminal.
    pub terminal_leader: Option<Pid>,
    /// The kernel's name for it, at most 15 bytes.
    pub name: String,
    /// One letter, as in `ps`.
    pub state: char,
    /// A bit for each signal that it has a handler for.
    handled: u64,
    ignored: u64,
    /// The signals that its first thread blocks.
    blocked: u64,
}

impl Entry {
    pub fn signal(&self, signal: Signal) {
        // It may have ended since it was listed, or changed its user; neither can be helped.
        let _ = kill(self.pid, signal);
    }

    pub fn handles(&self, signal: Signal) -> bool {
        self.handled >> (signal as u32 - 1) & 1 == 1
    }

    pub fn ignores(&self, signal: Signal) -> bool {
        self.ignored >> (signal as u32 - 1) & 1 == 1
    }

    pub fn blocks(&self, signal: Signal) -> bool {
        self.blocked >> (signal as u32 - 1) & 1 == 1
    }

    /// Empty if the process has ended.
    pub fn arguments(&self) -> Vec<String> {
        self.detail("cmdline").split_terminator('\0').map(String::from).collect()
    }

    /// The value that it was started with.
    pub fn variable(&self, name: &str) -> Option<String> {
        let all = self.inspect(|_| self.detail("environ"));
        all.split('\0').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
    }

    /// Whether it has loaded a library whose path holds `name`.
    pub fn has_loaded(&self, name: &str) -> bool {
        self.inspect(|_| self.detail("maps")).contains(name)
    }

    /// The files below `root` that it has open for writing. This touches none of its files.
    pub fn writing(&self, root: &Path, or_mapped: bool) -> Vec<PathBuf> {
        self.inspect(|folder| {
            let links = fs::read_dir(folder.join("fd")).into_iter().flatten().flatten();
            // The link's own mode shows how the file was opened.
            let links = links.filter(|link| link.metadata().is_ok_and(|it| it.mode() & 0o200 != 0));
            let mut files =
                Vec::from_iter(links.filter_map(|link| fs::read_link(link.path()).ok()));
            let maps = if or_mapped { self.detail("maps") } else { String::new() };
            let shared = maps.lines().filter(|line| line.split(' ').nth(1) == Some("rw-s"));
            files.extend(shared.filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..]))));
            files.retain(|file| file.starts_with(root));
            files
        })
    }

    /// The kernel function it sleeps in, if the kernel reports it.
    pub fn waiting_in(&self) -> Option<String> {
        Some(self.inspect(|_| self.detail("wchan"))).filter(|name| !matches!(&**name, "" | "0"))
    }

    /// Runs `look` on its folder in `/proc`, as its own user if need be: a container's root may
    /// not look into other users' processes, such as a rank behind `gosu`.
    pub fn inspect<T>(&self, look: impl FnOnce(&Path) -> T) -> T {
        let folder = PathBuf::from(format!("/proc/{}", self.pid));
        let is_refused = fs::read_link(folder.join("exe"))
            .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
        let Some(owner) = is_refused.then(|| fs::metadata(&folder).ok()).flatten() else {
            return look(&folder);
        };
        let was_dumpable = prctl::get_dumpable();
        // These affect only this thread, and do nothing without the privilege.
        let (group, user) = (setfsgid(owner.gid().into()), setfsuid(owner.uid().into()));
        let seen = look(&folder);
        setfsuid(user);
        setfsgid(group);
        // The change of user cleared it. At worst we leave no core file.
        let _ = was_dumpable.and_then(prctl::set_dumpable);
        seen
    }

    fn detail(&self, file: &str) -> String {
        let bytes = fs::read(format!("/proc/{}/{file}", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// The processes of a job: all below init, except those it had before the job began.
///
/// A script that ends in `exec trainit` hands down its own children, such as the `tee` that reads
/// our output.
#[derive(Debug, Clone)]
pub struct Family {
    init: Pid,
    bystanders: Vec<Pid>,
}

impl Family {
    pub fn of_this_process() -> Self {
        let init = Pid::this();
        Self { init, bystanders: descendants(init).iter().map(|entry| entry.pid).collect() }
    }

    pub(super) fn has_bystanders(&self) -> bool {
        !self.bystanders.is_empty()
    }

    pub fn members(&self) -> Vec<Entry> {
        let (mut all, mut outside) = (descendants(self.init), self.bystanders.clone());
        all.retain(|entry| {
            let is_outside = outside.contains(&entry.pid) || outside.contains(&entry.parent);
            outside.extend(is_outside.then_some(entry.pid));
            !is_outside
        });
        all
    }
}

/// False when `/proc` is missing, or belongs to another PID namespace.
pub fn is_visible() -> bool {
    fs::read_link("/proc/self").is_ok_and(|own| own == Path::new(&Pid::this().to_string()))
}

/// Parents come before their children. Empty when the tree is not visible.
pub fn descendants(root: Pid) -> Vec<Entry> {
    if !is_visible() {
        Vec::new()
    } else if Path::new("/proc/thread-self/children").exists() {
        walk(root, listed_children)
    } else {
        walk_by_scanning(root)
    }
}

/// For kernels built without `children` files, at the cost of reading every process.
fn walk_by_scanning(root: Pid) -> Vec<Entry> {
    let mut by_parent: HashMap<Pid, Vec<Entry>> = HashMap::new();
    for file in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(entry) = file.file_name().to_str().and_then(read_entry) {
            by_parent.entry(entry.parent).or_default().push(entry);
        }
    }
    walk(root, |parent| by_parent.remove(&parent).unwrap_or_default())
}

fn walk(root: Pid, mut children: impl FnMut(Pid) -> Vec<Entry>) -> Vec<Entry> {
    let mut found = children(root);
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children(parent.pid));
        next += 1;
    }
    found
}

fn listed_children(parent: Pid) -> Vec<Entry> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    lists.flat_map(|list| list.split(' ').filter_map(read_entry).collect::<Vec<_>>()).collect()
}

fn read_entry(pid: &str) -> Option<Entry> {
    let pid: i32 = pid.parse().ok()?;
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    // The name may hold spaces and brackets, so the other fields start after the last bracket.
    let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<&str> = fields.split(' ').collect();
    // Numbered as in proc(5).
    let field = |number: usize| fields.get(number - 3).copied();
    let state = field(3)?.chars().next()?;
    // A process whose first thread has ended shows as a zombie while its others run.
    if matches!(state, 'Z' | 'X') && field(20)?.parse::<u32>().ok()? <= 1 {
        return None;
    }
    let session = Pid::from_raw(field(6)?.parse().ok()?);
    Some(Entry {
        pid: Pid::from_raw(pid),
        parent: Pid::from_raw(field(4)?.parse().ok()?),
        group: Pid::from_raw(field(5)?.parse().ok()?),
        terminal_leader: (field(7)? != "0").then_some(session),
        name: name.to_owned(),
        state,
        blocked: field(32)?.parse().ok()?,
        ignored: field(33)?.parse().ok()?,
        handled: field(34)?.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn both_ways_of_walking_find_a_grandchild() {
        let mut shell = Command::new("sh")
            .args(["-c", r#"sh -c 'sleep 60 & echo $!; wait'; true"#])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::new(shell.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let root = Pid::from_raw(shell.id() as i32);
        let pids = |found: &[Entry]| found.iter().map(|entry| entry.pid).collect::<Vec<_>>();
        let (listed, scanned) = (descendants(root), walk_by_scanning(root));
        listed.iter().for_each(|entry| entry.signal(Signal::SIGKILL));
        shell.wait().unwrap();
        assert_eq!(pids(&listed), pids(&scanned));
        assert_eq!(listed.len(), 2);
        assert_eq!(listed[1].pid.to_string(), line.trim());
    }
}
