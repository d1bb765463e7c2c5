//! Asks the job's Python what it has, without importing any of it: that alone takes seconds.

use std::time::Duration;

use serde::Deserialize;

use super::request::Request;
use crate::base::sourced::Vars;
use crate::os::runner;

const TIMEOUT: Duration = Duration::from_secs(60);
const SURVEY: &str = "\
import importlib.util, json, os
found = {name: importlib.util.find_spec(name) for name in ('mpi4py', 'tensorflow', 'torch', 'torch_xla')}
version = {}
try:
    exec(open(os.path.join(found['torch'].submodule_search_locations[0], 'version.py')).read(), version)
except Exception:
    pass
print(json.dumps({'modules': [n for n in found if found[n]], 'torch_version': version.get('__version__')}))";

#[derive(Debug, Default, Deserialize)]
pub struct Installed {
    modules: Vec<String>,
    pub torch_version: Option<String>,
}

impl Installed {
    /// A Python that cannot answer has nothing installed.
    pub async fn survey(request: &Request, env: &Vars) -> Self {
        let mut python = runner::command(request.python, std::env::vars_os());
        python.args(["-c", SURVEY]).current_dir(request.config.layout.code());
        python.envs(env.iter().map(|(name, given)| (name, &given.value)));
        let Ok(output) = runner::output(python, TIMEOUT).await else { return Self::default() };
        // A `sitecustomize` may have printed before it.
        let stdout = String::from_utf8_lossy(&output.stdout);
        serde_json::from_str(stdout.lines().last().unwrap_or_default()).unwrap_or_default()
    }

    pub fn has(&self, module: &str) -> bool {
        self.modules.iter().any(|name| name == module)
    }
}
