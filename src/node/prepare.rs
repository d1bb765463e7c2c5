//! Everything that a node does before it can say that it is ready.

use std::rc::Rc;

use futures::future::OptionFuture;
use tokio::sync::mpsc::UnboundedSender;

use super::hooks::Hooks;
use super::launcher::{BETTER_CAUSE_WAIT, Tools};
use super::process::spawn::Spawner;
use super::process::steps::Steps;
use super::steps::setup;
use super::timeline::{Phase, Timeline};
use crate::base::error::Context;
use crate::base::outcome::Failure;
use crate::data;
use crate::gang::{Login, Report};
use crate::job::plan::Job;
use crate::node::telemetry::Monitor;

pub struct Preparation {
    pub job: Job,
    pub hooks: Rc<dyn Hooks>,
    pub spawner: Rc<Spawner>,
    pub tools: Rc<Tools>,
    pub timeline: Rc<Timeline>,
    pub reports: UnboundedSender<Report>,
}

impl Preparation {
    pub async fn run(mut self) -> Result<(Job, Login), Failure> {
        // Mistakes are found before any download, and reach the peers like any other failure.
        self.tools.check()?;
        let record = OptionFuture::from(self.spawner.monitor.as_ref().map(Monitor::check));
        let (record, logs) = tokio::join!(record, self.spawner.check_log_dir());
        record.unwrap_or(Ok(())).and(logs)?;
        let steps = Steps::new(&self.job, self.spawner.clone());
        self.timeline.enter(Phase::Setup);
        self.hooks.prepare(&mut self.job, &steps).await?;
        // A missing mpirun is found out before the download, unless a step may yet install it.
        let login = if self.job.setup.is_empty() {
            tokio::try_join!(self.start_tools(), self.stage(), self.try_outputs())?.0
        } else {
            let staged = self.stage().await?;
            self.timeline.enter(Phase::Setup);
            setup::run(&self.job, &staged, &Steps::new(&self.job, self.spawner.clone())).await?;
            // A step may mount the store, or fetch its credentials.
            tokio::try_join!(self.start_tools(), self.try_outputs())?.0
        };
        data::take_stock(&mut self.job.outputs).await;
        if self.job.may_have_new_scripts() {
            let mut job = self.job;
            let look = tokio::task::spawn_blocking(move || {
                job.look_again();
                job
            });
            self.job = look.await.or_infrastructure("reading the command's scripts")?;
        }
        Ok((self.job, login))
    }

    async fn stage(&self) -> Result<Vec<data::Staged>, Failure> {
        if self.job.data.is_empty() {
            return Ok(Vec::new());
        }
        self.timeline.enter(Phase::Data);
        Ok(data::stage(&self.job.data, &self.job.facts).await?)
    }

    async fn try_outputs(&self) -> Result<(), Failure> {
        Ok(data::try_outputs(&self.job.outputs, &self.job.facts).await?)
    }

    async fn start_tools(&self) -> Result<Login, Failure> {
        let (login, sshd) = self.tools.start(&self.job, &self.spawner.tree).await?;
        if let Some(sshd) = sshd {
            let reports = self.reports.clone();
            tokio::task::spawn_local(async move {
                let error = sshd.watch().await;
                tokio::time::sleep(BETTER_CAUSE_WAIT).await;
                // Nobody listens once the job is over.
                let _ = reports.send(Report::Failed(error.into()));
            });
        }
        Ok(login)
    }
}
