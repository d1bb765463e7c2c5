//! What is done to the code before it runs.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use super::codeartifact;
use super::entry_point::Kind;
use super::report::{INSTALL_PACKAGE, INSTALL_REQUIREMENTS};
use super::request::Request;
use crate::base::outcome::Failure;
use crate::node::process::script::{Script, Scripts};

pub async fn run(request: &Request, kind: Kind, scripts: &Scripts) -> Result<(), Failure> {
    let (code, entry_point) = (request.config.layout.code(), request.entry_point.name());
    let has_requirements = code.join("requirements.txt").exists();
    let (name, targets): (_, &[&str]) = match (kind, has_requirements) {
        (Kind::Script, false) => return Ok(()),
        (Kind::Script, true) => (INSTALL_REQUIREMENTS, &["-r", "requirements.txt"]),
        (Kind::Module, false) => (INSTALL_PACKAGE, &["."]),
        (Kind::Module, true) => (INSTALL_PACKAGE, &[".", "-r", "requirements.txt"]),
        (Kind::Command, _) => {
            if has_requirements {
                tracing::warn!("requirements.txt is not installed: `{entry_point}` is not Python");
            }
            // Code on a read-only mount may be executable already; if not, starting it says so.
            let _ = std::fs::set_permissions(code.join(entry_point), Permissions::from_mode(0o777));
            return Ok(());
        }
    };
    let mut env = Vec::new();
    if has_requirements && let Some(index) = codeartifact::index_url(&request.facts).await? {
        // Unlike an argument, a variable shows in no process list.
        env.push(("PIP_INDEX_URL".into(), index.expose().into()));
    }
    let pip = [request.python, "-m", "pip", "install"];
    let argv = pip.iter().chain(targets).map(Into::into).collect();
    scripts.run(Script { name: name.into(), argv, env, dir: Some(code) }).await
}
