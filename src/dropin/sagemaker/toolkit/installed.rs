//! Asks the job's Python what it has, without importing any of it, which would take seconds.

use std::time::Duration;

use serde::Deserialize;

use crate::base::error::Result;
use crate::dropin::sagemaker::spec::{FrameworkImage, Spec, Strategy};
use crate::node::process::environment::Environment;
use crate::node::process::off_loop;
use crate::os::runner;

const TORCH_VERSION: &str = "SM_DLC_TORCH_VERSION";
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
    torch_version: Option<String>,
}

impl Installed {
    /// A Python that cannot answer has nothing installed.
    pub async fn survey(spec: &Spec, env: &Environment) -> Self {
        let strategy = spec.distribution.strategy;
        let needs_no_module =
            matches!(strategy, None | Some(Strategy::TorchDistributed | Strategy::Mirrored));
        if needs_no_module && spec.image != Some(FrameworkImage::Pytorch) {
            return Self::default();
        }
        let mut python = runner::command(spec.python, env.iter());
        python.args(["-c", SURVEY]).current_dir(spec.code());
        let Ok(output) = off_loop::helper_output(python, TIMEOUT).await else {
            return Self::default();
        };
        // A `sitecustomize` may have printed before it.
        let stdout = String::from_utf8_lossy(&output.stdout);
        serde_json::from_str(stdout.lines().last().unwrap_or_default()).unwrap_or_default()
    }

    pub fn has(&self, module: &str) -> bool {
        self.modules.iter().any(|name| name == module)
    }

    /// Checks for what the job's strategy needs. It searches `PATH`, so it may block.
    pub fn check_tools(&self, spec: &Spec, needs_mpirun: bool) -> Result<()> {
        let Some(strategy) = spec.distribution.strategy else { return Ok(()) };
        let package = match strategy {
            Strategy::ParameterServer => Some("tensorflow"),
            Strategy::Xla => Some("torch_xla"),
            _ => None,
        };
        if let Some(package) = package.filter(|package| !self.has(package)) {
            let problem = format!("needs {package}, which {} lacks", spec.python);
            let hint = "install it in the image, or list it in requirements.txt";
            return Err(spec.refusal(strategy, problem).hint(hint));
        }
        if needs_mpirun && spec.facts.program("mpirun").is_none() {
            let refusal = spec.refusal(strategy, "needs mpirun, which is not on PATH");
            return Err(refusal.hint("install Open MPI in the image"));
        }
        Ok(())
    }

    /// The variables that depend on PyTorch's version.
    pub fn torch_variables(&self, spec: &Spec) -> Vec<(&'static str, String)> {
        let in_image = spec.image == Some(FrameworkImage::Pytorch);
        let found = self.torch_version.as_deref().filter(|_| in_image);
        let mut vars = Vec::from_iter(found.map(|version| (TORCH_VERSION, version.into())));
        let version = found.or(spec.facts.var(TORCH_VERSION));
        if let Some(version) = version.filter(|_| spec.model_parallel().is_some()) {
            let before_2 = version.starts_with("0.") || version.starts_with("1.");
            let tuning = [("NCCL_PROTO", "simple"), ("NCCL_ALGO", "ring")];
            let wanted = tuning.into_iter().take(if before_2 { 1 } else { 2 });
            let unset = wanted.filter(|(name, _)| spec.facts.var(name).is_none());
            vars.extend(unset.map(|(name, value)| (name, value.into())));
        }
        vars
    }
}
