//! Brings the user's code into `code/`, and installs it. All but `Code::install` may block.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::codeartifact;
use crate::base::error::{Context, Result};
use crate::base::outcome::Outcome;
use crate::data::{self, Unpack, UnsafeEntries};
use crate::dropin::sagemaker::outcome_files::{INSTALL_PACKAGE, INSTALL_REQUIREMENTS};
use crate::dropin::sagemaker::preset::command;
use crate::dropin::sagemaker::spec::{EntryKind, Spec};
use crate::node::process::script::{Script, Scripts};

/// Lies in `code/` from the start of a fetch to its end, so that half of one is never reused.
const UNFINISHED: &str = ".trainit-unfinished";

/// Returns what has to be staged. A folder that holds anything is used as it is, as in the toolkit.
pub fn begin_fetch(spec: &Spec) -> Result<Option<data::Request>> {
    let (code, source) = (spec.code(), &spec.code_source);
    let doing = format!("cannot write to {}", code.display());
    fs::create_dir_all(&code).or_infrastructure(&doing)?;
    let local = Path::new(source.strip_prefix("file://").unwrap_or(source));
    let marker = code.join(UNFINISHED);
    if local == code || (holds_code(&code) && !marker.exists()) {
        return Ok(None);
    }
    fs::write(marker, "").or_infrastructure(doing)?;
    let is_copied = source.ends_with(".zip") || source.ends_with('/') || local.is_dir();
    Ok(Some(data::Request {
        source: source.clone(),
        dest: code,
        unpack: if is_copied { Unpack::Never } else { Unpack::Auto },
        // It replaces what an unfinished fetch of other code left.
        overlay: true,
        env: spec.s3_env(),
        unsafe_entries: UnsafeEntries::Skip,
        ..data::Request::default()
    }))
}

pub fn end_fetch(spec: &Spec) -> Result<()> {
    let doing = format!("cannot write to {}", spec.code().display());
    fs::remove_file(spec.code().join(UNFINISHED)).or_infrastructure(doing)
}

fn holds_code(code: &Path) -> bool {
    let mut entries = fs::read_dir(code).into_iter().flatten().flatten();
    entries.any(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".trainit"))
}

pub struct Code {
    pub kind: EntryKind,
    has_requirements: bool,
}

impl Code {
    /// Checks that the job can run the entry point, and makes a command executable.
    pub fn check(spec: &Spec) -> Result<Self> {
        let (code, name) = (spec.code(), spec.entry_point.name());
        let kind = spec.entry_point.kind(&code);
        spec.entry_point.check_present(&code, kind)?;
        command::check_kind(spec, kind)?;
        let has_requirements = code.join("requirements.txt").exists();
        if kind == EntryKind::Command {
            if has_requirements {
                tracing::warn!("requirements.txt is not installed: `{name}` is not Python");
            }
            // Code on a read-only mount may be executable already; if not, starting it says so.
            let _ = fs::set_permissions(code.join(name), Permissions::from_mode(0o777));
        }
        Ok(Self { kind, has_requirements })
    }

    pub async fn install(&self, spec: &Spec, scripts: &Scripts) -> Outcome {
        let (name, targets): (_, &[&str]) = match (self.kind, self.has_requirements) {
            (EntryKind::Script, false) | (EntryKind::Command, _) => return Ok(()),
            (EntryKind::Script, true) => (INSTALL_REQUIREMENTS, &["-r", "requirements.txt"]),
            (EntryKind::Module, false) => (INSTALL_PACKAGE, &["."]),
            (EntryKind::Module, true) => (INSTALL_PACKAGE, &[".", "-r", "requirements.txt"]),
        };
        let mut env = Vec::new();
        if self.has_requirements
            && let Some(index) = codeartifact::index_url(&spec.facts).await?
        {
            // Unlike an argument, a variable shows in no process list.
            env.push(("PIP_INDEX_URL".into(), index.expose().into()));
        }
        let pip = [spec.python, "-m", "pip", "install"];
        let argv = pip.iter().chain(targets).map(Into::into).collect();
        scripts.run(Script { name: name.into(), argv, env, dir: Some(spec.code()) }).await
    }
}
