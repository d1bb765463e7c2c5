//! Whether a checkout holds work that exists nowhere else.

use std::path::Path;

use tokio_util::sync::CancellationToken;

use super::command::Git;
use super::record::CheckoutRecord;
use crate::data::fault::Fallible;
use crate::data::transfer::engine::Engine;
use crate::data::transfer::session::Session;
use crate::os::host::Facts;

/// Why the checkout must not be removed. One that git cannot check stays too.
pub fn reason_to_keep(folder: &Path) -> Option<String> {
    let facts = Facts { env: std::env::vars_os().collect(), ..Facts::default() };
    let engine = || Engine::new(&facts, Default::default());
    let look = || engine().run(CancellationToken::new(), |it| look(&it.with_env(&[])?, folder));
    // The caller's thread may belong to another runtime.
    match std::thread::scope(|scope| scope.spawn(look).join()) {
        Ok(Ok(work)) => work.map(|work| format!("it has {work}")),
        Ok(Err(error)) => Some(format!("git cannot tell whether it holds your work ({error})")),
        Err(panic) => std::panic::resume_unwind(panic),
    }
}

fn look(session: &Session, folder: &Path) -> Fallible<Option<&'static str>> {
    let git = Git::new(session, folder, "")?;
    let record = CheckoutRecord::read(&git.folder)?;

    // A tag does not show that a commit was pushed, as it may be the user's own.
    let mut commits = vec!["rev-list", "-n1", "--ignore-missing", "--exclude=refs/tags/*", "--all"];
    commits.extend(["--not", "--remotes"]);
    commits.extend(record.commit.as_deref());
    commits.extend(record.tips.iter().map(|(_, tip)| tip.as_str()));
    if !git.run(&commits)?.is_empty() {
        return Ok(Some("commits or stashes that were not pushed"));
    }
    if record.switching {
        return Ok(None);
    }
    let status = git.run(&["status", "--porcelain", "-uno", "--ignore-submodules=untracked"])?;
    let edited = String::from_utf8_lossy(&status).lines().any(|line| !line.starts_with(" D"));
    Ok(edited.then_some("changes that were not committed"))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::data::{Removal, Request, remove, stage};

    #[test]
    fn a_checkout_is_removed_only_if_it_holds_no_work() {
        let dir = tempfile::tempdir().unwrap();
        let sh = |script: &str| {
            let mut bash = Command::new("bash");
            bash.current_dir(&dir).env("HOME", dir.path()).arg("-ec");
            let who = "export GIT_{AUTHOR,COMMITTER}_{NAME,EMAIL}=test";
            let output = bash.arg(format!("{who}; {script}")).output().unwrap();
            assert!(output.status.success(), "{script}: {output:?}");
            String::from_utf8(output.stdout).unwrap()
        };
        let (source, dest) =
            (format!("git+{}/origin", dir.path().display()), dir.path().join("code"));
        let requests = [Request { source, dest: dest.clone(), ..Request::default() }];
        let facts = Facts { env: std::env::vars_os().collect(), ..Facts::default() };
        let fetch = || {
            Engine::new(&facts, Default::default())
                .run(CancellationToken::new(), |session| stage::run(session, &requests, None))
                .unwrap()
        };
        sh(
            "git init -qb main origin; cd origin; echo 1 | tee a b; git add .; git commit -qm first",
        );
        fetch();
        for (work, undo, word) in [
            ("echo edit >a", "git checkout -q a", "changes"),
            ("echo edit >a; git stash -q", "git stash drop -q", "stashes"),
            (
                "echo edit >a; git commit -qam mine; git tag t",
                "git reset -q --hard @{u}",
                "commits",
            ),
        ] {
            sh(&format!("cd code; {work}"));
            let removal = remove(&dest).unwrap();
            assert!(
                matches!(&removal, Removal::Kept { reason } if reason.contains(word)),
                "{removal:?}"
            );
            sh(&format!("cd code; {undo}"));
        }
        sh("cd code; git tag -d t; touch mine; git add mine");
        fetch();
        sh("git -C code reset -q");
        assert_eq!(remove(&dest), Ok(Removal::Done));
        assert_eq!(sh("ls -A code"), "mine\n");
    }
}
