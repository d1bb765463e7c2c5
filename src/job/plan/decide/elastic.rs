//! What an elastic job allows, and the work around the ranks that follows a node's rank.

use super::inputs::Inputs;
use crate::base::cluster::{Cluster, Member, Role, Roster};
use crate::base::error::Result;
use crate::base::sourced::{Sourced, value};
use crate::data::{Output, Request};
use crate::job::plan::assignment::Assignment;
use crate::job::plan::job::Job;
use crate::job::settings::{Problems, Settings, SetupStep};

/// As the fields of `Job` with these names.
pub struct Work {
    pub data: Vec<Request>,
    pub setup: Vec<SetupStep>,
    pub outputs: Vec<Output>,
}

/// The job's cluster, which is elastic only if trainit brings its nodes together.
pub fn cluster(inputs: &mut Inputs, has_gang: bool, is_managed: bool) -> Cluster {
    let Inputs { settings, preset, local, .. } = *inputs;
    let mut cluster = local.cluster.clone();
    let asked = settings.nnodes.as_ref().filter(|_| inputs.me().joins);
    if let Some((Sourced { origin, .. }, size)) = asked.zip(cluster.elastic) {
        let has = |wanted: fn(&Member) -> bool| cluster.members.iter().any(wanted);
        let fixed = format!("pass --nnodes {0}:{0} for a fixed size with spares", size.max);
        let obstacle = match () {
            () if !has_gang || is_managed => Some((
                "trainit does not bring this job's nodes together",
                "pass a number, or let trainit start the ranks and leave --gang on".into(),
            )),
            () if preset.frameworks.is_some() => Some((
                "the platform's own launcher tells the script of a fixed set of hosts",
                "pass a number, or give trainit the command to run".into(),
            )),
            () if has(|it| it.role.trains() && !it.joins) => {
                Some(("some training nodes do not run trainit", "pass a number".into()))
            }
            () if size.min < size.max && has(|it| it.role == Role::Ps) => {
                Some(("a job with parameter servers cannot change its size", fixed))
            }
            () => None,
        };
        if let Some((why, hint)) = obstacle {
            inputs.problems.advise(format!("{origin} is a range, but {why}"), hint);
        }
    }
    cluster.elastic.take_if(|_| !has_gang || is_managed);
    if let Some(set) = settings.last_call.as_ref().filter(|_| local.cluster.elastic.is_none()) {
        inputs.warnings.push(format!("{} has no effect without --nnodes MIN:MAX", set.origin));
    }
    cluster
}

impl Job {
    /// This node's work in an attempt of an elastic job, or `None` if the job is not one.
    pub fn work_in(&self, roster: &Roster) -> Result<Option<Work>> {
        let Some((settings, of_platform)) = self.asked.as_deref() else { return Ok(None) };
        let mut problems = Problems::default();
        let work = self.work(roster, of_platform, settings, &mut problems);
        problems.finish().map(|()| Some(work))
    }

    /// For each of `data`, whether it differs with the node's rank or the job's size.
    pub fn data_follows_rank(&self) -> Vec<bool> {
        let other = self.work_in(&self.another_roster()).ok().flatten();
        let differs = |(at, own)| other.as_ref().is_some_and(|it| it.data.get(at) != Some(own));
        self.data.iter().enumerate().map(differs).collect()
    }

    pub(super) fn work(
        &self,
        roster: &Roster,
        of_platform: &[Request],
        settings: &Settings,
        problems: &mut Problems,
    ) -> Work {
        let seated = self.cluster.elastic.map(|_| self.seated_in(roster));
        let (job, stager) = (seated.as_ref().unwrap_or(self), self.stager(settings));
        let data = job.sources(of_platform, settings, problems).into_iter();
        Work {
            data: data.map(|request| Request { stager: stager.clone(), ..request }).collect(),
            outputs: job.uploads(settings, self.has_peers(), problems),
            setup: job.steps(settings, problems),
        }
    }

    /// Refuses what would have to follow the node's rank, and cannot.
    pub(super) fn check_elastic(&self, settings: &Settings, problems: &mut Problems) {
        if self.cluster.elastic.is_none() {
            return;
        }
        let other = self.seated_in(&self.another_roster());
        let saves = settings.checkpoint.as_ref().and_then(|it| Some((it.value.dir.as_ref()?, it)));
        if let Some((dir, Sourced { origin, .. })) = saves
            && self.node_path(dir).ok() != other.node_path(dir).ok()
        {
            let problem =
                format!("{origin}: the folder depends on the node's rank, which may change");
            problems.advise(problem, "give every node the same folder");
        }
        if value(&settings.prepared) == Some(true) {
            let settings = Settings { prepared: None, ..settings.clone() };
            let sources = |job: &Job| job.sources(&[], &settings, &mut Problems::default());
            let own = self.seated_in(&Assignment::provisional(self, &self.command).roster);
            if sources(&own) != sources(&other) {
                let problem = "the data depends on the node's rank, which may change, \
                               and a node that was prepared beforehand cannot stage it again";
                problems.advise(
                    problem,
                    "give every node all of the data, or pass a number as --nnodes",
                );
            }
        }
    }

    /// The job as if it were fixed to that roster.
    fn seated_in(&self, roster: &Roster) -> Self {
        let members = roster.peers.iter().map(|peer| peer.member.clone()).collect();
        let cluster = Cluster { members, me: roster.me, elastic: None, ..self.cluster.clone() };
        Self { cluster, ..self.clone() }
    }

    /// One node larger than the likely one, and with this node last if it is a worker.
    fn another_roster(&self) -> Roster {
        let mut roster = Assignment::provisional(self, &self.command).roster;
        let last = roster.peers.iter().rposition(|peer| peer.member.role.trains()).unwrap_or(0);
        let mut added = roster.peers[last].clone();
        added.member.node_rank += 1;
        added.member.index += 1;
        roster.peers.push(added);
        if self.me().role == Role::Worker {
            roster.me = roster.peers.len() - 1;
        }
        roster
    }
}
