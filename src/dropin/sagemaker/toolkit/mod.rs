//! The life-cycle step that does the toolkit's work before and after the script.

mod aws;
mod code;
mod codeartifact;
mod hosts;
mod installed;
mod mirror;
mod watch;

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use self::code::Code;
use self::installed::Installed;
use self::mirror::Mirror;
use super::outcome_files::OutcomeFiles;
use super::preset::{TOOLKIT, command};
use super::spec::{FrameworkImage, Spec};
use crate::base::error::{Context, Result};
use crate::base::outcome::Outcome;
use crate::base::sourced::Sourced;
use crate::base::words::shell_line;
use crate::job::launcher::StartedBy;
use crate::job::plan::{Arg, Job};
use crate::node::logs::volume::Task;
use crate::node::steps::{Node, Notice, Step};

pub struct Toolkit {
    spec: Arc<Spec>,
    /// How many words at the start of the job's command are a guess.
    guessed_words: usize,
    outcome_files: RefCell<OutcomeFiles>,
    mirror: Cell<Option<Mirror>>,
}

#[async_trait(?Send)]
impl Step for Toolkit {
    async fn prepare(&self, node: &Node) -> Outcome {
        let spec = &*self.spec;
        if let Some((url, copies)) = self.on_volume(mirror::make_folders).await? {
            self.mirror.set(Some(Mirror::start(spec, url, copies, &node.data)?));
        }
        if let Some(request) = self.on_volume(code::begin_fetch).await? {
            let doing = "cannot fetch the code in `sagemaker_submit_directory`";
            node.data.stage(&[request]).await.map_err(|error| error.context(doing))?;
            self.on_volume(code::end_fetch).await?;
        }
        let code = self.on_volume(Code::check).await?;
        code.install(spec, &node.scripts()).await?;

        let set = |(name, value): (&str, String)| {
            node.command.borrow_mut().vars.insert(name.into(), Sourced::new(value, TOOLKIT));
        };
        // Any earlier, pip would take a package's sources for an installed copy.
        let inherited = spec.facts.var("PYTHONPATH").map(|path| format!(":{path}"));
        set(("PYTHONPATH", format!("{}{}", spec.code().display(), inherited.unwrap_or_default())));
        let installed = Installed::survey(spec, &node.script_env()).await;
        let torch_variables = installed.torch_variables(spec);
        let needs_mpirun = node.job.command.launcher.is(StartedBy::Mpirun);
        let program = self.on_volume(move |spec| {
            installed.check_tools(spec, needs_mpirun)?;
            command::program(spec, code.kind, installed.has("mpi4py"))
        });
        let program = program.await?;
        if spec.image == Some(FrameworkImage::Tensorflow)
            && let Some(region) = aws::model_bucket_region(spec).await
        {
            set(("S3_REGION", region));
        }
        torch_variables.into_iter().for_each(set);
        let words = program.iter().map(Arg::literal);
        node.command.borrow_mut().args.splice(..self.guessed_words, words);

        hosts::wait_for(spec, node.job.limits.join_timeout).await?;
        let arguments = spec.style.masked_arguments(&spec.config.hyperparameters.user);
        let shown = shell_line(program.iter().chain(&arguments));
        tracing::info!("running {shown}");
        self.outcome_files.borrow_mut().command = Some(shown);
        Ok(())
    }

    async fn finish(&self, _: &Node, _: bool) -> Outcome {
        if let Some(mirror) = self.mirror.take() {
            mirror.finish().await;
        }
        Ok(())
    }

    fn notice(&self, _: bool) -> Option<Notice> {
        Some(self.outcome_files.borrow().clone().into_notice())
    }
}

impl Toolkit {
    pub fn new(spec: Spec, job: &Job, guessed_words: usize) -> Self {
        let outcome_files = OutcomeFiles::new(&spec.config.layout).of(job).into();
        Self { spec: spec.into(), guessed_words, outcome_files, mirror: None.into() }
    }

    /// Does `work` off the event loop, as the job's folders may be slow mounts. The job cannot go
    /// on without it, so only a stop ends the wait.
    async fn on_volume<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Spec) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let spec = self.spec.clone();
        let task = Task::start(move || work(&spec));
        task.within(Duration::MAX).await.or_infrastructure("cannot prepare the job's folders")?
    }
}
