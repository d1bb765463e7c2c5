//! The toolkit's work before and after the script.

use std::cell::RefCell;

use async_trait::async_trait;

use super::distribution::Switch;
use super::entry_point::Kind;
use super::installed::Installed;
use super::profile::{self, Profile};
use super::report::Report;
use super::request::Request;
use super::sync::Mirror;
use super::{ORIGIN, code, command, install, names};
use crate::base::error::Result;
use crate::base::outcome::Outcome;
use crate::base::sourced::Sourced;
use crate::base::words::shell_line;
use crate::job::launcher::StartedBy;
use crate::job::plan::{Arg, Command, Job};
use crate::node::steps::{Node, Notice, Step};

pub struct Toolkit {
    request: Request,
    /// How many words at the start of the job's command are a guess.
    guessed_words: usize,
    report: RefCell<Report>,
    mirror: RefCell<Option<Mirror>>,
}

#[async_trait(?Send)]
impl Step for Toolkit {
    async fn prepare(&self, node: &Node) -> Outcome {
        let (request, job) = (&self.request, &node.job);
        let code = request.config.layout.code();
        self.mirror.replace(Mirror::start(request, &node.data)?);
        code::fetch(request, &node.data).await?;
        let kind = request.entry_point.kind(&code);
        request.entry_point.check_present(&code)?;
        command::check_kind(request, kind)?;
        install::run(request, kind, &node.scripts()).await?;

        let mut command = node.command.borrow().clone();
        self.put_code_on_python_path(&mut command);
        let installed = match request.distribution.switch {
            None | Some(Switch::TorchDistributed | Switch::Mirrored)
                if request.profile != Some(Profile::Pytorch) =>
            {
                Installed::default()
            }
            _ => Installed::survey(request, &job.script_env(&command)).await,
        };
        self.check_tools(job, &installed)?;
        for (name, value) in profile::late_variables(request, &installed).await {
            command.vars.insert(name.into(), Sourced::new(value, ORIGIN));
        }
        let shown = self.complete_command(&mut command, kind, &installed)?;
        node.command.replace(command);
        self.wait_for_names(job).await?;
        tracing::info!("running {shown}");
        self.report.borrow_mut().command = Some(shown);
        Ok(())
    }

    async fn finish(&self, _: &Node, _: bool) -> Outcome {
        if let Some(mirror) = self.mirror.take() {
            mirror.finish().await;
        }
        Ok(())
    }

    fn notice(&self, _: bool) -> Option<Notice> {
        Some(self.report.borrow().clone().into_notice())
    }
}

impl Toolkit {
    pub fn new(request: Request, job: &Job, guessed_words: usize) -> Self {
        let report = Report::new(&request.config.layout).of(job).into();
        Self { request, guessed_words, report, mirror: RefCell::default() }
    }

    /// Not before pip has run, which would take a package's sources for an installed copy.
    fn put_code_on_python_path(&self, command: &mut Command) {
        let code = self.request.config.layout.code().display().to_string();
        let path = match self.request.facts.var("PYTHONPATH") {
            Some(inherited) => format!("{code}:{inherited}"),
            None => code,
        };
        command.vars.insert("PYTHONPATH".into(), Sourced::new(path, ORIGIN));
    }

    /// Comes after the installation, which may bring them.
    fn check_tools(&self, job: &Job, installed: &Installed) -> Result<()> {
        let Request { facts, python, .. } = &self.request;
        let Some(switch) = self.request.distribution.switch else { return Ok(()) };
        let package = match switch {
            Switch::ParameterServer => Some("tensorflow"),
            Switch::Xla => Some("torch_xla"),
            _ => None,
        };
        if let Some(package) = package.filter(|package| !installed.has(package)) {
            let refusal =
                self.request.refusal(switch, format!("needs {package}, which {python} lacks"));
            return Err(refusal.hint("install it in the image, or list it in requirements.txt"));
        }
        if job.command.launcher.is(StartedBy::Mpirun) && facts.program("mpirun").is_none() {
            let refusal = self.request.refusal(switch, "needs mpirun, which is not on PATH");
            return Err(refusal.hint("install Open MPI in the image"));
        }
        Ok(())
    }

    /// Returns the command as a log may show it.
    fn complete_command(
        &self,
        command: &mut Command,
        kind: Kind,
        installed: &Installed,
    ) -> Result<String> {
        let request = &self.request;
        let program = command::program(request, kind, installed.has("mpi4py"))?;
        command.args.splice(..self.guessed_words, program.iter().map(Arg::literal));
        let arguments = request.style.masked_arguments(&request.config.hyperparameters.user);
        Ok(shell_line(program.iter().chain(&arguments)))
    }

    async fn wait_for_names(&self, job: &Job) -> Result<()> {
        let hosts = &self.request.config.resources.hosts;
        let in_studio = self.request.facts.var("SM_STUDIO_LOCAL_MODE");
        if hosts.len() == 1 || in_studio.is_some_and(|mode| mode.eq_ignore_ascii_case("true")) {
            return Ok(());
        }
        names::wait_for(hosts, job.limits.join_timeout).await
    }
}
